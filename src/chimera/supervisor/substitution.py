"""Puts a run's substitutes in its tree, and takes them out again: see `workspace.substitutes`."""

import os
import stat
from collections.abc import Mapping

from chimera import paths
from chimera.isolation.spec import SandboxSpec
from chimera.linux import dirfd
from chimera.workspace import host_snapshot, pins
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.tree import Tree, permissions, substitutes
from chimera.workspace.tree.scaffold import Scaffold
from chimera.workspace.tree.substitutes import Substitute

_Planned = tuple[Substitute, bytes, os.stat_result]


class Substitution:
    """The blanked settings and marked git indexes that stand in the tree during one start."""

    def __init__(self, workspace: WorkspaceDir) -> None:
        self._workspace = workspace
        self._scaffold = Scaffold()

    def put_in(
        self, spec: SandboxSpec, copies: Mapping[bytes, bytes], tracked: Mapping[bytes, set[bytes]]
    ) -> None:
        """Call before an engine looks at the tree, and before any base is recorded."""
        planned: dict[bytes, _Planned] = {}
        with (
            Tree(self._workspace) as tree,
            dirfd.DirCache(paths.ROOT) as host,
            pins.lower(self._workspace.fd) as lower,
        ):
            for path, content in copies.items():
                if spec.pin and spec.pin.covers(path) and not lower.stat(path):
                    continue  # The host has made it since.
                if (status := host.stat(path)) and not _is_guests(tree, path):
                    is_file = stat.S_ISREG(status.st_mode)
                    mode = permissions.effective_mode(path, status) & 0o777 if is_file else 0o600
                    planned[path] = (Substitute(substitutes.digest(content), mode), content, status)
            for top, names in tracked.items():
                index = paths.join(host_snapshot.git_directory(top), b"index")
                if spec.hidden.shows(index) and not paths.enclosing(
                    index, spec.policy.sources("rw")
                ):
                    if marked := self._marked(tree, lower, index, names):
                        planned[index] = marked
            if not planned:
                return
            substitutes.announce(tree.workspace, {path: it[0] for path, it in planned.items()})
            self._scaffold.put_up(tree, [paths.parent(path) for path in planned], spec.lower)
            for path, (it, content, status) in planned.items():
                substitutes.write(tree, path, content, status, it.mode)

    def _marked(
        self, tree: Tree, host: dirfd.DirCache, index: bytes, names: set[bytes]
    ) -> _Planned | None:
        is_guests = _is_guests(tree, index)
        found = substitutes.read(tree if is_guests else host, index)
        if found is None or not _may_list(found[0], names):
            return None
        from chimera.workspace import gitindex, state
        from chimera.workspace.bases import Bases

        def shared(name: bytes) -> bytes:
            return substitutes.beside(index, name, tree)

        content, status = found
        marked, marks = gitindex.mark(content, names, shared)
        if not marks:
            return None
        if is_guests:
            mode = tree.mode(status)
            content = (substitutes.read(host, index) or (b"",))[0]
        else:
            mode = permissions.effective_mode(index, status) & 0o777
            # The guest goes on from this copy, however long the sandbox waits for a command.
            bases = Bases(self._workspace)
            bases.add(index, state.of(status)._replace(digest=state.hash_content(index, content)))
            bases.save()
        unchanged = substitutes.digest(gitindex.unmark(content, {}, shared))
        return Substitute(unchanged, mode, marks, is_guests), marked, status

    def take_out(self) -> None:
        """Call after the engine has taken out its own directories."""
        with Tree(self._workspace) as tree:
            substitutes.take_out(tree)
            self._scaffold.take_down(tree)


def _is_guests(tree: Tree, path: bytes) -> bool:
    """Whether an earlier run has made, changed or deleted what is there."""
    return bool(tree.stat(path) or tree.replaced(path))


def _may_list(index: bytes, names: set[bytes]) -> bool:
    """Version 4 leaves out the starts of names, and a split index has most of them elsewhere."""
    return index[7:8] == b"\4" or b"link\0" in index or any(name in index for name in names)
