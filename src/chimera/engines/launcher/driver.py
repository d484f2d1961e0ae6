"""The part of a launcher's sandbox that differs from one engine to the next."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

from chimera.engines.launcher.channel import Launcher, StepError
from chimera.engines.launcher.confinement import Confinement
from chimera.engines.launcher.traps import Traps
from chimera.engines.protocol import EngineHooks, GuardTarget, PathHider
from chimera.isolation.steps import Step
from chimera.linux.loop import Loop, Timer


class View(NamedTuple):
    """How a driver has planned the guests' files, and what is to confine them."""

    steps: list[Step]
    """Run by init in the new namespaces, before it is confined."""
    writable: list[bytes]
    """Where guests may write, as init then sees it."""
    confinement: Confinement
    differences: list[str]
    """How this view falls short of the host, for the user."""


class DriverContext(NamedTuple):
    """What a driver can call on once the sandbox is up."""

    loop: Loop
    launcher: Launcher
    traps: Traps
    hooks: EngineHooks
    descriptors: Mapping[str, int]
    """What the view's steps sent."""
    outputs: list[int]
    """The descriptors that commands were given for writing. It changes as they come and go."""


class Driver(ABC):
    """Gives one attempt at a sandbox its copy-on-write view, and serves that while guests run.

    Its constructor changes nothing, and raises SetupError if this host or policy is beyond it.
    Methods that have no docstring here are those of `Instance`.
    """

    has_own_mounts: ClassVar[bool]
    """Whether init leaves the host's mounts behind."""

    @abstractmethod
    def prepare(self, ahead: Callable[[list[Step]], None]) -> View:
        """Ready the workspace and plan the view. Raises SetupError if it cannot be had.

        Init starts at once on steps that are given to `ahead`. The view's own steps follow them.
        """

    def confirm(self) -> bool:
        """Checks, while init works, what `prepare` presumed. If false, the set-up starts again."""
        return True

    def can_lack(self, step: Step) -> bool:
        """Whether another attempt could do without this step, which failed."""
        return False

    def explain(self, error: StepError) -> str | None:
        """For a step whose failure the driver knows the meaning of."""
        return None

    @abstractmethod
    def attach(self, context: DriverContext) -> None:
        """The sandbox is up. Route the calls that the confinement traps."""

    @abstractmethod
    def exec_steps(
        self, argv: tuple[bytes, ...], variables: list[bytes], cwd: bytes, pipe: int
    ) -> tuple[list[Step], list[int]]:
        """A command's last steps, and descriptors that they expect after the number `pipe`.

        The pipe is to close when the program has started. If that fails later than these steps,
        the pipe first gets two bytes: the errno, and whether `cwd` was why.
        """

    def command_started(self) -> Timer | None:
        """The timer is cancelled when the command ends."""
        return None

    @abstractmethod
    def shared_memory(self) -> bytes:
        """A path that leads from this process to the guests' /dev/shm."""

    @abstractmethod
    def open_pty(self) -> int: ...

    @abstractmethod
    def hider(self) -> PathHider: ...

    def guard_target(self, init: int) -> GuardTarget:
        return GuardTarget(init)

    def refresh(self, *, wait: bool = True) -> None:
        return

    def flush_events(self) -> None:
        return

    def check_handler(self) -> None:
        return

    @abstractmethod
    def stop(self) -> None:
        """No guest is left to serve. It may be called twice, and without `attach`."""

    @abstractmethod
    def tidy(self) -> None:
        """Every process has ended. Take out of the tree what only the driver needed."""
