"""A connection to the daemon, for a sandbox's supervisor and for the command line."""

import json
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from chimera import text
from chimera.errors import SetupError
from chimera.guard import layout, protocol

TIMEOUT = 30

_CHUNK = 1 << 16
_NO_PEER = (1 << 32) - 1
_HINT = "start it as root with `chimera guard serve`"


class GuardGoneError(SetupError):
    """No daemon is there, or it has stopped answering."""


class GuardTimeoutError(GuardGoneError):
    """It may still be there."""


def _timed_out() -> GuardTimeoutError:
    return GuardTimeoutError(f"the guard has not answered in {TIMEOUT} s; restart it")


class GuardClient:
    """One connection to the daemon. Only a listener that is root counts as one."""

    def __init__(self, on_record: Callable[[bytes], None] = lambda _: None) -> None:
        self._on_record, self._buffer = on_record, bytearray()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        where = text.show(protocol.address())
        try:
            self._connect()
        except BlockingIOError:
            self.close()
            raise _timed_out() from None
        except OSError as error:
            self.close()
            is_absent = isinstance(error, FileNotFoundError | ConnectionRefusedError)
            why = "" if is_absent else f" ({error.strerror or error})"
            raise GuardGoneError(f"no guard is listening at {where}{why}; {_HINT}") from None
        if protocol.peer_of(self._socket).uid:
            self.close()
            raise GuardGoneError(f"what listens at {where} is not root's, and so no guard; {_HINT}")

    def _connect(self) -> None:
        """Only a blocking socket waits for room in the daemon's queue."""
        self._socket.setblocking(True)
        deadline = time.monotonic() + TIMEOUT
        while (left := deadline - time.monotonic()) > 0:
            timeval = struct.pack("ll", *divmod(int(left * 1e6) + 1, 10**6))
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
            self._socket.connect(protocol.address())
            if protocol.peer_of(self._socket).uid != _NO_PEER:
                return  # After a signal, Python's connect returns with no connection made.
        raise BlockingIOError

    def fileno(self) -> int:
        return self._socket.fileno()

    def request(self, do: str, **fields: object) -> dict[str, Any]:
        """Raises SetupError with the daemon's reason, or GuardGoneError."""
        self._socket.settimeout(TIMEOUT)
        with suppress(OSError):  # It may have said why before it hung up.
            self._socket.sendall(protocol.message({"version": layout.VERSION, "do": do, **fields}))
        deadline = time.monotonic() + TIMEOUT
        while (reply := self._take()) is None:
            self._receive(deadline)
        if "error" in reply:
            raise SetupError(f"the guard refuses: {text.escape(reply['error'])}")
        return reply

    def sandboxes(self) -> list[dict[str, Any]]:
        """The user's own, or for root all."""
        found, after = [], 0
        while reply := self.request("status", after=after):
            found.append(reply["sandbox"])
            after = reply["cgroup"]
        return found

    def listen(self) -> None:
        """The socket is readable. Raises GuardGoneError."""
        self._receive(time.monotonic() + TIMEOUT)
        self._take()

    def _receive(self, deadline: float) -> None:
        self._socket.settimeout(max(deadline - time.monotonic(), 0.001))
        try:
            chunk = self._socket.recv(_CHUNK)
        except TimeoutError:
            raise _timed_out() from None
        except OSError:
            chunk = b""
        if not chunk:
            raise GuardGoneError(f"the guard has stopped; {_HINT}")
        self._buffer += chunk

    def _take(self) -> dict[str, Any] | None:
        """Passes on every record that has come, even behind the reply."""
        reply = None
        while taken := protocol.take(self._buffer):
            if taken[0] == protocol.MESSAGE:
                reply = json.loads(taken[1])
            else:
                self._on_record(taken[1])
        return reply

    def close(self) -> None:
        self._socket.close()
