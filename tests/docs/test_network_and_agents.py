"""The examples of network.md and agents.md, against local servers that stand in for the hosts."""

import json
import os
import sys
import time
import tomllib
import urllib.request
from base64 import b64encode
from pathlib import Path

import pytest

from support.isolated import PUBLIC
from support.name_server import NameServer
from support.terminal import Terminal
from support.web import Authority, Server

pytestmark = pytest.mark.isolated

HOSTS = [
    "pypi.org",
    "files.pythonhosted.org",
    "github.com",
    "api.github.com",
    "registry.npmjs.org",
    "example.com",
    "example.org",
    "api.anthropic.com",
    "api.openai.com",
]
TOKEN = "dummy-Zq83hT0vLm52XwRb7NcY"
REACH = "for host in {}; do curl -so /dev/null https://$host && echo $host; done; true"


@pytest.fixture(scope="module")
def internet(tmp_path_factory):
    ca = Authority(tmp_path_factory.mktemp("ca"))
    with (
        NameServer({host: [PUBLIC[0]] for host in HOSTS}),
        Server(PUBLIC[0], 443, tls=ca.context(*HOSTS)) as server,
    ):
        yield ca, server


@pytest.fixture(autouse=True)
def web(internet, user):
    ca, server = internet
    for name in ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"):
        user.scratch.env[name] = str(ca.path)
    server.requests.clear()
    return server


def reaching(user, *names):
    """Programs that print which of these hosts they can reach."""
    hosts = "pypi.org github.com registry.npmjs.org api.anthropic.com api.openai.com example.org"
    for name in names:
        user.tool(name, REACH.format(hosts))


def reached(reading):
    return [done.stdout.split() for done in reading.each()]


def test_hosts_and_ports(user):
    lines = user.read("network", "pip install flask")
    user.tool("npm", "exec python -um http.server 3000")
    server = lines.start()
    assert "Serving" in server.stdout.readline()
    with urllib.request.urlopen("http://127.0.0.1:3000") as page:
        assert b".tools" in page.read()
    assert (
        server.stderr.readline().strip() == user.read("network", "published port").whole().strip()
    )
    server.terminate()
    server.wait()

    user.tool("pytest", "curl -s localhost:5432/db; curl -so /dev/null https://example.org")
    user.tool("./deploy", "curl -s localhost:5432/deploy")
    with Server(port=5432):
        assert json.loads(lines.next().stdout)["path"] == "/db"
        assert json.loads(lines.next().stdout)["path"] == "/deploy"

    user.tool("pip", REACH.format("pypi.org files.pythonhosted.org example.org"))
    done = lines.next()
    assert done.stdout.split() == ["pypi.org", "files.pythonhosted.org"]
    assert user.read("network", "denied a connection").whole() in done.stderr

    user.tool("./agent", "curl -s https://example.org/asked")
    terminal = Terminal(user.scratch, ["/bin/bash", "-c", lines.take()])
    terminal.see("example.org")
    # An answer counts only after a pause.
    while terminal.child.isalive():
        time.sleep(0.7)
        terminal.child.send("a")
    terminal.see("/asked")


def test_live_rules(user):
    served = user.sandbox("--allow-host", "example.com")
    lines = user.read("network", "policy allow")
    for expected in ("pypi.org\n", "", ""):
        lines.next()
        assert user.scratch.exec(served, REACH.format("pypi.org")).stdout == expected


@pytest.mark.slow
def test_http_rules(user, web):
    def judge(handler):
        asked = json.loads(b"".join(handler.pieces()))["messages"][-1]["content"]
        verdict = "deny" if "DELETE" in asked else "allow"
        answer = json.dumps({"verdict": verdict, "reason": "so it is"})
        handler.reply(json.dumps({"choices": [{"message": {"content": answer}}]}))

    user.tool(
        "./agent",
        """ask() { curl -so /dev/null -w '%{http_code} ' -H "X-Token: $GITHUB_TOKEN" "$@" || :; }
        ask https://api.github.com/repos/me/a; ask -X DELETE https://api.github.com/repos/me/a
        ask https://example.com; echo $GITHUB_TOKEN >&2""",
    )
    with Server(port=8080, default=judge):
        runs = user.read("network", "--deny-http").each(env={"GITHUB_TOKEN": TOKEN})
    assert [done.stdout for done in runs] == [
        *("200 403 000 ", "200 403 200 ", "200 200 200 ", "200 403 200 ", "000 000 200 ")
    ]
    assert TOKEN not in runs[2].stderr
    sent = {seen.headers["host"] for seen in web.requests if seen.headers.get("x-token") == TOKEN}
    assert sent == {"api.github.com"}
    (entry,) = json.loads(user.file("traffic.har"))["log"]["entries"]
    assert entry["request"]["url"] == "https://example.com/"


def test_what_a_denied_request_gets(user):
    done = user.scratch.run(
        "curl -sd x https://example.com/v2/a", "--allow-http", "GET example.com"
    )
    assert done.stdout.split() == user.read("network", "blocked POST").whole().split()


def test_a_secret_in_a_clone(user, web):
    login = "Basic " + b64encode(f"me:{TOKEN}".encode()).decode()

    def references(handler):
        if handler.headers["authorization"] != login:
            return handler.reply(status=401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        kind = {"Content-Type": "application/x-git-upload-pack-advertisement"}
        return handler.reply("001e# service=git-upload-pack\n00000000", headers=kind)

    web.routes["/me/private/info/refs"] = references
    user.read("network", "git clone").next(env={"TOKEN": TOKEN})
    (made,) = user.scratch.workspaces()
    config = user.scratch.run("cat private/.git/config", "-w", made, env={"TOKEN": TOKEN}).stdout
    assert "@github.com/me/private" in config
    assert TOKEN not in config


@pytest.mark.slow
def test_agents_and_package_hosts(user):
    """tests/integration/agents runs the real ones."""
    reaching(user, "claude", "codex", "gemini", "pip", "npm")
    claude, codex, gemini = reached(user.read("agents", "chimera run claude"))
    assert claude == ["pypi.org", "registry.npmjs.org", "api.anthropic.com"]
    assert codex == ["pypi.org", "github.com", "registry.npmjs.org", "api.openai.com"]
    assert "example.org" in gemini
    assert reached(user.read("network", "--profile npm")) == [
        ["pypi.org", "github.com"],
        ["registry.npmjs.org"],
    ]
    user.read("agents", "claude.toml").save()
    own = user.scratch.chimera("run", "claude").stdout.split()
    assert own == ["pypi.org", "github.com", "registry.npmjs.org", "api.anthropic.com"]


@pytest.fixture
def agents(user):
    directory = Path(sys.prefix, "agents/bin")
    if not (directory / "codex").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run tools/agents.py first")
    user.scratch.env["PATH"] += f":{directory}"
    user.scratch.env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"


@pytest.mark.slow
def test_adding_the_mcp_server(user, agents):
    user.read("agents", "claude mcp add").each()
    assert "Connected" in user.scratch.host("claude mcp get sandbox").stdout
    codex = tomllib.loads((user.scratch.home / ".codex/config.toml").read_text())["mcp_servers"]
    assert codex == json.loads(user.read("agents", "mcpServers").whole())["mcpServers"]
