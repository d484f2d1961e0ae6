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
from support.scratch import ENGINES


def test_a_kept_run_ends_with_a_summary_and_a_line_that_resumes_it(scratch):
    scratch.write({"gone": "", "file": "old"})
    done = scratch.chimera("run", "sh", "-c", "rm -f gone; echo 'a b' >> file; touch new; cat file")
    summary, kept, line = done.stderr.splitlines()
    assert summary.startswith("chimera: 1 added, 1 modified, 1 deleted")
    assert kept == "chimera: workspace kept; continue with:"
    assert re.match(r"  chimera run -w [0-9a-f]{8} sh -c ", line)
    assert (done.stdout, scratch.host(line).stdout) == ("olda b\n", "olda b\na b\n")


def test_a_run_that_is_discarded_says_nothing(scratch):
    assert scratch.run("touch new", "--rm").stderr == ""


def test_help_and_version(scratch):
    assert scratch.chimera("--version").stdout == f"chimera {chimera.__version__}\n"
    assert "chimera run" in scratch.chimera("--help").stdout
    assert all(option.flag in scratch.chimera("run", "-h").stdout for option in OPTIONS)


@pytest.mark.parametrize(
    ("variable", "below"), [("CHIMERA_HOME", "."), ("XDG_STATE_HOME", "chimera")]
)
def test_where_the_state_lives(scratch, variable, below):
    workspace = scratch.run("touch new", env={variable: f"{scratch.root}/a/b"}).id
    directory = scratch.root / "a/b" / below
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert (directory / "workspaces" / workspace).is_dir()
    assert scratch.workspaces() == []


def test_list(scratch):
    assert scratch.chimera("workspace", "list").stdout.split() == ["ID", "AGE", "SIZE", "COMMAND"]
    first = scratch.run("head -c 2048 /dev/zero > new", "--name", "job").id
    running = scratch.start().id
    _, row, busy = scratch.chimera("workspace", "list").stdout.splitlines()
    assert re.match(rf"{first} +\d+[sm] +2.0K +bash -ec 'head .*job", row)
    assert re.match(rf"{running} .*in use", busy)
    rows = json.loads(scratch.chimera("workspace", "list", "--json").stdout)
    assert [(row["id"], row["name"], row["in_use"]) for row in rows] == [
        (first, "job", False),
        (running, None, True),
    ]


def test_rm_takes_all_of_a_workspace_and_follows_no_link(scratch):
    scratch.write({"folder/file": "host"})
    before = scratch.snapshot()
    scratch.run("ln -s $PWD/folder link; mkdir -p a/b; chmod 0 a/b a", "--name", "job")
    other, spared = scratch.run("true").id, scratch.run("true").id
    assert "nobody" in scratch.chimera("workspace", "rm", "job", "nobody", other, status=1).stderr
    assert (scratch.workspaces(), scratch.snapshot()) == ([spared], before)
    scratch.run("true", "--name", "job")


def test_a_bare_prune_takes_only_what_is_empty_or_applied(scratch):
    empty, applied, partly, pending = (
        scratch.run(script).id for script in ("true", "touch a", "touch b c", "touch d")
    )
    running = scratch.start().id
    scratch.apply(applied)
    scratch.apply(partly, "b")
    dry = scratch.chimera("workspace", "prune", "--dry-run").stdout
    assert len(scratch.workspaces()) == 5
    assert scratch.chimera("workspace", "prune").stdout == dry
    assert set(dry.split()) == {empty, applied}
    assert set(scratch.workspaces()) == {partly, pending, running}
    scratch.chimera("workspace", "prune", "--older-than", "1d")
    assert len(scratch.workspaces()) == 3
    scratch.chimera("workspace", "prune", "--all")
    assert scratch.workspaces() == [running]


def doctor(scratch, **options):
    findings = json.loads(scratch.chimera("doctor", "--json", **options).stdout)
    return {each["name"]: (each["verdict"], each["detail"]) for each in reversed(findings)}


@pytest.mark.core
def test_doctor_says_what_a_run_will_get(scratch):
    scratch.write({"../.netrc": "dummy"})
    found = doctor(scratch, env={"MY_TOKEN": "dummy"})
    assert [found[name][0] for name in ("state", "namespaces", "seccomp", "run")] == ["ok"] * 4
    assert any(engine in found["run"][1] for engine in ENGINES)
    assert f"{scratch.home}/.netrc" in found["hidden"][1]
    assert found["withheld"][1] == "MY_TOKEN"
    assert scratch.workspaces() == []


def test_doctor_names_what_is_missing(scratch):
    found = doctor(scratch, env={"CHIMERA_HOME": "/proc/state"}, status=1)
    assert (found["state"][0], found["run"][0]) == ("no", "no")
    hosts.without_namespaces(scratch)
    hosts.with_outer_listener(scratch)
    found = doctor(scratch, status=None)
    assert (found["namespaces"][0], found["seccomp"][0]) == ("no", "partly")
    assert "unshare" in found["namespaces"][1]
    assert scratch.run("true", status=None).returncode == (0 if found["run"][0] == "ok" else 125)


HEAVY = """
    asyncio ctypes dataclasses hashlib logging pathlib subprocess tempfile
""".split()


@pytest.mark.parametrize("flags", ["--rm", ""])
def test_run_imports_nothing_heavy(scratch, flags):
    # Timers load more when a command takes a while, which on a busy machine any command may.
    program = f"""\
import sys
sys.path[:0] = {[chimera.__path__[0] + "/..", *sys.path]}
from chimera.linux.loop import Loop
Loop.after = lambda *_: None
from chimera import cli
assert cli.execute({shlex.split(f"run {flags} true")}) == 0
print(*sys.modules)
"""
    loaded = scratch.call([sys.executable, "-S", "-c", program]).stdout.split()
    assert "chimera.isolation.seccomp" in loaded
    assert set(HEAVY) & set(loaded) == set()
