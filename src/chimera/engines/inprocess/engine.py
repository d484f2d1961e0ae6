"""The `dispatch` and `translate` engines as the rest of Chimera sees them."""

from __future__ import annotations

import fcntl
import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from chimera import native
from chimera.engines import path_checks
from chimera.engines.inprocess import confinement as inprocess
from chimera.engines.inprocess import wire, zones
from chimera.engines.inprocess.broker import Broker
from chimera.engines.inprocess.confinement import scopes_each_command
from chimera.engines.launcher import confinement
from chimera.errors import SetupError
from chimera.isolation import landlock, namespaces, seccomp
from chimera.isolation import steps as plan
from chimera.isolation.steps import ReadAllowlist, Step, View
from chimera.linux import abi, dirfd
from chimera.workspace import store
from chimera.workspace.manifest import PORTABLE
from chimera.workspace.tree import Tree

if TYPE_CHECKING:
    from chimera.engines.inprocess.code_cache import CodeCache
    from chimera.engines.inprocess.mailboxes import Mailboxes
    from chimera.isolation.steps import EngineContext, PathHider, SandboxSpec, Trap

_PR_SET_SYSCALL_USER_DISPATCH = 59
_DISPATCH = b"Syscall User Dispatch"


class _InProcessEngine:
    name: str
    confines: bool
    spelling = PORTABLE
    in_process = True
    trapped: tuple[str, ...] = ("security",)

    def __init__(self, workspace: store.WorkspaceDir) -> None:
        self._workspace = workspace
        self._own: list[int] = []
        self._scoping = 0
        self._broker: Broker | None = None
        self._mailboxes: Mailboxes | None = None

    def check(self, situation: SandboxSpec) -> None:
        if not situation.landlock and not self.confines:
            raise SetupError(
                f"the {self.name} engine needs Landlock to wall in writes, and this host has none"
            )
        if os.fstatvfs(self._workspace.fd).f_flag & os.ST_NOEXEC:
            raise SetupError(
                f"the state directory is mounted noexec, so the {self.name} engine could not run "
                "what a guest builds; set CHIMERA_HOME to another directory"
            )
        path_checks.check_not_system(situation.policy)
        with Tree(self._workspace) as tree:
            path_checks.check_not_replaced(situation.policy, tree)
        zones.check(situation)

    def prepare(self, situation: SandboxSpec, ahead: Callable[[list[Step]], None]) -> View:
        self.close()
        workspace, policy = self._workspace, situation.policy
        dirfd.remove_tree(workspace.fd, store.WORK)
        os.mkdir(store.WORK, 0o711, dir_fd=workspace.fd)
        if situation.host.uid == 0:  # for guests that become another user; the state stays closed
            os.chmod(workspace.fd, 0o711)
            os.chmod(store.WORK, 0o711, dir_fd=workspace.fd)
            os.chmod(store.TREE, 0o755, dir_fd=workspace.fd)
        else:
            os.chmod(store.TREE, 0o700 if os.access("/", os.W_OK) else 0o500, dir_fd=workspace.fd)

        with Tree(workspace) as tree:
            table, tops = zones.of(situation, tree), tree.names(b"/")
        with dirfd.DirCache(store.WORK, workspace.fd) as work:
            zones.furnish(work.at(b"/"), situation, table)
        runtime = os.fsencode(native.program(f"chimera-{self.name}"))
        self._open_own(situation, table, runtime, tops)

        is_scoped = scopes_each_command(situation, listening=confinement.is_listening(situation))
        if is_scoped and namespaces.shares_processes(situation):
            self._scoping = situation.landlock
        steps = []
        gaps = ["only the runtime keeps writes below --ro out of the workspace"] * bool(policy.ro)
        if not self.confines:
            steps.append(Step("prctl", _PR_SET_SYSCALL_USER_DISPATCH, subject=_DISPATCH))
        if situation.handler is not None:
            gaps.append("only the runtime brings system calls to their handler")
        own = [workspace.path + b"/" + name for name in (store.TREE, store.WORK)]
        devices = zones.open_devices(policy)
        return View(
            steps + namespaces.fresh_proc(situation),
            writable=[*own, *policy.rw, *devices],
            refresh=[],
            notes=path_checks.notes(situation),
            reach=ReadAllowlist(zones.readable(situation, table), runtime),
            gaps=tuple(gaps),
        )

    def _open_own(
        self, situation: SandboxSpec, table: dict[bytes, int], runtime: bytes, tops: list[bytes]
    ) -> None:
        """The runtime's own descriptors, in the order of native/runtime/thread.h."""
        workspace, handler, policy = self._workspace, situation.handler, situation.policy
        one_user = situation.host.uid != 0 and namespaces.ALL not in situation.lacking
        settings = wire.SETTING_BROKER_CONNECT * inprocess.brokers_connect(situation)
        settings |= wire.SETTING_ONE_USER * one_user | wire.SETTING_HANDLERS * (handler is not None)
        settings |= wire.SETTING_NO_LANDLOCK * (not situation.landlock)
        # Also without a listener, which the set-up may yet have to do without.
        is_scoped = scopes_each_command(situation, listening=True)
        if namespaces.shares_processes(situation) and not is_scoped:
            settings |= wire.SETTING_JUDGED_SIGNALS
        wanted: frozenset[int] | None = frozenset()
        if handler is not None:
            from chimera import syscalls

            wanted = syscalls.wanted(handler)
        filters = b""
        if seccomp.FILTERS in situation.lacking:
            filters = seccomp.assembled(
                situation, (), listening=True, unix_sockets=False, in_process=True
            )
        denied: frozenset[int] = frozenset()
        if policy.deny_syscall:
            from chimera.isolation import syscall_rules

            denied = frozenset(abi.SYSCALLS[name] for name in syscall_rules.by_runtime(situation))
        settings |= wire.SETTING_DENIED_CALLS * bool(denied)
        settings |= wire.SETTING_PROGRAMS * bool(policy.allow_exec)
        settings |= wire.SETTING_AUDIT * bool(policy.audit)
        if policy.is_relayed:
            settings |= wire.SETTING_RELAYED
            settings |= wire.SETTING_HOSTS_NETWORK * namespaces.shares_network(situation)
        pin = situation.pin
        if pin:
            settings |= wire.SETTING_PINNED
        terms = wire.terms(
            settings,
            table,
            device=os.fstat(workspace.fd).st_dev,
            whiteout=workspace.manifest.whiteout,
            abstract=workspace.id.encode() + b":",
            workspace=workspace.path,
            wanted=wanted,
            denied=denied,
            filters=filters,
        )
        if pin:
            wire.add_pin(terms, pin.tree, pin.roots, pin.live)
        shared = wire.Shared(with_mailboxes=handler is not None)
        for name in tops:
            shared.expect(b"/" + name)
        self._own = [terms, shared.fd, os.open(b".", dirfd.ANCHOR, dir_fd=workspace.fd)]
        if handler is not None:
            from chimera.engines.inprocess.mailboxes import Mailboxes

            self._mailboxes = Mailboxes(handler, terms, shared.fd)
        shelf = self._shelf(terms, situation)
        pen = wire.seal(terms)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        theirs.setblocking(True)
        self._broker = Broker(
            ours, workspace, situation, table, shared, pen, self._mailboxes, shelf
        )
        lower = os.open(pin.tree if pin else b".", dirfd.ANCHOR, dir_fd=workspace.fd)
        self._own += [theirs.detach(), lower, os.open(runtime, os.O_PATH)]

    def _shelf(self, terms: int, situation: SandboxSpec) -> CodeCache | None:
        return None

    def falls_short(self, situation: SandboxSpec) -> bool:
        return False

    def can_lack(self, step: Step) -> bool:
        return False

    def attach(self, running: EngineContext) -> Trap:
        assert self._broker
        self._broker.serve(running)
        return self._broker.trap

    def gather(self) -> None:
        if self._broker:
            self._broker.gather()

    def hider(self, running: EngineContext) -> PathHider:
        assert self._broker
        return self._broker.hider()

    def new_terminal(self) -> int:
        assert self._broker
        return self._broker.new_terminal()

    def start(
        self, argv: tuple[bytes, ...], variables: list[bytes], cwd: bytes, report: int
    ) -> tuple[list[Step], list[int]]:
        # High up, where a program that counts on the lowest free number never gets.
        end = min(os.sysconf("SC_OPEN_MAX"), 1024)
        own = range(end - wire.OWN_COUNT, end)
        steps = [Step("dup3", report + 1 + index, number, 0) for index, number in enumerate(own)]
        steps.append(Step("fcntl", report, fcntl.F_SETFD, 0))
        environment: tuple[bytes | int, ...] = (*variables, wire.handover(own, report, cwd), 0)
        steps += landlock.keep_from_init(self._scoping, own[0] - 1)
        steps.append(Step("execveat", (*argv, 0), environment, own[-1], op=plan.OP_EXEC))
        return steps, self._own

    def close(self) -> None:
        if self._broker:
            self._broker.close()
            self._broker = None
        while self._own:
            os.close(self._own.pop())

    def verdict(self) -> None:
        if self._mailboxes:
            self._mailboxes.check()

    def finish(self) -> None:
        dirfd.remove_tree(self._workspace.fd, store.WORK)
        os.chmod(store.TREE, 0o700, dir_fd=self._workspace.fd)


class DispatchEngine(_InProcessEngine):
    name = "dispatch"
    confines = False


class TranslateEngine(_InProcessEngine):
    name = "translate"
    confines = True

    def _shelf(self, terms: int, situation: SandboxSpec) -> CodeCache | None:
        from chimera.engines.inprocess import code_cache

        room = code_cache.room_for(situation.policy)
        try:
            return code_cache.CodeCache(terms, room) if room else None
        except OSError:
            return None
