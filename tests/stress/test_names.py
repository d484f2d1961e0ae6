"""Names that are not UTF-8, in the project's own path and the state directory's too."""

import asyncio
import json
import os
import urllib.parse

import pexpect
import pytest

from integration.mcp_server.test_mcp import connected
from stress.shared import whole_life, workspace
from support.gateway import Gateway
from support.scratch import CHIMERA

pytestmark = pytest.mark.slow

ODD = os.fsdecode(b"caf\xe9\xff")
SHOWN = r"caf\xe9\xff"


def move_to_odd_places(scratch):
    scratch.project = scratch.project.rename(scratch.home / ODD)
    scratch.state = scratch.root / f"state-{ODD}"
    scratch.env["CHIMERA_HOME"] = str(scratch.state)


def test_a_whole_life(each_engine):
    scratch = each_engine
    move_to_odd_places(scratch)
    scratch.write({f"{name}{ODD}": "host\n" for name in ("edit", "gone", f"folder{ODD}/")})
    script = f"""
        echo guest >> edit{ODD}; rm gone{ODD}; mv folder{ODD} moved{ODD}; ln -s {ODD} link{ODD}
        setfattr -n user.{ODD} -v {ODD} edit{ODD}
    """
    look = "(find . -printf '%p %l\\n'; grep -ra . .; getfattr -d edit*) | LC_ALL=C sort"
    changes = whole_life(scratch, script, look)
    assert [line.replace(SHOWN, "?").replace(f"{scratch.home}/?/", "") for line in changes] == [
        *("M edit?", "D folder?", "D gone?", "A link?", "A moved?", "A moved?/?")
    ]


def test_listings(scratch):
    """JSON gives the bytes back, and all else spells them out, even in an ASCII locale."""
    move_to_odd_places(scratch)
    scratch.env |= {"LC_ALL": "POSIX", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    sandbox = scratch.serve("--hide", f"secret{ODD}")
    scratch.exec(sandbox, f"echo {ODD} > é{ODD}")
    for line, spelled in (
        ("workspace diff ID", f"{scratch.project}/é{ODD}"),
        ("events ID", f"é{ODD}"),
        ("policy show ID", f"secret{ODD}"),
        ("workspace list", ODD),
    ):
        words = line.replace("ID", sandbox.id).split()
        assert scratch.chimera(*words).stdout.encode()  # which fails on a stray byte
        listed = [json.loads(part) for part in _documents(scratch.chimera(*words, "--json").stdout)]
        assert spelled in json.dumps(listed, ensure_ascii=False), line
    assert SHOWN in workspace(scratch, "diff", sandbox.id, "--stat")
    scratch.apply(sandbox.id, f"é{ODD}")
    assert os.listdir(scratch.project) == [f"é{ODD}"]


def _documents(output):
    return output.splitlines() if output.startswith('{"') else [output]


def test_review(scratch):
    move_to_odd_places(scratch)
    job = scratch.run(f"echo {ODD} > {ODD}").id
    options = {"cwd": scratch.project, "env": scratch.env, "dimensions": (24, 200), "timeout": 120}
    with pexpect.spawn(CHIMERA, ["workspace", "review", job], encoding="utf-8", **options) as it:
        it.expect_exact(SHOWN)
        it.send("\r")
        it.expect_exact("[y/N]")
        it.send("y")
        it.expect_exact("applied")
    assert (scratch.project / ODD).read_bytes() == os.fsencode(ODD + "\n")


def test_the_gateway(scratch):
    move_to_odd_places(scratch)
    gateway = Gateway(scratch, "--unix", scratch.root / "socket")
    box, query = gateway.create(), f"?path={urllib.parse.quote(os.fsencode(ODD))}"
    box.call("PUT", f"/files{query}", content=b"work", status=204)
    assert box.call("GET", f"/files{query}") == b"work"
    assert box.diff() == [f"A {ODD}"]
    assert rb"caf\351\377" in box.call("GET", f"/patch{query}")
    assert SHOWN in box.call("GET", f"/files{query}x", status=404)["error"]
    assert gateway.call("GET", "/api/workspaces")[0]["id"] == box.call("GET")["id"] == box.id
    box.call("POST", "/apply", {"paths": [ODD]})
    assert (scratch.project / ODD).read_text() == "work"


def test_mcp(scratch):
    move_to_odd_places(scratch)

    async def day():
        async with connected(scratch) as agent:
            await agent.said(r"echo work > $'caf\xe9\xff'")
            assert [each["name"] for each in (await agent.use("list_folder"))["entries"]] == [SHOWN]
            found = await agent.use("diff", patch=True)
            assert found["changes"][0]["path"] == f"{scratch.home}/{SHOWN}/{SHOWN}"
            assert "+work" in found["patch"]
            assert "missing" in await agent.refusal("read_file", path="missing")
            assert "missing" in await agent.refusal("run", command="true", cwd="missing")

    asyncio.run(asyncio.wait_for(day(), 120))
