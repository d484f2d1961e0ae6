"""An apply or an undo beside a host that keeps working."""

import mmap
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import pytest

from chimera import ChimeraError, ConflictError, Workspace
from chimera.linux import calls
from chimera.linux.dirfd import DirCache
from chimera.workspace import writers
from chimera.workspace.apply import relocation
from chimera.workspace.tree import renames
from integration.workspace.test_crash import _stop_halfway
from support.scratch import CHIMERA
from support.workspaces import LINES, path_of, picture, read, refused, undo

EDITED = LINES.replace("line 1", "guest")
APPENDER = """
import itertools, os, sys
print(flush=True)
for count in itertools.count():
    if os.path.exists("../stop") or count == 100_000:
        break
    for name in sys.argv[1:]:
        with open(name, "a") as file:
            file.write(f"host {count}\\n")
print(count)
"""


def _edit(scratch, *names):
    scratch.write(dict.fromkeys(names, LINES))
    return Workspace.open(scratch.run(f"sed -i '1s/.*/guest/' {' '.join(names)}").id)


def _before_rename(monkeypatch, name, action):
    """Runs `action` once, just before `name` is first swapped."""
    rename, actions = calls.renameat2, [action]

    def hooked(*arguments):
        if name.encode() in arguments and actions:
            actions.pop()()
        rename(*arguments)

    monkeypatch.setattr(calls, "renameat2", hooked)


def _replace(scratch, name):
    """As an editor saves, which no lease holds up."""
    scratch.host(f"echo mine > {name}.new; mv {name}.new {name}")


def _litter(scratch):
    return list(scratch.home.rglob(".chimera-*"))


@contextmanager
def _mapped(path):
    """With no descriptor left, which `mmap.mmap` would keep."""
    with open(path, "r+b") as file:
        before = set(os.listdir("/proc/self/fd"))
        mapping = mmap.mmap(file.fileno(), 0)
        with open(os.devnull) as null:
            for fd in set(os.listdir("/proc/self/fd")) | before:
                link = f"/proc/self/fd/{fd}"
                if int(fd) != file.fileno() and os.path.realpath(link) == str(path):
                    os.dup2(null.fileno(), int(fd))
    with mapping:
        yield


@pytest.mark.parametrize("has_leases", [True, False])
def test_writers_are_found_and_readers_are_not(tmp_path, monkeypatch, has_leases):
    def unsupported(*_):
        raise OSError(22, "no leases here")

    if not has_leases:
        monkeypatch.setattr(writers, "take_lease", unsupported)
    names = ["idle", "read", "written", "mapped", "db", "db-wal", "db-journal", "missing"]
    for name in names[:4]:
        (tmp_path / name).write_text("x")
    with (
        open(tmp_path / "read"),
        open(tmp_path / "written", "a"),
        _mapped(tmp_path / "mapped"),
        closing(sqlite3.connect(tmp_path / "db")) as database,
        DirCache(b"/") as host,
    ):
        database.execute("create table t(a)")
        found = writers.Writers(host)
        busy = [name for name in names if found.reason(bytes(tmp_path / name))]

    assert busy == ["written", "mapped", "db", "db-wal", "db-journal"]


def test_a_file_opened_after_the_plan_stops_the_apply(unsynced, monkeypatch):
    workspace, files = _edit(unsynced, "a", "b"), []
    before = picture(unsynced.project)
    _before_rename(monkeypatch, "a", lambda: files.append((unsynced.project / "b").open("a")))

    with pytest.raises(ConflictError, match=r"b was open for writing.*nothing was applied"):
        workspace.apply()

    assert picture(unsynced.project) == before
    with files[0] as file:
        file.write("host\n")
    assert read(unsynced, "b") == LINES + "host\n"


