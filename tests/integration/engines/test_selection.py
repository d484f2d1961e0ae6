"""Which engine `auto` picks, what --strict refuses, and moving a workspace between engines."""

import errno
import json
import pwd
import sys
import tempfile
from pathlib import Path

import pytest

from support import filters, hosts
from support.scratch import IN_PROCESS, NO_WALLS, ScratchHost, need

pytestmark = pytest.mark.skipif(not IN_PROCESS, reason="this machine has only the kernel engine")

WORK = "echo new >> file; rm gone; rm -r folder; mkdir folder; touch folder/own; mv other moved"
CHANGES = ["M file", "D folder/inner", "A folder/own", "D gone", "A moved", "A moved/x", "D other"]
LOOK = "find . | sort; cat file"


@pytest.fixture
def files(scratch):
    scratch.write({"file": "old\n", "gone": "", "folder/inner/deep": "", "other/x": ""})
    return scratch


def picked(scratch):
    findings = json.loads(scratch.chimera("doctor", "--json").stdout)
    return next(each["detail"] for each in findings if each["name"] == "run").split()[-2]


def does_the_main_job(scratch):
    before = scratch.host(LOOK).stdout
    done = scratch.run(f"{WORK}; {LOOK}")
    assert (scratch.host(LOOK).stdout, scratch.diff(done.id)) == (before, CHANGES)
    assert scratch.run(LOOK, "-w", done.id).stdout == done.stdout
    scratch.apply(done.id)
    assert scratch.host(LOOK).stdout == done.stdout
    scratch.chimera("workspace", "undo", done.id)
    assert (scratch.host(LOOK).stdout, scratch.diff(done.id)) == (before, CHANGES)


def test_the_kernel_engine_comes_first(scratch):
    assert picked(scratch) == "kernel"


@pytest.mark.parametrize("refused", ["unshare", "mount", "pivot_root"])
def test_a_host_that_refuses_a_step_gets_dispatch(files, refused):
    """Ubuntu lets a user namespace be made, and then refuses the mounts in it."""
    hosts.refusing(files, refused)
    assert picked(files) == "dispatch"
    does_the_main_job(files)


def test_a_host_whose_proc_is_partly_covered(files):
    hosts.private_mounts(files, "mount --bind /dev/null /proc/loadavg")
    assert picked(files) == "dispatch"
    does_the_main_job(files)


def test_a_mount_inside_a_shown_home_gets_dispatch(files):
    shown = ("--show", "~")
    hosts.private_mounts(files, "mkdir ../disk; mount -t tmpfs tmpfs ../disk")
    assert picked(files) == "kernel"  # while that mount is closed
    assert files.run("grep -c CHIMERA_RUNTIME /proc/self/environ", *shown).stdout == "1\n"
    files.run("mv ../project ../renamed", *shown)
    nested = ("--rw", "other", "--ro", "other/x")
    assert "is mounted below" in files.run("true", *shown, *nested).stderr


def on_a_containers_root(scratch):
    """Home, and so the project and the state directory, lie on overlayfs."""
    layers = (
        f"lowerdir={scratch.root}/lower,upperdir={scratch.root}/upper,workdir={scratch.root}/work"
    )
    script = f"cd {scratch.root}; mkdir upper work; cp -a home lower; "
    hosts.private_mounts(scratch, script + f"mount -t overlay -o userxattr,{layers} overlay home")


def test_a_container(files):
    on_a_containers_root(files)
    hosts.without_namespaces(files)
    does_the_main_job(files)


def test_a_directory_of_a_containers_image_is_replaced_by_a_file(files):
    files.host("chmod 555 folder/inner; chmod 750 folder")
    on_a_containers_root(files)
    look = "find . -printf '%p %y %m\\n' | sort"
    before = files.host(look).stdout
    done = files.run(f"chmod -R u+w folder; rm -r folder other; touch folder; {look}")
    files.apply(done.id)
    assert files.host(look).stdout == done.stdout
    files.chimera("workspace", "undo", done.id)
    assert files.host(look).stdout == before


def test_a_state_directory_without_xattrs(files):
    files.host("setfattr -n user.x -v y file")
    hosts.private_mounts(files, f"mount -t ramfs -o mode=700 ramfs {files.state}")
    assert picked(files) == "dispatch"
    files.apply(files.run("echo more >> file").id)
    assert files.host("getfattr --only-values -n user.x file").stdout == "y"
    does_the_main_job(files)


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_core_of_the_suites_passes_on_a_containers_root(scratch):
    on_a_containers_root(scratch)
    tests = Path(__file__).parents[2]
    argv = [sys.executable, "-B", "-m", "pytest", "-q", "-m", "core", "-k", "restricted"]
    argv += [f"--basetemp={scratch.home}/t", tests / "conformance", tests / "security"]
    assert " passed" in scratch.call(argv, cwd=scratch.root, timeout=550).stdout


def test_a_host_with_no_kernel_features_gets_translate(files):
    files.prefix += filters.no_features()
    assert picked(files) == "translate"
    assert files.run("true", "--rm").stderr == NO_WALLS
    assert "has no Landlock" in files.run("true", "--strict", status=125).stderr
    does_the_main_job(files)


