"""The `dispatch` and `translate` engines: starts each guest in the runtime, and serves that."""

from __future__ import annotations

import fcntl
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from chimera import native
from chimera.engines import path_checks
from chimera.engines.inprocess import confinement, wire, zones
from chimera.engines.inprocess.broker import Broker, RuntimeLink
from chimera.engines.inprocess.confinement import RuntimeConfinement
from chimera.engines.launcher.driver import Driver, DriverContext, View
from chimera.engines.launcher.engine import LauncherEngine
from chimera.engines.launcher.process_filter import PROCESS_CALLS, ProcessFilter
from chimera.engines.protocol import GuardTarget, PathHider
from chimera.errors import SetupError
from chimera.isolation import landlock, namespaces, seccomp
from chimera.isolation.spec import SandboxSpec
from chimera.isolation.steps import OP_EXEC, Step
from chimera.linux import abi, dirfd
from chimera.workspace import store
from chimera.workspace.manifest import PORTABLE
from chimera.workspace.tree import Tree

if TYPE_CHECKING:
    from chimera.engines.inprocess.code_cache import CodeCache

_PR_SET_SYSCALL_USER_DISPATCH = 59
_DISPATCH_PROBE = Step("prctl", _PR_SET_SYSCALL_USER_DISPATCH, subject=b"Syscall User Dispatch")
# Linux implements no such call. The runtime makes it to change a mode, an owner or times.
_TRAPPED = ("security",)


class DispatchEngine(LauncherEngine):
    """The runtime catches calls with Syscall User Dispatch, which a guest can go around."""

    whiteout_format = PORTABLE
    needs_namespaces = False

    def _make_driver(self, spec: SandboxSpec, workspace: store.WorkspaceDir) -> Driver:
        if not spec.landlock:
            raise SetupError(
                "the dispatch engine needs Landlock to confine writes, and this host has none"
            )
        return RuntimeDriver(spec, workspace, "dispatch", translates=False)


class TranslateEngine(LauncherEngine):
    """The runtime translates a guest's code, so it sees every call even where nothing else does."""

    whiteout_format = PORTABLE
    needs_namespaces = needs_seccomp = False

    def _make_driver(self, spec: SandboxSpec, workspace: store.WorkspaceDir) -> Driver:
        return RuntimeDriver(spec, workspace, "translate", translates=True)


