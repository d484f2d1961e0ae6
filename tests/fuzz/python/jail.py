"""Confines a fuzzer, by the kernel's means alone: no network, and three directories to write in.

A write anywhere else fails with EROFS, which the targets take for a fault. The paths are the same
in every run, so that the inputs are too.
"""

import ctypes
import os
import struct
from pathlib import Path

from chimera.linux import abi

TOP = Path("/media")
HOME = TOP / "example/home"
PROJECT = HOME / "project"
STATE = TOP / "state"
INPUTS = TOP / "inputs"
FILES = {"notes": "1\n2\n3\n", "gone/x": "old\n", "remade/old": "old\n", ".env": "A=dummy\n"}

_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_libc = ctypes.CDLL(None, use_errno=True)


def enter(scratch):
    uid, gid = os.geteuid(), os.getegid()
    assert uid, "run this as an ordinary user"
    writable = [STATE, INPUTS, TOP / "out"]
    for directory in writable:
        (scratch / directory.name).mkdir(parents=True, exist_ok=True)
    for name, content in FILES.items():
        path = scratch / PROJECT.relative_to(TOP) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)

    _check(_libc.unshare(abi.CLONE_NEWUSER | abi.CLONE_NEWNS | abi.CLONE_NEWNET))
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    _check(_libc.mount(None, b"/", None, abi.MS_REC | abi.MS_PRIVATE, None))
    for source, target in ((scratch, TOP), *zip(writable, writable, strict=True)):
        _check(_libc.mount(bytes(source), bytes(target), None, abi.MS_BIND, None))
    _set_attributes(b"/", _AT_RECURSIVE, _READ_ONLY, 0)
    for directory in writable:
        _set_attributes(bytes(directory), 0, 0, _READ_ONLY)
    _check(_libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)))

    os.chdir(PROJECT)
    os.environ.clear()
    os.environ.update(HOME=str(HOME), CHIMERA_HOME=str(STATE), TMPDIR=str(INPUTS))


def _set_attributes(path, flags, given, taken):
    attributes = struct.pack("4Q", given, taken, 0, 0)
    size = ctypes.c_size_t(len(attributes))
    _check(_libc.syscall(_MOUNT_SETATTR, _AT_FDCWD, path, flags, attributes, size))


def _check(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
