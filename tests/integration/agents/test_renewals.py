"""A renewal reaches the host from the vendor's answer, whatever the guest sends or writes."""

import json
import shlex
import threading
import time
from urllib.parse import parse_qsl

import pytest

from support.denials import events
from support.isolated import PUBLIC
from support.name_server import NameServer
from support.scratch import eventually
from support.terminal import Terminal
from support.web import Authority, Server

pytestmark = pytest.mark.isolated

LOGIN = ".claude/.credentials.json"
URL = "https://platform.claude.com/v1/oauth/token"
HOSTS = ["platform.claude.com", "api.anthropic.com", "auth.openai.com", "oauth2.googleapis.com"]
HOSTS += ["mcp.example.test"]
CLAUDE = ("--profile", "claude", "--rm")


class Vendor(Server):
    """A token is ACCOUNT-KIND-NUMBER, and a refresh token works once."""

    def __init__(self, ca):
        self.asked, self.spent, self.may_answer = [], set(), threading.Event()
        self.may_answer.set()
        super().__init__(PUBLIC[0], 443, tls=ca.context(*HOSTS), default=self.grant)

    def grant(self, handler):
        body = b"".join(handler.pieces()).decode()
        # As some servers do, it takes the first of two values, and heeds the query.
        pairs = json.loads(body, object_pairs_hook=list) if body[:1] == "{" else parse_qsl(body)
        asked = dict(reversed([*parse_qsl(handler.path.partition("?")[2]), *pairs]))
        self.asked.append(asked)
        token = asked.get("refresh_token")
        if asked["grant_type"] == "authorization_code":
            token = f"{asked['code']}-refresh-0"
        if token in self.spent or str(token).count("-") != 2:
            return handler.reply('{"error": "invalid_grant"}', 400)
        self.spent.add(token)
        account, _, number = token.split("-")
        answer = {f"{x}_token": f"{account}-{x}-{int(number) + 1}" for x in ("access", "refresh")}
        answer |= {"expires_in": 3600, "account": {"email_address": f"{account}@example.test"}}
        self.may_answer.wait(60)
        return handler.reply(json.dumps(answer | {"scope": asked.get("scope", "read write")}))


@pytest.fixture(scope="module", autouse=True)
def names():
    with NameServer({name: [PUBLIC[0]] for name in HOSTS}) as server:
        yield server


@pytest.fixture
def vendor(tmp_path):
    ca = Authority(tmp_path)
    with Vendor(ca) as server:
        server.trust = {"SSL_CERT_FILE": str(ca.path)}
        yield server
        server.may_answer.set()


def login(number=0, account="mine"):
    tokens = {f"{kind}Token": f"{account}-{kind}-{number}" for kind in ("access", "refresh")}
    own = {"expiresAt": 1000, "scopes": ["read", "write"], "accountUuid": account}
    return {"claudeAiOauth": tokens | own}


def signed_in(scratch, vendor, fields=None, name=LOGIN):
    scratch.env |= vendor.trust
    scratch.write({f"../{name}": json.dumps(fields or login())})
    return scratch


def saved(scratch):
    return json.loads((scratch.home / LOGIN).read_text())["claudeAiOauth"]


def held(name=LOGIN):
    """The refresh token in the guest's file."""
    return f"""$(grep -oiP '"refresh_?token": *"\\K[^"]*' ~/{name} | head -1)"""


def renewing(url=URL, name=LOGIN, more=""):
    return f"curl -sS {url} -d grant_type=refresh_token -d refresh_token={held(name)} {more}; echo"


def test_renewals_are_saved_though_the_guest_writes_nothing(each_engine, vendor):
    scratch = signed_in(each_engine, vendor)

    done = scratch.run(f"{renewing()}; {renewing()}", "--profile", "claude", "--name", "it")

    answers = [json.loads(line)["access_token"] for line in done.stdout.splitlines()]
    assert answers == ["mine-access-1", "mine-access-2"]
    now = saved(scratch)
    assert now == login(2)["claudeAiOauth"] | {"expiresAt": now["expiresAt"]}
    assert 3000 < now["expiresAt"] / 1000 - time.time() <= 3600
    assert f"claude's renewed login is saved in {scratch.home}/{LOGIN}" in done.stderr
    assert len(events(scratch, "it", "login")) == 2
    scratch.call(["grep", "-rqa", "-D", "skip", "mine-refresh", scratch.state], status=1)


