"""The calling end of a sandbox's control socket."""

import os
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Self, TypeAlias

from chimera import errors, text
from chimera.control import messages
from chimera.control.commands import CommandRequest, CommandResult, request_fields
from chimera.control.messages import Message
from chimera.engines import failures
from chimera.engines.protocol import StartFailure
from chimera.errors import ChimeraError, SetupError, UsageError, WorkspaceError
from chimera.workspace import store

Fields: TypeAlias = Iterable[tuple[bytes, bytes]]


class NotRunningError(WorkspaceError):
    """No sandbox runs in the workspace."""


class ControlClient:
    """One connection, for one request."""

    def __init__(self, workspace: store.WorkspaceDir, timeout: float | None = None) -> None:
        """With `timeout`, a sandbox that is silent for that many seconds gives TimeoutError."""
        self.id = workspace.id
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._socket.settimeout(timeout)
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

    def finish_sending(self) -> None:
        """The same, but replies can still be read."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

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
        return self.next_reply()

    def next_reply(self) -> Message:
        reply = self.receive()
        assert reply is not None
        return reply

    def stop(self) -> None:
        """Returns when the sandbox has ended and its workspace is free."""
        with suppress(GoneError):
            self.request(b"stop")


class GoneError(ChimeraError):
    """The sandbox ended without an answer."""


def start(client: ControlClient, command: CommandRequest, more: Fields = ()) -> None:
    """Ask for a command to be run. It is killed if the connection closes."""
    if len(command.fds) > messages.MAX_DESCRIPTORS:
        raise UsageError(f"a command can be given at most {messages.MAX_DESCRIPTORS} descriptors")
    client.send(b"exec", [*more, *request_fields(command)], list(command.fds.values()))


def outcome(reply: Message, command: CommandRequest) -> CommandResult | None:
    """What a reply says of the command's end, if it is about that. Raises if it did not start."""
    event = reply.word(b"event")
    warnings = list(map(text.decode, reply.get(b"remark", ())))
    if event == b"failed":
        failure = StartFailure(reply.string(b"step"), reply.number(b"errno", 4095) or 0)
        raise failures.explain(failure, command.argv[0], command.cwd, warnings)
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
    return CommandResult(
        status=status,
        timeout=timeout,
        withheld=reply.get(b"withheld", ()),
        credentials=reply.get(b"hidden", ()),
        warnings=warnings,
    )
