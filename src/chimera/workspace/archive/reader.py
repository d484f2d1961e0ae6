"""Reads an archive into a new workspace.

An archive is untrusted. Nothing is made through a symlink or outside the new workspace, and
devices, setuid bits and the policy's grants do not come in.
"""

import base64
import importlib
import io
import json
import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple, cast

from chimera import events, paths, text
from chimera.errors import WorkspaceError
from chimera.linux import dirfd, host
from chimera.workspace import bases, manifest, state, store, view
from chimera.workspace.archive import ACL, END, MAX_HEADER, MTIME, OPAQUE, XATTRS, foreign
from chimera.workspace.progress import Progress
from chimera.workspace.tree import ACCESS_ACL, OWN_XATTRS, Tree
from chimera.workspace.tree.copying import link

MAX_ENTRIES = 2_000_000
MAX_BYTES = 64 << 30
MAX_APPARENT_SIZE = 1 << 40
MAX_PATH = 64 << 10
_MAX_IN_FILE = {
    manifest.FILE: 16 << 20,
    bases.FILE: 1 << 30,
    bases.COPIES: MAX_BYTES,
    events.FILE: 1 << 30,
}
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}


class _Input:
    """The archive, decompressed a piece at a time, and rationed while tarfile reads headers.

    tarfile's own decompression has no bound on memory. It also reads an extended header or a
    sparse map into memory, whatever size that claims.
    """

    def __init__(self, file: io.BufferedReader) -> None:
        start = file.peek(8)
        module = next((m for magic, m in _COMPRESSIONS.items() if start.startswith(magic)), None)
        self._file: IO[bytes] = importlib.import_module(module).open(file) if module else file
        self._header_budget: int | None = None

    @contextmanager
    def headers(self) -> Iterator[None]:
        """Around each call in which tarfile reads the headers of one member."""
        self._header_budget = MAX_HEADER + 2 * tarfile.RECORDSIZE  # It reads whole records.
        try:
            yield
        finally:
            self._header_budget = None

    def read(self, size: int) -> bytes:
        if self._header_budget is not None:
            self._header_budget -= size
            if size < 0 or self._header_budget < 0:
                raise ValueError(f"a header is larger than {MAX_HEADER >> 20} MiB")
        try:
            return self._file.read(size)
        except Exception as error:  # Each compression has errors of its own.
            if isinstance(error, OSError) and error.errno:
                raise
            raise ValueError(f"it cannot be unpacked ({error})") from None


class _Attributes(NamedTuple):
    """What an entry gets last. A directory's are kept until the end, in place of its header."""

    owner: tuple[int, int]
    mtime: int
    mode: int | None
    is_opaque: bool


def import_(
    home: store.Store, source: io.BufferedReader, name: str | None, progress: Progress
) -> str:
    """Returns the id of the new workspace."""
    with home.building() as new, view.explained("import the archive"):
        try:
            _Importer(new, _Input(source), progress).read()
        except manifest.NewerFormatError as newer:
            raise WorkspaceError(
                f"the archive uses {newer}, which is newer than this Chimera; "
                "upgrade chimera-sandbox to import it"
            ) from None
        except (tarfile.TarError, ValueError, OverflowError, RecursionError) as flaw:
            raise WorkspaceError(
                f"the archive cannot be imported: {text.escape(str(flaw))}; "
                "make one with `chimera workspace export`"
            ) from None
        new.reveal(name)
    new.close()
    return new.id


