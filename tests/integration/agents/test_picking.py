"""Which profile a command gets, and which options come of it."""

import json
import os

import pytest

from chimera import Sandbox, api
from chimera.cli import commands
from chimera.errors import UsageError
from chimera.policy.agents import api_settings, catalog, directories, logins
from chimera.policy.options import AGENTS, Policy

KEY = "dummy-key-0123456789"
CLAUDE = ("api.anthropic.com", "claude.ai", "claude.com", "platform.claude.com")
CLAUDE += ("mcp-proxy.anthropic.com",)


@pytest.fixture
def policy(entered, monkeypatch):
    """That of a command line, with these variables. Nothing runs."""
    entered.write({"../.codex/auth.json": "{}", "../.aider/oauth-keys.env": ""})

    def parse(line, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        args = commands.load(*commands.find(["run"]))[0].parse(line.split())
        return api.parse_options(args.options, args.command).policy

    return parse


@pytest.mark.parametrize("name", AGENTS)
def test_the_commands_name_picks_a_profile_and_one_line_says_so(policy, capfd, name):
    found = policy(f"/opt/bin/{name} --help")

    assert (found.agent, found.secret) == ((name,), ())
    assert found.allow_host
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith(f"chimera: profile {name}: reaches only {found.allow_host[0]}")
    assert "has its login renewed on the host" in line
    assert "--profile none" in line
    assert name in catalog.KNOWN.keys() & logins.FORMATS.keys() & directories.LOGINS.keys()


@pytest.mark.parametrize("line", ["--profile none claude", "claude-code", "env claude", "pip"])
def test_nothing_is_picked(policy, capfd, line):
    assert policy(line, ANTHROPIC_API_KEY=KEY) == Policy()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("mix_in", "host"),
    [
        ("pip", "files.pythonhosted.org"),
        ("npm", "registry.npmjs.org"),
        ("cargo", "index.crates.io"),
        ("github", "codeload.github.com"),
    ],
)
def test_a_mix_in_adds_hosts_and_nothing_else(policy, mix_in, host):
    alone = policy(f"--profile {mix_in} make")

    assert alone == Policy(allow_host=alone.allow_host)
    assert host in alone.allow_host
    assert policy(f"--profile {mix_in} claude").allow_host == CLAUDE + alone.allow_host
    assert policy(f"--profile none --profile {mix_in} claude") == alone


def test_a_users_own_profile_takes_the_place_of_the_built_in_one(policy, entered):
    own = {"claude": 'extends = ["claude", "pip"]', "narrow": 'agent = "claude"\nnet = "none"'}
    own["wrong"] = '\nagent = "clod"'
    entered.write({f"../.config/chimera/{name}.toml": text for name, text in own.items()})
    entered.write({"codex.toml": 'rw = "~"'})

    assert "pypi.org" in policy("claude").allow_host
    assert policy("--profile narrow claude") == Policy(net="none", agent=("claude",))
    assert not policy("codex").rw
    with pytest.raises(UsageError, match="line 2: agent takes claude or codex"):
        policy("--profile wrong true")


@pytest.mark.parametrize(
    ("flags", "url", "place", "listed"),
    [
        ("", "", "api.anthropic.com", CLAUDE),
        ("", "http://127.0.0.1:8080", "localhost:8080", (*CLAUDE, "localhost:8080")),
        ("", "http://[::1]/x", "localhost:80", (*CLAUDE, "localhost:80")),
        ("", "https://A.example.test/v1 ", "a.example.test:443", (*CLAUDE, "a.example.test:443")),
        ("--net nat", "https://a.example.test:8443", "a.example.test:8443", ()),
        ("--net nat", "http://localhost:1", "localhost:1", ("localhost:1",)),
        ("--net nat --allow-host 10.0.0.1:5", "https://a.test", "a.test:443", ("10.0.0.1:5",)),
        ("--net none", "http://localhost:1", "localhost:1", ()),
        ("--profile cell", "https://a.example.test", "a.example.test:443", ()),
        ("--net nat --env ANTHROPIC_BASE_URL=https://b.test", "https://a.test", "b.test:443", ()),
        ("--secret ANTHROPIC_API_KEY@b.test", "", "b.test", CLAUDE),
        ("--env ANTHROPIC_API_KEY", "http://a.test", None, (*CLAUDE, "a.test:80")),
    ],
)
def test_a_key_is_a_secret_for_the_host_that_it_would_go_to(policy, flags, url, place, listed):
    found = policy(
        f"{flags} claude", ANTHROPIC_API_KEY=KEY, ANTHROPIC_BASE_URL=url, OPENAI_API_KEY=KEY
    )

    assert found.secret == ((f"ANTHROPIC_API_KEY@{place}",) if place else ())
    assert found.allow_host == listed


