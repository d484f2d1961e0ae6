"""--only, --cow, --tmpfs and --device, and the profile `cell`, on every engine."""

import os
import socket
import tempfile
from pathlib import Path

import pytest

from chimera.policy import parsing
from support import hosts
from support.scratch import ScratchHost, need

CELL = ("--profile", "cell")


def check_cell(scratch):
    scratch.write({"file": "old\n", "folder/inner": "", ".env": "dummy\n", "../notes": "private\n"})
    (scratch.project / "link").symlink_to(scratch.home / "notes")
    before = scratch.snapshot()
    guest = scratch.start(*CELL, "--hide", ".env")
    (scratch.home / "late").write_text("private\n")
    seen = set(guest.ask("ls -A /").split())
    assert {"usr", "etc", "bin", "tmp", "dev", "proc"} <= seen
    assert not seen & {"root", "opt", "run", "srv", "mnt", "boot"}
    assert guest.ask("ls -A ~") == "project\n"
    for read in (
        "~/notes",
        "~/late",
        "link",
        "../notes",
        ".env",
        f"/proc/self/root{scratch.home}/notes",
    ):
        assert "private" not in guest.ask(f"cat {read}", status=1)
    for write in ("/new", "/usr/new", "/etc/passwd", "/var/tmp/new"):
        guest.ask(f"touch {write}", status=1)
    assert guest.ask("echo scratch > /tmp/made; cat $(mktemp) /tmp/made") == "scratch\n"
    guest.ask("echo new > file; mv folder moved; cd moved; cat ../file; ls /sys/kernel")
    guest.finish()
    (scratch.home / "late").unlink()
    assert scratch.snapshot().keys() == before.keys()
    assert (scratch.project / "file").read_text() == "old\n"
    assert scratch.diff(guest.id) == ["M file", "D folder", "A moved", "A moved/inner"]
    again = scratch.run("cat file; test ! -e /tmp/made; test ! -e ~/notes", "-w", guest.id)
    assert again.stdout == "new\n"
    scratch.apply(guest.id)
    assert (scratch.project / "file").read_text() == "new\n"


@pytest.mark.core
def test_a_cell_in_tmp(each_engine):
    check_cell(each_engine)


def test_a_cell_outside_tmp(each_engine):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        scratch = ScratchHost(directory, each_engine.engine)
        with scratch.cleanup:
            check_cell(scratch)
            scratch.run("touch ~/new", *CELL, "--rm", status=1)
            scratch.run("mkdir ~/.aws", *CELL, "--rm", status=1)


@pytest.mark.root
def test_a_cell_for_root(each_engine):
    check_cell(each_engine)


def test_the_cell_has_its_limits():
    policy = parsing.parse({"profile": "cell"}, b"/work", b"/home/me").policy
    total = int(Path("/proc/meminfo").read_text().split()[1]) * 1024
    assert (policy.net, policy.pids, policy.cow) == ("none", 256, (b"/work",))
    assert policy.mem == pytest.approx(0.6 * total)


def test_options_add_to_a_cell(each_engine):
    scratch = each_engine
    scratch.write(
        {"../tools/file": "tool\n", "../single": "one\n", "../out/file": "", "../notes": ""}
    )
    flags = ("--only", "~/tools", "--ro", "~/single", "--rw", "~/out", "--socket", "~/s")
    script = "ls ~; cat ~/tools/file ~/single; echo new > ~/out/file; refused touch ~/tools/new"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(scratch.home / "s"))
        done = scratch.run(script, *CELL, *flags)
    assert done.stdout.split() == ["out", "project", "s", "single", "tools", "tool", "one"]
    assert ((scratch.home / "out/file").read_text(), scratch.diff(done.id)) == ("new\n", [])


def test_a_resumed_cell_does_not_open_up_to_another_directory(scratch):
    workspace = scratch.run("true", *CELL).id
    done = scratch.run("true", "-w", workspace, cwd=scratch.home, status=125)
    assert "leaves out the working directory" in done.stderr


def test_a_cell_in_the_home_directory_says_so(scratch):
    assert "all of your home" in scratch.run("true", *CELL, cwd=scratch.home).stderr


def test_cow_lifts_read_only_and_tmpfs_covers(each_engine):
    each_engine.write({"a/file": "old\n", "cache/file": "old\n"})
    script = (
        "echo new > a/file; ls cache; echo new > cache/made; cat cache/made; refused touch other"
    )
    done = each_engine.run(script, "--ro", "/", "--cow", "a", "--tmpfs", "cache")
    assert (done.stdout, each_engine.diff(done.id)) == ("new\n", ["M a/file"])
    assert os.listdir(each_engine.project / "cache") == ["file"]


def test_tmp_is_in_memory_with_the_kernel_engine(kernel):
    assert kernel.run("stat -fc %T /tmp", *CELL).stdout == "tmpfs\n"


def with_devices(scratch):
    """A /dev of the scratch host's own, in which /dev/zero has some more names."""
    dev = scratch.root / "dev"
    names = "null zero full random urandom tty extra other group/one group/two"
    hosts.private_mounts(
        scratch,
        f"""
        mkdir {dev}; mount -t tmpfs tmpfs {dev}; cd {dev}; mkdir group by-id pts shm
        for name in {names}; do
            touch $name; mount --bind $(ls /dev/$name 2>/dev/null || echo /dev/zero) $name
        done
        ln -s ../extra by-id/link; ln -s /proc/self/fd fd
        cd /; {need("mount")} --rbind {dev} /dev
        """,
    )


def check_devices(scratch):
    with_devices(scratch)
    flags = ("--device", "/dev/by-id/link", "--device", "/dev/group", "--net", "none")
    script = """
        for name in extra by-id/link group/two; do head -c 2 /dev/$name | wc -c; done
        echo > /dev/extra; ls /dev/group; ls /dev | grep -x extra; test ! -e /dev/other
        if rm /dev/extra || chmod 666 /dev/extra; then exit 1; fi
    """
    done = scratch.run(script, *flags)
    assert (done.stdout.split(), scratch.diff(done.id)) == ("2 2 2 one two extra".split(), [])
    scratch.run("test -c /dev/extra", "-w", done.id, *CELL)
    scratch.run("test ! -e /dev/extra")


def test_a_device_is_granted_by_name_link_or_directory(each_engine):
    check_devices(each_engine)


@pytest.mark.root
def test_a_device_is_granted_to_root(each_engine):
    check_devices(each_engine)


@pytest.mark.parametrize(
    ("device", "said"),
    [
        ("/etc/passwd", "not below /dev"),
        ("/dev", "not below /dev"),
        ("/dev/pts", "its own terminals"),
        ("/dev/chimera-none", "No such file"),
    ],
)
def test_only_devices_can_be_granted(scratch, device, said):
    assert said in scratch.run("true", "--device", device, status=125).stderr


def test_a_tmpfs_keeps_its_name(each_engine):
    each_engine.write({"scratch/file": ""})
    script = "rmdir scratch || echo kept; echo made > scratch/new; cat scratch/*"
    assert each_engine.run(script, "--tmpfs", "scratch").stdout == "kept\nmade\n"
