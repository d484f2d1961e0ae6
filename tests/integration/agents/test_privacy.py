"""What an agent is shown of the home directory, and the keys in its own files."""

import json

import pytest

from chimera.policy.agents import own_files
from support.isolated import PUBLIC
from support.name_server import NameServer
from support.web import Authority, Server

KEY = "dummy-Key-0123456789abcdefghij"
HOSTS = ["api.anthropic.com", "api.openai.com", "generativelanguage.googleapis.com"]
HOSTS += ["api.groq.com", "openrouter.ai", "chatgpt.com", "work.example.test"]
HOSTS += ["raw.githubusercontent.com"]


def found(scratch, agent, word):
    """The files of the guest's home that hold the word."""
    script = f"cd; grep -Rls {word} . || true"
    done = scratch.run(script, "--profile", agent, "--net", "none", "--rm")
    return {line.removeprefix("./") for line in done.stdout.splitlines()}


def files_of(scratch):
    """For each agent, its own, and those about other projects."""
    here, other = str(scratch.project), str(scratch.home / "other")
    name = own_files._claude_name(here).decode()
    return {
        "claude": (
            {
                **dict.fromkeys((".claude/CLAUDE.md", ".claude/skills/a/SKILL.md"), "OWN"),
                f".claude/projects/{name}/1.jsonl": "OWN",
                ".claude/file-history/1/a": "OWN",
                ".claude.json": json.dumps({"projects": {here: {"a": "OWN"}, other: {"a": "FAR"}}}),
            },
            {
                ".claude/projects/-other/2.jsonl": "FAR",
                ".claude/file-history/2/a": "FAR",
                **dict.fromkeys((".claude/history.jsonl", ".claude/shell-snapshots/1.sh"), "FAR"),
            },
        ),
        "codex": (
            {
                ".codex/AGENTS.md": "OWN",
                ".codex/sessions/2026/01/02/a.jsonl": json.dumps({"cwd": here, "a": "OWN"}),
            },
            {
                ".codex/sessions/2026/01/02/b.jsonl": json.dumps({"cwd": other, "a": "FAR"}),
                **dict.fromkeys((".codex/history.jsonl", ".codex/state_5.sqlite"), "FAR"),
            },
        ),
        "gemini": (
            {
                **dict.fromkeys((".gemini/GEMINI.md", ".gemini/tmp/a/chats/1.json"), "OWN"),
                ".env": "GEMINI_MODEL=OWN\nDATABASE=FAR\n",
            },
            {
                ".gemini/tmp/a/.project_root": here,
                ".gemini/tmp/b/.project_root": other,
                ".gemini/tmp/b/chats/1.json": "FAR",
            },
        ),
    }


@pytest.mark.parametrize("agent", ["claude", "codex", "gemini"])
def test_an_agent_sees_its_own_files_and_nothing_of_other_projects(each_engine, agent):
    files = files_of(each_engine)
    for own, others in files.values():
        each_engine.write({f"../{path}": content for path, content in (own | others).items()})

    assert found(each_engine, agent, "OWN") == files[agent][0].keys()
    assert found(each_engine, agent, "FAR") == set()


@pytest.fixture
def api(scratch, tmp_path):
    ca = Authority(tmp_path)
    scratch.env["SSL_CERT_FILE"] = str(ca.path)
    with (
        NameServer({name: [PUBLIC[0]] for name in HOSTS}),
        Server(PUBLIC[0], 443, tls=ca.context(*HOSTS)) as server,
    ):
        yield server


PROVIDER = """model_provider = "work"
[model_providers.work]
base_url = "https://work.example.test/v1"
"""
STORED = [
    ("claude", ".claude/settings.json", json.dumps({"env": {"ANTHROPIC_AUTH_TOKEN": KEY}}), 0),
    ("claude", ".claude.json", json.dumps({"primaryApiKey": KEY}), 0),
    ("claude", "ANTHROPIC_CUSTOM_HEADERS", f"X-Team: a\nAuthorization: Bearer {KEY}", 0),
    ("codex", ".codex/auth.json", json.dumps({"OPENAI_API_KEY": KEY}), 1),
    ("codex", ".codex/config.toml", f"{PROVIDER}experimental_bearer_token = '{KEY}'", 6),
    ("codex", ".codex/config.toml", f"{PROVIDER}http_headers = {{ x-api-key = '{KEY}' }}", 6),
    ("gemini", ".gemini/.env", f'\ufeffexport GEMINI_API_KEY="{KEY}" # mine\r\n', 2),
    ("aider", ".env", f"OPENAI_API_KEY={KEY}\r\n", 1),
    ("aider", ".aider.conf.yml", f"model: a\nanthropic-api-key: '{KEY}'\n", 0),
    ("aider", ".aider.conf.yml", f"api-key:\n# mine\n- groq={KEY}\nmodel: a\n", 3),
    ("aider", ".aider/oauth-keys.env", f'OPENROUTER_API_KEY="{KEY}"\n', 4),
    ("aider", "AIDER_API_KEY", f"gemini={KEY}", 2),
]


@pytest.mark.isolated
@pytest.mark.parametrize(("agent", "place", "content", "host"), STORED, ids=range(len(STORED)))
def test_a_stored_key_reaches_its_api_and_no_guest(scratch, api, agent, place, content, host):
    is_file = place.startswith(".")
    scratch.write({f"../{place}": content}) if is_file else scratch.env.update({place: content})
    script = f"""
        {"cat ~/" if is_file else "printenv "}{place} | tee ~/seen; echo
        key=$(grep -o 'chimera-[0-9a-f]*' ~/seen)
        curl -sS https://{HOSTS[host]} https://chatgpt.com -H "X-Key: $key"
    """
    before = scratch.snapshot()

    done = scratch.run(script, "--profile", agent, "--allow-host", "chatgpt.com")

    assert [each.headers["x-key"] == KEY for each in api.requests] == [True, False]
    assert KEY not in done.stdout
    scratch.call(["grep", "-rqaF", "-D", "skip", KEY, scratch.state], status=1)
    assert scratch.snapshot() == before


@pytest.mark.isolated
def test_geminis_key_goes_from_the_url_to_a_header(scratch, api):
    script = (
        f'curl -sS "https://{HOSTS[2]}/v1/models/a:generateContent?key=$GEMINI_API_KEY&alt=sse"'
    )

    done = scratch.run(script, "--profile", "aider", "--rm", env={"GEMINI_API_KEY": KEY})

    (seen,) = api.requests
    assert (seen.path.partition("?")[2], seen.headers["x-goog-api-key"]) == ("alt=sse", KEY)
    assert KEY not in done.stdout


@pytest.mark.isolated
def test_aider_reaches_its_list_of_models_and_no_other_file_there(scratch, api):
    path = "/BerriAI/litellm/main/model_prices_and_context_window.json"

    scratch.run(f"curl -sS https://{HOSTS[7]}{{{path},/other}}", "--profile", "aider", "--rm")

    assert [each.path for each in api.requests] == [path]