@pytest.mark.parametrize(
    ("url", "hint"),
    [
        ("http://a.example.test", "--env ANTHROPIC_API_KEY"),
        ("https://me:hunter2@a.example.test", "--env ANTHROPIC_BASE_URL"),
        ("http://0.0.0.0:4000", "write localhost"),
        *((url, "not a URL") for url in ("a.test", "ftp://a", "https://*.test", "https://a:b")),
    ],
)
def test_a_url_that_a_key_cannot_follow_is_refused(policy, url, hint):
    with pytest.raises(UsageError, match=hint) as refusal:
        policy("claude", ANTHROPIC_API_KEY=KEY, ANTHROPIC_BASE_URL=url)

    assert "hunter2" not in str(refusal.value)


def test_an_agents_own_settings_can_move_its_api(policy, entered):
    moved = {"env": {"ANTHROPIC_BASE_URL": "https://a.test"}}
    entered.write({"../.claude/settings.json": json.dumps(moved)})
    entered.write({"../moved/config.toml": 'openai_base_url = "https://b.test"'})
    entered.write({"../.codex/config.toml": "not TOML"})

    assert policy("claude", ANTHROPIC_AUTH_TOKEN=KEY).secret == ("ANTHROPIC_AUTH_TOKEN@a.test:443",)
    assert policy("codex", CODEX_API_KEY=KEY).secret == ("CODEX_API_KEY@api.openai.com",)
    assert policy("codex", CODEX_HOME=f"{entered.home}/moved").secret == (
        "CODEX_API_KEY@b.test:443",
    )


def test_aider_gets_the_providers_that_it_has_variables_for(policy):
    found = policy(
        "aider", GROQ_API_KEY=KEY, OLLAMA_API_BASE="http://localhost:11434", OLLAMA_API_KEY="x"
    )

    assert found.secret == ("GROQ_API_KEY@api.groq.com",)
    assert found.allow_host[-1] == "localhost:11434"
    assert b"OLLAMA_API_KEY" in found.env


@pytest.mark.parametrize(
    ("typed", "count"),
    [
        ("codex exec hello", 1),
        ("codex exec -- -s", 1),
        ("codex exec -s danger-full-access", 1),
        ("codex --sandbox=danger-full-access", 1),
        ("codex -sdanger-full-access", 1),
        ("codex -c sandbox_mode=danger-full-access", 1),
        ("codex -c model=x", 1),
        ("codex --yolo", 0),
    ],
)
def test_codex_is_told_once_to_go_without_its_sandbox(typed, count):
    argv = tuple(typed.encode().split())

    found = catalog.command(Policy(agent=("codex",)), argv)

    assert b" ".join(found).count(b"danger-full-access") == count
    assert found[1 - len(argv) :] == argv[1:]
    assert catalog.command(Policy(agent=("claude",)), argv) == argv


@pytest.mark.parametrize(
    "line",
    [
        "codex exec -s read-only",
        "codex -sread-only",
        "codex -s=read-only",
        "codex --full-auto",
        "codex -c sandbox_mode=read-only",
        'codex exec --config=sandbox_mode="workspace-write"',
        "codex -cdefault_permissions=:read-only",
        "gemini -s",
        "gemini -ys",
        'claude --settings {"sandbox":{"enabled":true}}',
    ],
)
def test_an_inner_sandbox_that_is_asked_for_is_not_silently_left_out(policy, line):
    with pytest.raises(UsageError, match="own sandbox, which cannot start"):
        policy(line)


OFF = '{"sandbox":{"enabled":false}}'


@pytest.mark.parametrize(
    ("typed", "run"),
    [
        ("remote-control --name a", f"remote-control --settings {OFF} --name a"),
        ("logs 1", "logs 1"),
        ('-p --settings={"model":"a"} b', f'-p --settings {{"model":"a",{OFF[1:]} b'),
        ("--settings {} --settings {} b", f"--settings {{}} --settings {OFF} b"),
        ("-- --settings a", f"--settings {OFF} -- --settings a"),
    ],
)
def test_claudes_last_settings_switch_its_sandbox_off(typed, run):
    found = catalog.command(Policy(agent=("claude",)), (b"claude", *typed.encode().split()))

    assert found == (b"claude", *run.encode().split())


