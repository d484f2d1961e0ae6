"""The commands that read, write and list files as a sandbox's guests see them.

Since they run in the sandbox, the policy applies and a symlink leads nowhere that a guest
could not go. That takes `sh`, `dd`, `cat`, `mkdir`, `find` and `stat` there, GNU's or BusyBox's.
What comes back is the guest's word: it is bounded and checked.
"""

import errno
import os
import stat
from typing import NamedTuple

from chimera import text
from chimera.api.arguments import Path, encode_word
from chimera.api.capture import Captured, CaptureRequest
from chimera.errors import ChimeraError, UsageError
from chimera.linux import host

MAX_FILE_SIZE = 64 << 20
MAX_ENTRIES = 10_000

_MAX_PATH = 4095
_TIMEOUT = 60
_MIN_LIMIT = 1 << 14  # for the text of an error
_MAX_ENTRY_SIZE = 320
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
    """A file operation failed. `errno` is what the guest was told, or EIO if that is not known."""

    def __str__(self) -> str:
        return str(self.strerror)


class FileContent(NamedTuple):
    """What `read_file` returns."""

    data: bytes
    more: bool
    """The file goes on."""


class FileEntry(NamedTuple):
    """One name in a directory."""

    name: str
    """As `os.fsdecode` gives it."""
    kind: str
    """`file`, `folder`, `link` or `other`."""
    size: int
    mode: int
    mtime: int


class DirectoryListing(NamedTuple):
    """What `list_dir` returns."""

    entries: list[FileEntry]
    """Sorted by name."""
    more: bool
    """The directory has more than `MAX_ENTRIES`."""


class FileCommand(NamedTuple):
    """A script that does one thing to a path, and that says why it could not."""

    verb: str
    path: bytes
    script: str
    limit: int
    parameters: tuple[str, ...] = ()
    input: bytes = b""

    def request(self, *, is_up: bool) -> CaptureRequest:
        """`is_up`: the sandbox is, so that the command's directory does not choose a project."""
        if not 0 < len(self.path) <= _MAX_PATH:
            raise UsageError(
                f"a path has 1 to {_MAX_PATH:,} bytes, and this has {len(self.path):,}"
            )
        script, env = self.script, {}
        is_in_home = self.path.partition(b"/")[0] == b"~"
        if is_in_home:  # A HOME that the policy sets wins over this.
            script, env = _IN_HOME + script, {"HOME": os.fsdecode(host.home())}
        is_absolute = is_in_home or self.path.startswith(b"/")
        target = self.path if is_absolute else b"./" + self.path
        args = ("/bin/sh", "-c", _START + script, "sh", os.fsdecode(target), *self.parameters)
        cwd = "/" if is_absolute and is_up else None  # A guest may have removed the current one.
        return CaptureRequest(args, max(self.limit, _MIN_LIMIT), self.input, _TIMEOUT, cwd, env)

    def checked(self, done: Captured) -> Captured:
        # `find` also fails if an entry goes while it lists.
        is_partial = self.verb == "list" and done.returncode == 1 and done.stdout.head
        if done.returncode == 0 or is_partial:
            return done
        raise self.error(*_cause(done))

    def error(self, number: int, cause: str) -> FileError:
        return FileError(number, f"cannot {self.verb} {text.show(self.path)}: {cause}")


def reading(path: Path, offset: int, limit: int) -> FileCommand:
    if not (0 <= offset < 1 << 62 and 0 <= limit <= MAX_FILE_SIZE):
        raise UsageError(f"a read starts at 0 or later, and takes up to {MAX_FILE_SIZE >> 20} MiB")
    parameters = (str(offset), str(limit + 1))
    return FileCommand("read", encode_word(path), _REGULAR + _READ, limit + 1, parameters)


def writing(path: Path, data: bytes) -> FileCommand:
    if len(data) > MAX_FILE_SIZE:
        raise UsageError(
            f"a write takes up to {MAX_FILE_SIZE >> 20} MiB; join parts with a command"
        )
    return FileCommand("write", encode_word(path), _REGULAR + _WRITE, 0, input=data)


def listing(path: Path) -> FileCommand:
    return FileCommand("list", encode_word(path), _LIST, 2 * (MAX_ENTRIES + 1) * _MAX_ENTRY_SIZE)


def _cause(done: Captured) -> tuple[int, str]:
    """The errno of a script that failed, and the cause in words."""
    if done.timeout is not None:
        return errno.ETIMEDOUT, f"time was up after {done.timeout:g} s"
    stderr = text.decode(done.stderr.tail or done.stderr.head).strip()
    cause, excerpt = stderr.rpartition(": ")[2], text.escape(stderr[-200:])
    if done.returncode in (126, 127):
        return errno.ENOEXEC, f"the sandbox cannot run a program that this takes ({excerpt})"
    if cause in _ERRNOS:
        return _ERRNOS[cause], cause
    if "can't cd" in stderr:  # dash gives no cause, and `find` has ruled out the others.
        return errno.EACCES, os.strerror(errno.EACCES)
    return errno.EIO, "; ".join(done.warnings) or excerpt or f"status {done.returncode}"


def content(done: Captured, limit: int) -> FileContent:
    data = done.stdout.head
    return FileContent(data[:limit], len(data) > limit or done.stdout.omitted > 0)


def entries(done: Captured) -> DirectoryListing:
    found = []
    records = done.stdout.head.split(b"/\n")[:-1]
    for record in records[:MAX_ENTRIES]:
        facts, _, name = record.partition(b" ./")
        try:
            mode, size, mtime = map(int, facts.decode().split(), (16, 10, 10))
        except ValueError:
            continue
        kind = _KINDS.get(mode & 0o170000, "other")
        if name and b"/" not in name:
            found.append(FileEntry(os.fsdecode(name), kind, size, mode & 0o7777, mtime))
    return DirectoryListing(sorted(found), len(records) > MAX_ENTRIES or done.stdout.omitted > 0)