class RuntimeDriver(Driver):
    """Writes the runtime's configuration, and has a `Broker` answer its requests."""

    has_own_mounts = False

    def __init__(
        self, spec: SandboxSpec, workspace: store.WorkspaceDir, name: str, *, translates: bool
    ) -> None:
        if os.fstatvfs(workspace.fd).f_flag & os.ST_NOEXEC:
            raise SetupError(
                f"the state directory is mounted noexec, so the {name} engine could not run "
                "what a guest builds; set CHIMERA_HOME to another directory"
            )
        with Tree(workspace) as tree:
            path_checks.check_not_replaced(spec.policy, tree)
        zones.check(spec)
        self._spec, self._workspace, self._translates = spec, workspace, translates
        self._runtime = os.fsencode(native.program(f"chimera-{name}"))
        self._layers = [workspace.path + b"/" + name for name in (store.TREE, store.WORK)]
        self._own: list[int] = []
        """The runtime's own descriptors, in the order of native/runtime/thread.h."""
        self._link: RuntimeLink | None = None
        self._broker: Broker | None = None
        self._hider: PathHider | None = None
        self._until_stopped = ExitStack()

    def prepare(self, ahead: Callable[[list[Step]], None]) -> View:
        spec, workspace = self._spec, self._workspace
        dirfd.remove_tree(workspace.fd, store.WORK)
        os.mkdir(store.WORK, 0o711, dir_fd=workspace.fd)
        if spec.host.uid == 0:  # for guests that become another user; the state stays closed
            os.chmod(workspace.fd, 0o711)
            os.chmod(store.WORK, 0o711, dir_fd=workspace.fd)
            os.chmod(store.TREE, 0o755, dir_fd=workspace.fd)
        else:
            os.chmod(store.TREE, 0o700 if os.access("/", os.W_OK) else 0o500, dir_fd=workspace.fd)

        with Tree(workspace) as tree:
            table, tops = zones.of(spec, tree), tree.names(b"/")
        with dirfd.DirCache(store.WORK, workspace.fd) as work:
            zones.populate(work.at(b"/"), spec, table)
        self._link = self._open_link(table, tops)

        steps = [] if self._translates else [_DISPATCH_PROBE]
        writable = [*self._layers, *spec.policy.rw, *zones.open_devices(spec.policy)]
        rules = RuntimeConfinement(
            spec,
            _TRAPPED,
            zones.readable(spec, table),
            self._runtime,
            listening=seccomp.is_listening(spec),
        )
        return View(steps + namespaces.fresh_proc(spec), writable, rules, [])

    def _add_own(self, fd: int) -> int:
        self._own.append(fd)
        self._until_stopped.callback(os.close, fd)
        return fd

    def _open_link(self, table: dict[bytes, int], tops: list[bytes]) -> RuntimeLink:
        """`tops` are the names at the top of the tree."""
        spec, workspace, on_stop = self._spec, self._workspace, self._until_stopped.callback
        config = self._add_own(_make_config(spec, workspace, table))
        if spec.pin:
            wire.add_pin(config, spec.pin.tree, spec.pin.roots, spec.pin.live)
        shared = wire.SharedMemory(with_mailboxes=spec.handler is not None)
        self._add_own(shared.fd)
        for name in tops:
            shared.expect(b"/" + name)
        self._add_own(os.open(b".", dirfd.ANCHOR, dir_fd=workspace.fd))
        mailboxes = None
        if spec.handler is not None:
            from chimera.engines.inprocess.mailboxes import Mailboxes

            mailboxes = Mailboxes(spec.handler, config, shared.fd)
            on_stop(mailboxes.close)
        if code_cache := self._make_code_cache(config):
            on_stop(code_cache.close)
        writable_config = self._until_stopped.enter_context(wire.seal(config))
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        on_stop(ours.close)
        theirs.setblocking(True)
        self._add_own(theirs.detach())
        self._add_own(
            os.open(spec.pin.tree if spec.pin else b".", dirfd.ANCHOR, dir_fd=workspace.fd)
        )
        self._add_own(os.open(self._runtime, os.O_PATH))
        return RuntimeLink(ours, table, shared, writable_config, mailboxes, code_cache)

    def _make_code_cache(self, config: int) -> CodeCache | None:
        if self._translates:
            from chimera.engines.inprocess import code_cache

            if size := code_cache.size_for(self._spec.policy):
                with suppress(OSError):
                    return code_cache.CodeCache(config, size)
        return None

    def attach(self, context: DriverContext) -> None:
        assert self._link
        self._broker = Broker(self._link, self._spec, self._workspace, context)
        context.traps.route(_TRAPPED, self._broker.trap)
        if namespaces.shares_processes(self._spec):
            processes = ProcessFilter(context.launcher.pid, context.traps.refuse)
            context.traps.route(PROCESS_CALLS, processes)

    def exec_steps(
        self, argv: tuple[bytes, ...], variables: list[bytes], cwd: bytes, pipe: int
    ) -> tuple[list[Step], list[int]]:
        spec = self._spec
        # High up, where a program that counts on the lowest free number never gets.
        end = min(os.sysconf("SC_OPEN_MAX"), 1024)
        own = range(end - wire.OWN_COUNT, end)
        steps = [Step("dup3", pipe + 1 + index, number, 0) for index, number in enumerate(own)]
        steps.append(Step("fcntl", pipe, fcntl.F_SETFD, 0))
        environment: tuple[bytes | int, ...] = (*variables, wire.handover(own, pipe, cwd), 0)
        is_scoped = confinement.scopes_each_command(spec, listening=seccomp.is_listening(spec))
        if is_scoped and namespaces.shares_processes(spec):
            steps += landlock.keep_from_init(own[0] - 1)
        steps.append(Step("execveat", (*argv, 0), environment, own[-1], op=OP_EXEC))
        return steps, self._own

    def shared_memory(self) -> bytes:
        return dirfd.through_proc(self._workspace.fd, store.WORK + b"/dev/shm")

    def open_pty(self) -> int:
        assert self._broker
        return self._broker.open_pty()

    def hider(self) -> PathHider:
        assert self._broker
        self._hider = self._hider or self._broker.hider()
        return self._hider

    def guard_target(self, init: int) -> GuardTarget:
        layers = tuple(map(os.path.realpath, self._layers))
        return GuardTarget(init, layers, (os.path.realpath(self._runtime),))

    def flush_events(self) -> None:
        if self._broker:
            self._broker.flush_events()

    def check_handler(self) -> None:
        if self._link and self._link.mailboxes:
            self._link.mailboxes.check()

    def stop(self) -> None:
        broker, self._broker = self._broker, None
        with self._until_stopped:
            if broker:
                broker.close()

    def tidy(self) -> None:
        dirfd.remove_tree(self._workspace.fd, store.WORK)
        os.chmod(store.TREE, 0o700, dir_fd=self._workspace.fd)


def _make_config(spec: SandboxSpec, workspace: store.WorkspaceDir, table: dict[bytes, int]) -> int:
    policy, denied = spec.policy, confinement.denied_by_runtime(spec)
    # As if with a listener, which the set-up may yet have to do without.
    is_scoped = confinement.scopes_each_command(spec, listening=True)
    settings = {
        wire.SETTING_BROKER_CONNECT: confinement.brokers_connect(spec),
        wire.SETTING_ONE_USER: spec.host.uid != 0 and namespaces.ALL not in spec.lacking,
        wire.SETTING_HANDLERS: spec.handler is not None,
        wire.SETTING_NO_LANDLOCK: not spec.landlock,
        wire.SETTING_FILTERED_SIGNALS: namespaces.shares_processes(spec) and not is_scoped,
        wire.SETTING_DENIED_CALLS: denied,
        wire.SETTING_PROGRAMS: policy.allow_exec,
        wire.SETTING_AUDIT: policy.audit,
        wire.SETTING_RELAYED: policy.is_relayed,
        wire.SETTING_HOSTS_NETWORK: policy.is_relayed and namespaces.shares_network(spec),
        wire.SETTING_PINNED: spec.pin,
    }
    wanted: frozenset[int] | None = frozenset()
    if spec.handler is not None:
        from chimera import syscalls

        wanted = syscalls.wanted(spec.handler)
    filters = b""
    if seccomp.FILTERS in spec.lacking:  # The runtime interprets the program in the kernel's place.
        filters = RuntimeConfinement(spec, (), [], b"", listening=True).program()
    return wire.make_config(
        sum(flag for flag, is_set in settings.items() if is_set),
        table,
        device=os.fstat(workspace.fd).st_dev,
        whiteout=workspace.manifest.whiteout,
        abstract=workspace.id.encode() + b":",
        workspace=workspace.path,
        wanted=wanted,
        denied=frozenset(abi.SYSCALLS[name] for name in denied),
        filters=filters,
    )