def test_the_guest_never_holds_the_refresh_token(each_engine, vendor):
    script = f"cat ~/{LOGIN}; {renewing()}; sleep 1.1; cat ~/{LOGIN}; rm ~/{LOGIN}; cat ~/{LOGIN}"

    done = signed_in(each_engine, vendor).run(script, *CLAUDE, status=1)

    assert "mine-access-1" in done.stdout
    assert "mine-refresh" not in done.stdout


def test_what_the_guest_writes_beside_a_renewal_is_not_saved(scratch, vendor):
    forge = f"sed -i 's/mine/theirs/g; s/theirs-refresh/mine-refresh/' ~/{LOGIN}"

    signed_in(scratch, vendor).run(f"{renewing()}; {forge}", *CLAUDE)

    assert saved(scratch) | {"expiresAt": 1000} == login(1)["claudeAiOauth"]
    assert not list(scratch.state.glob("unsaved-*"))


@pytest.mark.parametrize(
    "request_",
    [
        f"{URL} -d refresh_token=theirs-refresh-0 -d grant_type=refresh_token -d refresh_token=$T",
        f"{URL}?refresh_token=theirs-refresh-0 -d grant_type=refresh_token -d refresh_token=$T",
        f"{URL} -d grant_type=authorization_code -d code=theirs -d refresh_token=$T",
        f"{URL} -d grant_type=refresh_token -d refresh_token=$T -d scope=read -d expires_in=1",
        URL + """ --json '{"refresh_token": "theirs-refresh-0", "refresh_token": "'$T'"}'""",
    ],
    ids=["twice", "query", "code", "narrower", "json"],
)
def test_a_request_cannot_select_another_account_or_narrow_the_grant(scratch, vendor, request_):
    signed_in(scratch, vendor).run(f"T={held()}; curl -sS {request_} -H 'Cookie: theirs'", *CLAUDE)

    assert saved(scratch) | {"expiresAt": 1000} == login(1)["claudeAiOauth"]
    assert vendor.asked[0].keys() <= {"grant_type", "refresh_token", "scope"}
    assert "cookie" not in vendor.requests[0].headers


def test_the_renewal_of_another_login_is_not_saved(scratch, vendor):
    before = signed_in(scratch, vendor).snapshot()

    done = scratch.run(f"curl {URL} -d 'grant_type=x&refresh_token=theirs-refresh-0'", *CLAUDE)

    assert json.loads(done.stdout)["refresh_token"] == "theirs-refresh-1"
    assert scratch.snapshot() == before


def test_a_guest_that_ends_before_the_answer_does_not_lose_it(scratch, vendor):
    vendor.may_answer.clear()
    guest = signed_in(scratch, vendor).start(*CLAUDE)
    guest.ask(f"for _ in 1 2 3; do {{ {renewing()}; }} >/dev/null 2>&1 & done; sleep 0.5")
    eventually(lambda: vendor.asked)
    threading.Timer(3, vendor.may_answer.set).start()

    guest.finish()

    assert saved(scratch)["refreshToken"] == f"mine-refresh-{len(vendor.asked)}"


def test_a_guest_cannot_revoke_the_login(scratch, vendor):
    script = f"curl -sS {URL}/revoke {URL}/%72evoke/ -d token=mine-access-0"

    done = signed_in(scratch, vendor).run(script, *CLAUDE)

    assert done.stdout.count("sign out on the host") == 2
    assert not vendor.requests


def test_a_guest_gets_what_the_host_renewed_meanwhile(scratch, vendor):
    guest = signed_in(scratch, vendor).start(*CLAUDE)
    guest.ask(f"cp ~/{LOGIN} ~/first")
    newer = login(5)
    newer["claudeAiOauth"]["expiresAt"] = (time.time() + 3600) * 1000
    signed_in(scratch, vendor, newer)

    answers = [json.loads(guest.ask(renewing(name="first")))["access_token"] for _ in "12"]

    assert answers == ["mine-access-5", "mine-access-6"]
    assert [each["refresh_token"] for each in vendor.asked] == ["mine-refresh-5"]


def test_a_change_of_account_during_a_renewal_wins(scratch, vendor):
    vendor.may_answer.clear()
    guest = signed_in(scratch, vendor).start(*CLAUDE)
    guest.tell(renewing())
    eventually(lambda: vendor.asked)
    signed_in(scratch, vendor, login(account="other"))
    vendor.may_answer.set()

    assert "it has changed on the host meanwhile" in guest.finish()
    assert saved(scratch) == login(account="other")["claudeAiOauth"]
    assert "mine-refresh-1" in next(scratch.state.glob("unsaved-*")).read_text()


