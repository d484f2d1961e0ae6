"""The `kernel` engine: builds a view from overlays, and serves it while guests run."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from chimera import paths, text
from chimera.engines import path_checks
from chimera.engines.kernel import (
    confinement,
    layout,
    lookup,
    name_traps,
    sockets,
    syncs,
    view,
)
from chimera.engines.kernel.confinement import KernelConfinement
from chimera.engines.kernel.masks import Masks
from chimera.engines.launcher import wire
from chimera.engines.launcher.channel import LauncherRequest, StepError
from chimera.engines.launcher.driver import Driver, DriverContext, View
from chimera.engines.launcher.engine import LauncherEngine
from chimera.engines.launcher.traps import Trap, proceed
from chimera.engines.protocol import PathHider
from chimera.errors import SetupError
from chimera.isolation import seccomp
from chimera.isolation.spec import SandboxSpec
from chimera.isolation.steps import OP_EXEC, Step
from chimera.linux import async_close, dirfd, mounts
from chimera.linux.loop import Timer
from chimera.policy.visibility import host_files, ssh
from chimera.workspace import store
from chimera.workspace.manifest import OVERLAY
from chimera.workspace.tree import Tree, can_hold_deletions
from chimera.workspace.tree.scaffold import Scaffold

if TYPE_CHECKING:
    from chimera.engines.kernel.auditor import SeccompAuditor
    from chimera.engines.kernel.rootfs import RootFs

OLDEST_KERNEL = (5, 12)
_MAX_HELD = 32
# Seconds. A shorter command is not worth one of the user's 128 inotify instances.
_WATCH_AFTER = 0.3


class KernelEngine(LauncherEngine):
    """overlayfs in a mount namespace, with the workspace's tree as the upper layer."""

    whiteout_format = OVERLAY
    needs_namespaces = True

    def shortfall(self, spec: SandboxSpec) -> str | None:
        if layout.is_unfaithful(spec):
            return "overlayfs could not show this directory or home faithfully"
        return None

    def _make_driver(self, spec: SandboxSpec, workspace: store.WorkspaceDir) -> Driver:
        return OverlayDriver(spec, workspace)


