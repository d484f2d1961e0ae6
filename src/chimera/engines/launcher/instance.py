"""A sandbox that the launcher has set up, from then until its processes are gone."""

import os
from contextlib import ExitStack, suppress

from chimera.engines import path_checks
from chimera.engines.launcher.channel import Launcher
from chimera.engines.launcher.driver import Driver, DriverContext, View
from chimera.engines.launcher.process import LauncherProcess
from chimera.engines.launcher.stdio import Stdio, StdioReopener
from chimera.engines.launcher.traps import Traps
from chimera.engines.protocol import (
    Command,
    Enforcement,
    EngineHooks,
    GuardTarget,
    GuestProcess,
    PathHider,
    ProcessListener,
)
from chimera.errors import SetupError
from chimera.isolation import namespaces
from chimera.isolation.limits.manager import Limits
from chimera.isolation.steps import FD_A, Step, send
from chimera.linux import abi, host
from chimera.linux.loop import Loop
from chimera.network import namespace
from chimera.workspace.store import WorkspaceDir


class LauncherInstance:
    """An `Instance`. It owns the keeper, init, the seccomp listener, the limits and the driver."""

    def __init__(
        self,
        loop: Loop,
        launcher: Launcher,
        limits: Limits,
        driver: Driver,
        view: View,
        *,
        descriptors: dict[str, int],
        stdio: Stdio,
        workspace: WorkspaceDir,
        hooks: EngineHooks,
    ) -> None:
        """Takes over all but the loop, the workspace and the hooks, even if it raises."""
        confinement = view.confinement
        spec = self._spec = confinement.spec
        self._loop, self._launcher, self._limits, self._driver = loop, launcher, limits, driver
        self._descriptors, self._stdio = descriptors, stdio
        self._reopener = StdioReopener(loop, spec)
        self._processes: dict[LauncherProcess, ExitStack] = {}
        """Those that are running, each with what is to be released at its end."""
        self._traps: Traps | None = None
        self._is_closed = False
        try:
            self.enforcement = Enforcement(
                (*path_checks.gaps(spec), *confinement.gaps(), *limits.gaps()),
                (*view.differences, *path_checks.differences(spec), *confinement.differences()),
            )
            self._fds = stdio.adopt(descriptors)
            self._outputs = list(stdio.outputs)
            traps = self._traps = Traps(
                loop,
                descriptors.get("listener"),
                confinement.denied_rules(),
                confinement.can_allow,
                hooks.deny_syscall,
            )
            driver.attach(DriverContext(loop, launcher, traps, hooks, descriptors, self._outputs))
            limits.watch(loop, workspace, hooks.events, hooks.end)
            traps.route(limits.TRAPPED, limits.trap)
        except BaseException:
            self.stop()
            self.close(tidy=True)
            raise

    @property
    def has_ended(self) -> bool:
        """If only the keeper has died, init may need its `kill` calls answered to end guests."""
        return self._launcher.init.ended

    def spawn(self, command: Command, listener: ProcessListener) -> GuestProcess:
        with ExitStack() as resources:
            stdio, fds = self._stdio, self._fds
            if command.fds is not None:
                stdio = Stdio(command.fds)
                resources.callback(stdio.close)
                fds = stdio.adopt(
                    self._reopener.reopen(stdio) if self._driver.has_own_mounts else {}
                )
                for fd in stdio.outputs:
                    self._outputs.append(fd)
                    resources.callback(self._outputs.remove, fd)
            process = LauncherProcess(
                self._loop, self._launcher.init, self._driver, command, fds, listener, self._release
            )
            stdio.spawned()
            resources.callback(self._loop.cancel, self._driver.command_started())
            self._processes[process] = resources.pop_all()
        return process

    def _release(self, process: LauncherProcess) -> None:
        self._processes.pop(process).close()

    def open_pty(self) -> int:
        return self._driver.open_pty()

    def refresh(self, *, wait: bool = True) -> None:
        self._driver.refresh(wait=wait)

    def hider(self) -> PathHider:
        return self._driver.hider()

    def network_sockets(self, *, datagrams: bool) -> dict[str, int]:
        if namespaces.shares_network(self._spec):
            return {}
        sockets = self._launcher.run(namespace.basics())
        optional = [namespace.low_ports(self._spec.host.uid)]
        if datagrams:
            optional += namespace.datagram_routes(self._spec.host.gid)
        for steps in filter(None, optional):
            with suppress(SetupError):
                sockets |= self._launcher.run(steps)
        return sockets

    def open_socket(self, family: int) -> int:
        making = Step("socket", family, abi.SOCK_STREAM, 0, into=FD_A)
        return self._launcher.run([making, send("tcp", FD_A), Step("close", FD_A)])["tcp"]

    def guard_target(self) -> GuardTarget:
        return self._driver.guard_target(self._launcher.init.pid)

    def is_guest(self, host_pid: int) -> bool:
        from chimera.engines.launcher.process_filter import is_guest

        return is_guest(host_pid, self._launcher.pid) is not False

    def process_name(self, pid: int) -> str | None:
        return host.name_of(pid) or ("" if os.path.exists(f"/proc/{pid}") else None)

    def is_idle(self) -> bool:
        if self._spec.policy.tmpfs:
            return False
        with suppress(OSError):
            if os.listdir(self._driver.shared_memory()):
                return False
        parents: dict[int, int] = {}
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError, IndexError):
                parents[pid] = int(host.stat_fields(pid)[1])
        inits = [pid for pid, parent in parents.items() if parent == self._launcher.pid]
        return len(inits) == 1 and inits[0] not in parents.values()

    def flush_events(self) -> None:
        self._driver.flush_events()

    def limits_hit(self) -> list[str]:
        return self._limits.warnings()

    def kill(self) -> None:
        self._launcher.end()

    def stop(self) -> None:
        """The view may take a moment longer to be unmounted."""
        # These go first, so that it is the keeper that holds the view last, and unmounts it.
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        self._launcher.end()
        with ExitStack() as last:
            last.callback(self._driver.stop)
            last.callback(self._reopener.close)
            last.callback(self._stdio.close)
            self._driver.flush_events()
            for process in list(self._processes):
                process.abandon()

    def close(self, *, tidy: bool) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        try:
            if self._traps:
                self._traps.close()
            self._launcher.close()
            if tidy:
                self._driver.tidy()
        finally:
            self._limits.close()

    def check_handler(self) -> None:
        self._driver.check_handler()
