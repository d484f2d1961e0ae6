"""The life of a sandbox, as a table. Nothing here does I/O.

    STARTING -> RUNNING -> STOPPING -> STOPPED
       ^           |
       |           v
    SUSPENDED <- SUSPENDING

A sandbox is suspended while a client has its workspace, as for an apply or a checkpoint: it has
no processes then, but keeps its lock and its control socket, so other clients only wait.
"""

from enum import Enum, auto


class SandboxState(Enum):
    """Where a sandbox is in its life."""

    STARTING = auto()
    RUNNING = auto()
    SUSPENDING = auto()
    SUSPENDED = auto()
    STOPPING = auto()
    STOPPED = auto()


class Trigger(Enum):
    """What can change a sandbox's state."""

    STARTED = auto()
    """The engine's instance is up."""
    STOP = auto()
    """The owner or a client wants the sandbox to end, or its only command has ended."""
    KILLED = auto()
    """A limit, a denial or a signal has ended the instance."""
    SUSPEND = auto()
    """A client needs the workspace, or a pin needs a new instance."""
    INSTANCE_CLOSED = auto()
    """No guest is left, and the workspace has been settled or discarded."""
    RESUME = auto()
    """The client is done with the workspace."""
    FAILED = auto()
    """An error has ended the supervisor's work."""


_TRANSITIONS = {
    SandboxState.STARTING: {
        Trigger.STARTED: SandboxState.RUNNING,
        Trigger.FAILED: SandboxState.STOPPING,
    },
    SandboxState.RUNNING: {
        Trigger.STOP: SandboxState.STOPPING,
        Trigger.KILLED: SandboxState.STOPPING,
        Trigger.SUSPEND: SandboxState.SUSPENDING,
        Trigger.FAILED: SandboxState.STOPPING,
    },
    SandboxState.SUSPENDING: {
        Trigger.INSTANCE_CLOSED: SandboxState.SUSPENDED,
        Trigger.KILLED: SandboxState.SUSPENDING,
        Trigger.FAILED: SandboxState.STOPPING,
    },
    SandboxState.SUSPENDED: {
        Trigger.RESUME: SandboxState.STARTING,
        Trigger.FAILED: SandboxState.STOPPING,
    },
    SandboxState.STOPPING: {
        Trigger.INSTANCE_CLOSED: SandboxState.STOPPED,
        Trigger.STOP: SandboxState.STOPPING,
        Trigger.KILLED: SandboxState.STOPPING,
        Trigger.FAILED: SandboxState.STOPPING,
    },
    SandboxState.STOPPED: {
        Trigger.STOP: SandboxState.STOPPED,
        Trigger.FAILED: SandboxState.STOPPED,
    },
}
# These take effect when the sandbox next runs. A client that has the workspace is not interrupted,
# and the start that follows repairs whatever that client left half done.
_DEFERRED = {
    SandboxState.STARTING: (Trigger.STOP, Trigger.KILLED),
    SandboxState.SUSPENDING: (Trigger.STOP,),
    SandboxState.SUSPENDED: (Trigger.STOP,),
}


class Lifecycle:
    """One sandbox's state, which only `fire` changes."""

    def __init__(self) -> None:
        self._state = SandboxState.STARTING
        self._cause: Trigger | None = None
        self._deferred: Trigger | None = None

    @property
    def state(self) -> SandboxState:
        return self._state

    @property
    def cause(self) -> Trigger | None:
        """What led to this state."""
        return self._cause

    def fire(self, trigger: Trigger) -> None:
        """Raises RuntimeError if the tables do not provide for it, which is a bug."""
        if trigger in _DEFERRED.get(self._state, ()):
            self._deferred = self._deferred or trigger
            return
        following = _TRANSITIONS[self._state].get(trigger)
        if following is None:
            raise RuntimeError(f"{trigger.name} cannot happen in the state {self._state.name}")
        if following is not self._state:
            self._state, self._cause = following, trigger
        if following is SandboxState.RUNNING and self._deferred:
            self.fire(self._deferred)
