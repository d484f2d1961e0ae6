"""Has the sandbox that runs in a workspace stop, lend its lock, and start again afterwards.

The lock comes as a descriptor, so it is never free for a third party to take. The sandbox starts
again when the connection closes, however that happens.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from chimera import text
from chimera.control import messages
from chimera.errors import WorkspaceError
from chimera.workspace import store
from chimera.workspace.manifest import SERVE


def refuse_one_off(workspace_id: str, reason: str) -> WorkspaceError:
    return WorkspaceError(
        f"workspace {workspace_id} is in use by a one-off run, which the {reason} would kill; "
        f"wait until it has ended, or end it with `chimera stop {workspace_id}`"
    )


@contextmanager
def suspended(
    stored: store.WorkspaceDir, reason: str, say: Callable[[str], None]
) -> Iterator[None]:
    """Holds the workspace's lock. `reason` is a noun, such as `apply`."""
    if stored.try_lock():
        yield
        return
    with (
        socket.socket(socket.AF_UNIX) as connection,
        closing(messages.MessageReader(connection)) as reader,
    ):
        connection.setblocking(True)  # whatever default the host program has set
        if not _ask(stored, connection, reader, reason):
            stored.lock()
            yield
            return
        try:
            (lock,) = reader.take_descriptors()
            with _borrowing(stored, lock):
                yield
        finally:
            # Unlike closing, this is heard even if a forked process holds the connection too.
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
            say(_how_it_went(stored.id, reason, _reply(reader)))


@contextmanager
def _borrowing(stored: store.WorkspaceDir, lock: int) -> Iterator[None]:
    own, stored.fd, stored.keeps_socket = stored.fd, lock, True
    try:
        stored.lock()
        yield
    finally:
        stored.fd, stored.keeps_socket = own, False
        os.close(lock)


def _ask(
    stored: store.WorkspaceDir,
    connection: socket.socket,
    reader: messages.MessageReader,
    reason: str,
) -> bool:
    """False if no sandbox runs there."""
    fields = [(b"chimera", messages.VERSION), (b"do", b"pause"), (b"reason", reason.encode())]
    try:
        connection.connect(store.control_address(stored.fd))
        # Checked here as well, since a run that is suspended answers nothing.
        if stored.manifest.command != SERVE:
            raise refuse_one_off(stored.id, reason)
        connection.sendall(messages.encode(fields), socket.MSG_NOSIGNAL)
    except (FileNotFoundError, ConnectionError):
        return False
    reply = _reply(reader)
    if reply and reply.word(b"event") == b"error":
        raise WorkspaceError(reply.string(b"message"))
    return reply is not None


def _reply(reader: messages.MessageReader) -> messages.Message | None:
    while (message := reader.take()) is None and reader.fill():
        pass
    return message


def _how_it_went(workspace_id: str, reason: str, reply: messages.Message | None) -> str:
    stopped = f"sandbox {workspace_id} was stopped for the {reason}"
    if reply is None:
        return f"{stopped}, and has ended"
    if reply.word(b"event") == b"error":
        return f"{stopped}, and could not restart: {reply.string(b'message')}"
    notes = map(text.decode, reply.get(b"note", ()))
    return "; ".join([f"{stopped} and restarted, so its processes have ended", *notes])
