"""The calling end of a sandbox's control socket."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Self

from chimera import errors, jsontext, text
from chimera.control import messages
from chimera.control.commands import CommandResult
from chimera.engines.launcher import process as commands
from chimera.engines.launcher.channel import StepError
from chimera.errors import ChimeraError, SetupError, UsageError, WorkspaceError
from chimera.isolation.steps import Step
from chimera.workspace import store

if TYPE_CHECKING:
    from chimera.control.commands import CommandRequest
    from chimera.control.messages import Message
    from chimera.policy.options import Settings

    Fields = Iterable[tuple[bytes, bytes]]


class NotRunningError(WorkspaceError):
    """No sandbox runs in the workspace."""


class ControlClient:
    """One connection, for one request."""

    def __init__(self, workspace: store.WorkspaceDir, patience: float | None = None) -> None:
        """With `patience`, a sandbox that is silent for that many seconds gives TimeoutError."""
        self.id = workspace.id
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._socket.settimeout(patience)
        try:
            self._socket.connect(store.control_address(workspace.fd))
        except OSError as error:
            self._socket.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                raise NotRunningError(
                    f"no sandbox is running in workspace {self.id}; "
                    f"start one with `chimera serve -w {self.id}`"
                ) from None
            raise SetupError(errors.explain(error, f"reach sandbox {self.id}")) from None
        self.reader = messages.MessageReader(self._socket)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.reader.close()
        self._socket.close()

    def hang_up(self) -> None:
        """Unlike `close`, this is heard even if a forked process holds the connection too."""
        self._socket.shutdown(socket.SHUT_RDWR)

    def fileno(self) -> int:
        return self._socket.fileno()

    def server_pid(self) -> int:
        raw = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return int.from_bytes(raw[:4], "little")

    def send(self, verb: bytes, fields: Fields = (), fds: Sequence[int] = ()) -> None:
        raw = messages.encode([(b"chimera", messages.VERSION), (b"do", verb), *fields])
        try:
            sent = self._socket.sendmsg([raw], messages.rights(fds), socket.MSG_NOSIGNAL)
            if sent < len(raw):
                self._socket.sendall(raw[sent:], socket.MSG_NOSIGNAL)
        except ConnectionError:
            pass  # The reason, or the end of the connection, is about to be read.

    def receive(self, *, wait: bool = True) -> Message | None:
        """The next reply. Raises if that is an error, or if the sandbox has gone."""
        while (message := self.reader.take()) is None:
            try:
                if not self.reader.fill(0 if wait else socket.MSG_DONTWAIT):
                    raise GoneError(f"sandbox {self.id} has ended, or was killed")
            except BlockingIOError:
                return None
        if message.word(b"event") == b"error":
            kind = UsageError if message.word(b"kind") == b"usage" else SetupError
            raise kind(message.string(b"message"))
        return message

    def request(self, verb: bytes, fields: Fields = ()) -> Message:
        self.send(verb, fields)
        reply = self.receive()
        assert reply is not None
        return reply

    def stop(self) -> None:
        """Returns when the sandbox has ended and its workspace is free."""
        try:
            self.request(b"stop")
        except GoneError:
            pass


class GoneError(ChimeraError):
    """The sandbox ended without an answer."""


def start(client: ControlClient, command: CommandRequest, more: Fields = ()) -> None:
    """Ask for a command to be run. It is killed if the connection closes."""
    if len(command.fds) > messages.MAX_DESCRIPTORS:
        raise UsageError(f"a command can be given at most {messages.MAX_DESCRIPTORS} descriptors")
    fields = [(b"cwd", command.cwd), *more]
    fields += [(b"arg", word) for word in command.argv]
    fields += [(b"fd", b"%d" % number) for number in command.fds]
    # Going through the mapping's own methods would take a tenth of a short command's time.
    variables = getattr(os.environb, "_data", os.environb).copy()
    fields += [(b"env", b"%s=%s" % entry) for entry in variables.items()]
    if command.environment is not None:
        fields.append((b"replace", b"1"))
        fields += [(b"only", b"%s=%s" % entry) for entry in command.environment.items()]
    if command.timeout is not None:
        fields.append((b"timeout", b"%r" % max(min(float(command.timeout), 1e8), 1e-6)))
    client.send(b"exec", fields, list(command.fds.values()))


def joining(settings: Settings) -> list[tuple[bytes, bytes]]:
    """The fields for a command that comes with a sandbox's options."""
    from chimera.supervisor import grants

    if settings.name is not None:
        raise UsageError("a running sandbox cannot be renamed; leave out --name")
    policy = grants.resolve_paths(settings.policy)
    fields = [(b"pass", entry) for entry in policy.env]
    rest = policy._replace(env=(), timeout=None).to_json()
    fields += [(b"policy", jsontext.dumps(rest).encode()), (b"engine", settings.engine.encode())]
    return fields + [(b"timeout", b"%r" % policy.timeout)] * (policy.timeout is not None)


def outcome(reply: Message, command: CommandRequest) -> CommandResult | None:
    """What a reply says of the command's end, if it is about that. Raises if it did not start."""
    event = reply.word(b"event")
    warnings = list(map(text.decode, reply.get(b"remark", ())))
    if event == b"failed":
        failure = StepError(Step(reply.string(b"step")), reply.number(b"errno", 4095) or 0)
        raise commands.explain(failure, command.argv[0], command.cwd, warnings)
    if event != b"exited":
        return None
    if b"restarts" in reply:
        why = text.escape(reply.string(b"restarts"))
        warnings.append(f"the command was killed, since the sandbox restarts for the {why}")
    elif b"ended" in reply and not warnings:
        warnings.append("the sandbox ended while the command was running")
    status = reply.number(b"status", 0xFFFF) or 0
    try:
        timeout = float(reply.word(b"timeout")) if b"timeout" in reply else None
        os.waitstatus_to_exitcode(status)
    except ValueError:
        raise SetupError(
            "the sandbox's report of the command's end makes no sense; "
            "use the Chimera that started it"
        ) from None
    hidden = tuple(reply.get(b"hidden", ()))
    return CommandResult(
        status, timeout, False, reply.get(b"withheld", []), hidden, warnings, "", {}
    )
