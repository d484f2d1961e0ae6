"""A Plan: the system calls that make a sandbox, and the protocol that an engine fulfils.

Python cannot run between clone and exec, so it writes down what is to happen there, and the
launcher carries that out. Any step that fails ends the run.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from chimera import text
from chimera.linux import abi

if TYPE_CHECKING:
    from chimera.linux.host import Host
    from chimera.linux.mounts import Mount
    from chimera.linux.notify import Listener, Notification
    from chimera.policy.options import Policy
    from chimera.policy.visibility.hidden_paths import Hidden
    from chimera.syscalls import SystemCalls
    from chimera.workspace.pins import Pin
    from chimera.workspace.store import WorkspaceDir

    Argument: TypeAlias = int | bytes | tuple[int | bytes, ...]
    """A number; a string or struct to point at; or an array of numbers and such pointers."""
    Trap: TypeAlias = Callable[[Listener, Notification], None]
    """Answers a system call that seccomp sent to the supervisor."""

OP_CALL, OP_USERNS, OP_SEND, OP_FOREGROUND, OP_EXEC, OP_PAIR = range(6)
TOLERATE_ANY = -1
KEEPER_GONE = 63

# Descriptor numbers in the launcher. Those that come with a request start at PASSED.
FD_LOCK, FD_USERNS, FD_RULESET, FD_A, FD_B, FD_HOST = range(10, 16)
PASSED = 128

PROVIDED = b"/dev/chimera"


class Step:
    """One system call, or one of the few operations that native/launcher/wire.h adds."""

    __slots__ = ("args", "into", "name", "op", "subject", "tolerate")

    def __init__(
        self,
        name: str,
        *args: Argument,
        op: int = OP_CALL,
        into: int = -1,
        tolerate: int = 0,
        subject: bytes = b"",
    ) -> None:
        """`into` is the number that a resulting descriptor gets. `subject` is a host path."""
        self.name, self.args, self.op = name, args, op
        self.into, self.tolerate, self.subject = into, tolerate, subject

    def __repr__(self) -> str:
        named = self.subject or next((arg for arg in self.args if isinstance(arg, bytes)), b"")
        return f"{self.name} {text.show(named)}" if named and b"\0" not in named else self.name


def open_as(fd: int, path: bytes, flags: int, mode: int = 0) -> Step:
    return Step("openat", abi.AT_FDCWD, path, flags | os.O_CLOEXEC, mode, into=fd)


def write_file(path: bytes, data: bytes) -> list[Step]:
    return [open_as(FD_A, path, os.O_WRONLY), Step("write", FD_A, data, len(data), subject=path)]


def send(name: str, fd: int) -> Step:
    """Hand a descriptor to the supervisor, which files it under `name`."""
    return Step(name, fd, op=OP_SEND)


class ProvidedFile(NamedTuple):
    """A file that Chimera makes for the guest. It is no part of the workspace."""

    path: bytes
    """In PROVIDED."""
    content: bytes
    covers: tuple[bytes, ...] = ()
    """The files that it also takes the place of, where the guest has them."""


class SandboxSpec(NamedTuple):
    """All that a plan is made from."""

    policy: Policy
    host: Host
    mounts: dict[bytes, Mount]
    hidden: Hidden
    cwd: bytes
    home: bytes
    landlock: int
    """The kernel's Landlock ABI, or 0."""
    terminal: bytes | None = None
    """The device of the caller's terminal."""
    lacking: frozenset[bytes] = frozenset()
    """The subjects of steps that failed in an earlier attempt, to be done without."""
    handler: SystemCalls | None = None
    is_warm: bool = False
    provided: tuple[ProvidedFile, ...] = ()
    is_kept: bool = True
    """The workspace is to stay, so a guest's `fsync` has to reach the disk."""
    pin: Pin | None = None

    def lower(self, path: bytes) -> bytes:
        """Where a guest's path is on disk, if the tree lacks it."""
        return self.pin.real(path) if self.pin else path


class ReadAllowlist(NamedTuple):
    """All of the host that a guest may read and execute, where no mount keeps it from the rest."""

    readable: list[bytes]
    runtime: bytes


class View(NamedTuple):
    """An engine's part of a plan."""

    steps: list[Step]
    """Run by init in the new namespaces, before the walls close."""
    writable: list[bytes]
    """Where the guest may write, as init then sees it."""
    refresh: list[Step]
    """Run by the keeper to make the guest see what has changed on the host."""
    notes: list[str]
    """How this view falls short of the host, for the user."""
    idle_task: Iterator[object] | None = None
    """Tidying that can be done while the command runs, and otherwise falls to its end."""
    reach: ReadAllowlist | None = None
    gaps: tuple[str, ...] = ()
    """What of the policy the kernel does not enforce, for --strict."""
    confirm: Callable[[], bool] | None = None
    """Checks, while init works, what the plan took for granted. If false, the set-up restarts."""


class EngineContext(NamedTuple):
    """What an engine can call on once the sandbox is up."""

    loop: LoopProtocol
    descriptors: Mapping[str, int]
    """What the view's steps sent."""
    outputs: list[int]
    """The descriptors that commands were given for writing. It changes as they come and go."""
    refresh: Callable[[], None]
    """Carries out the view's steps of that name, and waits for them."""
    keep: Callable[[list[Step], list[int]], dict[str, int]]
    """Has the keeper carry out steps on descriptors. Returns those that the steps sent."""
    note: Callable[[bytes, str], None]
    """Records the base of a path that is about to change. See `Recorder.observe`."""
    overseer: Overseer
    is_guest: Callable[[int], bool]
    """Whether a pid that a guest knows is one of the sandbox's."""


