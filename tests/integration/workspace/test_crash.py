"""Stops `apply` and `undo` at each of their writes in turn, by kill -9 and by a full disk."""

import errno
import itertools
import os
import signal
import time
import traceback

import pytest

from chimera import ChimeraError, Workspace
from chimera.linux import abi, calls
from chimera.policy.visibility import hidden_paths
from support.workspaces import path_of, picture

pytestmark = pytest.mark.timeout(600)

NEED_ROOM = "write sendfile mkdir mknod mkfifo symlink link rename setxattr fsync ftruncate".split()
NEED_NONE = "unlink rmdir chmod chown utime removexattr".split()

BEFORE = """
mkdir -p gone/deep remade/{sub,to-file} closed
for f in edit merge to-dir gone/deep/x remade/{old,same,sub/x,to-file/x} closed/x; do
    seq 9 > $f
done
chmod 555 closed gone
"""
WORK = """
echo more >> edit; sed -i 1s/^/guest/ merge
chmod 755 gone closed; rm -r gone remade to-dir; echo new > closed/x; chmod 500 closed
mkdir -p remade/sub to-dir fresh; seq 9 > remade/same; echo new | tee remade/{to-file,clash}
head -c 40000 /dev/zero > fresh/big; ln fresh/big twin; ln -s edit to-dir/link; chmod 555 fresh
setfattr -n user.tag -v 1 remade
"""


@pytest.fixture(autouse=True)
def _credentials_are_found_once(monkeypatch):
    """The search is half of a step's time, and no test here adds a credential."""
    find, found = hidden_paths.find, []

    def once(*arguments):
        if not found:
            found.append(find(*arguments))
        return found[0]

    monkeypatch.setattr(hidden_paths, "find", once)


def _inject(count, fault):
    """Make write number `count` of this process fail. A disk that is full stays full."""
    writes = itertools.count()
    hit = []

    def guarded(real, needs_room, applies=lambda *_: True):
        def call(*arguments, **options):
            if applies(*arguments):
                is_due = next(writes) == count
                if is_due and real is write:
                    real(arguments[0], arguments[1][: len(arguments[1]) // 2])
                if is_due and fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                if is_due or (hit and needs_room and fault == "full"):
                    hit.append(True)
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*arguments, **options)

        return call

    write = os.write
    for name in NEED_ROOM + NEED_NONE:
        setattr(os, name, guarded(getattr(os, name), name in NEED_ROOM))
    os.open = guarded(os.open, True, lambda path, flags, *_: flags & os.O_CREAT)
    calls.renameat2, calls.syncfs = guarded(calls.renameat2, False), guarded(calls.syncfs, False)
    return hit


def stop(action, count, fault):
    """Run `action` in a child. Returns whether it got as far as write number `count`."""
    child = os.fork()
    if child == 0:
        status = 2
        try:
            hit = _inject(count, fault)
            try:
                action()
            except ChimeraError as error:
                assert hit and "No space left" in str(error)
            status = len(hit[:1])
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 1, -signal.SIGKILL), count
    return status != 0


class Scene:
    def __init__(self, scratch):
        self._scratch_host = scratch
        scratch.host(BEFORE)
        self._pristine = Workspace.open(scratch.run(WORK).id)
        self.workspace = self._pristine.branch()
        # The conflict keeps part of an opaque directory in the workspace.
        scratch.host("sed -i 9s/^/host/ merge; echo mine > remade/clash")
        self._began = time.time_ns()
        self.old, self.changes = self.look(), self.workspace.diff()
        self.apply()
        self.new, self.left = self.look(), self.workspace.diff()
        self.roll_back()

    def apply(self):
        self.workspace.apply(skip_conflicts=True)

    def undo(self):
        self.workspace.undo()

    def look(self):
        found = picture(self._scratch_host.project)
        for facts in found.values():
            if facts.get("mtime", 0) > self._began:
                facts["mtime"] = "that of the apply"
        return found

    def assert_whole(self, *, may_lack=()):
        """Every file is wholly old or wholly new. Spare names may be about."""
        now = self.look()
        for name in {*self.old, *self.new, *now}:
            if ".chimera-" not in name and not (name not in now and name.startswith(may_lack)):
                assert _essence(now, name) in (_essence(self.old, name), _essence(self.new, name))

    def finish(self):
        self.apply()
        assert self.look() == self.new
        assert self.workspace.diff() == self.left

    def roll_back(self):
        kept = os.listdir(path_of(self._scratch_host, self.workspace.id))
        if any(name in ("undo", *PHASES) for name in kept):
            self.undo()
        assert self.look() == self.old
        assert self.workspace.diff() == self.changes
        self.workspace.remove(now=True)
        self.workspace = self._pristine.branch()


PHASES = ("apply.staging", "apply.swapping", "apply.closing", "apply.undoing")


def _essence(found, name):
    facts = found.get(name)
    if facts and facts["mode"].startswith("d"):
        return "folder"
    return facts and {fact: value for fact, value in facts.items() if fact != "first_name"}


strides = pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.long)])
"""`make test` stops at every seventeenth write, and `make test-long` at each."""


