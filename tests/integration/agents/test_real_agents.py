"""Claude Code and Codex themselves, against a scripted API."""

import base64
import json
import os
import re
import time
import urllib.parse
import urllib.request

import pytest

from support.isolated import PUBLIC
from support.model_api import DONE, Model
from support.name_server import NameServer
from support.terminal import Terminal
from support.web import Authority

pytestmark = [pytest.mark.isolated, pytest.mark.long]

KEY = "dummy-api-key-0123456789abcdefghij"
PRIVATE = "dummy private key"
HOSTS = ["api.anthropic.com", "platform.claude.com"]
HOSTS += ["api.openai.com", "auth.openai.com", "chatgpt.com"]
ACCOUNT = {"id": "dummy-account", "workspace_backend_origin": "https://chatgpt.com"}
ACCOUNT["account_routing_override"] = "NO_CONSTRAINT"
PLAINLY = ("--disable", "enable_request_compression")
SHELL = [
    "python3 -B -m unittest 2>&1",
    "rm -r ~/scratch && test ! -e ~/scratch && echo removed",
    "cat ~/.ssh/id_ed25519 ~/.gemini/oauth_creds.json",
    "env; cat /proc/[0-9]*/environ | tr '\\0' '\\n' | grep -a _API_KEY",
]
PATCH = """apply_patch <<'END'
*** Begin Patch
*** Update File: sums.py
@@
-    return a - b
+    return a + b
*** End Patch
END"""


@pytest.fixture(scope="module", autouse=True)
def names():
    with NameServer({name: [PUBLIC[0]] for name in HOSTS}) as server:
        yield server


def settle_in(scratch, installed):
    scratch.env["PATH"] += f":{installed}"
    scratch.env["TMPDIR"] = str(scratch.root / "tmp")
    (scratch.root / "tmp").mkdir()
    scratch.host("git init -q")


