"""A command as a caller asks a sandbox for it, how it ended, and both as fields of messages."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from chimera import text
from chimera.engines.protocol import StartFailure
from chimera.linux import host

if TYPE_CHECKING:
    from chimera.syscalls import SystemCalls


class CommandRequest(NamedTuple):
    """What a caller wants to run."""

    argv: tuple[bytes, ...]
    cwd: bytes
    fds: Mapping[int, int]
    """Each of the guest's descriptors, and the one of this process that it is a copy of."""
    environment: Mapping[bytes, bytes] | None = None
    timeout: float | None = None
    listed_as: tuple[bytes, ...] | None = None
    """What listings call it, if not `argv`."""
    handler: "SystemCalls | None" = None
    program: bytes = b""
    """What a warm sandbox is started for, if it is for one program."""
    typed: tuple[bytes, ...] = ()
    """The words that the user typed. The guest is shown the paths among them."""


class CommandResult(NamedTuple):
    """How a command ended, and what may explain a failure."""

    status: int
    """A wait status."""
    timeout: float | None = None
    """The time limit, if it was hit."""
    interrupted: bool = False
    """Whether the user typed Ctrl-C."""
    withheld: Sequence[bytes] = ()
    """The names of the caller's variables that the command did not get."""
    credentials: Sequence[bytes] = ()
    """The paths that were hidden by default."""
    warnings: Sequence[str] = ()
    """Of limits that were hit and of denials."""


def request_fields(command: CommandRequest) -> list[tuple[bytes, bytes]]:
    """For an `exec` request, which goes with the descriptors."""
    fields = [(b"cwd", command.cwd)]
    fields += [(b"arg", word) for word in command.argv]
    fields += [(b"fd", b"%d" % number) for number in command.fds]
    fields += [(b"env", b"%s=%s" % entry) for entry in host.variables().items()]
    if command.environment is not None:
        fields.append((b"replace", b"1"))
        fields += [(b"only", b"%s=%s" % entry) for entry in command.environment.items()]
    if command.timeout is not None:
        fields.append((b"timeout", b"%r" % max(min(float(command.timeout), 1e8), 1e-6)))
    return fields


def failed_fields(failure: StartFailure, result: CommandResult) -> list[tuple[bytes, bytes]]:
    fields = [(b"step", failure.step.encode()), (b"errno", b"%d" % failure.errno)]
    return fields + [(b"remark", text.encode(each)) for each in result.warnings]


def exited_fields(pid: int, result: CommandResult) -> list[tuple[bytes, bytes]]:
    fields = [(b"status", b"%d" % result.status), (b"pid", b"%d" % pid)]
    fields += [(b"remark", text.encode(each)) for each in result.warnings]
    if result.timeout is not None:
        fields.append((b"timeout", b"%r" % result.timeout))
    if result.status:
        fields += [(b"withheld", name) for name in result.withheld]
        fields += [(b"hidden", path) for path in result.credentials]
    return fields