def test_renewals_that_the_host_cannot_take_are_kept_aside(scratch, vendor):
    signed_in(scratch, vendor).host("chmod 500 ~/.claude")

    done = scratch.run(f"{renewing()}; {renewing()}", *CLAUDE)

    (aside,) = scratch.state.glob("unsaved-claude-*")
    assert f"renewed login is kept in {aside}" in done.stderr
    assert json.loads(aside.read_text())["claudeAiOauth"]["refreshToken"] == "mine-refresh-2"


def test_a_hidden_login_is_not_renewed(scratch, vendor):
    token = signed_in(scratch, vendor).run(f"echo {held()}", *CLAUDE).stdout.strip()
    before = scratch.snapshot()

    scratch.run(
        f"curl {URL} -d 'grant_type=x&refresh_token={token}'", *CLAUDE, "--hide", "~/.claude"
    )

    assert scratch.snapshot() == before


def snake(number):
    return {f"{kind}_token": f"mine-{kind}-{number}" for kind in ("access", "refresh")}


def camel(number):
    return {f"{kind}Token": f"mine-{kind}-{number}" for kind in ("access", "refresh")}


MCP = "https://mcp.example.test"
OTHERS = {
    ".config/anthropic/credentials/work.json": (
        "claude",
        "https://api.anthropic.com/v1/oauth/token",
        snake,
    ),
    ".codex/auth.json": (
        "codex",
        "https://auth.openai.com/oauth/token",
        lambda n: {"tokens": {**snake(n), "account_id": "mine"}},
    ),
    ".gemini/oauth_creds.json": ("gemini", "https://oauth2.googleapis.com/token", snake),
    LOGIN: (
        "claude",
        f"{MCP}/oauth/token",
        lambda n: {"mcpOAuth": {"a|1": {"serverUrl": f"{MCP}/mcp", **camel(n)}}},
    ),
    ".codex/.credentials.json": (
        "codex",
        f"{MCP}/token",
        lambda n: {"a|1": {"server_url": f"{MCP}/mcp", **snake(n)}},
    ),
    ".gemini/mcp-oauth-tokens.json": (
        "gemini",
        f"{MCP}/grant",
        lambda n: [{"serverName": "a", "token": camel(n), "tokenUrl": f"{MCP}/grant"}],
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_each_kind_of_login_is_renewed(scratch, vendor, name):
    agent, url, content = OTHERS[name]
    signed_in(scratch, vendor, content(0), name)

    scratch.run(renewing(url, name), "--profile", agent, "--allow-host", "mcp.example.test", "--rm")

    def without_times(fields):
        return {k: v for k, v in fields.items() if not k.startswith(("expir", "last_"))}

    assert json.loads((scratch.home / name).read_text(), object_hook=without_times) == content(1)


def test_a_server_is_not_asked_to_renew_the_vendors_login(scratch, vendor):
    both = login() | {"mcpOAuth": {"a": {"serverUrl": MCP, "refreshToken": "a-refresh-0"}}}
    before = signed_in(scratch, vendor, both).snapshot()

    scratch.run(renewing(f"{MCP}/token"), *CLAUDE, "--allow-host", "mcp.example.test")

    assert scratch.snapshot() == before


@pytest.mark.parametrize(
    ("access", "whose"),
    [
        ("new-access-1", "the vendor issued it to new@example.test"),
        ("theirs-access-1", "Chimera cannot tell whose it is"),
    ],
)
def test_the_user_is_told_whose_sign_in_it_is(scratch, vendor, access, whose):
    new = login(1, "new")
    new["claudeAiOauth"]["accessToken"] = access
    script = f"curl -s {URL} -d 'grant_type=authorization_code&code=new'; "
    script += f"echo {shlex.quote(json.dumps(new))} > ~/{LOGIN}"

    terminal = Terminal(
        signed_in(scratch, vendor), [*scratch.launcher(*CLAUDE), "sh", "-ec", script]
    )
    assert f"claude has a new sign-in; {whose}" in terminal.see("Type yes")
    terminal.type("yes")

    assert terminal.end() == 0
    assert saved(scratch) == new["claudeAiOauth"]
