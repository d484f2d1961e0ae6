"""Limits that the kernel puts on the set-up."""

import ctypes
import sys

import pytest

from chimera.isolation import landlock
from chimera.linux import abi
from support import hosts
from support.scratch import IN_PROCESS


@pytest.mark.parametrize("way", ["a,b:c\\d", "/".join(["x" * 199] * 11)], ids=["odd", "long"])
def test_a_layer_at_any_path(kernel, way):
    """mount(2) silently cuts its options off after a page, which held such a path twice."""
    point = kernel.root / "mounts" / way
    point.mkdir(parents=True)
    hosts.private_mounts(kernel, f"mount -t tmpfs x '{point}'; echo host > '{point}/file'")
    done = kernel.run(f"cd '{point}'; echo guest >> file; cat file")
    assert done.stdout == "host\nguest\n"


def test_a_host_with_no_landlock_layer_to_spare(kernel):
    asking = ctypes.CDLL(None).syscall
    if asking(abi.SYSCALLS["landlock_create_ruleset"], None, None, 1) < landlock.ABI_SCOPES:
        pytest.skip("before ABI 6 every layer also refuses mounts")
    code = f"""
import ctypes, os, struct, sys
libc = ctypes.CDLL(None)
libc.prctl(38, 1, 0, 0, 0)
scoped = struct.pack("3Q", 0, 0, 1)
ruleset = libc.syscall({abi.SYSCALLS["landlock_create_ruleset"]}, scoped, 24, 0)
while libc.syscall({abi.SYSCALLS["landlock_restrict_self"]}, ruleset, 0) == 0:
    pass
os.execv(sys.argv[1], sys.argv[1:])
"""
    kernel.prefix = [sys.executable, "-Sc", code]
    assert "16 layers of Landlock" in kernel.run("touch ran", status=125).stderr


def test_an_outer_landlock_layer_that_forbids_moves_between_directories(scratch):
    asking = ctypes.CDLL(None).syscall
    if asking(abi.SYSCALLS["landlock_create_ruleset"], None, None, 1) < 1 or not IN_PROCESS:
        pytest.skip("this needs Landlock, and an engine that does without mounts")
    code = f"""
import ctypes, os, struct, sys
libc = ctypes.CDLL(None)
libc.prctl(38, 1, 0, 0, 0)
block_devices = struct.pack("Q", 1 << 11)
ruleset = libc.syscall({abi.SYSCALLS["landlock_create_ruleset"]}, block_devices, 8, 0)
assert libc.syscall({abi.SYSCALLS["landlock_restrict_self"]}, ruleset, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""
    job = scratch.run("echo work > made").id
    scratch.chimera("workspace", "checkpoint", job)
    scratch.prefix = [sys.executable, "-Sc", code]
    assert "REFER" in scratch.run("touch ran", status=125).stderr
    assert "REFER" in scratch.chimera("doctor", status=1).stdout
    assert "REFER" in scratch.apply(job, status=1).stderr
    assert "REFER" in scratch.chimera("workspace", "rollback", job, "1", status=1).stderr
    scratch.prefix = []
    scratch.apply(job)
    assert scratch.host("ls; cat made").stdout == "made\nwork\n"
