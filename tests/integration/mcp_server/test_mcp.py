"""`chimera mcp`, with the SDK's own client. Its import is slow, so each server is used well."""

import asyncio
import base64
import json
import os
import sys
from contextlib import asynccontextmanager

import pytest

from support import canaries
from support.scratch import CHIMERA, eventually


class Agent:
    def __init__(self, session):
        self.session = session

    async def use(self, tool, **given):
        result = await self.session.call_tool(tool, given)
        assert not result.is_error, result.content
        return result.structured_content

    async def refusal(self, tool, **given):
        result = await self.session.call_tool(tool, given)
        assert result.is_error, result.content
        return result.content[0].text

    async def said(self, command, **more):
        done = await self.use("run", command=command, **more)
        assert done["status"] == 0, done
        return done["stdout"]


@asynccontextmanager
async def connected(scratch, *flags):
    import mcp

    env = {**scratch.env, "DUMMY_TOKEN": "dummy"}
    server = mcp.StdioServerParameters(
        command=CHIMERA, args=["mcp", *flags], env=env, cwd=scratch.project
    )
    with open(scratch.root / "log", "w") as log:
        async with mcp.stdio_client(server, log) as ends, mcp.ClientSession(*ends) as session:
            await session.initialize()
            yield Agent(session)


async def offers_only_these(agent):
    tools = (await agent.session.list_tools()).tools
    assert {tool.name: sorted(tool.input_schema["properties"]) for tool in tools} == {
        "run": ["command", "cwd", "stdin", "timeout"],
        "read_file": ["limit", "offset", "path"],
        "write_file": ["content", "encoding", "path"],
        "list_folder": ["path"],
        "diff": ["patch", "paths"],
        "checkpoint": [],
        "rollback": ["checkpoint"],
    }
    (listing,) = (tool for tool in tools if tool.name == "list_folder")
    assert "file, folder, link or other" in json.dumps(listing.output_schema)
    assert "Unknown tool" in await agent.refusal("apply")
    assert "no argument workdir" in await agent.refusal("run", command="true", workdir="src")


async def runs_commands(agent, scratch):
    done = await agent.use("run", command="cat; printf '\\377' >&2; exit 3", stdin='{"a": 1}')
    assert done == {
        "status": 3,
        "timed_out": False,
        "stdout": '{"a": 1}',
        "stderr": "\ufffd",
        "notes": [],
    }
    assert await agent.said("pwd; cat", cwd="src") == f"{scratch.project}/src\n"
    flood = await agent.said("echo first; head -c 50000000 /dev/zero | tr '\\0' x; echo last")
    assert (flood[:6], flood[-5:], len(flood) < 33_000) == ("first\n", "last\n", True)
    assert "[49,967,243 bytes left out]" in flood
    late = await agent.use("run", command="echo early; sleep 600", timeout=2)
    assert (late["timed_out"], late["status"], late["stdout"]) == (True, 143, "early\n")
    assert "missing" in await agent.refusal("run", command="true", cwd="missing")
    assert "NUL" in await agent.refusal("run", command="a\0")
    assert "write_file" in await agent.refusal("run", command="x" * 200_000)
    assert "timeout" in await agent.refusal("run", command="true", timeout=-1)
    answers = await asyncio.gather(*(agent.said(f"echo {n}") for n in range(40)))
    assert answers == [f"{n}\n" for n in range(40)]

    mark = canaries.marker()
    call = asyncio.create_task(agent.said(f"sleep {mark}"))
    await asyncio.to_thread(eventually, lambda: canaries.sleepers(mark))
    call.cancel()
    await asyncio.to_thread(eventually, lambda: not canaries.sleepers(mark))


async def reads_and_writes(agent):
    await agent.use("write_file", path="/tmp/made/text", content="aaaé")
    first = await agent.use("read_file", path="/tmp/made/text", limit=4)
    rest = await agent.use("read_file", path="/tmp/made/text", offset=first["next_offset"])
    assert (first["content"], rest["content"], rest["next_offset"]) == ("aaa", "é", None)
    raw = base64.b64encode(bytes(range(256))).decode()
    await agent.use("write_file", path="/tmp/made/raw", content=raw, encoding="base64")
    read = await agent.use("read_file", path="/tmp/made/raw")
    assert (read["content"], read["encoding"]) == (raw, "base64")
    assert "base64" in await agent.refusal("write_file", path="a", content="!", encoding="base64")
    await agent.said("touch /tmp/made/$'\\377'")
    listed = (await agent.use("list_folder", path="/tmp/made"))["entries"]
    assert [entry["name"] for entry in listed] == ["raw", "text", "\\xff"]
    assert "\\xff" in (await agent.use("diff", paths=["/tmp/made"]))["changes"][-1]["path"]
    await agent.use("write_file", path="~/made", content="home")
    assert (await agent.use("diff", paths=["~/made"]))["total"] == 1
    assert await agent.said("cat made; rm -r made /tmp/made", cwd="~") == "home"


