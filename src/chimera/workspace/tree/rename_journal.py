"""The journal of a directory that is being moved into the tree, and its recovery.

To rename a host directory, its contents are first moved into a new directory beside it, which then
takes its name. If that is interrupted, the contents are put back before anyone reads the tree.
A host file that is renamed over another has both names for a moment, and then loses the old one.
An entry on its way from one overlay to another has a spare name for a moment.
"""

import os

from chimera import jsontext, paths, text
from chimera.linux import dirfd, host
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.tree import Tree, is_directory, is_whiteout

FILE = b"move.json"
SPARES = b"spares"
_SPARE = b".chimera-"


def begin(workspace: WorkspaceDir, directory: bytes, spare: bytes, modes: dict[bytes, int]) -> None:
    """`modes` has the true mode of each directory that is opened up for the move."""
    entry = {
        "folder": directory,
        "spare": spare,
        "modes": {text.decode(path): mode for path, mode in modes.items()},
    }
    dirfd.replace_file(workspace.fd, FILE, jsontext.dumps(entry).encode())


def begin_twin(workspace: WorkspaceDir, file: bytes, twin: bytes) -> None:
    """`file` is about to be linked as `twin`, and then deleted."""
    dirfd.replace_file(workspace.fd, FILE, jsontext.dumps({"file": file, "twin": twin}).encode())


def end(workspace: WorkspaceDir) -> None:
    os.unlink(FILE, dir_fd=workspace.fd)


def spare_name() -> bytes:
    return _SPARE + os.urandom(8).hex().encode()


class SpareJournal:
    """The latest spare names. It is rewritten in place, since an install makes a link per file."""

    def __init__(self, workspace: WorkspaceDir) -> None:
        self._workspace = workspace
        self._fd = os.open(SPARES, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=workspace.fd)

    def begin(self, origin: bytes, spares: list[bytes]) -> None:
        """A directory would go back to `origin`. A file's spare is a second name, and just goes."""
        os.pwrite(self._fd, b"\0".join((origin, *spares)) + b"\0\0", 0)

    def close(self) -> None:
        os.close(self._fd)
        os.unlink(SPARES, dir_fd=self._workspace.fd)


def _recover_spares(workspace: WorkspaceDir, tree: Tree) -> None:
    origin, *spares = host.read(SPARES, workspace.fd).partition(b"\0\0")[0].split(b"\0")
    for spare in filter(paths.is_normal, spares):
        directory, name = paths.split(spare)
        status = tree.stat(spare) if name.startswith(_SPARE) else None
        if status and not is_directory(status):
            os.unlink(name, dir_fd=tree.writable(directory))
        elif status and paths.is_normal(origin) and is_directory(tree.stat(paths.parent(origin))):
            there, (home, old_name) = tree.stat(origin), paths.split(origin)
            if there and is_whiteout(there):
                os.unlink(old_name, dir_fd=tree.writable(home))
            elif there:
                old_name = displaced(old_name)
            tree.set_opaque(spare, True)
            _move(tree, spare, home, old_name)
    os.unlink(SPARES, dir_fd=workspace.fd)


def displaced(name: bytes) -> bytes:
    """Where an entry goes if a guest has made another of its name during the move."""
    return name[:200] + b".displaced-" + os.urandom(4).hex().encode()


def recover(workspace: WorkspaceDir, tree: Tree) -> None:
    if workspace.has(SPARES):
        _recover_spares(workspace, tree)
    if not workspace.has(FILE):
        return
    try:
        entry = jsontext.loads(host.read(FILE, workspace.fd))
    except ValueError:  # torn by a crash of the machine, which marks the workspace as suspect
        end(workspace)
        return
    if "twin" in entry:
        _drop_old_name(tree, text.encode(entry["file"]), text.encode(entry["twin"]))
        end(workspace)
        return
    spare = text.encode(entry["spare"])
    if tree.stat(spare):
        _put_back(tree, spare, text.encode(entry["folder"]))
        dirfd.remove_tree(tree.writable(paths.parent(spare)), paths.split(spare)[1])
    tree.restore_modes()
    tree.forget()
    for encoded, mode in sorted(entry["modes"].items(), reverse=True):
        if is_directory(tree.stat(text.encode(encoded))):
            tree.chmod(text.encode(encoded), mode)
    end(workspace)


def _drop_old_name(tree: Tree, file: bytes, twin: bytes) -> None:
    old, new = tree.stat(file), tree.stat(twin)
    if old and new and not is_whiteout(old) and old.st_ino == new.st_ino:
        tree.replace_with_whiteout(file)


def _put_back(tree: Tree, spare: bytes, directory: bytes) -> None:
    pending = [(spare, directory)]
    while pending:
        source, target = pending.pop()
        for name in tree.names(source):
            moved, home = paths.join(source, name), paths.join(target, name)
            moves_directory, there = is_directory(tree.stat(moved)), tree.stat(home)
            if moves_directory and is_directory(there):
                pending.append((moved, home))
            else:
                new_name = displaced(name) if there and not is_whiteout(there) else name
                if moves_directory and there and new_name == name:  # It was emptied and removed.
                    tree.set_opaque(moved, True)
                    dirfd.remove_tree(tree.writable(target), name)
                _move(tree, moved, target, new_name)


def _move(tree: Tree, path: bytes, target: bytes, new_name: bytes) -> None:
    parent, name = paths.split(path)
    above = os.dup(tree.writable(parent))
    try:
        os.rename(name, new_name, src_dir_fd=above, dst_dir_fd=tree.writable(target))
    finally:
        os.close(above)
    tree.forget(path)
