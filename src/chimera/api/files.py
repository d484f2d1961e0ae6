"""Reads, writes and lists files as a sandbox's guests see them.

A command in the sandbox does each, so the policy applies and a symlink leads nowhere that a guest
could not go. That takes `sh`, `dd`, `cat`, `mkdir`, `find` and `stat` there, GNU's or BusyBox's.
What comes back is the guest's word: it is bounded and checked.

Each function takes a `Sandbox` or an `AsyncSandbox`. A relative path starts where `run` would, and
`~` is the guest's home.
"""

from __future__ import annotations

import errno
import os
import stat
from typing import TYPE_CHECKING, NamedTuple

from chimera import text
from chimera.api import arguments, capture
from chimera.api.capture import Captured, CaptureRequest
from chimera.errors import ChimeraError, StartError, UsageError
from chimera.linux import host

if TYPE_CHECKING:
    from chimera.api.base import BaseSandbox

MAX_BYTES = 64 << 20
MAX_ENTRIES = 10_000

_LONGEST_PATH = 4095
_TIMEOUT = 60
_ROOM_FOR_ERRORS = 1 << 14
_ROOM_FOR_AN_ENTRY = 320
_ERRNOS = {os.strerror(number): number for number in errno.errorcode} | {
    "Directory nonexistent": errno.ENOENT,  # dash
    "not a regular file": errno.EINVAL,
}
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}

_START = 'export LC_ALL=C PATH="/usr/bin:/bin:$PATH"\n'
_IN_HOME = 'path=$HOME${1#?}; shift; set -- "$path" "$@"\n'
# Opening a FIFO or a device could wait for ever.
_REGULAR = """\
if [ -d "$1" ]; then echo "Is a directory" >&2; exit 1; fi
if [ -e "$1" ] && [ ! -f "$1" ]; then echo "not a regular file" >&2; exit 1; fi
"""
_READ = 'exec dd if="$1" bs=65536 iflag=skip_bytes,count_bytes skip="$2" count="$3" status=none'
_WRITE = '[ -e "${1%/*}/" ] || mkdir -p "${1%/*}" || exit; exec cat >"$1"'
# No name holds a slash, so that ends an entry.
_LIST = """\
find "$1/" -maxdepth 0 >/dev/null && cd -P "$1" || exit
find . -mindepth 1 -maxdepth 1 -exec stat -c '%f %s %Y %n/' {} +"""


class FileError(ChimeraError, OSError):
    """`errno` is what the guest was told, or EIO if that is not known."""

    def __str__(self) -> str:
        return str(self.strerror)


class FileContent(NamedTuple):
    data: bytes
    more: bool
    """The file goes on."""


class FileEntry(NamedTuple):
    name: str
    """As `os.fsdecode` gives it."""
    kind: str
    """`file`, `directory`, `link` or `other`."""
    size: int
    mode: int
    mtime: int


class DirectoryListing(NamedTuple):
    entries: list[FileEntry]
    """Sorted by name."""
    more: bool
    """The directory has more than `MAX_ENTRIES`."""


def read(
    box: BaseSandbox, path: arguments.Path, *, offset: int = 0, most: int = MAX_BYTES
) -> FileContent:
    return _content(_run(box, "read", path, _reading(box, path, offset, most)), most)


async def read_async(
    box: BaseSandbox, path: arguments.Path, *, offset: int = 0, most: int = MAX_BYTES
) -> FileContent:
    return _content(await _run_async(box, "read", path, _reading(box, path, offset, most)), most)


def write(box: BaseSandbox, path: arguments.Path, data: bytes) -> None:
    """Makes the directories on the way. A file that is there keeps its mode."""
    _run(box, "write", path, _writing(box, path, data))


async def write_async(box: BaseSandbox, path: arguments.Path, data: bytes) -> None:
    await _run_async(box, "write", path, _writing(box, path, data))


def listing(box: BaseSandbox, path: arguments.Path) -> DirectoryListing:
    return _entries(_run(box, "list", path, _listing(box, path)))


async def listing_async(box: BaseSandbox, path: arguments.Path) -> DirectoryListing:
    return _entries(await _run_async(box, "list", path, _listing(box, path)))


def is_in_home(path: bytes) -> bool:
    return path.partition(b"/")[0] == b"~"


def expanded(path: arguments.Path) -> bytes:
    """With the user's home for a leading `~`, where no command of the guest's takes the path."""
    word = arguments.word(path)
    return host.home() + word[1:] if is_in_home(word) else word


