"""What `run` says, and `workspace list`, `rm`, `prune` and `doctor`."""

import json
import re
import shlex
import stat
import sys

import pytest

import chimera
from chimera.policy.options import OPTIONS
from support import hosts
from support.world import ENGINES


def test_a_kept_run_ends_with_a_summary_and_a_line_that_resumes_it(world):
    world.write({"gone": "", "file": "old"})
    done = world.chimera("run", "sh", "-c", "rm -f gone; echo 'a b' >> file; touch new; cat file")
    summary, kept, line = done.stderr.splitlines()
    assert summary.startswith("chimera: 1 added, 1 modified, 1 deleted")
    assert kept == "chimera: workspace kept; continue with:"
    assert re.match(r"  chimera run -w [0-9a-f]{8} sh -c ", line)
    assert (done.stdout, world.host(line).stdout) == ("olda b\n", "olda b\na b\n")


def test_a_run_that_is_discarded_says_nothing(world):
    assert world.run("touch new", "--rm").stderr == ""


def test_help_and_version(world):
    assert world.chimera("--version").stdout == f"chimera {chimera.__version__}\n"
    assert "chimera run" in world.chimera("--help").stdout
    assert all(option.flag in world.chimera("run", "-h").stdout for option in OPTIONS)


@pytest.mark.parametrize(
    ("variable", "below"), [("CHIMERA_HOME", "."), ("XDG_STATE_HOME", "chimera")]
)
def test_where_the_state_lives(world, variable, below):
    workspace = world.run("touch new", env={variable: f"{world.root}/a/b"}).id
    folder = world.root / "a/b" / below
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert (folder / "workspaces" / workspace).is_dir()
    assert world.workspaces() == []


def test_list(world):
    assert world.chimera("workspace", "list").stdout.split() == ["ID", "AGE", "SIZE", "COMMAND"]
    first = world.run("head -c 2048 /dev/zero > new", "--name", "job").id
    running = world.start().id
    _, row, busy = world.chimera("workspace", "list").stdout.splitlines()
    assert re.match(rf"{first} +\d+[sm] +2.0K +bash -ec 'head .*job", row)
    assert re.match(rf"{running} .*in use", busy)
    rows = json.loads(world.chimera("workspace", "list", "--json").stdout)
    assert [(row["id"], row["name"], row["in_use"]) for row in rows] == [
        (first, "job", False),
        (running, None, True),
    ]


def test_rm_takes_all_of_a_workspace_and_follows_no_link(world):
    world.write({"folder/file": "host"})
    before = world.snapshot()
    world.run("ln -s $PWD/folder link; mkdir -p a/b; chmod 0 a/b a", "--name", "job")
    other, spared = world.run("true").id, world.run("true").id
    assert "nobody" in world.chimera("workspace", "rm", "job", "nobody", other, status=1).stderr
    assert (world.workspaces(), world.snapshot()) == ([spared], before)
    world.run("true", "--name", "job")


def test_a_bare_prune_takes_only_what_is_empty_or_applied(world):
    empty, applied, partly, pending = (
        world.run(script).id for script in ("true", "touch a", "touch b c", "touch d")
    )
    running = world.start().id
    world.apply(applied)
    world.apply(partly, "b")
    dry = world.chimera("workspace", "prune", "--dry-run").stdout
    assert len(world.workspaces()) == 5
    assert world.chimera("workspace", "prune").stdout == dry
    assert set(dry.split()) == {empty, applied}
    assert set(world.workspaces()) == {partly, pending, running}
    world.chimera("workspace", "prune", "--older-than", "1d")
    assert len(world.workspaces()) == 3
    world.chimera("workspace", "prune", "--all")
    assert world.workspaces() == [running]


def doctor(world, **options):
    findings = json.loads(world.chimera("doctor", "--json", **options).stdout)
    return {each["name"]: (each["verdict"], each["detail"]) for each in reversed(findings)}


@pytest.mark.core
def test_doctor_says_what_a_run_will_get(world):
    world.write({"../.netrc": "dummy"})
    found = doctor(world, env={"MY_TOKEN": "dummy"})
    assert [found[name][0] for name in ("state", "namespaces", "seccomp", "run")] == ["ok"] * 4
    assert any(engine in found["run"][1] for engine in ENGINES)
    assert f"{world.home}/.netrc" in found["hidden"][1]
    assert found["withheld"][1] == "MY_TOKEN"
    assert world.workspaces() == []


def test_doctor_names_what_is_missing(world):
    found = doctor(world, env={"CHIMERA_HOME": "/proc/state"}, status=1)
    assert (found["state"][0], found["run"][0]) == ("no", "no")
    hosts.without_namespaces(world)
    hosts.with_outer_listener(world)
    found = doctor(world, status=None)
    assert (found["namespaces"][0], found["seccomp"][0]) == ("no", "partly")
    assert "unshare" in found["namespaces"][1]
    assert world.run("true", status=None).returncode == (0 if found["run"][0] == "ok" else 125)


HEAVY = """
    argparse asyncio collections contextlib ctypes dataclasses enum functools hashlib json logging
    pathlib re shutil signal socket subprocess tempfile threading typing
""".split()


@pytest.mark.parametrize("flags", ["--rm", ""])
def test_run_imports_nothing_heavy(world, flags):
    # Timers load more when a command takes a while, which on a busy machine any command may.
    program = f"""\
import sys
sys.path[:0] = {[chimera.__path__[0] + "/..", *sys.path]}
from chimera.supervisor.loop import Loop
Loop.after = lambda *_: None
from chimera.cli import run
assert run.main({shlex.split(flags + " true")}) == 0
print(*sys.modules)
"""
    loaded = world.call([sys.executable, "-S", "-c", program]).stdout.split()
    assert "chimera.walls.seccomp" in loaded
    assert set(HEAVY) & set(loaded) == set()
