"""The guest's /proc, /sys and /dev."""

from __future__ import annotations

import errno
import os
import stat

from chimera.engines import devices
from chimera.engines.kernel.operations import (
    SAFE,
    bind,
    in_view,
    mkdir,
    mknod,
    mount,
    restrict,
    symlink,
)
from chimera.isolation.namespaces import PROC, proc_flags
from chimera.isolation.spec import PROVIDED, ProvidedFile, SandboxSpec
from chimera.isolation.steps import FD_A, Step, write_file
from chimera.linux import abi

WRITABLE = [b"/proc", b"/dev"]

_NO_PROGRAMS = SAFE | abi.MS_NOEXEC
_MOVE_MOUNT_F_EMPTY_PATH = 4


def points() -> list[bytes]:
    """Where `steps` mount things."""
    return [b"/proc", *[b"/sys"] * os.path.isdir("/sys"), b"/dev"]


def steps(spec: SandboxSpec) -> list[Step]:
    return [*_proc(spec), *_sys(), *_dev(spec)]


def _proc(spec: SandboxSpec) -> list[Step]:
    # Root needs no capability to write the machine's settings here, or to chmod what it shares
    # with the host, which includes each process's `net`.
    flags = proc_flags(spec) | (abi.MS_RDONLY if spec.host.uid == 0 else 0)
    return [mount(b"proc", in_view(b"/proc"), flags, b"", PROC)]


def _sys() -> list[Step]:
    return bind(b"/sys", b"/sys", _NO_PROGRAMS | abi.MS_RDONLY) if os.path.isdir("/sys") else []


def cover(provided: tuple[ProvidedFile, ...]) -> list[Step]:
    """Steps in the guest's own root. Unlike mount, move_mount can cover a symlink itself."""
    steps = []
    for each in provided:
        for path in each.covers:
            there = (abi.AT_FDCWD, path, _MOVE_MOUNT_F_EMPTY_PATH)
            steps += [
                Step("open_tree", abi.AT_FDCWD, each.path, abi.OPEN_TREE_CLONE, into=FD_A),
                Step("move_mount", FD_A, b"", *there, tolerate=errno.ENOENT, subject=path),
            ]
    return steps


def _dev(spec: SandboxSpec) -> list[Step]:
    terminal, asked = spec.terminal, spec.policy.device
    made = [mount(b"tmpfs", in_view(b"/dev"), SAFE, b"mode=755", b"/dev")]
    nodes = {b"/dev/" + name: b"/dev/" + name for name in devices.NAMES}
    granted = devices.granted(asked)
    made += [
        step for path in devices.directories_for(granted) for step in mkdir(in_view(path), 0o755)
    ]
    for path in granted:
        if os.path.islink(path):
            made.append(symlink(os.path.realpath(path), in_view(path)))
        else:
            nodes[path] = path
    if terminal:
        nodes[b"/dev/console"] = terminal  # where ttyname() finds it, now that pts is private
    for path, source in nodes.items():
        made += [mknod(in_view(path), stat.S_IFREG), *bind(source, path, 0)]
    made += [symlink(target, in_view(b"/dev/" + name)) for name, target in devices.LINKS.items()]
    made += mkdir(in_view(b"/dev/pts"), 0o755) + mkdir(in_view(b"/dev/shm"), 0o755)
    made += mkdir(in_view(PROVIDED), 0o755) if spec.provided else []
    for each in spec.provided:
        spot = in_view(each.path)
        made += [mknod(spot, stat.S_IFREG | 0o644), *write_file(spot, each.content)]
    # No mount can be made read-only while a file in it is open for writing.
    made += [Step("close", FD_A)] * bool(spec.provided)
    return [
        *made,
        # A device can still be written on a read-only mount, but its mode and owner cannot.
        restrict(in_view(b"/dev"), abi.MS_RDONLY | abi.MS_NOSUID),
        mount(
            b"devpts",
            in_view(b"/dev/pts"),
            abi.MS_NOSUID | abi.MS_NOEXEC,
            b"newinstance,ptmxmode=0666,mode=620",
            b"/dev/pts",
        ),
        mount(b"tmpfs", in_view(b"/dev/shm"), SAFE, b"mode=1777", b"/dev/shm"),
    ]
