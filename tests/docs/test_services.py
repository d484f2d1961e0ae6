"""The examples of the MCP server, the gateway and the cluster."""

import json
import os
import runpy
import signal
import sys
import tomllib
import urllib.request
from pathlib import Path

import pytest

from support.documents import ROOT

pytestmark = [pytest.mark.isolated, pytest.mark.slow]


@pytest.fixture
def agents(user):
    directory = Path(sys.prefix, "agents/bin")
    if not (directory / "codex").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run tools/agents.py first")
    user.world.env["PATH"] += f":{directory}"
    user.world.env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"


def test_adding_the_mcp_server(user, agents):
    user.read("mcp", "claude mcp add").each()
    assert "Connected" in user.world.host("claude mcp get sandbox").stdout
    codex = tomllib.loads((user.world.home / ".codex/config.toml").read_text())["mcp_servers"]
    assert codex == json.loads(user.read("mcp", "mcpServers").whole())["mcpServers"]
    user.read("mcp", "workspace review").parse("test_workspaces.py runs this command")


def test_the_gateway(user):
    shown = user.read("gateway", '{"stdout"').whole()
    command = "echo compiling; sleep 1; echo error: no such module >&2; exit 2"
    stream = json.dumps({"command": command, "stream": True})
    script = user.read("gateway", "CHIMERA_TOKEN").whole()
    done = user.world.host(
        f"trap 'kill $!; wait' EXIT\n{script}\necho; api sandboxes/box/exec '{stream}'"
    )
    assert '"stdout":"hello\\n"' in done.stdout
    assert user.file("greeting") == "hello\n"
    assert sorted(done.stdout.splitlines()[-3:]) == sorted(shown.splitlines())


def test_the_review_page(user):
    made = user.workspace("touch new")
    user.placeholders = {"[ID]": made, "[--port N]": "--port 8701"}
    user.world.env["BROWSER"] = "true"
    server = user.read("gateway", "--web").start()
    assert "the token is" in server.stderr.readline()
    assert f":8701/#workspace={made}" in server.stderr.readline()
    with urllib.request.urlopen("http://127.0.0.1:8701") as page:
        assert b"Chimera" in page.read()
    server.terminate()
    server.wait()


@pytest.fixture
def ray(user, tmp_path_factory):
    running = runpy.run_path(ROOT / "tools/raycluster.py")["running"]
    handler = signal.getsignal(signal.SIGTERM)
    with running(tmp_path_factory.mktemp("ray"), [{"num_cpus": 2, "memory": 4 << 30}]) as nodes:
        user.world.env |= nodes.variables
        yield
    signal.signal(signal.SIGTERM, handler)


# Ray leaves its log files open.
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::FutureWarning:ray")
def test_the_cluster(user, ray):
    (user.world.root / "bucket").mkdir()
    user.placeholders |= {"s3://bucket": f"file://{user.world.root}/bucket", "1000": 2}
    user.placeholders["examples"] = ROOT / "examples"
    rules = "deps:\n\t@touch deps.done\nformat:\n\t@touch formatted\ntest:\n\t@"
    rules += 'if [ "$(SEED)" ]; then [ $(SEED) = 0 ]; else grep -q two answer; fi'
    user.world.write({"Makefile": rules, "answer": "none\n"})
    remote = user.read("cluster", "RemoteSandbox").whole()
    done = user.read("cluster", "cluster.map").python(f"print(len(failure.diff()))\n{remote}")
    made = f"A {user.world.project}/deps.done"
    assert {f"0 0 {made}", f"1 2 {made}", "1"} <= set(done.stdout.splitlines())
    assert user.has("formatted")

    for name in ("one", "two", "three"):
        patch = f"--- a/answer\n+++ b/answer\n@@ -1 +1 @@\n-none\n+{name}\n"
        user.world.write({f"{name}.patch": patch})
    assert "two.patch: passes" in user.read("cluster", "best_patch.py").next().stdout
    assert user.file("answer") == "two\n"
