"""A command's standard streams, in the conventions of `subprocess`."""

import fcntl
import os
import select
import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, Self

from chimera.errors import UsageError


class Watching(Protocol):
    """The part of an event loop that `Pipes` needs."""

    def watch(self, fd: int, ready: Callable[[int], None], events: int = ...) -> None: ...

    def unwatch(self, fd: int) -> None: ...


def descriptor_of(stream: Any) -> int:
    """The number of an open file or descriptor that a caller has given for a stream."""
    try:
        fd: int = stream if isinstance(stream, int) else stream.fileno()
        os.fstat(fd)
    except (OSError, ValueError, AttributeError):
        raise UsageError(f"{stream!r} is not an open file or descriptor") from None
    return fd


class PipeEnds:
    """Makes the pipes. What has not been taken is closed at the end of the `with` block."""

    def __init__(self) -> None:
        self._owned: set[int] = set()
        self._ours: dict[int, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._owned:
            os.close(self._owned.pop())

    def connect(self, *streams: Any) -> dict[int, int]:
        """The guest's descriptors 0, 1 and 2."""
        fds: dict[int, int] = {}
        for number, stream in enumerate(streams):
            if stream == subprocess.PIPE:
                ends = os.pipe()
                self._owned.update(ends)
                fds[number], self._ours[number] = ends[::-1] if number else ends
            elif stream == subprocess.STDOUT and number == 2:
                fds[number] = fds[1]
            elif stream == subprocess.DEVNULL or (stream is None and not _is_inherited(number)):
                fds[number] = os.open(os.devnull, os.O_RDWR)
                self._owned.add(fds[number])
            else:
                fds[number] = descriptor_of(number if stream is None else stream)
        return fds

    def take(self, number: int, buffering: int) -> Any:
        """Our end of a stream as a binary file, or None if that stream is no pipe."""
        if number not in self._ours:
            return None
        file = open(self._ours[number], "rb" if number else "wb", buffering)  # noqa: SIM115
        self._owned.remove(self._ours.pop(number))
        return file


class Pipes(PipeEnds):
    """Feeds and collects from a loop. It holds both ends, so no end of file is waited for."""

    def __init__(self, loop: Watching) -> None:
        super().__init__()
        self._loop = loop
        self._input = memoryview(b"")
        self._outputs: dict[int, bytearray] = {}

    def __exit__(self, *_: object) -> None:
        for fd in self._ours.values():
            self._loop.unwatch(fd)
        super().__exit__()

    def serve(self, given: bytes) -> None:
        self._input = memoryview(given)
        for number, fd in self._ours.items():
            os.set_blocking(fd, False)
            if number == 0:
                self._loop.watch(fd, self._feed, select.POLLOUT)
            else:
                self._outputs[number] = bytearray()
                self._loop.watch(fd, lambda _, n=number: self._collect(n, 1 << 16))  # type: ignore[misc]

    def _feed(self, _: int) -> None:
        self._input = self._input[os.write(self._ours[0], self._input[:65536]) :]
        if not self._input:
            fd = self._ours.pop(0)
            self._loop.unwatch(fd)
            self._owned.remove(fd)
            os.close(fd)

    def _collect(self, number: int, size: int) -> None:
        with suppress(BlockingIOError):
            self._outputs[number] += os.read(self._ours[number], size)

    def drain(self, number: int) -> bytes | None:
        """What has been written to a stream. A background process may still be writing."""
        if number not in self._outputs:
            return None
        self._collect(number, fcntl.fcntl(self._ours[number], fcntl.F_GETPIPE_SZ))
        return bytes(self._outputs[number])


def _is_inherited(fd: int) -> bool:
    """If a standard stream was closed, its number may now be one of our private files."""
    try:
        return os.get_inheritable(fd)
    except OSError:
        return False