def test_a_program_that_opens_the_file_at_the_swap_writes_to_the_one_that_stays(
    unsynced, monkeypatch
):
    workspace, writer = _edit(unsynced, "a"), []

    def start_writer():
        writer.append(subprocess.Popen(["sh", "-c", "echo host >> a"], cwd=unsynced.project))
        with DirCache(b"/") as host:
            while writer[0].poll() is None:
                if writers.Writers(host).has_writer(bytes(unsynced.project / "a")):
                    break

    _before_rename(monkeypatch, "a", start_writer)
    with pytest.raises(ConflictError, match="nothing was applied"):
        workspace.apply()

    assert writer[0].wait() == 0
    assert read(unsynced, "a") == LINES + "host\n"
    assert not _litter(unsynced)


def test_lines_appended_to_an_applied_file_go_back_with_the_old_version(unsynced, monkeypatch):
    workspace = _edit(unsynced, "a", "b")
    _before_rename(
        monkeypatch, "b", lambda: (unsynced.host("echo host >> a"), _replace(unsynced, "b"))
    )

    with pytest.raises(ConflictError, match=r"b changed.*nothing was applied"):
        workspace.apply()

    assert [read(unsynced, name) for name in "ab"] == [LINES + "host\n", "mine\n"]
    assert not _litter(unsynced)
    assert not (path_of(unsynced, workspace.id) / "rescued").exists()


def test_an_applied_file_that_the_host_rewrote_is_named_when_the_rest_goes_back(
    unsynced, monkeypatch
):
    workspace = _edit(unsynced, "a", "b")
    _before_rename(
        monkeypatch, "b", lambda: (unsynced.host("sed -i 2d a"), _replace(unsynced, "b"))
    )

    with pytest.raises(ChimeraError, match=r"taken back, except that .*/a has changed") as caught:
        workspace.apply()

    (rescued,) = (path_of(unsynced, workspace.id) / "rescued").iterdir()
    assert rescued.read_text() == LINES
    assert str(rescued) in str(caught.value)
    assert not isinstance(caught.value, ConflictError)
    assert read(unsynced, "a") == EDITED.replace("line 2\n", "")


@pytest.mark.parametrize("command", ["apply", "undo"])
def test_no_line_of_a_busy_appender_is_lost(unsynced, command):
    names = [f"f{number}" for number in range(20)]
    workspace = _edit(unsynced, *names)
    if command == "undo":
        workspace.apply()
    rename, appender = calls.renameat2, []

    def start_then_rename(*arguments):
        if not appender:
            arguments_ = [sys.executable, "-c", APPENDER, *names]
            appender.append(
                subprocess.Popen(arguments_, cwd=unsynced.project, stdout=subprocess.PIPE)
            )
            appender[0].stdout.readline()
        rename(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "renameat2", start_then_rename)
        try:
            getattr(workspace, command)()
            is_applied = command == "apply"
        except ConflictError:
            is_applied = command == "undo"
        finally:
            (unsynced.project.parent / "stop").touch()
            count = int(appender[0].communicate()[0])

    appended = sorted(f"host {number}" for number in range(count))
    for name in names:
        lines = read(unsynced, name).splitlines()
        assert lines[:9] == (EDITED if is_applied else LINES).splitlines()
        assert sorted(lines[9:]) == appended
    assert not _litter(unsynced)


@pytest.mark.parametrize("held", [0, relocation.MAX_HELD])
@pytest.mark.parametrize("moment", ["staged", "swapping", "swapped"])
def test_a_directory_that_the_host_moves_keeps_no_spare_names(unsynced, monkeypatch, moment, held):
    unsynced.write({"d/a": "old\n", "d/b": "old\n", "z/c": "old\n", "far/away/x": ""})
    workspace = Workspace.open(unsynced.run("echo new | tee d/a d/added d/b z/c").id)
    monkeypatch.setattr(relocation, "MAX_HELD", held)
    moves = ["mv d far/away/e; mkdir d"]
    if moment == "staged":
        monkeypatch.setattr(calls, "syncfs", lambda _: moves and unsynced.host(moves.pop()))
    elif moment == "swapping":
        _before_rename(monkeypatch, "c", lambda: (unsynced.host(*moves), _replace(unsynced, "z/c")))
    else:
        _before_rename(monkeypatch, "c", lambda: unsynced.host(*moves))

    if moment == "swapped":
        workspace.apply()
    else:
        with pytest.raises(ConflictError, match="nothing was applied"):
            workspace.apply()

    expected = "new\n" * 3 if moment == "swapped" else "old\n" * 2
    assert unsynced.host("cat far/away/e/*").stdout == expected
    assert not _litter(unsynced)


