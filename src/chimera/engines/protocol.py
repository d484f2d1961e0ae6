"""What an engine is: the contract between a supervisor and whatever runs its guests.

An `Engine` starts an `Instance`, which owns the sandbox's processes, its view of the files and
its confinement, and spawns each command as a `GuestProcess`. It calls back through `EngineHooks`.
Everything happens on the supervisor's loop. A pid here only names a process in events and
messages: it need not be one of the host's.

To add an engine, fulfil these protocols in a package of its own, and add a line to `registry`.
"""

from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, Protocol

from chimera.events import EventLog
from chimera.isolation.spec import Gap, SandboxSpec
from chimera.linux.host import Host
from chimera.linux.loop import Loop
from chimera.policy.options import Policy
from chimera.workspace.store import WorkspaceDir


class Enforcement(NamedTuple):
    """What an instance declares of itself. The kernel enforces all that is not listed here."""

    gaps: tuple[Gap, ...] = ()
    differences: tuple[str, ...] = ()
    """Other warnings: how the sandbox differs from the host, or from what the options suggest."""

    @property
    def warnings(self) -> list[str]:
        of_gaps = (gap.warning for gap in self.gaps if gap.warning)
        return list(dict.fromkeys([*self.differences, *of_gaps]))


class CallerJob(NamedTuple):
    """Has a command run as a job of the caller's session, on the caller's terminal.

    An engine whose guests cannot share descriptors with the host relays the streams and the
    terminal instead, and answers False to `GuestProcess.move_to_foreground`.
    """

    terminal: int | None
    """The caller's controlling terminal, if it has one."""
    in_foreground: bool
    catches_signals: bool
    """Whether the caller passes on the signals that it gets. If not, the engine has to."""


class Command(NamedTuple):
    """A program to run in an instance."""

    argv: tuple[bytes, ...]
    environment: Mapping[bytes, bytes]
    cwd: bytes
    fds: Mapping[int, int] | None = None
    """Each of the guest's descriptors, and the one of this process that it is a copy of. They may
    be closed once `spawn` has returned. None stands for those of the `SandboxSpec`."""
    timeout: float | None = None
    umask: int | None = None
    job: CallerJob | None = None
    """Without it, the command leads a session of its own."""
    terminal: int | None = None
    """The controlling terminal of that session, from `Instance.open_pty`."""


class StartFailure(NamedTuple):
    """Why a command's program never ran."""

    step: str
    """`execve`, `chdir`, `fork`, or another system call."""
    errno: int


class ExitStatus(NamedTuple):
    """How a command ended."""

    status: int
    """A wait status. It is SIGKILL's if the command was cut short."""
    timed_out: bool = False
    failure: StartFailure | None = None


class GuestProcess(Protocol):
    """A command that has been spawned, with its process group."""

    @property
    def pid(self) -> int:
        """0 until it has started."""

    def signal(self, number: int, *, whole_group: bool = True) -> None: ...

    def kill(self) -> None:
        """Its listener hears `ended` before this returns, unless it has already."""

    def is_stopped(self) -> bool: ...

    def move_to_foreground(self, terminal: int) -> bool:
        """For a `CallerJob`. False if that failed."""


class ProcessListener:
    """Hears how a command is doing, never before `spawn` has returned."""

    def started(self, process: GuestProcess) -> None:
        """It can be signalled."""

    def executed(self) -> None:
        """Its program runs."""

    def terminal_signalled(self, number: int) -> None:
        """The terminal of a `CallerJob` sent this signal to its group."""

    def stopped(self, number: int) -> None:
        """A signal has stopped it."""

    def ended(self, result: ExitStatus) -> None:
        """Called once. If the whole instance ends first, that takes `kill` or `Instance.stop`."""


class PathHider(Protocol):
    """Hides paths in a view that is in use, and leaves no trace of that in the workspace."""

    @property
    def gap(self) -> str | None:
        """What to tell the user, if the kernel does not enforce it."""

    def resolve(self, path: bytes) -> bytes:
        """What a guest reaches by this path. Raises OSError if that is nothing."""

    def hide(self, path: bytes) -> list[str]:
        """For a resolved path. Returns warnings."""

    def reveal(self, path: bytes) -> None: ...


class GuardTarget(NamedTuple):
    """What the guard daemon, which watches from the host's kernel, has to know of an instance."""

    init: int
    """The host's pid of the process that every guest descends from."""
    layers: tuple[bytes, ...] = ()
    """Host directories in which the guests' paths appear again. The engine also opens some files
    for such guests, where the daemon cannot see it."""
    exempt: tuple[bytes, ...] = ()
    """Programs of the engine's own."""


