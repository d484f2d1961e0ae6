"""The `kernel` engine as the rest of Chimera sees it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from chimera import paths, text
from chimera.engines import path_checks
from chimera.engines.kernel import layout, links, lookup, renames, rmdirs, syncs, system, view
from chimera.engines.kernel.masks import Masks
from chimera.engines.launcher import confinement
from chimera.errors import SetupError
from chimera.isolation.steps import OP_EXEC, Step, View
from chimera.linux import abi, async_close, dirfd, mounts
from chimera.policy.visibility import ssh
from chimera.policy.visibility.hidden_paths import MISSING
from chimera.workspace import store
from chimera.workspace.manifest import OVERLAY
from chimera.workspace.scaffold import Scaffold
from chimera.workspace.tree import Tree, can_hold_deletions

if TYPE_CHECKING:
    from chimera.engines.kernel.arrangement import Arrangement
    from chimera.engines.kernel.crossmount import CrossMount
    from chimera.isolation.steps import EngineContext, PathHider, SandboxSpec, Trap
    from chimera.linux.notify import Listener, Notification

OLDEST_KERNEL = (5, 12)
_MAX_HELD = 32


class KernelEngine:
    name = "kernel"
    spelling = OVERLAY
    in_process = False
    confines = False
    trapped: tuple[str, ...] = (*renames.TRAPPED, *links.TRAPPED)

    def __init__(self, workspace: store.WorkspaceDir) -> None:
        self._workspace = workspace
        self._scaffold = Scaffold()
        self._stored: dict[bytes, bool] = {}
        self._fixed: set[bytes] = set()
        self._pinned: set[bytes] = set()
        """The directories above the paths that were denied during the run."""
        self._root = -1
        self._optional: set[bytes] = set()
        self._arrangement: Arrangement | None = None
        self._crossing: CrossMount | None = None
        self._mounts: set[bytes] = set()
        self._removable: set[bytes] = set()
        """The layers that are mounts only because they are shown in a closed directory."""

    def prepare(self, situation: SandboxSpec, ahead: Callable[[list[Step]], None]) -> View:
        workspace, policy = self._workspace, situation.policy
        if self._stored:  # An earlier attempt failed, and the host may have changed since.
            self.finish()
            self._scaffold = Scaffold()
        with Tree(workspace) as tree:
            path_checks.check_not_replaced(policy, tree)
            ahead(view.begin(situation, workspace.store.stage))
            shape = layout.survey(situation, tree)
            masks = Masks(situation, shape.layers, tree)
            if policy.rearranges:
                from chimera.engines.kernel.arrangement import Arrangement

                self._arrangement = Arrangement(situation, shape, masks, tree)
            ahead(view.unstored_layers(shape, masks))
            ahead(view.stored_masks(shape, masks))
            stand_ins = _ssh_settings(situation, tree)
            stored = [layer.path for layer in shape.layers if layer.writes == layout.STORED]
            wanted = shape.scaffold + stored + _with_xattrs(shape, masks)
            self._scaffold.put_up(tree, wanted, situation.lower)
        dirfd.remove_tree(workspace.fd, store.WORK)
        os.mkdir(store.WORK, 0o700, dir_fd=workspace.fd)
        work = [
            view.work_directory(i) for i, layer in enumerate(shape.layers) if layer.path in stored
        ]
        for directory in work:
            os.mkdir(directory, 0o700, dir_fd=workspace.fd)
        self.trapped = KernelEngine.trapped + (syncs.TRAPPED if situation.is_kept else ())
        is_volatile = confinement.is_listening(situation) or not situation.is_kept
        ahead(view.stored_layers(shape, masks, workspace.path, is_volatile))

        self._mounts = set(situation.mounts)
        granted = (*policy.ro, *policy.rw, *policy.socket)
        self._stored = {layer.path: layer.writes == layout.STORED for layer in shape.layers}
        copied = {path: self._is_in_stored_layer(path) for path in policy.cow}
        self._stored.update(dict.fromkeys((*granted, *path_checks.SYSTEM), False))
        self._stored.update(copied)
        secrets = [path for path, kind in situation.hidden.kinds.items() if kind != MISSING]
        self._fixed = {*self._stored, *shape.files, *masks.covered, *secrets}
        self._removable = set() if policy.rearranges else self._find_removable(situation)
        self._fixed -= self._removable
        self.trapped += rmdirs.TRAPPED if self._removable else ()
        self._fixed.update(*(each.covers for each in situation.provided))
        needed: tuple[bytes, ...] = (situation.cwd, situation.home, b"/usr", b"/etc")
        needed += situation.pin.roots if situation.pin else ()
        self._optional = {
            layer.path
            for layer in shape.layers
            if not any(paths.within(path, layer.path) for path in needed)
        }
        writable, overlays = [*stored, *policy.rw, *system.WRITABLE], stored
        if arrangement := self._arrangement:
            self._fixed |= arrangement.fixed
            writable = arrangement.places.names_of(writable) + arrangement.writable
            overlays = arrangement.places.names_of(stored)
        return View(
            view.finish(situation, shape, masks, stand_ins, arrangement),
            writable=writable,
            refresh=view.refresh(overlays),
            notes=shape.notes + path_checks.notes(situation),
            idle_task=self._remove_marks(work),
            confirm=lambda: layout.confirm(shape),
        )

    def _find_removable(self, situation: SandboxSpec) -> set[bytes]:
        mounted = situation.hidden.visibility.shown.union(
            situation.pin.live if situation.pin else ()
        )
        return {
            path
            for path in mounted.difference(situation.mounts, situation.policy.cow)
            if self._stored.get(path) and self._is_in_stored_layer(paths.parent(path))
        }

    def _forget_layer(self, path: bytes) -> None:
        self._removable.remove(path)
        del self._stored[path]

    def _remove_marks(self, work: list[bytes]) -> Iterator[None]:
        """`volatile` leaves marks that only a later mount would read, and `work` never has one."""
        top, held = self._workspace.fd, []
        try:
            for directory in work:
                marks = [directory + b"/work/incompat" + rest for rest in (b"", b"/volatile")]
                for path in (directory + b"/work", *marks):
                    os.chmod(path, 0o700, dir_fd=top)
                os.unlink(marks[1] + b"/dirty", dir_fd=top)
                for path in reversed(marks):
                    held.append(os.open(path, dirfd.ANCHOR, dir_fd=top))
                    os.rmdir(path, dir_fd=top)
                if len(held) >= _MAX_HELD:
                    async_close.close(held)
                yield
        finally:
            async_close.close(held)

    def check(self, situation: SandboxSpec) -> None:
        path_checks.check_not_system(situation.policy)
        if situation.host.kernel < OLDEST_KERNEL:
            raise SetupError("the kernel engine needs Linux 5.12 or later; upgrade the kernel")
        state = self._workspace.store.path
        kind = mounts.holding(state, situation.mounts).kind
        if not can_hold_deletions(self._workspace.fd, situation.mounts):
            raise SetupError(
                f"the state directory {text.show(state)} is on {text.show(kind)}, where overlayfs "
                "cannot keep changes; set CHIMERA_HOME to a directory on ext4, XFS or Btrfs"
            )

    def falls_short(self, situation: SandboxSpec) -> bool:
        return layout.is_unfaithful(situation)

    def can_lack(self, step: Step) -> bool:
        return (
            step.name == "mount" and step.args[0] == b"overlay" and step.subject in self._optional
        )

    def attach(self, running: EngineContext) -> Trap:
        self._root = running.descriptors["root"]
        root = lookup.Root(self._root, self._arrangement.copied if self._arrangement else bytes)
        whole = running.descriptors.get("whole", self._root)
        rename = renames.Renames(
            self._workspace, root, whole, self._stored, self._fixed, self._pinned, self._removable
        )
        link = links.Links(self._workspace, root, self._is_stored, running.refresh)
        sync = syncs.Syncs(self._workspace, root, self._is_in_stored_layer)
        linking = {abi.SYSCALLS.get(name) for name in links.TRAPPED}
        rmdir = rmdirs.Rmdirs(root, self._removable, self._forget_layer)
        others: dict[int | None, Trap] = {abi.SYSCALLS[name]: sync for name in syncs.TRAPPED}
        others.update({abi.SYSCALLS.get(name): rmdir for name in rmdirs.TRAPPED})

        def trap(listener: Listener, call: Notification) -> None:
            if call.number in others:
                others[call.number](listener, call)
                return
            is_link = call.number in linking
            try:
                ends = lookup.ends(call)
            except OSError:
                listener.proceed(call)  # The kernel will meet the same obstacle.
                return
            if self._arrangement is None and not lookup.is_within_one_mount(ends):
                if self._cross_mount(root).handle(listener, call, ends, is_link=is_link):
                    return
            (link if is_link else rename)(listener, call, ends)

        return trap

    def _cross_mount(self, root: lookup.Root) -> CrossMount:
        if self._crossing is None:
            from chimera.engines.kernel.crossmount import CrossMount

            self._crossing = CrossMount(self._workspace, root, self._crosses)
        return self._crossing

    def _crosses(self, old: bytes, new: bytes) -> bool:
        """Whether only the sandbox's own mounts lie between the two."""
        if not (self._is_stored(old) and self._is_stored(new)):
            return False
        mounted = (*self._fixed, *self._removable)
        if old in self._pinned or new in self._removable:
            return False
        if any(paths.within(path, old) for path in mounted):
            return False
        layers, on_host = (
            {paths.enclosing(paths.parent(path), table) for path in (old, new)}
            for table in (self._stored, self._mounts)
        )
        return len(layers) == 2 and len(on_host) == 1

    def _is_stored(self, path: bytes) -> bool:
        return self._is_in_stored_layer(path) and path not in self._fixed

    def _is_in_stored_layer(self, path: bytes) -> bool:
        mount = paths.enclosing(path, self._stored)
        return mount is not None and self._stored[mount]

    def gather(self) -> None:
        pass

    def hider(self, running: EngineContext) -> PathHider:
        from chimera.engines.kernel.live import LiveMounts

        if self._arrangement is None:
            return LiveMounts(running, self._pinned)
        from chimera.engines.kernel.everyname import EveryName

        return EveryName(LiveMounts(running, set()), self._arrangement.places, self._pinned)

    def new_terminal(self) -> int:
        return os.open(b"dev/pts/ptmx", os.O_RDWR | os.O_NOCTTY, dir_fd=self._root)

    def start(
        self, argv: tuple[bytes, ...], variables: list[bytes], cwd: bytes, report: int
    ) -> tuple[list[Step], list[int]]:
        if self._arrangement and (inside := self._arrangement.working_directory(cwd)) != cwd:
            cwd = inside
            variables = [b"PWD=" + cwd if v.startswith(b"PWD=") else v for v in variables]
        return [Step("chdir", cwd), Step("execve", (*argv, 0), (*variables, 0), op=OP_EXEC)], []

    def close(self) -> None:
        if self._crossing:
            self._crossing.close()
            self._crossing = None

    def verdict(self) -> None:
        pass

    def finish(self) -> None:
        dirfd.remove_tree(self._workspace.fd, store.WORK, hurry=True)
        with Tree(self._workspace) as tree:
            self._scaffold.take_down(tree)