class LoopProtocol(Protocol):
    """The supervisor's loop."""

    def watch(self, fd: int, ready: Callable[[int], None]) -> None: ...

    def unwatch(self, fd: int) -> None: ...


class AuditProtocol(Protocol):
    """Writes the events of --audit."""

    def opens(self, pid: int, path: bytes | None, flags: int) -> None: ...

    def executes(self, pid: int | None, path: bytes | None, command: list[bytes]) -> None: ...

    def connects(self, pid: int, address: bytes | None, path: bytes = b"") -> None: ...


class Deputy(Protocol):
    """Under --guard, logs what the supervisor does in a guest's place, outside its cgroup."""

    def opens(self, pid: int, path: bytes | None, flags: int) -> None: ...

    def connects(self, pid: int, address: bytes | None, path: bytes = b"") -> None: ...


class NetworkHooks(Protocol):
    """Acts on guests' sockets under network rules.

    A method that takes `done` owns the descriptor, and gives the call's result from another thread.
    """

    def connect(self, fd: int, address: bytes, pid: int, done: Callable[[int], None]) -> None:
        """Never waits for the handshake, so even a blocking socket can get EINPROGRESS."""
        ...

    def address(self, fd: int, *, of_peer: bool) -> bytes:
        """The address that the guest believes in, or nothing if the kernel's is right."""
        ...

    def bind(self, fd: int, address: bytes, done: Callable[[int], None]) -> None:
        """This and the next two stand in for a network namespace."""
        ...

    def listen(self, fd: int, backlog: int, done: Callable[[int], None]) -> None: ...

    def resolver(self, family: int) -> int:
        """What a guest gets for a UDP socket. It reaches only the sandbox's name server."""
        ...


class Overseer(Protocol):
    """Hears what guests try, and says what they may. A pid is the supervisor's number for one."""

    @property
    def audit(self) -> AuditProtocol | None: ...

    @property
    def deputy(self) -> Deputy | None: ...

    @property
    def switchboard(self) -> NetworkHooks | None: ...

    def judge(
        self, pid: int, call: tuple[int, ...], done: Callable[[int], None], *, by_default: bool
    ) -> None:
        """For a number and arguments that seccomp would have trapped, or else are denied by name.

        `done` gets 0 to go ahead, or a negated errno. That is later, if the user is asked.
        """
        ...

    def may_run(self, pid: int | None, program: bytes) -> bool:
        """Under --allow-exec, for a path with no symlink. A refusal is logged."""
        ...

    def notice_hidden(self, pid: int, path: bytes) -> None:
        """A guest has tried to open this. If it is hidden, that is logged."""
        ...

    def notice_socket(self, pid: int, path: bytes) -> None:
        """A guest has tried to connect to this. If it is the host's and closed, that is logged."""
        ...


class PathHider(Protocol):
    """Hides paths in a view that is in use, and leaves no trace of that in the workspace."""

    @property
    def gap(self) -> str | None:
        """What to tell the user, if the kernel does not enforce it."""
        ...

    def resolve(self, path: bytes) -> bytes:
        """What a guest reaches by this path. Raises OSError if that is nothing."""
        ...

    def hide(self, path: bytes) -> list[str]:
        """For a resolved path. Returns how this falls short, for the user."""
        ...

    def reveal(self, path: bytes) -> None: ...

    def close(self) -> None: ...


class Starter(Protocol):
    def start(
        self, argv: tuple[bytes, ...], variables: list[bytes], cwd: bytes, report: int
    ) -> tuple[list[Step], list[int]]:
        """See `Engine.start`."""
        ...


class Engine(Protocol):
    """Gives one sandbox its copy-on-write view. The walls are not its business."""

    name: str
    spelling: str
    """How it wants deletions spelled in the tree."""
    in_process: bool
    """Whether its guests see the real host, and so need more of the walls and no namespace."""
    confines: bool
    """Whether it sees every call of its guests', and so can run with no wall at all."""
    trapped: tuple[str, ...]
    """The system calls that it wants to hear of."""

    def __init__(self, workspace: WorkspaceDir) -> None: ...

    def check(self, situation: SandboxSpec) -> None:
        """Raises SetupError if this host or policy is beyond it. Changes nothing."""
        ...

    def falls_short(self, situation: SandboxSpec) -> bool:
        """Whether it would run, but another engine would show the user's files more faithfully."""
        ...

    def prepare(self, situation: SandboxSpec, ahead: Callable[[list[Step]], None]) -> View:
        """Ready the workspace and plan the view. Raises SetupError if it cannot be had.

        Init starts at once on steps that are given to `ahead`. The view's own steps follow them.
        """
        ...

    def can_lack(self, step: Step) -> bool:
        """Whether another attempt could do without this step, which failed."""
        ...

    def attach(self, running: EngineContext) -> Trap:
        """The sandbox is up. Returns what answers the calls in `trapped`."""
        ...

    def gather(self) -> None:
        """Give the overseer what guests have reported, and not waited for."""
        ...

    def hider(self, running: EngineContext) -> PathHider: ...

    def new_terminal(self) -> int:
        """The master of a pty that guests know as one of their own."""
        ...

    def start(
        self, argv: tuple[bytes, ...], variables: list[bytes], cwd: bytes, report: int
    ) -> tuple[list[Step], list[int]]:
        """A command's last steps, and descriptors that they expect after the number `report`.

        That is a pipe, which is to close when the program has started. If it fails later than
        these steps, the pipe first gets two bytes: the errno, and whether `cwd` was why.
        """
        ...

    def close(self) -> None:
        """No guest is left to serve."""
        ...

    def verdict(self) -> None:
        """After `close`: raises HandlerError if a handler has raised, however late."""
        ...

    def finish(self) -> None:
        """Every process has ended. Take out of the tree what only the engine needed."""
        ...
