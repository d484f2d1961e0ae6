"""The sockets that the gateway listens on."""

import errno
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from chimera import errors, text
from chimera.errors import SetupError

BACKLOG = 1024
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


def _listener(family: int, address: str, port: int) -> socket.socket:
    # asyncio switches Nagle's algorithm off only if the protocol is named.
    made = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        made.bind((address, port))
        made.listen(BACKLOG)
    except OSError:
        made.close()
        raise
    return made


def _both(stack: ExitStack, port: int) -> list[socket.socket]:
    """Clients try `localhost` as ::1 first, where a guest could otherwise wait for the token."""
    first = stack.enter_context(_listener(socket.AF_INET, "127.0.0.1", port))
    try:
        second = _listener(socket.AF_INET6, "::1", first.getsockname()[1])
    except OSError as error:
        if error.errno in _NO_IPV6:
            return [first]
        if port or error.errno != errno.EADDRINUSE:
            raise
        return _both(stack, port)
    return [first, stack.enter_context(second)]


@contextmanager
def on_loopback(port: int) -> Iterator[list[socket.socket]]:
    with ExitStack() as stack:
        try:
            sockets = _both(stack, port)
        except OSError as error:
            hint = "give another --port, or none for a free one"
            raise SetupError(errors.explain(error, f"listen on port {port}", hint)) from None
        yield sockets


def _is_abandoned(path: bytes) -> bool:
    with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        is_socket = stat.S_ISSOCK(os.lstat(path).st_mode)
        return is_socket and probe.connect_ex(path) == errno.ECONNREFUSED
    return False


@contextmanager
def on_path(path: bytes) -> Iterator[list[socket.socket]]:
    with socket.socket(socket.AF_UNIX) as made:
        try:
            if _is_abandoned(path):
                os.unlink(path)
            os.fchmod(made.fileno(), 0o600)  # The name gets this mode.
            made.bind(path)
            made.listen(BACKLOG)
        except OSError as error:
            doing, hint = f"listen on {text.show(path)}", "give another path to --unix"
            raise SetupError(errors.explain(error, doing, hint)) from None
        ours = os.lstat(path)
        try:
            yield [made]
        finally:
            with suppress(FileNotFoundError):
                if os.path.samestat(os.lstat(path), ours):
                    os.unlink(path)