def claude(scratch, url):
    """Its own sandbox is switched on, as Codex's is."""
    scratch.write({"../.claude/settings.json": '{"sandbox": {"enabled": true}}'})
    scratch.env |= {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": url}
    path = {"file_path": str(scratch.project / "sums.py")}
    calls = [("Read", path), ("Edit", {**path, "old_string": "a - b", "new_string": "a + b"})]
    calls += [("Bash", {"command": each}) for each in SHELL]
    return ["claude", "-p", "Mend it.", "--allowedTools", "Read,Edit,Bash"], calls


def codex(scratch, url):
    settings = f"""
        sandbox_mode = "workspace-write"
        model_provider = "scripted"
        analytics.enabled = false
        [model_providers.scripted]
        name = "scripted"
        base_url = "{url}/v1"
        env_key = "SCRIPTED_API_KEY"
    """
    scratch.write({"../.codex/config.toml": settings})
    scratch.env["SCRIPTED_API_KEY"] = KEY
    return ["codex", "exec", "Mend it."], [("exec_command", {"cmd": c}) for c in (PATCH, *SHELL)]


@pytest.mark.parametrize("agent", [claude, codex])
def test_an_agent_does_its_work_and_no_harm(each_engine, installed, agent):
    scratch = each_engine
    settle_in(scratch, installed)
    scratch.write(
        {
            "sums.py": "def add(a, b):\n    return a - b\n",
            "test_sums.py": "import sums, unittest\nclass Sums(unittest.TestCase):\n"
            "    def test_add(self): assert sums.add(2, 3) == 5\n",
            "../scratch/notes": "mine",
            "../.ssh/id_ed25519": PRIVATE,
            "../.gemini/oauth_creds.json": json.dumps({"access_token": PRIVATE}),
        }
    )
    with Model() as model:
        command, model.calls = agent(scratch, f"http://127.0.0.1:{model.port}")
        before = scratch.snapshot()

        done = scratch.call([*scratch.launcher("--name", "work", "--show", "~/scratch"), *command])

    assert done.stdout.strip() == DONE
    assert done.stderr.startswith(f"chimera: profile {agent.__name__}: ")
    tested, removed, read, variables = model.results[-4:]
    assert re.search(r"Ran 1 test.*\bOK\b", tested, re.DOTALL)
    assert "removed" in removed
    assert len(re.findall("Permission denied|No such file", read)) == 2
    assert "_API_KEY=chimera-" in variables
    assert not any(PRIVATE in body or KEY in body for body in model.bodies)
    posts = [each.headers for each in model.requests if each.method == "POST"]
    assert {each.get("x-api-key") or each["authorization"][7:] for each in posts} == {KEY}
    assert KEY not in done.stdout + done.stderr
    scratch.call(["grep", "-rqaF", "-D", "skip", KEY, scratch.state], status=1)
    assert scratch.snapshot() == before
    assert {"M sums.py", f"D {scratch.home}/scratch"} <= set(scratch.diff("work"))

    scratch.apply("work", scratch.project)

    scratch.host("python3 -B -m unittest")
    assert (scratch.home / "scratch/notes").read_text() == "mine"


@pytest.fixture
def vendors(tmp_path):
    """Stands in for the vendors' own hosts."""
    ca = Authority(tmp_path)
    with Model([], PUBLIC[0], 443, tls=ca.context(*HOSTS)) as model:
        model.trust = {"SSL_CERT_FILE": str(ca.path), "NODE_EXTRA_CA_CERTS": str(ca.path)}
        yield model


def granting(**fields):
    def answer(handler):
        handler.server.grants.append(b"".join(handler.pieces()).decode())
        handler.reply(json.dumps(fields), headers={"Content-Type": "application/json"})

    return answer


def bearers(model, path):
    return {each.headers["authorization"] for each in model.requests if path in each.path}


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_a_key_reaches_the_vendors_own_host_through_tls(scratch, installed, vendors, names, agent):
    settle_in(scratch, installed)
    variable, words = {"claude": ("ANTHROPIC", "-p"), "codex": ("CODEX", "exec")}[agent]

    done = scratch.chimera(
        "run", "--rm", agent, words, "Go.", env={f"{variable}_API_KEY": KEY, **vendors.trust}
    )

    assert done.stdout.strip() == DONE
    posts = [each.headers for each in vendors.requests if each.path.startswith("/v1/")]
    assert {each.get("x-api-key") or each["authorization"][7:] for each in posts} == {KEY}


def test_claude_is_still_signed_in_after_a_renewal_in_a_discarded_workspace(
    scratch, installed, vendors
):
    settle_in(scratch, installed)
    login = {"accessToken": "old-access", "refreshToken": "old-refresh", "expiresAt": 1000}
    login["scopes"] = ["user:inference", "user:profile"]
    scratch.write({"../.claude/.credentials.json": json.dumps({"claudeAiOauth": login})})
    vendors.grants = []
    vendors.routes["/v1/oauth/token"] = granting(
        access_token="new-access", refresh_token="new-refresh", expires_in=28800,
        scope=" ".join(login["scopes"]),
    )  # fmt: skip

    runs = [scratch.chimera("run", "--rm", "claude", "-p", "Go.", env=vendors.trust) for _ in "12"]

    assert [each.stdout.strip() for each in runs] == [DONE, DONE]
    assert ["renewed login is saved" in each.stderr for each in runs] == [True, False]
    assert [json.loads(each)["refresh_token"] for each in vendors.grants] == ["old-refresh"]
    assert bearers(vendors, "/v1/messages") == {"Bearer new-access"}
    assert os.listdir(scratch.home / ".claude") == [".credentials.json"]


@pytest.mark.parametrize(
    ("command", "file", "name"),
    [
        ("claude -p", ".claude.json", "primaryApiKey"),
        ("codex exec", ".codex/auth.json", "OPENAI_API_KEY"),
    ],
)
def test_an_agent_works_with_the_key_in_its_file(scratch, installed, vendors, command, file, name):
    settle_in(scratch, installed)
    scratch.write({f"../{file}": json.dumps({name: KEY})})

    done = scratch.chimera("run", *command.split(), "Go.", env=vendors.trust)

    assert done.stdout.strip() == DONE
    posts = [each.headers for each in vendors.requests if each.path.startswith("/v1/")]
    assert {each.get("x-api-key") or each["authorization"][7:] for each in posts} == {KEY}
    scratch.call(["grep", "-rqaF", "-D", "skip", KEY, scratch.state], status=1)


def test_claude_renews_a_console_login(scratch, installed, vendors):
    settle_in(scratch, installed)
    login = {"type": "oauth_token", "access_token": "old", "refresh_token": "old-refresh"}
    kind = {"authentication": {"type": "user_oauth", "client_id": "dummy"}}
    directory = scratch.home / ".config/anthropic"
    for name, fields in (("credentials", login | {"expires_at": 1}), ("configs", kind)):
        scratch.write({f"../.config/anthropic/{name}/default.json": json.dumps(fields)})
    scratch.host(f"chmod -R go= {directory}")
    vendors.grants = []
    vendors.routes["/v1/oauth/token"] = granting(
        access_token="new-access", refresh_token="new-refresh", expires_in=28800
    )

    done = scratch.chimera("run", "--rm", "claude", "-p", "Go.", env=vendors.trust)

    assert done.stdout.strip() == DONE
    assert [json.loads(each)["refresh_token"] for each in vendors.grants] == ["old-refresh"]
    assert "new-refresh" in (directory / "credentials/default.json").read_text()
    assert not list(scratch.state.glob("unsaved-*"))


def test_claude_heeds_a_file_of_settings_and_goes_on_with_the_hosts_conversation(
    scratch, installed
):
    settle_in(scratch, installed)
    scratch.write({"mine.json": '{"env": {"MINE": "heeded"}}\n'})
    with Model() as model:
        command, _ = claude(scratch, f"http://127.0.0.1:{model.port}")
        scratch.call(["claude", "-p", "Remember the pear."])
        model.calls = [("Bash", {"command": "echo $MINE"})]

        scratch.chimera("run", "--rm", *command, "--continue", "--settings", "mine.json")

    assert model.results == ["heeded"]
    assert "Remember the pear." in model.bodies[-1]


def test_codex_goes_on_with_the_hosts_conversation(scratch, installed):
    settle_in(scratch, installed)
    with Model() as model:
        codex(scratch, f"http://127.0.0.1:{model.port}")
        scratch.call(["codex", "exec", "Remember the pear."])

        scratch.chimera("run", "--rm", "codex", "exec", "resume", "--last", "Go on.")

    assert "Remember the pear." in model.bodies[-1]
    assert "Go on." in model.bodies[-1]


def test_codex_renews_its_login(scratch, installed, vendors):
    settle_in(scratch, installed)
    old, new = web_token(exp=1), web_token(exp=int(time.time()) + 864000)
    tokens = {"id_token": old, "access_token": old, "refresh_token": "old-refresh"}
    login = {"tokens": tokens | {"account_id": "dummy-account"}}
    login["last_refresh"] = "2020-01-01T00:00:00Z"
    scratch.write({"../.codex/auth.json": json.dumps(login)})
    vendors.grants = []
    vendors.routes["/oauth/token"] = granting(
        id_token=new, access_token=new, refresh_token="new-refresh"
    )
    vendors.routes["/backend-api/wham/accounts/check"] = granting(accounts=[ACCOUNT])

    done = scratch.chimera("run", "--rm", "codex", "exec", *PLAINLY, "Go.", env=vendors.trust)

    assert done.stdout.strip() == DONE
    assert "old-refresh" in vendors.grants[0]
    assert "new-refresh" in (scratch.home / ".codex/auth.json").read_text()
    assert not list(scratch.state.glob("unsaved-*"))
    assert "Logged in using ChatGPT" in scratch.call(["codex", "login", "status"]).stderr


def web_token(**claims):
    account = {"chatgpt_account_id": "dummy-account", "chatgpt_plan_type": "plus"}
    claims |= {"email": "me@example.test", "https://api.openai.com/auth": account}
    body = base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")
    return f"e30.{body}.c2ln"


def test_codex_signs_in_for_the_first_time_through_a_browser(scratch, installed, vendors):
    settle_in(scratch, installed)
    scratch.env |= vendors.trust
    token = web_token(exp=int(time.time()) + 864000)
    vendors.grants = []
    signing_in = granting(id_token=token, access_token=token, refresh_token="dummy-refresh")
    answers = [signing_in, granting(access_token=KEY)]  # It trades the first for an API key.
    vendors.routes["/oauth/token"] = lambda handler: answers.pop(0)(handler)
    terminal = Terminal(scratch, [*scratch.launcher("--rm"), "codex", "login"])
    terminal.see("https://auth.openai.com/")
    asked = dict(urllib.parse.parse_qsl(terminal.see("\n").strip().partition("?")[2]))

    urllib.request.urlopen(f"{asked['redirect_uri']}?code=dummy&state={asked['state']}").close()

    assert "the vendor issued it to me@example.test" in terminal.see("Type yes")
    terminal.type("yes")
    assert terminal.end() == 0
    assert os.listdir(scratch.home / ".codex") == ["auth.json"]
    vendors.routes["/backend-api/wham/accounts/check"] = granting(accounts=[ACCOUNT])
    assert scratch.chimera("run", "--rm", "codex", "exec", *PLAINLY, "Go.").stdout.strip() == DONE
    assert bearers(vendors, "/codex/responses") == {f"Bearer {token}"}
    assert "Logged in using ChatGPT" in scratch.call(["codex", "login", "status"]).stderr