class _Importer:
    """Fills one new workspace from the members of an archive."""

    def __init__(self, new: store.WorkspaceDir, source: _Input, progress: Progress) -> None:
        self._new, self._source, self._progress = new, source, progress
        self._budget = MAX_BYTES
        self._local = foreign.local_whiteout_format(new)
        self._directories: list[tuple[bytes, _Attributes]] = []
        self._nesting = 0

    def read(self) -> None:
        described = None
        self._progress.begin("importing")
        with self._open() as tar, Tree(self._new, described=self._local) as tree:
            for info in self._members(tar):
                name = text.encode(info.name)
                if described is None:
                    if name != manifest.FILE:
                        raise ValueError("it does not start with a manifest")
                    content = io.BytesIO()
                    self._extract(tar, info, content, _MAX_IN_FILE[name])
                    described = manifest.decode(content.getvalue())
                elif name == END:
                    break
                elif name in _MAX_IN_FILE and not self._new.has(name) and name != manifest.FILE:
                    fd = os.open(name, dirfd.CREATE, 0o600, dir_fd=self._new.fd)
                    with open(fd, "wb") as file:
                        self._extract(tar, info, file, _MAX_IN_FILE[name])
                else:
                    self._add(tar, info, tree)
            else:
                raise ValueError("it is cut short")
            # A compressed stream's checksum is only verified at its end.
            if len(self._source.read(state.CHUNK)) == state.CHUNK:
                raise ValueError("something follows its end")
            for path, attributes in reversed(self._directories):
                _set_attributes(tree, path, attributes)
            tree.forget()
            self._finish(tree, described)

    def _open(self) -> tarfile.TarFile:
        with self._source.headers():  # This reads the first member's.
            return tarfile.open(
                fileobj=cast("IO[bytes]", self._source), mode="r|", encoding="utf-8"
            )

    def _members(self, tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
        for _ in range(MAX_ENTRIES):
            with self._source.headers():
                info = tar.next()
            if info is None:
                return
            is_known = info.type in tarfile.SUPPORTED_TYPES and info.type != tarfile.GNUTYPE_SPARSE
            if not is_known or tar.pax_headers or "GNU.sparse.major" in info.pax_headers:
                raise ValueError("a header is of a kind that Chimera does not write")
            tar.members.clear()  # type: ignore[attr-defined]
            self._progress.tick()
            yield info
        raise ValueError(f"it has more than {MAX_ENTRIES:,} entries")

    def _extract(
        self, tar: tarfile.TarFile, info: tarfile.TarInfo, out: IO[bytes], limit: int
    ) -> None:
        stretches: list[tuple[int, int]] = info.sparse or [(0, info.size)]  # type: ignore[assignment]
        if not info.isreg() or not 0 <= info.size <= limit:
            raise ValueError(
                f"{text.quote(info.name)} is no file, or larger than {text.size(limit)}"
            )
        end = 0
        for start, length in stretches:
            if not end <= start <= start + length <= info.size:
                raise ValueError(f"the holes of {text.quote(info.name)} make no sense")
            end = start + length
            self._budget -= length
        if self._budget < 0:
            raise ValueError(f"it holds more than {MAX_BYTES >> 30} GiB")
        data_size = sum(length for _, length in stretches)
        if not 0 <= tar.offset - info.offset_data - data_size < tarfile.BLOCKSIZE:
            raise ValueError(f"the holes of {text.quote(info.name)} make no sense")
        assert tar.fileobj
        for start, length in stretches:
            out.seek(start)
            for offset in range(0, length, state.CHUNK):
                wanted = min(state.CHUNK, length - offset)
                if out.write(tar.fileobj.read(wanted)) < wanted:
                    raise ValueError("it is cut short")
        out.truncate(info.size)

    def _add(self, tar: tarfile.TarFile, info: tarfile.TarInfo, tree: Tree) -> None:
        path = _in_tree(info.name)
        if tree.stat(path) or not _is(stat.S_IFDIR, tree.stat(paths.parent(path))):
            raise ValueError(f"{text.quote(info.name)} comes twice, or is not in a directory")
        directory, name = tree.locate(path)
        if info.isdir():
            os.mkdir(name, 0o700, dir_fd=directory)
            _set_xattrs(dirfd.through_proc(tree.at(path)), info)
            if ACL in info.pax_headers:
                tree.chmod(path, 0o700)
            tree.set_opaque(path, OPAQUE in info.pax_headers)
            self._directories.append((path, _attributes(info)))
            self._nesting = foreign.check_paths([path], self._nesting)
            return
        if info.islnk():
            if not _is(stat.S_IFREG, tree.stat(_in_tree(info.linkname))):
                raise ValueError(f"{text.quote(info.name)} is a link to no file")
            link(tree, _in_tree(info.linkname), path)
            return
        if info.ischr() and (info.devmajor, info.devminor) == (0, 0):
            tree.white_out(path)
            return
        if info.issym():
            os.symlink(text.encode(info.linkname), name, dir_fd=directory)
        elif info.isfifo():
            os.mkfifo(name, 0o600, dir_fd=directory)
        elif info.isreg():
            with open(os.open(name, dirfd.CREATE, 0o600, dir_fd=directory), "wb") as file:
                self._extract(tar, info, file, MAX_APPARENT_SIZE)
                _set_xattrs(file.fileno(), info)
        else:
            raise ValueError(f"{text.quote(info.name)} is a device, which no workspace holds")
        _set_attributes(tree, path, _attributes(info))

    def _finish(self, tree: Tree, described: manifest.Manifest | None) -> None:
        assert described
        records = foreign.read_bases(self._new)
        # Inode numbers mean nothing here, so only content can show that a file is unchanged.
        here = {path: base._replace(inode=0, ctime=0) for path, base in records.items()}
        bases.write(self._new.fd, bases.FILE, here)
        opaque = {path: attributes.is_opaque for path, attributes in self._directories}
        self._new.save(foreign.adopt(self._new, tree, described, self._local, opaque))


def _is(kind: int, status: os.stat_result | None) -> bool:
    return status is not None and stat.S_IFMT(status.st_mode) == kind


def _in_tree(name: str) -> bytes:
    top, _, rest = text.encode(name).partition(b"/")
    if top != store.TREE or not rest or len(rest) > MAX_PATH or not paths.is_normal(b"/" + rest):
        raise ValueError(f"{text.quote(name[:200])} has no place in a workspace")
    return b"/" + rest


def _set_xattrs(file: int | bytes, info: tarfile.TarInfo) -> None:
    encoded = json.loads(info.pax_headers.get(XATTRS, "{}"))
    if not isinstance(encoded, dict):
        raise ValueError(f"the xattrs of {text.quote(info.name)} make no sense")
    for name, value in encoded.items():
        is_allowed = name.startswith("user.") and not name.startswith(OWN_XATTRS)
        if not is_allowed or not isinstance(value, str):
            raise ValueError(f"{text.quote(info.name)} has the forbidden xattr {text.quote(name)}")
        os.setxattr(file, name, base64.b64decode(value))
    if ACL in info.pax_headers:
        try:
            os.setxattr(file, ACCESS_ACL, base64.b64decode(info.pax_headers[ACL]))
        except OSError as error:
            raise ValueError(
                f"the ACL of {text.quote(info.name)} cannot be kept here ({error.strerror})"
            ) from None


def _attributes(info: tarfile.TarInfo) -> _Attributes:
    mtime = int(info.pax_headers.get(MTIME, int(info.mtime) * 10**9))
    if abs(mtime) >= 1 << 92 or not (-1 <= info.uid < 1 << 32 and -1 <= info.gid < 1 << 32):
        raise ValueError(f"{text.quote(info.name[-200:])} has an impossible time or owner")
    mode = None if info.issym() else info.mode & (0o3777 if info.isdir() else 0o1777)
    return _Attributes((info.uid, info.gid), mtime, mode, OPAQUE in info.pax_headers)


def _set_attributes(tree: Tree, path: bytes, wanted: _Attributes) -> None:
    directory, name = tree.locate(path)
    if os.geteuid() == 0 and host.can_give(*wanted.owner):
        os.chown(name, *wanted.owner, dir_fd=directory, follow_symlinks=False)
    os.utime(name, ns=(wanted.mtime, wanted.mtime), dir_fd=directory, follow_symlinks=False)
    if wanted.mode is not None:
        dirfd.chmod_at(directory, name, wanted.mode)
