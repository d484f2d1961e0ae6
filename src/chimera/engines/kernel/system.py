"""The guest's /proc, /sys and /dev."""

from __future__ import annotations

import os
import stat

from chimera import plan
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
from chimera.linux import abi
from chimera.plan import Step
from chimera.walls.namespaces import PROC

WRITABLE = [b"/proc", b"/dev"]

_NO_PROGRAMS = SAFE | abi.MS_NOEXEC


def steps(situation: plan.Situation) -> list[Step]:
    return [*_proc(situation), *_sys(), *_dev(situation.terminal, situation.policy.device)]


def _proc(situation: plan.Situation) -> list[Step]:
    # Root needs no capability to write the machine's settings here, or to chmod what it shares
    # with the host, which includes each process's `net`.
    flags = _NO_PROGRAMS | (abi.MS_RDONLY if situation.host.uid == 0 else 0)
    return [mount(b"proc", in_view(b"/proc"), flags, b"", PROC)]


def _sys() -> list[Step]:
    return bind(b"/sys", b"/sys", _NO_PROGRAMS | abi.MS_RDONLY) if os.path.isdir("/sys") else []


def _dev(terminal: bytes | None, asked: tuple[bytes, ...]) -> list[Step]:
    made = [mount(b"tmpfs", in_view(b"/dev"), SAFE, b"mode=755", b"/dev")]
    nodes = {b"/dev/" + name: b"/dev/" + name for name in devices.NAMES}
    granted = devices.granted(asked)
    made += [step for path in devices.folders_for(granted) for step in mkdir(in_view(path), 0o755)]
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
