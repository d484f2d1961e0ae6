"""Hiding paths.

A mount over a secret makes it unreadable and keeps it in place. But it needs something to sit
on, and the kernel drops it if the host replaces that. So each overlay also gets a *mask*, an
extra lower layer above the host's with a placeholder or whiteout at every hidden path. What the
host puts there later, the guest never sees.
"""

import os
import stat

from chimera import paths
from chimera.engines.kernel import layout, mount_steps
from chimera.engines.kernel.layout import MountLayer
from chimera.engines.kernel.mount_steps import bind_read_only, in_view, mkdir, mknod
from chimera.engines.path_checks import SYSTEM
from chimera.isolation import landlock
from chimera.isolation.spec import SandboxSpec
from chimera.isolation.steps import Step
from chimera.linux import sockets
from chimera.policy.visibility.hidden_paths import DIRECTORY, FILE, MISSING
from chimera.workspace.tree import Tree, permissions

# A socket, because not even root can open one, and git, grep and tar pass over it quietly.
PLACEHOLDER = stat.S_IFSOCK
_WHITEOUT = stat.S_IFCHR
COVERS = {DIRECTORY: b"closed-directory", FILE: b"closed-file"}
"""What is mounted over a hidden path of each kind."""


class Masks:
    """Works out each layer's mask and the mounts over hidden paths, and gives their steps."""

    def __init__(self, spec: SandboxSpec, layers: list[MountLayer], tree: Tree) -> None:
        self._spec, self._tree = spec, tree
        self._statuses: dict[bytes, os.stat_result | None] = {}
        self._by_layer: dict[bytes, dict[bytes, str]] = {}
        self._points: dict[bytes, dict[bytes, int]] = {}
        self.lowers: dict[bytes, list[bytes]] = {}
        """The directories of each mask that has been built, topmost first."""
        self.covered: dict[bytes, str] = {}
        """The paths to mount over, and whether each is a directory or a file."""
        overlays = {
            layer.path for layer in layers if layer.writes != layout.BOUND and not layer.of_skeleton
        }
        places = {*(layer.path for layer in layers), *spec.policy.rw, *SYSTEM}
        changed = bool(tree.names(paths.ROOT))
        # Most hidden paths share a few directories.
        around = {above: paths.enclosing(above, places) for above in paths.above(spec.hidden.kinds)}
        for path, kind in spec.hidden.kinds.items():
            if spec.pin and spec.pin.covers(path) and self._lstat(path) is None:
                kind = MISSING  # The host has made it since.
            place = path if path in places else around.get(paths.parent(path))
            masked = place in overlays and (kind == MISSING or path not in spec.mounts)
            if masked and path in spec.hidden.state:
                kind = MISSING
            if place and masked:
                self._by_layer.setdefault(place, {})[self._first_missing(path, kind)] = kind
            if changed and place not in spec.policy.rw and place not in SYSTEM:
                kind = self._as_changed(path, kind)
            if kind != MISSING and not paths.within(path, b"/dev"):
                self.covered[path] = kind
        for layer in (layer for layer in layers if layer.path in spec.hidden.visibility.closed):
            place = paths.enclosing(paths.parent(layer.path), places)
            if place in overlays and layer.path not in spec.mounts:
                self._by_layer.setdefault(place or b"", {})[layer.path] = DIRECTORY
        self._sockets: list[bytes] = []
        """Those that --rw would lay open, where Landlock cannot refuse them."""
        if spec.policy.rw and spec.landlock < landlock.ABI_SOCKET_PATHS:
            spared = {*self.covered, *spec.policy.socket, *SYSTEM}
            found = sockets.below(spec.policy.rw)
            self._sockets = [path for path in found if not paths.enclosing(path, spared)]

    def _lstat(self, path: bytes) -> os.stat_result | None:
        if path not in self._statuses:
            try:
                self._statuses[path] = os.lstat(self._spec.lower(path))
            except OSError:
                self._statuses[path] = None
        return self._statuses[path]

    def _first_missing(self, path: bytes, kind: str) -> bytes:
        while kind == MISSING and self._lstat(above := paths.parent(path)) is None:
            path = above
        return path

    def _as_changed(self, path: bytes, kind: str) -> str:
        """What a resumed workspace shows at a hidden path."""
        status = self._tree.stat(path)
        if status is None:
            return MISSING if self._tree.replaced(path) else kind
        if kind == MISSING and path not in self._spec.hidden.asked:
            return MISSING  # the guest's own
        return {stat.S_IFDIR: DIRECTORY, stat.S_IFREG: FILE}.get(
            stat.S_IFMT(status.st_mode), MISSING
        )

    def add_point(self, layer: MountLayer, path: bytes, kind: int) -> None:
        """Show an empty file or directory to mount on. One in the tree would count as a change."""
        self._points.setdefault(layer.path, {})[path] = kind

    def directories(self) -> set[bytes]:
        """Those that the masks have on the way to hidden paths and mount points."""
        hidden = [path for entries in self._by_layer.values() for path in entries]
        return paths.above(hidden + [path for each in self._points.values() for path in each])

    def build(self, layer: MountLayer, name: bytes) -> list[Step]:
        """The steps that make a layer's mask."""
        entries = self._by_layer.get(layer.path, {})
        top = {
            path: {FILE: PLACEHOLDER, DIRECTORY: stat.S_IFDIR, MISSING: _WHITEOUT}[kind]
            for path, kind in entries.items()
        }
        # A placeholder directory would merge with the host's, but for a whiteout in between.
        under = {path: _WHITEOUT for path, kind in entries.items() if kind == DIRECTORY}
        trees = {name + b"+": self._points.get(layer.path), name: top, name + b"-": under}
        needed = {directory: nodes for directory, nodes in trees.items() if nodes}
        self.lowers[name] = list(needed)
        return [step for each in needed for step in self._tree_of(each, layer, needed[each])]

    def _tree_of(self, name: bytes, layer: MountLayer, nodes: dict[bytes, int]) -> list[Step]:
        start = 0 if layer.path == paths.ROOT else len(layer.path)
        steps = mkdir(name, layer.mode)
        made = {layer.path}
        whiteout = b""

        def make_directory(directory: bytes) -> bool:
            if directory not in made:
                status = self._lstat(directory)
                if not status or not stat.S_ISDIR(status.st_mode):
                    return False
                make_directory(paths.parent(directory))
                steps.extend(
                    mkdir(name + directory[start:], permissions.effective_mode(directory, status))
                )
                steps.extend(mount_steps.own_like(name + directory[start:], status))
                made.add(directory)
            return True

        for path, node in nodes.items():
            if make_directory(paths.parent(path)):
                spot = name + path[start:]
                if stat.S_ISDIR(node):
                    steps += mkdir(spot, stat.S_IMODE(node))
                    made.add(path)
                elif node == _WHITEOUT and whiteout:  # A link costs half as much as a new node.
                    steps.append(mount_steps.link(whiteout, spot))
                else:
                    steps.append(mknod(spot, node))
                    whiteout = spot if node == _WHITEOUT else whiteout
        return steps

    def cover(self) -> list[Step]:
        if not (self.covered or self._sockets or self._spec.policy.mapped):
            return []
        steps = [*mkdir(COVERS[DIRECTORY], 0), mknod(COVERS[FILE], PLACEHOLDER)]
        for path, kind in (*self.covered.items(), *((path, FILE) for path in self._sockets)):
            steps += bind_read_only(COVERS[kind], path)
        return steps

    def pin(self) -> list[Step]:
        """Below --rw a rename reaches the host, so make mount points of what must not move."""
        rw = set(self._spec.policy.rw)
        pinned = {
            directory
            for path in ((*self.covered, *self._spec.policy.ro) if rw else ())
            for directory in paths.ancestors(path)
            if directory not in rw and paths.enclosing(directory, rw)
        }
        return [
            step for path in sorted(pinned) for step in mount_steps.bind(in_view(path), path, 0)
        ]