async def keeps_to_the_policy(agent, scratch):
    await agent.said("ln -s ~/.aws/credentials key; test -z $DUMMY_TOKEN")
    for path in ("key", "hidden", str(scratch.state / "workspaces")):
        assert "cannot read" in await agent.refusal("read_file", path=path)
    assert "cannot write" in await agent.refusal("write_file", path="fixed", content="")
    assert (await agent.use("run", command="rm key; chimera workspace apply job"))["status"] != 0
    await agent.said("rm private")
    scratch.chimera("policy", "deny", "job", "--path", "src")
    await agent.use("checkpoint")
    assert "cannot read" in await agent.refusal("read_file", path="src/code")
    assert "src/code" not in json.dumps(await agent.use("diff", patch=True))
    scratch.chimera("policy", "reset", "job")


@pytest.mark.slow
def test_an_agents_whole_day(scratch):
    scratch.write({"src/code": "old\n", "../.aws/credentials": "dummy"})
    scratch.write(dict.fromkeys(("hidden", "fixed", "private"), "dummy"))
    before = scratch.snapshot(times=False)

    async def converse():
        async with connected(
            scratch, "--name", "job", "--hide", "hidden", "--ro", "fixed"
        ) as agent:
            await offers_only_these(agent)
            await runs_commands(agent, scratch)
            await reads_and_writes(agent)
            # The checkpoint waits for the call that was sent before it.
            _, taken = await asyncio.gather(
                agent.said("sleep 0.3; echo new > src/code"), agent.use("checkpoint")
            )
            assert "restarted" in taken["notes"][0]
            await keeps_to_the_policy(agent, scratch)

            await agent.said("seq 99999 > big; mkdir node_modules; touch node_modules/{1..600}")
            many = await agent.use("diff", patch=True)
            assert (many["total"], len(many["changes"]), len(many["notes"])) == (604, 500, 2)
            assert (many["changes"][2]["path"][-4:], len(many["patch"])) == ("code", 64 << 10)
            assert "no checkpoint 9" in await agent.refusal("rollback", checkpoint=9)
            await agent.use("rollback", checkpoint=taken["checkpoint"])
            one = await agent.use("diff", patch=True)
            assert one["changes"] == [
                {"kind": "M", "path": f"{scratch.project}/src/code", "risk": None}
            ]
            assert one["patch"].endswith("+++ b/src/code\n@@ -1 +1 @@\n-old\n+new\n")
            assert {**scratch.snapshot(times=False), "log": 0} == {**before, "log": 0}

            scratch.apply("job")
            assert (
                await agent.said("cat src/code") == scratch.host("cat src/code").stdout == "new\n"
            )
            scratch.chimera("stop", "job")
            assert "has ended" in await agent.refusal("run", command="true")

    asyncio.run(converse())
    (workspace,), log = scratch.workspaces(), (scratch.root / "log").read_text()
    assert log.endswith(f"`chimera workspace diff {workspace}`\n")
    assert "Traceback" not in log


@pytest.mark.slow
def test_a_signal_ends_it_cleanly_and_stdout_has_only_the_protocol(scratch):
    server, mark = scratch.spawn([CHIMERA, "mcp", "--rm"]), canaries.marker()
    client = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    call = {"name": "run", "arguments": {"command": f"echo noise; sleep {mark}"}}

    def send(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

    print("not JSON", file=server.stdin)
    send(id=1, method="initialize", params=hello)
    while (reply := json.loads(server.stdout.readline())).get("id") != 1:
        assert "error" in reply
    assert str(scratch.project) in reply["result"]["instructions"]
    send(method="notifications/initialized")
    send(id=2, method="tools/call", params=call)
    eventually(lambda: canaries.sleepers(mark))
    server.terminate()
    assert (server.wait(), server.stdout.read()) == (0, "")
    assert (canaries.sleepers(mark), scratch.workspaces()) == ([], [])
    assert "Traceback" not in server.stderr.read()


@pytest.mark.slow
def test_an_unused_workspace_is_not_kept(scratch):
    assert (scratch.chimera("mcp").stdout, scratch.workspaces()) == ("", [])


def test_bad_options_and_a_missing_extra(scratch):
    assert "takes no command" in scratch.chimera("mcp", "node", status=2).stderr
    assert "--net takes" in scratch.chimera("mcp", "--net", "some", status=2).stderr
    without = "import sys; sys.modules['mcp'] = None; from chimera import cli; cli.main()"
    said = scratch.call([sys.executable, "-c", without, "mcp"], status=1).stderr
    assert "pip install" in said and "[mcp]" in said
    assert os.listdir(scratch.state) == []