def _try_writes(scene, stride, command, fault, recoveries, **whole):
    for count in itertools.count(stride // 2, stride):
        for recovery in recoveries:
            if command == "undo":
                scene.apply()
            was_stopped = stop(getattr(scene, command), count, fault)
            scene.assert_whole(**whole)
            if recovery == "apply":
                scene.finish()
            scene.roll_back()
        if not was_stopped:
            break
    assert count > 50


@pytest.mark.slow
@strides
@pytest.mark.parametrize("fault", ["kill", "full"])
@pytest.mark.parametrize("command", ["apply", "undo"])
def test_stopped_at_every_write(unsynced, stride, command, fault):
    _try_writes(Scene(unsynced), stride, command, fault, ["apply", "undo"])


@pytest.mark.slow
@strides
def test_one_failed_write_is_rolled_back_or_finished(unsynced, stride):
    _try_writes(Scene(unsynced), stride, "apply", "once", ["undo"])


@pytest.mark.long
@strides
@pytest.mark.parametrize(("command", "recovery"), [("apply", "undo"), ("undo", "apply")])
def test_killed_where_renames_are_weak(unsynced, stride, monkeypatch, command, recovery):
    """As on NFS: no atomic exchange, and the state directory on another file system."""
    rename, state = os.rename, str(unsynced.state)

    def within_one(*names, **directories):
        sides = {
            os.readlink(f"/proc/self/fd/{fd}").startswith(state) for fd in directories.values()
        }
        if len(sides) > 1:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        rename(*names, **directories)

    def unsupported(*_):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "rename", within_one)
    monkeypatch.setattr(calls, "renameat2", unsupported)
    # A file and a directory cannot change places there without a moment in which neither is there.
    _try_writes(
        Scene(unsynced), stride, command, "kill", [recovery], may_lack=("to-dir", "remade/to-file")
    )


def _stop_halfway(scratch):
    """A workspace whose apply was killed with `a` swapped in and `b` not."""
    scratch.write({"a": "old\n", "b": "old\n"})
    workspace = Workspace.open(scratch.run("echo new > a; echo new > b").id)
    for count in itertools.count():
        assert stop(workspace.apply, count, "kill")
        if (scratch.project / "a").read_text() == "new\n":
            return workspace
        if any(name in PHASES for name in os.listdir(path_of(scratch, workspace.id))):
            workspace.undo()


def test_an_edit_made_after_the_crash_survives_the_roll_back(unsynced):
    workspace = _stop_halfway(unsynced)
    unsynced.write({"a": "mine\n"})

    words = unsynced.chimera("workspace", "undo", workspace.id).stderr

    assert unsynced.host("cat a b; ls -A").stdout == "mine\nold\na\nb\n"
    (rescued,) = (path_of(unsynced, workspace.id) / "rescued").iterdir()
    assert rescued.read_text() == "old\n"
    assert str(rescued) in words


def test_a_half_applied_workspace_is_not_run_copied_or_removed(unsynced):
    workspace = _stop_halfway(unsynced).id
    for command in (["rm"], ["branch"], ["apply", "--dry-run"]):
        assert "interrupted" in unsynced.chimera("workspace", *command, workspace, status=1).stderr
    assert "interrupted" in unsynced.run("true", "-w", workspace, status=125).stderr
    assert unsynced.chimera("workspace", "prune", "--all").stdout == ""
    assert "unfinished" in unsynced.chimera("workspace", "diff", workspace).stderr


@pytest.mark.parametrize("edit", ["echo mine > b", "echo mine > c", "echo mine > dir/new"])
def test_an_edit_made_during_the_apply_stops_it(unsynced, monkeypatch, edit):
    unsynced.write({"a": "old\n", "b": "old\n", "dir/x": ""})
    workspace = Workspace.open(unsynced.run("echo new | tee a b c; rm -r dir").id)
    expected, edits = picture(unsynced.project), [edit]
    monkeypatch.setattr(calls, "syncfs", lambda _: edits and unsynced.host(edits.pop()))

    with pytest.raises(ChimeraError, match="during the apply"):
        workspace.apply()

    name, now = edit.split()[-1], picture(unsynced.project)
    assert (unsynced.project / name).read_text() == "mine\n"
    assert now == {**expected, name: now[name]}


@pytest.mark.parametrize(("name", "edited"), [("a", "a"), ("new", "new"), ("dir", "dir/sub/x")])
def test_an_edit_made_during_the_undo_survives(unsynced, monkeypatch, name, edited):
    unsynced.write({"a": "old\n"})
    workspace = Workspace.open(unsynced.run("mkdir -p dir/sub; echo new | tee a new dir/sub/x").id)
    workspace.apply()
    rename, edits = calls.renameat2, [{edited: "the user's\n"}]

    def edit_at_the_last_moment(*arguments):
        if name.encode() in arguments and edits:
            unsynced.write(edits.pop())
        rename(*arguments)

    monkeypatch.setattr(calls, "renameat2", edit_at_the_last_moment)
    workspace.undo()

    assert (unsynced.project / edited).read_text() == "the user's\n"
    assert set(os.listdir(unsynced.project)) == {"a", name}


@pytest.mark.slow
@strides
def test_killed_where_directories_cannot_be_renamed(unsynced, stride, monkeypatch):
    """As on a container's root, for the directories that come from its image."""
    renameat2 = calls.renameat2

    def as_overlayfs(directory, name, new_directory, new_name, flags):
        sides = [(directory, name), *[(new_directory, new_name)] * (flags == abi.RENAME_EXCHANGE)]
        for above, each in sides:
            if each in (b"gone", b"to-file") and os.path.isdir(
                b"/proc/self/fd/%d/%s" % (above, each)
            ):
                raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        renameat2(directory, name, new_directory, new_name, flags)

    monkeypatch.setattr(calls, "renameat2", as_overlayfs)
    scene = Scene(unsynced)
    _try_writes(scene, stride, "apply", "kill", ["apply"], may_lack=("gone", "remade/to-file"))