def test_undo_after_a_crash_says_which_old_versions_are_gone(unsynced):
    workspace = _stop_halfway(unsynced)
    unsynced.host("rm .chimera-*")

    words = undo(unsynced, workspace.id, status=1).stderr

    assert "/a stays applied, as its old version is gone" in words
    assert "/b " not in words
    assert unsynced.host("cat a b").stdout == "new\nold\n"
    assert unsynced.diff(workspace.id) == ["M a", "M b"]


def test_undo_refuses_a_file_that_is_open_for_writing(unsynced):
    workspace = _edit(unsynced, "a")
    workspace.apply()
    with open(unsynced.project / "a", "a"):
        assert "open for writing" in refused(unsynced, workspace.id, command="undo")


def test_two_applies_take_turns_and_merge(unsynced, monkeypatch):
    first = _edit(unsynced, "a")
    second = unsynced.run("echo second >> a").id
    exchange, started = renames.exchange, []

    def start_second(*arguments):
        started.append(
            subprocess.Popen(
                [CHIMERA, "workspace", "apply", second],
                env=unsynced.env,
                cwd=unsynced.project,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        assert "waiting for another apply" in started[0].stderr.readline()
        exchange(*arguments)

    monkeypatch.setattr(renames, "exchange", start_second)
    first.apply()

    started[0].communicate()
    assert started[0].returncode == 0
    assert read(unsynced, "a") == EDITED + "second\n"


def test_threads_take_turns_too(unsynced):
    unsynced.write({"a": LINES})
    workspaces = [Workspace.open(unsynced.run(f"sed -i {n}s/^/x/ a").id) for n in (1, 5, 9)]
    threads = [threading.Thread(target=workspace.apply) for workspace in workspaces]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert read(unsynced, "a").count("x") == 3


MAKEFILE = """
built stamp: src
\tcp src built; touch stamp
for-host: src
\tcp src for-host
stale: src
\tcp src stale
"""


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_rebuilds_only_what_was_built_from_an_old_version(each_engine):
    scratch = each_engine
    scratch.write({"Makefile": MAKEFILE, "src": "old\n"})
    scratch.host("make built")
    before = picture(scratch.project)
    workspace = scratch.run("make stale; sleep .02; echo new > src; sleep .02; make built").id
    scratch.host("make for-host")

    scratch.apply(workspace)

    asked = "for f in built stamp for-host stale; do make -q $f && echo $f; done; true"
    assert scratch.host(asked).stdout.split() == ["built", "stamp"]
    undo(scratch, workspace)
    scratch.host("rm for-host")
    assert picture(scratch.project) == before


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("kind", ["ignored", "binary"])
def test_an_output_that_lacks_a_later_edit_of_the_hosts_is_rebuilt(scratch, kind):
    recipe = "cat $^ > $@" if kind == "ignored" else "cat $^ | gzip > $@"
    scratch.write({"Makefile": f"out: a b\n\t{recipe}\n", "a": "a\n", "b": "b\n"})
    if kind == "ignored":
        scratch.host("echo out > .gitignore; git init -q")
    workspace = scratch.run("echo guest > a; make").id
    scratch.write({"b": "host\n"})

    scratch.apply(workspace)

    assert scratch.host("make -s; zcat -f out").stdout == "guest\nhost\n"


def test_force_replaces_a_file_that_is_open_and_says_so(unsynced):
    workspace = _edit(unsynced, "a").id
    with open(unsynced.project / "a", "a"):
        assert "open for writing" in refused(unsynced, workspace)
        words = unsynced.apply(workspace, "--force").stderr

    assert "a program still writes to the old" in words
    assert read(unsynced, "a") == EDITED
