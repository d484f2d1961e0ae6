"""A root with things at other places than the host has them.

The ordinary view is built first, with everything at its host path. The guest's root is then put
together from binds of that. So a write lands in the tree under the host's path, whatever the guest
calls it, and what is hidden stays hidden under every name.
"""

import errno
import os
import stat

from chimera import paths, text
from chimera.engines.kernel import layout
from chimera.engines.kernel.masks import COVERS, Masks
from chimera.engines.kernel.mount_steps import (
    SAFE,
    below,
    graft,
    in_view,
    mkdir,
    mknod,
    mount,
    restrict,
    symlink,
)
from chimera.errors import SetupError
from chimera.isolation import landlock
from chimera.isolation.spec import SandboxSpec
from chimera.isolation.steps import FD_A, Step, send
from chimera.linux import abi, mounts, sockets
from chimera.policy.visibility.hidden_paths import DIRECTORY, FILE, MISSING
from chimera.policy.visibility.places import (
    MEMORY,
    NOTHING,
    READ_ONLY,
    SHOWN,
    THROUGH,
    Place,
    Places,
    moved,
)
from chimera.workspace.tree import Tree

_GUEST = b"guest"
_SEALED = SAFE | abi.MS_RDONLY


class RootFs:
    """The steps for --rootfs, --only, --tmpfs and SRC:DEST, and the paths that they map."""

    def __init__(self, spec: SandboxSpec, shape: layout.Layout, masks: Masks, tree: Tree) -> None:
        """Adds the mount points that the host lacks to `shape` and `masks`."""
        self._spec, self._shape, self._masks, self._tree = spec, shape, masks, tree
        self.places = places = Places(spec.policy)
        self._layers = {layer.path: layer for layer in shape.layers}
        self._in_skeleton = {entry.path for entry in shape.skeleton}
        self.fixed = {place.source for place in places.all.values() if place.source}
        """Host paths that must not be renamed."""
        self.writable = [path for path, p in places.all.items() if p.kind in (MEMORY, THROUGH)]
        """The guest's paths that take writes and are no part of the ordinary view."""
        whole = abi.OPEN_TREE_CLONE | abi.AT_RECURSIVE | os.O_CLOEXEC
        self.steps = [
            Step("open_tree", abi.AT_FDCWD, in_view(paths.ROOT), whole, into=FD_A),
            send("whole", FD_A),
            *mkdir(_GUEST, 0o755),
        ]
        """They follow the ordinary view's, and end in the new root."""
        for path, place in places.all.items():
            if path != paths.ROOT:
                self.steps += self._point(path, place)
            self.steps += self._fill(path, place)
        if places.all[paths.ROOT].kind == NOTHING:
            sealed = abi.words(abi.MS_RDONLY, 0, 0, 0)
            self.steps.append(Step("mount_setattr", abi.AT_FDCWD, _GUEST, 0, sealed, 32))
        self.steps.append(Step("chdir", _GUEST))

    def _fill(self, path: bytes, place: Place) -> list[Step]:
        spot = below(_GUEST, path)
        if place.source is None:
            options = b"mode=1777" if place.kind == MEMORY else b"mode=755"
            mem = self._spec.policy.mem  # Without a cgroup, nothing else would count these files.
            options += b",size=%d" % mem if mem else b""
            return [mount(b"tmpfs", spot, SAFE, options, path)]
        if os.path.islink(place.source):
            return []
        if place.kind == THROUGH:
            return self._through(place.source, spot)
        steps = [graft(in_view(place.source), spot, place.source)]
        if place.kind == READ_ONLY:
            steps.append(restrict(spot, _SEALED, path))
        return steps

    def _through(self, source: bytes, spot: bytes) -> list[Step]:
        """The host's own directory has none of the view's covers, so it gets its own."""
        spec = self._spec
        closed = {path: kind for path, kind in spec.hidden.kinds.items() if kind != MISSING}
        for point, mounted in spec.mounts.items():
            if mounted.kind in mounts.NOT_FILES or point == b"/dev":
                if paths.within(point, source) and mounted.kind != b"autofs":
                    closed[point] = DIRECTORY if os.path.isdir(point) else FILE
        if spec.landlock < landlock.ABI_SOCKET_PATHS:
            closed.update(
                dict.fromkeys(set(sockets.below((source,))) - {*spec.policy.socket}, FILE)
            )

        def inside(path: bytes) -> bool:
            within = path != source and paths.within(path, source)
            return within and not paths.enclosing(paths.parent(path), closed)

        covers = {path: COVERS[closed[path]] for path in filter(inside, closed)}
        # Those of the view, with the workspace's changes and whatever is granted below.
        shown = [path for path in (*spec.policy.ro, *spec.policy.cow) if inside(path)]
        # Only a mount point cannot be renamed, which would take a path from under its cover.
        parents = {
            parent
            for path in (*covers, *shown)
            for parent in paths.ancestors(path)
            if inside(parent)
        }
        steps = [graft(source, spot, source), restrict(spot, SAFE, source)]
        for path in sorted({*parents, *shown, *covers}):
            here = moved(path, source, spot)
            if path in shown:
                steps.append(graft(in_view(path), here, path))
            elif paths.enclosing(path, shown):
                continue
            elif path in covers:
                steps += [graft(covers[path], here, path), restrict(here, _SEALED, path)]
            else:
                steps.append(graft(here, here, path))
        return steps

    def _point(self, path: bytes, place: Place) -> list[Step]:
        """See to it that there is something to mount on."""
        start = self.places.start_of(paths.parent(path))
        under = self.places.seen_from(start, path)
        is_directory = place.source is None or os.path.isdir(place.source)
        is_link = place.source is not None and os.path.islink(place.source)
        if under is not None:
            if not (is_link and under == place.source):
                through = self.places.all[start].kind == THROUGH
                self._host_point(under, place, is_directory=is_directory, through=through)
            return []
        parents = [parent for parent in paths.ancestors(path) if len(parent) > len(start)]
        steps = [
            s for parent in parents[::-1] for s in mkdir(below(_GUEST, parent), 0o755, errno.EEXIST)
        ]
        spot = below(_GUEST, path)
        if is_link:
            return [*steps, symlink(os.readlink(path), spot)]
        return steps + (mkdir(spot, 0o755) if is_directory else [mknod(spot, stat.S_IFREG)])

    def _host_point(self, path: bytes, place: Place, *, is_directory: bool, through: bool) -> None:
        """The mount follows symlinks, so none may lie on the way: not the host's, nor a guest's."""

        def refuse(reason: str) -> SetupError:
            return SetupError(f"{place.option} needs a place at {text.show(path)}, {reason}")

        self.fixed.add(path)
        hidden = self._spec.hidden
        cover = paths.enclosing(path, hidden.kinds)
        if cover in hidden.state or (cover not in (None, path) and os.path.lexists(cover or b"")):
            raise refuse("which is hidden; choose another")
        if os.path.realpath(path) != path:
            raise refuse("where the host has a symlink; choose another, or remove the link")
        own = None if through else self._tree.stat(path)
        replaced = None if through else self._tree.replaced(path)
        fits = stat.S_ISDIR if is_directory else stat.S_ISREG
        if (own and not fits(own.st_mode)) or (replaced and not own):
            raise refuse("which this workspace deleted or replaced; apply it, or start a new one")
        if own:
            return
        missing = [each for each in (path, *paths.ancestors(path)) if not os.path.lexists(each)]
        nearest = paths.parent(missing[-1]) if missing else path
        if os.path.isdir(nearest) != (is_directory or bool(missing)):
            what = "a directory" if os.path.isdir(nearest) else "no directory"
            raise refuse(f"but {text.show(nearest)} is {what}; choose another")
        if not missing:
            return
        layer = self._layers[paths.enclosing(nearest, self._layers) or paths.ROOT]
        direct = through or paths.enclosing(nearest, self._spec.policy.rw)
        if direct or (layer.writes == layout.BOUND and not layer.of_skeleton):
            raise refuse("which only the host could make; create it first")
        mode = 0o755 if os.access(nearest, os.W_OK) else 0o555
        for each in reversed(missing):
            is_parent = is_directory or each != path
            if not layer.of_skeleton:
                self._masks.add_point(
                    layer, each, stat.S_IFDIR | mode if is_parent else stat.S_IFREG
                )
            elif each not in self._in_skeleton:
                self._in_skeleton.add(each)
                kind = layout.DIRECTORY if is_parent else layout.BIND
                self._shape.skeleton.append(layout.SkeletonEntry(each, kind, mode))

    def copied(self, path: bytes) -> bytes:
        """The host path of a directory in which the guest's writes could go to the workspace."""
        source = self.places.to_host(path)
        if source is None or self.places.around(path).kind != SHOWN:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        return source

    def working_directory(self, cwd: bytes) -> bytes:
        """Another root need not have the directory that its sandbox was started in."""
        inside = self.places.working_directory(cwd)
        if inside is None and self._spec.policy.rootfs and cwd == self._spec.cwd:
            return paths.ROOT
        return inside or cwd
