"""Sets a sandbox up through the launcher, again and again without whatever the host lacks."""

import errno
import os
from abc import ABC, abstractmethod
from typing import ClassVar

from chimera.engines import path_checks
from chimera.engines.failures import ASK_DOCTOR, FatalSetupError
from chimera.engines.launcher import wire
from chimera.engines.launcher.channel import Launcher, LauncherRequest, StepError
from chimera.engines.launcher.driver import Driver, View
from chimera.engines.launcher.instance import LauncherInstance
from chimera.engines.launcher.stdio import Stdio
from chimera.engines.protocol import EngineHooks, Instance
from chimera.errors import SetupError
from chimera.isolation import landlock, namespaces, seccomp
from chimera.isolation.limits.manager import Limits
from chimera.isolation.spec import SandboxSpec
from chimera.isolation.steps import FD_HOST, FD_LOCK, PASSED, Step, open_as
from chimera.linux.host import Host
from chimera.linux.loop import Loop
from chimera.policy.options import Policy
from chimera.workspace import whiteouts
from chimera.workspace.store import WorkspaceDir

# The host may remove a path between the look at it and the step that uses it.
_MAX_RETRIES = 8


class _OutdatedError(SetupError):
    """The host is no longer as the plan presumed."""


class LauncherEngine(ABC):
    """An `Engine` whose guests are processes of the host's. A subclass supplies the `Driver`."""

    whiteout_format: ClassVar[str]
    needs_namespaces: ClassVar[bool]
    needs_seccomp: ClassVar[bool] = True

    def __init__(self, loop: Loop, policy: Policy, host: Host, lacking: frozenset[bytes]) -> None:
        self._loop, self._policy, self._host, self.lacking = loop, policy, host, lacking
        self._limits = Limits(policy, host)
        self._driver: Driver | None = None
        self._descriptors: dict[str, int] = {}
        self._is_open = True
        """Until it is closed, or an instance has taken over the launcher and the limits."""
        try:
            self._launch()
        except BaseException:
            self._limits.close()
            raise

    @abstractmethod
    def _make_driver(self, spec: SandboxSpec, workspace: WorkspaceDir) -> Driver: ...

    def shortfall(self, spec: SandboxSpec) -> str | None:
        return None

    def _launch(self) -> None:
        """Start the launcher on the namespaces, and don't wait for it."""
        launcher = Launcher(self._loop)
        try:
            self._limits.admit(launcher.pid)
            own_network = self._policy.has_own_network
            entering = namespaces.enter(self._host, self.lacking, own_network=own_network)
            steps = [Step("chdir", b"/"), *entering, landlock.ASK_ABI]
            self._entering = launcher.keeper.send(wire.REQUEST_FORK, steps)
            self._launcher = launcher
        except BaseException:
            launcher.close()
            raise

    def start(self, spec: SandboxSpec, workspace: WorkspaceDir, hooks: EngineHooks) -> Instance:
        try:
            stdio = Stdio(spec.fds)
            driver, view = self._set_up(spec._replace(terminal=stdio.terminal), workspace, stdio)
        except BaseException:
            self.close()
            raise
        self._is_open = False
        try:
            return LauncherInstance(
                self._loop,
                self._launcher,
                self._limits,
                driver,
                view,
                descriptors=self._descriptors,
                stdio=stdio,
                workspace=workspace,
                hooks=hooks,
            )
        except SetupError as error:
            raise FatalSetupError(str(error)) from error

    def _set_up(
        self, spec: SandboxSpec, workspace: WorkspaceDir, stdio: Stdio
    ) -> tuple[Driver, View]:
        retries = _MAX_RETRIES
        while True:
            try:
                return self._attempt(spec, workspace, stdio)
            except (FileNotFoundError, _OutdatedError):
                if not retries:
                    raise
                retries -= 1
            except StepError as error:
                lack = self._lack(error)
                if lack and lack not in self.lacking:
                    self.lacking |= {lack}
                    if self.needs_namespaces and lack in (namespaces.ALL, namespaces.PROC):
                        raise self._explain(error) from None
                elif error.errno == errno.ENOENT and retries:
                    retries -= 1
                else:
                    raise self._explain(error) from None
            self._abandon_attempt()
            self._launch()

    def _attempt(
        self, spec: SandboxSpec, workspace: WorkspaceDir, stdio: Stdio
    ) -> tuple[Driver, View]:
        keeper, init = self._launcher.keeper, self._launcher.init
        version = max(keeper.wait(self._entering, alone=True), 0)
        spec = spec._replace(landlock=version, lacking=self.lacking)
        if self.needs_namespaces and namespaces.shares_processes(spec):
            raise SetupError(f"this host refuses namespaces{ASK_DOCTOR}")
        if self.needs_seccomp and seccomp.FILTERS in spec.lacking:
            raise SetupError(f"this host refuses seccomp filters{ASK_DOCTOR}")
        # If this process is killed, the keeper holds the lock until the guests are gone.
        keeper.send(wire.REQUEST_RUN, [Step("dup3", PASSED, FD_LOCK, 0)], [workspace.fd])
        path_checks.check_not_system(spec.policy)
        driver = self._driver = self._make_driver(spec, workspace)
        if workspace.manifest.whiteout_format != self.whiteout_format:
            whiteouts.convert(workspace, self.whiteout_format)
        requests: list[LauncherRequest] = []
        view = driver.prepare(lambda steps: requests.append(init.send(wire.REQUEST_RUN, steps)))

        steps, outputs = [], list(range(PASSED, PASSED + len(stdio.outputs)))
        if driver.has_own_mounts and spec.is_warm:
            # So that /dev/stdout can be opened again, whatever file that will be. Only through a
            # descriptor that it was given can a guest reach the host's root.
            steps.append(open_as(FD_HOST, b"/", os.O_PATH))
            outputs.append(FD_HOST)
        if driver.has_own_mounts:
            steps += stdio.steps()
        steps += view.steps + self._limits.steps(spec)
        steps += view.confinement.steps(view.writable, outputs)
        requests.append(init.send(wire.REQUEST_RUN, steps, stdio.outputs))
        self._descriptors = requests[-1].descriptors
        if not driver.confirm():
            raise _OutdatedError(
                "the host's directories keep changing during the set-up; try again"
            )
        for request in requests:  # Init exits at the first failure.
            init.wait(request)
        return driver, view

    def _lack(self, error: StepError) -> bytes | None:
        """What a failed step shows this host to lack, if some engine can do without that."""
        step = error.step
        if seccomp.shows_no_filters(step, error.errno):
            return seccomp.FILTERS
        if step.subject == seccomp.LISTENER and error.errno in (errno.EBUSY, errno.EINVAL):
            return seccomp.LISTENER
        if step.subject == namespaces.USER_NAMESPACE and self._host.may_mount:
            return namespaces.USER_NAMESPACE
        if self._driver and self._driver.can_lack(step):
            return step.subject
        if self._entering.failure is error:
            return namespaces.ALL
        return namespaces.PROC if step.subject == namespaces.PROC else None

    def _explain(self, error: StepError) -> SetupError:
        return SetupError((self._driver and self._driver.explain(error)) or _cause(error))

    def _abandon_attempt(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        self._launcher.close()
        driver, self._driver = self._driver, None
        if driver:
            driver.stop()
            driver.tidy()

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            try:
                self._abandon_attempt()
            finally:
                self._limits.close()


def _cause(error: StepError) -> str:
    if error.errno == errno.ENOSPC and error.step.name in ("unshare", "clone"):
        cause = "this host allows no more namespaces (user.max_*_namespaces, or 32 are nested)"
        cause += "; if only network namespaces are lacking, --net host does without"
    elif error.errno == errno.E2BIG and error.step.name == "landlock_restrict_self":
        return "outer sandboxes hold all 16 layers of Landlock; run Chimera outside some of them"
    elif error.errno in (errno.EPERM, errno.EACCES):
        cause = f"this host refuses a step that the sandbox needs ({error.step})"
    elif error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{error}; free some space in the state directory and try again"
    else:
        cause = str(error)
    return cause + ASK_DOCTOR
