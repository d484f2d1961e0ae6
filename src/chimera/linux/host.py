"""Who and where we are, and what kernel this is."""

import os
from typing import NamedTuple

from chimera import paths
from chimera.errors import SetupError, UsageError
from chimera.linux import abi

_FIRST_USER_NAMESPACE = 0xEFFFFFFD


class Host(NamedTuple):
    """The kernel, and this process's identity and privileges."""

    uid: int
    gid: int
    kernel: tuple[int, int]
    may_mount: bool = False
    """Holds CAP_SYS_ADMIN, so needs no user namespace to build a view."""
    uid_map: bytes = b""
    """For root, every user id that exists here, mapped to itself."""
    gid_map: bytes = b""
    capabilities: int = 0
    sees_below_mounts: bool = False
    """Whether a directory with mounts below it can be a layer. Only the real root's can."""


def read(path: bytes, directory: int | None = None) -> bytes:
    """A whole small file, at a third of the cost of `open`."""
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
    try:
        chunks = []
        while chunk := os.read(fd, 65536):
            chunks.append(chunk)
        return b"".join(chunks)
    finally:
        os.close(fd)


def memory_file(name: str, flags: int = 0) -> int:
    """A memfd. A Python that was built for an old C library, as conda's is, cannot make one."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name, flags | abi.MFD_CLOEXEC)
    from chimera.linux import calls

    return calls.memfd_create(name.encode(), flags | abi.MFD_CLOEXEC)


def current() -> Host:
    major, minor, *_ = os.uname().release.replace("-", ".").split(".")
    kernel = (int(major), int("".join(filter(str.isdigit, minor))))
    host = Host(os.geteuid(), os.getegid(), kernel)
    if host.uid != 0:
        return host
    effective = int(read(b"/proc/self/status").partition(b"CapEff:")[2].split()[0], 16)
    may_mount = bool(effective >> abi.CAP_SYS_ADMIN & 1)
    return host._replace(
        may_mount=may_mount,
        sees_below_mounts=may_mount and _is_in_first_user_namespace(),
        capabilities=effective,
        uid_map=_identity(b"/proc/self/uid_map"),
        gid_map=_identity(b"/proc/self/gid_map"),
    )


def _is_in_first_user_namespace() -> bool:
    """By its fixed inode number, since another namespace can have the same maps."""
    try:
        return os.stat("/proc/self/ns/user").st_ino == _FIRST_USER_NAMESPACE
    except FileNotFoundError:  # a kernel built without user namespaces
        return True


def check_proc() -> None:
    """A /proc numbers processes as the pid namespace that mounted it does."""
    try:
        if os.readlink("/proc/self") == str(os.getpid()):
            return
    except OSError:
        pass
    raise SetupError(
        "/proc is missing or belongs to another pid namespace, so Chimera could not tell its "
        "guests from other processes; mount a fresh one, as `unshare --mount-proc` does"
    )


def _identity(path: bytes) -> bytes:
    try:
        rows = [line.split() for line in read(path).splitlines()]
    except FileNotFoundError:  # a kernel built without user namespaces
        return b"0 0 4294967295\n"
    return b"".join(b"%s %s %s\n" % (first, first, length) for first, _, length in rows)


def can_give(uid: int, gid: int) -> bool:
    """Whether this process can give a file that owner. Root of a user namespace has only some."""
    if os.geteuid() != 0:
        return False
    for number, path in ((uid, b"/proc/self/uid_map"), (gid, b"/proc/self/gid_map")):
        rows = [list(map(int, row.split())) for row in _identity(path).splitlines()]
        if not any(first <= number < first + length for first, _, length in rows):
            return False
    return True


def boot_id() -> str:
    try:
        return read(b"/proc/sys/kernel/random/boot_id").decode().strip()
    except OSError:
        return ""


def home() -> bytes:
    return os.path.realpath(os.path.expanduser(b"~"))


def variables() -> dict[bytes, bytes]:
    """A copy of the environment, without the cost of going through the mapping's own methods."""
    return dict(getattr(os.environb, "_data", os.environb))


def name_of(thread: int) -> str:
    """The name that a process goes by, which it can choose. Empty if it has gone."""
    try:
        return os.fsdecode(read(b"/proc/%d/comm" % thread).removesuffix(b"\n"))
    except OSError:
        return ""


def stat_fields(pid: int) -> list[bytes]:
    """Of /proc/PID/stat, from the state on. The name before that can hold any byte."""
    return read(b"/proc/%d/stat" % pid).rpartition(b")")[2].split()


def is_own_terminal(fd: int) -> bool:
    try:
        return os.tcgetpgrp(fd) >= 0
    except OSError:
        return False


def working_directory() -> bytes:
    try:
        return os.getcwdb()
    except OSError:
        raise UsageError("the working directory no longer exists; change to another") from None


def find_project(cwd: bytes) -> bytes:
    """The git work tree around `cwd`, or `cwd`."""
    for directory in (cwd, *paths.ancestors(cwd)):
        if os.access(paths.join(directory, b".git"), os.F_OK):
            return directory
    return cwd