def _job(
    box: BaseSandbox, script: str, path: arguments.Path, most: int, *more: str
) -> CaptureRequest:
    word = arguments.word(path)
    if not 0 < len(word) <= _LONGEST_PATH:
        raise UsageError(f"a path has 1 to {_LONGEST_PATH:,} bytes, and this has {len(word):,}")
    is_absolute, env = word.startswith(b"/") or is_in_home(word), {}
    if is_in_home(word):  # A HOME that the policy sets wins over this.
        script, env = _IN_HOME + script, {"HOME": os.fsdecode(host.home())}
    target = os.fsdecode(word if is_absolute else b"./" + word)
    args = ("/bin/sh", "-c", _START + script, "sh", target, *more)
    # A guest may have removed the working directory.
    cwd = "/" if is_absolute and box._lifetime.is_up else None
    return CaptureRequest(args, max(most, _ROOM_FOR_ERRORS), _TIMEOUT, cwd=cwd, env=env)


def _reading(box: BaseSandbox, path: arguments.Path, offset: int, most: int) -> CaptureRequest:
    if not (0 <= offset < 1 << 62 and 0 <= most <= MAX_BYTES):
        raise UsageError(f"a read starts at 0 or later, and takes up to {MAX_BYTES >> 20} MiB")
    return _job(box, _REGULAR + _READ, path, most + 1, str(offset), str(most + 1))


def _writing(box: BaseSandbox, path: arguments.Path, data: bytes) -> CaptureRequest:
    if len(data) > MAX_BYTES:
        raise UsageError(f"a write takes up to {MAX_BYTES >> 20} MiB; join parts with a command")
    return _job(box, _REGULAR + _WRITE, path, 0)._replace(input=data)


def _listing(box: BaseSandbox, path: arguments.Path) -> CaptureRequest:
    return _job(box, _LIST, path, 2 * (MAX_ENTRIES + 1) * _ROOM_FOR_AN_ENTRY)


def _run(box: BaseSandbox, verb: str, path: arguments.Path, job: CaptureRequest) -> Captured:
    try:
        return _checked(verb, path, capture.run(box, job))
    except StartError as error:
        raise _failure(verb, path, errno.ENOEXEC, str(error)) from None


async def _run_async(
    box: BaseSandbox, verb: str, path: arguments.Path, job: CaptureRequest
) -> Captured:
    try:
        return _checked(verb, path, await capture.run_async(box, job))
    except StartError as error:
        raise _failure(verb, path, errno.ENOEXEC, str(error)) from None


def _failure(verb: str, path: arguments.Path, number: int, cause: str) -> FileError:
    return FileError(number, f"cannot {verb} {text.show(os.fsencode(path))}: {cause}")


def _checked(verb: str, path: arguments.Path, done: Captured) -> Captured:
    # `find` also fails if an entry goes while it lists.
    if done.returncode == 0 or (verb == "list" and done.returncode == 1 and done.stdout.head):
        return done
    if done.timeout is not None:
        raise _failure(verb, path, errno.ETIMEDOUT, f"time was up after {done.timeout:g} s")
    said = text.decode(done.stderr.tail or done.stderr.head).strip()
    cause = said.rpartition(": ")[2]
    if done.returncode in (126, 127):
        told = f"the sandbox cannot run a program that this takes ({text.escape(said[-200:])})"
        raise _failure(verb, path, errno.ENOEXEC, told)
    if cause in _ERRNOS:
        raise _failure(verb, path, _ERRNOS[cause], cause)
    if "can't cd" in said:  # dash gives no cause, and `find` has ruled out the others.
        raise _failure(verb, path, errno.EACCES, os.strerror(errno.EACCES))
    told = "; ".join(done.warnings) or text.escape(said[-200:]) or f"status {done.returncode}"
    raise _failure(verb, path, errno.EIO, told)


def _content(done: Captured, most: int) -> FileContent:
    data = done.stdout.head
    return FileContent(data[:most], len(data) > most or done.stdout.omitted > 0)


def _entries(done: Captured) -> DirectoryListing:
    entries = []
    records = done.stdout.head.split(b"/\n")[:-1]
    for record in records[:MAX_ENTRIES]:
        facts, _, name = record.partition(b" ./")
        try:
            mode, size, mtime = map(int, facts.decode().split(), (16, 10, 10))
        except ValueError:
            continue
        kind = _KINDS.get(mode & 0o170000, "other")
        if name and b"/" not in name:
            entries.append(FileEntry(os.fsdecode(name), kind, size, mode & 0o7777, mtime))
    return DirectoryListing(sorted(entries), len(records) > MAX_ENTRIES or done.stdout.omitted > 0)