def _ssh_settings(situation: SandboxSpec, tree: Tree) -> dict[bytes, bytes]:
    """ssh rejects settings that belong to neither root nor the user, and root shows as nobody."""
    if situation.host.uid == 0:
        return {}
    system_wide, _ = ssh.configuration(b"/etc/ssh/ssh_config", situation.home)
    personal, _ = ssh.configuration(paths.join(situation.home, b".ssh/config"), situation.home)
    found = {}
    for spelled in (*system_wide[1:], *personal):
        if not os.path.isfile(spelled) or os.stat(spelled).st_uid != 0:
            continue
        path = os.path.realpath(spelled)
        if situation.hidden.shows(path) and not tree.replaced(path) and os.access(path, os.R_OK):
            found[path] = ssh.read_settings(path)
    return found


def _with_xattrs(shape: layout.Layout, masks: Masks) -> list[bytes]:
    """Directories that masks and the skeleton rebuild in memory, where they would lose xattrs."""
    writes = {layer.path: layer.writes for layer in shape.layers}
    rebuilt = masks.directories().union(
        b.path for b in shape.skeleton if b.kind == layout.DIRECTORY
    )
    return [
        path
        for path in rebuilt
        if writes.get(paths.enclosing(path, writes) or paths.ROOT) == layout.STORED
        and layout.has_xattrs(path)
    ]
