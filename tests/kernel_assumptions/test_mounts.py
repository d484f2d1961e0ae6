"""Rules of overlayfs, of mount namespaces and of Landlock on top of them."""

import os
import shutil

import pytest

from chimera.linux import mounts, sockets
from support import hosts
from support.canaries import Server
from support.scratch import Guest, eventually, need


@pytest.mark.root
def test_a_copy_is_not_mistaken_for_its_original_under_another_name(kernel):
    """overlayfs would trace the copy to the host's inode, and give both names one file."""
    kernel.write({"notes": "old\n"})
    workspace = kernel.run("echo guest >> notes").id
    kernel.host("mv notes notes~; echo host > notes")
    assert kernel.run("cat notes notes~", "-w", workspace).stdout == "old\nguest\nold\n"
    assert kernel.run("cat notes~ notes", "-w", workspace).stdout == "old\nold\nguest\n"


@pytest.mark.root
@pytest.mark.parametrize("atime", ["noatime", "strictatime", "nodiratime"])
def test_a_fresh_proc_has_the_atime_flags_that_a_user_namespace_locks(kernel, atime):
    admin = Guest(kernel.spawn([need("unshare"), "--mount", "bash"]))
    admin.ask(f"mount -o remount,bind,{atime} /proc")
    enter = [need("nsenter"), f"--target={admin.process.pid}", "--mount", f"--wd={kernel.project}"]
    kernel.prefix = [*enter, need("setpriv"), "--bounding-set=-sys_admin"]
    assert kernel.run("cd /proc; echo [0-9]*").stdout == "1 2\n"


def test_a_program_with_two_names_stays_allowed_once_its_lookup_is_dropped(kernel):
    """A Landlock rule is tied to an inode, and overlayfs makes a new one for each such lookup."""
    shutil.copy("/bin/echo", kernel.project / "tool")
    os.link(kernel.project / "tool", kernel.project / "twin")
    guest = kernel.start("--allow-exec=/usr", "--allow-exec=/bin", "--allow-exec=tool")
    assert guest.ask("test ! -e new; ./tool first") == "first\n"
    kernel.write({"new": ""})
    eventually(lambda: guest.ask("test -e new && echo seen", None), "the refresh")
    assert guest.ask("./tool second") == "second\n"


def test_a_carriage_return_does_not_end_a_row_of_the_mount_table(kernel):
    hosts.private_mounts(kernel, r"mkdir -p ../a/$'b\rc'; mount -t tmpfs x ../a/$'b\rc'")
    kernel.host(r"echo there > ../a/$'b\rc'/file")
    assert kernel.run(r"cat ../a/$'b\rc'/file", "--show", "~").stdout == "there\n"
    assert b"/b\rc" in mounts.parse(b"2 1 0:1 / /b\rc rw - tmpfs x rw\n")


def test_nor_a_row_of_the_socket_table(scratch):
    path = scratch.project / "a\rb/socket"
    path.parent.mkdir()
    Server(scratch, path)
    assert sockets.below((bytes(scratch.project),)) == [bytes(path)]