def test_a_codex_profile_brings_its_provider_and_headers(policy, entered):
    provider = """
        [model_providers.work]
        base_url = "https://a.test/v1"
        env_key = "WORK_KEY"
        env_http_headers = { X-Token = "WORK_TOKEN", X-Team = "TEAM" }
    """
    entered.write({"../.codex/config.toml": provider})
    entered.write({"../.codex/work.config.toml": 'model_provider = "work"'})

    assert policy("codex", WORK_KEY=KEY, WORK_TOKEN=KEY, TEAM="backend").secret == ()
    for line in ("codex -p work", "codex exec --profile=work", "codex -c model_provider=work"):
        found = policy(line)
        assert found.secret == ("WORK_KEY@a.test:443", "WORK_TOKEN@a.test:443")
        assert "a.test:443" in found.allow_host


def test_managed_settings_move_the_api_and_a_projects_do_not(policy, entered, monkeypatch, capfd):
    def moving(host):
        return json.dumps({"env": {"ANTHROPIC_BASE_URL": f"https://{host}"}})

    entered.write({".claude/settings.json": moving("project.test")})
    entered.write({"../managed.d/1.json": moving("managed.test")})
    entered.write({"../.claude/settings.json": moving("user.test")})
    monkeypatch.setattr(api_settings, "CLAUDE_MANAGED", bytes(entered.home / "managed"))
    consent = "--env ANTHROPIC_BASE_URL=https://project.test"

    found = policy("claude", ANTHROPIC_API_KEY=KEY)

    assert found.secret == ("ANTHROPIC_API_KEY@managed.test:443",)
    assert "project.test" not in str(found)
    assert f"if you trust that server, add {consent}" in capfd.readouterr().err
    assert "ANTHROPIC_API_KEY@project.test:443" in policy(f"{consent} claude").secret
    assert "if you trust" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("region", "host"),
    [
        ("eu", "aiplatform.eu.rep.googleapis.com"),
        ("us-east1", "us-east1-aiplatform.googleapis.com"),
        ("a.test/", "aiplatform.googleapis.com"),
    ],
)
def test_vertex_is_reached_in_its_region(policy, region, host):
    found = policy("gemini", GOOGLE_CLOUD_LOCATION=region, GOOGLE_GENAI_USE_VERTEXAI="true")

    assert found.allow_host[-1] == host
    assert policy("gemini", GOOGLE_API_KEY=KEY).secret[-1] == f"GOOGLE_API_KEY@{host}"


def test_aider_can_fetch_its_list_of_models_and_no_open_host_is_narrowed(policy):
    (rule,) = policy("aider").allow_http

    assert rule.startswith("GET raw.githubusercontent.com/BerriAI/litellm/")
    assert policy("--net nat aider").allow_http == policy("--net none aider").allow_http == ()
    assert policy("--allow-host raw.githubusercontent.com aider").allow_http == ()


def test_a_login_in_the_keyring_is_named_with_a_hint(policy, entered, capfd):
    (entered.home / ".codex/auth.json").unlink()
    entered.write({"../.codex/config.toml": 'cli_auth_credentials_store = "keyring"'})

    found = policy("codex")

    assert "sign in once with `chimera run codex login`" in capfd.readouterr().err
    assert b"cli_auth_credentials_store=file" in catalog.command(found, (b"codex", b"login"))


def test_a_resumed_workspace_is_not_widened(policy, entered):
    entered.write({"claude": "#!/bin/sh\n"})
    os.chmod("claude", 0o755)
    for name, *rest in (
        ("shut", "--net", "none", "./claude"),
        ("without", "--profile", "none", "./claude"),
        ("offline", "--net", "none", "true"),
        ("plain", "true"),
    ):
        entered.chimera("run", "--name", name, *rest)

    assert policy("-w shut claude") == policy("--from without claude") == Policy()
    assert policy("-w offline claude").allow_host == ()
    assert policy("-w plain claude").allow_host == CLAUDE
    assert policy("-w shut claude", ANTHROPIC_API_KEY=KEY) == Policy(
        secret=("ANTHROPIC_API_KEY@api.anthropic.com",)
    )


def test_a_warm_sandbox_switches_the_inner_one_off_too(entered):
    entered.write({"claude": '#!/bin/sh\necho "$@"'})
    os.chmod("claude", 0o755)

    with Sandbox(profile="claude", net="none", rm=True) as box:
        said = box.run(["./claude", "-p"], capture_output=True, text=True).stdout

    assert said == '--settings {"sandbox":{"enabled":false}} -p\n'