class Instance(Protocol):
    """A sandbox that is up."""

    @property
    def enforcement(self) -> Enforcement: ...

    @property
    def has_ended(self) -> bool:
        """Whether it has been killed or has died, so that no command can run any more."""

    def spawn(self, command: Command, listener: ProcessListener) -> GuestProcess:
        """No descriptor is a directory. If this raises ChimeraError, nothing has run."""

    def open_pty(self) -> int:
        """The master of a pty that guests know as one of their own."""

    def refresh(self, *, wait: bool = True) -> None:
        """Have guests see what has changed on the host: on return, or else by the next `spawn`."""

    def hider(self) -> PathHider:
        """The same one each time."""

    def network_sockets(self, *, datagrams: bool) -> dict[str, int]:
        """Call once. The sockets that `network.namespace` names, in the guests' network.

        With none, guests count as sharing the host's network, and every `bind`, `listen` and UDP
        socket of theirs has to go through `NetworkHooks` too.
        """

    def open_socket(self, family: int) -> int:
        """A TCP socket in the guests' network. Raises SetupError or OSError."""

    def guard_target(self) -> GuardTarget:
        """Raises SetupError if the guard cannot watch these guests."""

    def is_guest(self, host_pid: int) -> bool:
        """Whether a process of the host may be one of this sandbox's. Also after `close`."""

    def process_name(self, pid: int) -> str | None:
        """For a pid that a hook was given: what it calls itself, or None if it has gone."""

    def is_idle(self) -> bool:
        """Whether a restart would cost the guests nothing: no process, and no file in memory."""

    def flush_events(self) -> None:
        """Give the hooks what guests have reported and not waited for."""

    def limits_hit(self) -> list[str]:
        """A line for each limit that has been hit so far. It changes when that is hit again."""

    def kill(self) -> None:
        """No guest is left on return. A hook may call this."""

    def stop(self) -> None:
        """Kill, and stop serving. The hooks get their last calls, and the tree its last change."""

    def close(self, *, tidy: bool) -> None:
        """After `stop`, free everything. Only the first call counts.

        `tidy` takes out of the tree what only the engine needed, for a workspace that is kept.
        """

    def check_handler(self) -> None:
        """After `stop`: raises HandlerError if the spec's handler has raised, however late."""


class DeniedSyscall(NamedTuple):
    """A system call that the policy refuses. The guest waits until it is settled."""

    name: str
    pid: int
    can_allow: bool
    """Whether the promises would survive if it were let through."""
    settle: Callable[[bool], None]
    """Takes whether to let it through."""
    is_waiting: Callable[[], bool]


class NetworkHooks(Protocol):
    """Acts on guests' sockets under network rules.

    A method that takes `done` owns the descriptor, and gives the call's result from another thread.
    """

    def connect(self, fd: int, address: bytes, pid: int, done: Callable[[int], None]) -> None:
        """Never waits for the handshake, so even a blocking socket can get EINPROGRESS."""

    def address(self, fd: int, *, of_peer: bool) -> bytes:
        """The address that the guest believes in, or nothing if the kernel's is right."""

    def peer(self, inode: int) -> bytes:
        """The same for the peer of a socket that is known only by its inode."""

    def bind(self, fd: int, address: bytes, done: Callable[[int], None]) -> None:
        """This and the next two stand in for a network namespace."""

    def listen(self, fd: int, backlog: int, done: Callable[[int], None]) -> None: ...

    def resolver(self, family: int) -> int:
        """What a guest gets for a UDP socket. It reaches only the sandbox's name server."""


class EngineHooks(Protocol):
    """What an instance tells its supervisor, and asks of it."""

    @property
    def events(self) -> EventLog:
        """For the events of --audit and of limits."""

    @property
    def network(self) -> NetworkHooks | None:
        """None if the policy has no network rules."""

    def before_write(self, path: bytes, fate: str) -> None:
        """A path that the tree lacks is about to change. See `BaseRecorder.observe`.

        It is optional: without it the supervisor finds the change later, and proves its base.
        """

    def deny_syscall(self, call: DeniedSyscall) -> None: ...

    def denied_exec(self, pid: int | None, program: bytes) -> None:
        """--allow-exec has refused this."""

    def tried_path(self, pid: int, path: bytes) -> None:
        """A guest has tried to open this, and it may be hidden."""

    def tried_socket(self, pid: int, path: bytes) -> None:
        """A guest has tried to connect to this, and it may be the host's."""

    def end(self) -> None:
        """A limit calls for the end of the sandbox."""


class Engine(Protocol):
    """One way to run a sandbox. An object of it is good for one `start`."""

    whiteout_format: ClassVar[str]
    """How the tree has to mark deletions for it."""
    lacking: frozenset[bytes]
    """What this host has turned out to lack, so that the next engine need not find out again."""

    def __init__(self, loop: Loop, policy: Policy, host: Host, lacking: frozenset[bytes]) -> None:
        """May begin slow work, which then goes on while the supervisor makes the spec."""

    def shortfall(self, spec: SandboxSpec) -> str | None:
        """Why `auto` should try the other engines first, although this one would run."""

    def start(self, spec: SandboxSpec, workspace: WorkspaceDir, hooks: EngineHooks) -> Instance:
        """Converts the tree's whiteouts if need be.

        Raises SetupError if this host or policy is beyond it, and leaves the tree tidy then.
        """

    def close(self) -> None:
        """Give up the work that was begun. What an instance has taken over is not touched."""