@pytest.mark.parametrize(
    ("call", "wall"), [("landlock_create_ruleset", "Landlock"), ("seccomp", "seccomp")]
)
def test_a_container_that_lacks_one_wall_gets_translate(files, call, wall):
    hosts.without_namespaces(files)
    hosts.refusing(files, call, error=errno.ENOSYS)
    assert picked(files) == "translate"
    assert f"this host has no {wall}, so" in files.run("true").stderr
    does_the_main_job(files)


def test_when_no_engine_can_run_each_says_why(scratch):
    scratch.prefix += filters.no_features()
    said = scratch.run("touch ran", "--hide", "/proc/version", status=125).stderr
    assert (len(said.splitlines()), scratch.workspaces()) == (1, [])
    assert "kernel: this host refuses" in said
    assert "needs Landlock" in said
    assert "translate: --hide" in said
    assert not (scratch.project / "ran").exists()


def test_strict(scratch):
    workspace = scratch.run("true", "--strict").id
    scratch.run("true", "--strict", "--engine", "dispatch")
    assert (
        "--ro"
        in scratch.run("true", "--strict", "--engine", "dispatch", "--ro", ".", status=125).stderr
    )
    hosts.without_namespaces(scratch)
    scratch.run("true")
    for flags in (["--strict"], ["-w", workspace]):
        assert "without a pid namespace" in scratch.run("true", *flags, status=125).stderr


@pytest.mark.parametrize(
    "order",
    ["kernel dispatch kernel", pytest.param("dispatch kernel translate", marks=pytest.mark.core)],
)
def test_a_workspace_moves_between_engines(files, order):
    first, *others = order.split()
    done = files.run(f"{WORK}; {LOOK}", "--engine", first)
    for engine in others:
        assert files.run(LOOK, "-w", done.id, "--engine", engine).stdout == done.stdout
        assert files.diff(done.id) == CHANGES
    files.apply(done.id)
    files.run("true", "-w", done.id, "--engine", others[0])
    files.chimera("workspace", "undo", done.id)
    for engine in others:
        assert files.run(LOOK, "-w", done.id, "--engine", engine).stdout == done.stdout


@pytest.mark.parametrize("made_by", ["kernel", "dispatch"])
def test_copies_and_archives_carry_either_spelling(files, made_by):
    done = files.run(f"{WORK}; {LOOK}", "--engine", made_by)
    files.chimera("workspace", "export", done.id, "../work.tar")
    assert files.run(LOOK, "--from", done.id, "--engine", "dispatch").stdout == done.stdout
    hosts.private_mounts(files, f"mount -t ramfs -o mode=700 ramfs {files.state}")
    imported = files.chimera("workspace", "import", "../work.tar").stdout.strip()
    assert (files.diff(imported), files.run(LOOK, "-w", imported).stdout) == (CHANGES, done.stdout)


def test_a_base_is_recorded_at_copy_up(in_process):
    """So an edit on the host before it, in the same run, is no conflict."""
    in_process.write({"file": "one\n"})
    guest = in_process.start()
    in_process.write({"file": "one\ntwo\n"})
    guest.ask("echo three >> file")
    guest.finish()
    in_process.apply(guest.id)
    assert (in_process.project / "file").read_text() == "one\ntwo\nthree\n"


@pytest.mark.parametrize("write", ["cp ../seen file", "mv ../seen file", "rm file"])
def test_what_the_user_edits_after_the_guest_has_read_it_is_not_lost(each_engine, write):
    each_engine.write({"file": "one\n"})
    guest = each_engine.start()
    guest.ask("(cat file; echo guest) > ../seen")
    each_engine.write({"file": "user\n"})
    guest.ask(write)
    guest.finish()
    assert "conflict" in each_engine.apply(guest.id, status=1).stderr
    assert (each_engine.project / "file").read_text() == "user\n"


def test_respelling_keeps_a_deletion_whose_directory_is_away(files):
    workspace = files.run("rm other/x", "--engine", "dispatch").id
    files.host("mv other ../away")
    files.run("true", "-w", workspace, "--engine", "kernel")
    files.host("mv ../away other")
    assert files.diff(workspace) == ["D other/x"]


def test_a_lock_and_a_remade_directory_are_no_changes(in_process):
    in_process.host("mkdir shared; chmod g+s shared; mkdir shared/x")
    done = in_process.run("flock -s /etc/passwd true; rmdir shared/x; mkdir shared/x")
    assert in_process.diff(done.id) == []


@pytest.mark.root
def test_a_project_of_a_secondary_group():
    user = pwd.getpwnam("chimera-test")
    with tempfile.TemporaryDirectory() as directory:
        scratch = ScratchHost(directory)
        scratch.write({"folder/file": "old\n"})
        scratch.host(
            f"chown -R {user.pw_uid}:{user.pw_gid} {directory}; "
            "chgrp -R 4242 .; chmod -R g+w .; chmod g+s . folder"
        )
        scratch.prefix = [
            need("setpriv"),
            f"--reuid={user.pw_uid}",
            f"--regid={user.pw_gid}",
            "--groups=4242",
        ]
        done = scratch.run("echo new >> folder/file; touch folder/added")
        assert scratch.diff(done.id) == ["A folder/added", "M folder/file"]
        scratch.apply(done.id)
        assert (
            scratch.host("stat -c %g folder/*; cat folder/file").stdout == "4242\n4242\nold\nnew\n"
        )