class OverlayDriver(Driver):
    """Plans the mounts, and makes up for what overlayfs does not do."""

    has_own_mounts = True
    _shape: layout.Layout
    _table: name_traps.MountTable
    _confinement: KernelConfinement
    _context: DriverContext

    def __init__(self, spec: SandboxSpec, workspace: store.WorkspaceDir) -> None:
        if spec.host.kernel < OLDEST_KERNEL:
            raise SetupError("the kernel engine needs Linux 5.12 or later; upgrade the kernel")
        if not can_hold_deletions(workspace.fd, spec.mounts):
            state = workspace.store.path
            kind = mounts.holding(state, spec.mounts).kind
            raise SetupError(
                f"the state directory {text.show(state)} is on {text.show(kind)}, where overlayfs "
                "cannot keep changes; set CHIMERA_HOME to a directory on ext4, XFS or Btrfs"
            )
        self._spec, self._workspace = spec, workspace
        self._scaffold = Scaffold()
        self._rootfs: RootFs | None = None
        self._work: list[bytes] = []
        self._refresh_steps: list[Step] = []
        self._refreshing: LauncherRequest | None = None
        self._auditor: SeccompAuditor | None = None
        self._hider: PathHider | None = None
        self._is_watching = False
        self._until_stopped = ExitStack()

    def prepare(self, ahead: Callable[[list[Step]], None]) -> View:
        spec, workspace, policy = self._spec, self._workspace, self._spec.policy
        with Tree(workspace) as tree:
            path_checks.check_not_replaced(policy, tree)
            ahead(view.begin(spec, workspace.store.stage))
            shape = self._shape = layout.survey(spec, tree)
            masks = Masks(spec, shape.layers, tree)
            if policy.rearranges:
                from chimera.engines.kernel.rootfs import RootFs

                self._rootfs = RootFs(spec, shape, masks, tree)
            ahead(view.unstored_layers(shape, masks))
            ahead(view.stored_masks(shape, masks))
            own_copies = _ssh_settings(spec, tree)
            stored = [layer.path for layer in shape.layers if layer.writes == layout.STORED]
            wanted = shape.scaffold + stored + _with_xattrs(shape, masks)
            self._scaffold.put_up(tree, wanted, spec.lower)
        dirfd.remove_tree(workspace.fd, store.WORK)
        self._work = [
            view.work_directory(i) for i, layer in enumerate(shape.layers) if layer.path in stored
        ]
        for directory in (store.WORK, *self._work):
            os.mkdir(directory, 0o700, dir_fd=workspace.fd)
        is_volatile = seccomp.is_listening(spec) or not spec.is_kept
        ahead(view.stored_layers(shape, masks, workspace.path, is_volatile))

        writable, overlays = [*stored, *policy.rw, *view.SYSTEM_WRITABLE], stored
        covered = set(masks.covered)
        if rootfs := self._rootfs:
            covered |= rootfs.fixed
            writable = rootfs.places.names_of(writable) + rootfs.writable
            overlays = rootfs.places.names_of(stored)
        self._refresh_steps = view.refresh(overlays)
        self._table = name_traps.MountTable(spec, shape, covered)
        trapped: tuple[str, ...] = (*name_traps.RENAMING, *name_traps.LINKING)
        if spec.is_kept:
            trapped += syncs.TRAPPED
        if self._table.removable:
            trapped += name_traps.REMOVING
        self._confinement = KernelConfinement(spec, trapped)
        steps = view.finish(spec, shape, masks, own_copies, rootfs)
        return View(steps, writable, self._confinement, shape.warnings)

    def confirm(self) -> bool:
        return layout.confirm(self._shape)

    def can_lack(self, step: Step) -> bool:
        if step.name != "mount" or step.args[0] != b"overlay":
            return False
        spec = self._spec
        needed = (spec.cwd, spec.home, b"/usr", b"/etc", *(spec.pin.roots if spec.pin else ()))
        return not any(paths.within(path, step.subject) for path in needed)

    def explain(self, error: StepError) -> str | None:
        return confinement.NO_SOCKET_COPIES if error.step is confinement.COPY_PROBE else None

    def attach(self, context: DriverContext) -> None:
        self._context = context
        workspace, table, traps = self._workspace, self._table, context.traps
        to_host = self._rootfs.copied if self._rootfs else bytes
        root = lookup.GuestRoot(context.descriptors["root"], to_host)
        whole = context.descriptors.get("whole")
        two_names = name_traps.TwoNameTrap(workspace, root, table, self.refresh, whole)
        self._until_stopped.callback(two_names.close)
        traps.route((*name_traps.RENAMING, *name_traps.LINKING), two_names)
        if self._spec.is_kept:
            traps.route(syncs.TRAPPED, syncs.SyncTrap(workspace, root, table.is_in_stored_layer))
        if table.removable:
            traps.route(name_traps.REMOVING, name_traps.RmdirTrap(root, table))
        connecting = self._route_sockets(context)
        if self._spec.policy.audit or self._spec.policy.allow_exec:
            from chimera.engines.kernel.auditor import SeccompAuditor

            self._auditor = SeccompAuditor(self._spec.policy, context.hooks, root.fd)
            self._auditor.route(traps, connecting)
        removing = self._remove_marks()
        self._until_stopped.callback(removing.close)
        context.loop.idle_task(removing, first=True)

    def _route_sockets(self, context: DriverContext) -> Trap:
        """Returns what answers `connect`."""
        traps = context.traps
        onward: Trap = proceed
        if self._confinement.needs_private_sockets:
            private = sockets.PrivateSockets(context.launcher, traps.refuse)
            traps.route(private.TRAPPED, private)
        if network := context.hooks.network:
            onward = relay = sockets.NetworkTraps(network)
            self._until_stopped.callback(relay.close)
            if self._spec.policy.is_relayed:
                traps.route(confinement.RELAYING, relay)
        connecting = sockets.noting_socket_files(context.hooks, onward)
        traps.route(confinement.CONNECTING, connecting)
        return connecting

    def _remove_marks(self) -> Generator[None, None, None]:
        """`volatile` leaves marks that only a later mount would read, and `work` never has one."""
        top, held = self._workspace.fd, []
        try:
            for directory in self._work:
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

    def exec_steps(
        self, argv: tuple[bytes, ...], variables: list[bytes], cwd: bytes, pipe: int
    ) -> tuple[list[Step], list[int]]:
        self._await_refresh()
        if self._auditor and not self._auditor.starting(argv, variables, cwd):
            return [Step("execve", b"/", 0, 0)], []  # It fails with EACCES.
        if self._rootfs and (inside := self._rootfs.working_directory(cwd)) != cwd:
            cwd = inside
            variables = [b"PWD=" + cwd if v.startswith(b"PWD=") else v for v in variables]
        return [Step("chdir", cwd), Step("execve", (*argv, 0), (*variables, 0), op=OP_EXEC)], []

    def refresh(self, *, wait: bool = True) -> None:
        if self._refresh_steps:
            keeper = self._context.launcher.keeper
            self._refreshing = keeper.send(wire.REQUEST_RUN, self._refresh_steps)
        if wait:
            self._await_refresh()

    def _await_refresh(self) -> None:
        request, self._refreshing = self._refreshing, None
        if request:
            self._context.launcher.keeper.wait(request, alone=True)

    def command_started(self) -> Timer | None:
        if self._is_watching or not self._refresh_steps or self._spec.pin:
            return None
        return self._context.loop.after(_WATCH_AFTER, self._watch_host)

    def _watch_host(self) -> None:
        from chimera.engines.kernel.watcher import Watcher

        if self._is_watching:
            return
        manifest = self._workspace.manifest
        skipped = {*manifest.hidden, *manifest.policy.rw, *path_checks.SYSTEM}
        # Out of inotify instances, the guest keeps seeing what it first looked up.
        with suppress(OSError):
            watcher = Watcher(
                self._context.loop, manifest.project, skipped, lambda: self.refresh(wait=False)
            )
            self._until_stopped.callback(watcher.close)
            self._is_watching = True

    def hider(self) -> PathHider:
        if self._hider is None:
            from chimera.engines.kernel.hider import AliasHider, MountHider

            pinned = set() if self._rootfs else self._table.pinned
            root = self._context.descriptors["root"]
            self._hider = mounting = MountHider(root, self._context.launcher, self.refresh, pinned)
            self._until_stopped.callback(mounting.close)
            if self._rootfs:
                self._hider = AliasHider(mounting, self._rootfs.places, self._table.pinned)
        return self._hider

    def shared_memory(self) -> bytes:
        return dirfd.through_proc(self._context.descriptors["root"], b"dev/shm")

    def open_pty(self) -> int:
        root = self._context.descriptors["root"]
        return os.open(b"dev/pts/ptmx", os.O_RDWR | os.O_NOCTTY, dir_fd=root)

    def stop(self) -> None:
        self._refresh_steps = []
        self._until_stopped.close()

    def tidy(self) -> None:
        dirfd.remove_tree(self._workspace.fd, store.WORK, hurry=True)
        with Tree(self._workspace) as tree:
            self._scaffold.take_down(tree)


def _ssh_settings(spec: SandboxSpec, tree: Tree) -> dict[bytes, bytes]:
    """ssh rejects settings that belong to neither root nor the user, and root shows as nobody."""
    if spec.host.uid == 0:
        return {}
    system_wide, _ = ssh.configuration(b"/etc/ssh/ssh_config", spec.home)
    personal, _ = ssh.configuration(paths.join(spec.home, b".ssh/config"), spec.home)
    found = {}
    for name in (*system_wide[1:], *personal):
        if not os.path.isfile(name) or os.stat(name).st_uid != 0:
            continue
        path = os.path.realpath(name)
        if spec.hidden.shows(path) and not tree.replaced(path) and os.access(path, os.R_OK):
            found[path] = host_files.read_start(path)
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
