"""What survives a power cut. `make test-power` runs one test, kills the VM, and runs the other.

Every case also writes something that nothing syncs. That must be lost, which shows both that the
cut loses data and that Chimera did not sync the whole disk.
"""

import json
import sys
from pathlib import Path

import pytest

from support.scratch import IN_PROCESS, RESTRICTED, ScratchHost, eventually, python

ENGINES = ["kernel", RESTRICTED, "translate"] if IN_PROCESS else ["kernel"]
CASES = [
    *((case, engine) for case in ("fsync", "ended") for engine in ENGINES),
    *((case, "kernel") for case in ("warm-fsync", "warm-ended", "large", "volatile", "unflushed")),
]
SYNCING = """
    import mmap, os, sys
    folder = os.open(".", os.O_RDONLY)
    def write(name, flags=0):
        fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_APPEND | flags)
        os.write(fd, b"new")
        return fd
    write("unsynced")
    os.fsync(write("fsync"))
    os.fdatasync(write("edited"))
    write("o_sync", os.O_SYNC)
    mmap.mmap(write("msync"), 3).flush()
    os.fsync(write("draft"))
    os.rename("draft", "renamed")
    os.fsync(folder)
"""
SYNCED = {"fsync": "new", "edited": "oldnew", "o_sync": "new", "msync": "new", "renamed": "new"}
WORK = "mkdir -p a/b; printf new > a/b/made; printf new >> edited; rm removed; ln -s a link"
WORKED = {"a/b/made": "new", "edited": "oldnew"}
WITHOUT_FLUSH = (
    "import sys; from chimera import cli; from chimera.workspace import durability; "
    "durability.flush = lambda workspace, _: durability.sync_manifest(workspace); "
    "sys.exit(cli.main())"
)


def disk_of(case, engine):
    return sorted(Path("/disks").iterdir())[CASES.index((case, engine))]


def crash(process):
    """So that the run has no end, as when the power goes."""
    process.kill()
    process.wait()


@pytest.mark.parametrize(("case", "engine"), CASES)
def test_before_the_cut(case, engine):
    scratch = ScratchHost(disk_of(case, engine) / "fs", engine)
    scratch.write({"edited": "old", "removed": "old"})
    scratch.host("sync -f .")
    (scratch.root / "unrelated").write_text("new")
    with scratch.cleanup:
        if case in ("fsync", "volatile"):
            guest = scratch.start("--rm" if case == "volatile" else "--name=job")
            guest.ask(python(SYNCING))
            crash(guest.process)
        elif case == "warm-fsync":
            sandbox = scratch.serve("--name=job")
            scratch.exec(sandbox, python(SYNCING))
            crash(sandbox)
        elif case == "warm-ended":
            sandbox = scratch.serve("--name=job")
            scratch.exec(sandbox, WORK)
            scratch.chimera("stop", "job")
        elif case == "unflushed":
            scratch.call(
                [sys.executable, "-c", WITHOUT_FLUSH, "run", "--name=job", "sh", "-c", WORK]
            )
        elif case == "large":
            scratch.run(f"{WORK}; mkdir many; seq 2100 | split -l1 -a4 - many/", "--name=job")
            eventually(lambda: scratch.call(["pgrep", "-f", "syncfs"], status=None).returncode)
        else:
            scratch.run(WORK, "--name=job")


def content(path):
    return path.read_text() if path.exists() else ""


@pytest.mark.parametrize(("case", "engine"), CASES)
def test_after_the_cut(case, engine, tmp_path):
    root = disk_of(case, engine) / "fs"
    scratch = ScratchHost(tmp_path, engine)
    scratch.env["HOME"] = str(root / "home")
    trees = list(root.glob("home/.local/state/chimera/workspaces/*/tree"))
    project = Path(f"{trees[0] if trees else tmp_path}{root}/home/project")
    assert content(root / "unrelated") == ("new" if case == "large" else "")
    if case == "volatile":
        assert content(project / "fsync") == ""
        return
    (listed,) = json.loads(scratch.chimera("workspace", "list", "--json").stdout)
    assert listed["name"] == "job"
    diff = scratch.chimera("workspace", "diff", "job")
    if case.endswith("fsync"):
        assert {name: content(project / name) for name in SYNCED} == SYNCED
        assert content(project / "unsynced") == ""
        assert "/project/renamed" in diff.stdout
        assert "the machine went down" in diff.stderr
    elif case == "unflushed":
        assert content(project / "a/b/made") == ""
        assert "the machine went down" in diff.stderr
    else:
        assert {name: content(project / name) for name in WORKED} == WORKED
        assert "the machine went down" not in diff.stderr
        if case == "large":
            assert sum(int(path.read_text()) for path in project.glob("many/*")) == sum(range(2101))
            return
        scratch.apply("job")
        host = root / "home/project"
        assert sorted(path.name for path in host.iterdir()) == ["a", "edited", "link"]
        assert {name: content(host / name) for name in WORKED} == WORKED
