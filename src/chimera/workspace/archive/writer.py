"""Writes a workspace as an archive, with the compression that its name asks for."""

import base64
import importlib
import json
import os
import tarfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import IO

from chimera import events, text
from chimera.errors import UsageError
from chimera.linux import dirfd
from chimera.workspace import bases, manifest, state, store, view
from chimera.workspace.archive import ACL, END, MAX_HEADER, MTIME, OPAQUE, XATTRS
from chimera.workspace.bases.walk import WalkEntry, walk
from chimera.workspace.progress import Progress
from chimera.workspace.tree import ACCESS_ACL, Tree, raw_acl, user_xattrs
from chimera.workspace.tree.sparse import bridged, extents

_MODULES = {
    **dict.fromkeys((b".gz", b".tgz"), "gzip"),
    **dict.fromkeys((b".bz2", b".tbz", b".tbz2"), "bz2"),
    **dict.fromkeys((b".xz", b".txz"), "lzma"),
}
_OTHERS = (b".zip", b".7z", b".zst", b".tzst", b".lz", b".lz4", b".lzma")


_TYPES = {
    state.FILE: tarfile.REGTYPE,
    state.DIRECTORY: tarfile.DIRTYPE,
    state.LINK: tarfile.SYMTYPE,
    state.FIFO: tarfile.FIFOTYPE,
    state.DELETED: tarfile.CHRTYPE,
    state.OTHER: tarfile.CHRTYPE,
}


def export_file(workspace: store.WorkspaceDir, path: bytes, progress: Progress) -> None:
    packed = _compressor_for(path)
    with view.explained(f"write {text.show(path)}"):
        try:
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            raise UsageError(
                f"{text.show(path)} exists; remove it, or choose another name"
            ) from None
        try:
            with open(fd, "wb") as file:
                with packed(file) as out:
                    export(workspace, out, progress)
                file.flush()
                os.fsync(fd)
        except BaseException:
            os.unlink(path)
            raise


def _compressor_for(path: bytes) -> Callable[[IO[bytes]], AbstractContextManager[IO[bytes]]]:
    """What to wrap the file in. Leaving the wrapper does not close the file."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (b".patch", b".diff"):
        raise UsageError("export writes no patch; `chimera workspace diff ID --patch` prints one")
    if suffix in _OTHERS:
        raise UsageError(
            f"export writes no {text.show(suffix)} file; end the name with .tar, .tar.gz, "
            ".tar.bz2, .tar.xz or .db"
        )
    if suffix not in _MODULES:
        return nullcontext
    try:
        module = importlib.import_module(_MODULES[suffix])
    except ImportError:
        raise UsageError(
            f"this Python was built without {_MODULES[suffix]}; end the name with .tar"
        ) from None
    return lambda file: module.open(file, "wb")


def export(workspace: store.WorkspaceDir, out: IO[bytes], progress: Progress) -> None:
    with view.reading(workspace, progress, exclusive=True) as opened:
        workspace.refuse_unfinished()
        # Grants mean nothing elsewhere, and --env values may be secrets.
        portable = workspace.manifest._replace(policy=workspace.manifest.policy.restrictions())
        _write_file(out, manifest.FILE, portable.encode())
        _write_bases(out, opened.bases)
        if workspace.has(events.FILE):
            with open(os.open(events.FILE, dirfd.READ, dir_fd=workspace.fd), "rb", 0) as file:
                info = tarfile.TarInfo(text.decode(events.FILE))
                _write_regular(out, info, file.fileno(), os.fstat(file.fileno()).st_size)
        progress.begin("exporting", workspace.manifest.entries)
        first_names: dict[int, str] = {}
        for entry in walk(opened.tree, opened.bases):
            progress.tick()
            _write_entry(out, opened.tree, entry, first_names)
        # Without this a reader could not tell a whole archive from one cut between two entries.
        _write_file(out, END, b"")
        out.write(bytes(2 * tarfile.BLOCKSIZE))


def _header(info: tarfile.TarInfo) -> bytes:
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def _write_file(out: IO[bytes], name: bytes, content: bytes) -> None:
    info = tarfile.TarInfo(text.decode(name))
    info.size = len(content)
    out.write(_header(info) + content + bytes(-len(content) % tarfile.BLOCKSIZE))


def _write_bases(out: IO[bytes], recorded: bases.Bases) -> None:
    """With only those copies that a base still points to. The rest are no part of any change."""
    records, info = {}, tarfile.TarInfo(text.decode(bases.COPIES))
    for path, base in recorded.records.items():
        content = recorded.content(path, base)
        records[path] = base._replace(copy=-1 if content is None else info.size)
        info.size += len(content or b"")
    _write_file(out, bases.FILE, b"".join(bases.encode(records.items())))
    if info.size:
        out.write(_header(info))
        for path, base in recorded.records.items():
            out.write(recorded.content(path, base) or b"")
        out.write(bytes(-info.size % tarfile.BLOCKSIZE))


def _write_entry(out: IO[bytes], tree: Tree, entry: WalkEntry, first_names: dict[int, str]) -> None:
    path, new = entry.path, entry.new
    info = tarfile.TarInfo(text.decode(store.TREE + path))
    info.type, info.mode, info.uid, info.gid = _TYPES[new.kind], new.mode, new.uid, new.gid
    info.mtime = max(new.mtime // 10**9, 0)
    extra = info.pax_headers = {MTIME: str(new.mtime)}
    if new.kind in (state.FILE, state.DIRECTORY):
        if acl := raw_acl(dirfd.through_proc(*tree.locate(path)), ACCESS_ACL):
            extra[ACL] = base64.b64encode(acl).decode()
    if new.kind == state.LINK:
        info.linkname = text.decode(tree.readlink(path))
    elif new.kind == state.FILE and new.inode in first_names:
        info.type, info.linkname = tarfile.LNKTYPE, first_names[new.inode]
    elif new.kind == state.DIRECTORY:
        extra.update(_xattr_headers(state.directory_xattrs(tree, path)))
        if tree.is_opaque(path):
            extra[OPAQUE] = "y"
    if info.type != tarfile.REGTYPE:
        out.write(_header(info))
        return
    if entry.status.st_nlink > 1:
        first_names[new.inode] = info.name
    with open(tree.open(path), "rb", 0) as file:
        extra.update(_xattr_headers(user_xattrs(file.fileno())))
        _write_regular(out, info, file.fileno(), new.size)


def _xattr_headers(xattrs: dict[str, bytes]) -> dict[str, str]:
    encoded = {name: base64.b64encode(value).decode() for name, value in xattrs.items()}
    return {XATTRS: json.dumps(encoded)} if encoded else {}


def _write_regular(out: IO[bytes], info: tarfile.TarInfo, fd: int, size: int) -> None:
    """A file with holes goes in GNU tar's sparse format 0.1."""
    stretches = bridged(list(extents(fd, size)), MAX_HEADER // 64)
    info.size = sum(length for _, length in stretches)
    if 8**11 <= info.size < size:
        stretches, info.size = [(0, size)], size
    if info.size < size:
        numbers = [number for stretch in (*stretches, (size, 0)) for number in stretch]
        info.pax_headers = {
            **info.pax_headers,
            "GNU.sparse.size": str(size),
            "GNU.sparse.numblocks": str(len(stretches) + 1),
            "GNU.sparse.map": ",".join(map(str, numbers)),
        }
    out.write(_header(info))
    for start, length in stretches:
        for offset in range(start, start + length, state.CHUNK):
            out.write(os.pread(fd, min(state.CHUNK, start + length - offset), offset))
    out.write(bytes(-info.size % tarfile.BLOCKSIZE))
