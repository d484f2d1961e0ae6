"""A command's standard streams as `subprocess` spells them, served by the supervisor's loop."""

from __future__ import annotations

import os
import select
import subprocess
from typing import Any, Self

from chimera.errors import UsageError
from chimera.supervisor.loop import Loop


def descriptor(stream: Any) -> int:
    try:
        fd: int = stream if isinstance(stream, int) else stream.fileno()
        os.fstat(fd)
    except (OSError, ValueError, AttributeError):
        raise UsageError(f"{stream!r} is not an open file or descriptor") from None
    return fd


class Pipes:
    def __init__(self, given: bytes) -> None:
        self.loop = Loop()
        self._input = memoryview(given)
        self._owned: set[int] = set()
        self._outputs: dict[int, tuple[int, bytearray]] = {}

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
                fds[number] = self._pipe(number)
            elif stream == subprocess.STDOUT and number == 2:
                fds[number] = fds[1]
            elif stream == subprocess.DEVNULL or (stream is None and not _is_inherited(number)):
                fds[number] = os.open(os.devnull, os.O_RDWR)
                self._owned.add(fds[number])
            else:
                fds[number] = descriptor(number if stream is None else stream)
        return fds

    def _pipe(self, number: int) -> int:
        read, write = os.pipe()
        self._owned.update((read, write))
        ours, theirs = (write, read) if number == 0 else (read, write)
        os.set_blocking(ours, False)
        if number == 0:
            self.loop.watch(ours, lambda _: self._feed(ours), select.POLLOUT)
        else:
            self._outputs[number] = (ours, bytearray())
            self.loop.watch(ours, lambda _: self._collect(number))
        return theirs

    def _feed(self, fd: int) -> None:
        self._input = self._input[os.write(fd, self._input[:65536]) :]
        if not self._input:
            self.loop.unwatch(fd)
            self._owned.remove(fd)
            os.close(fd)

    def _collect(self, number: int) -> None:
        fd, collected = self._outputs[number]
        collected += os.read(fd, 65536)

    def drain(self, number: int) -> bytes | None:
        """All that was written to a stream. Call when every guest has ended."""
        if number not in self._outputs:
            return None
        try:
            while True:  # We hold the other end too, so there is no end of file.
                self._collect(number)
        except BlockingIOError:
            return bytes(self._outputs[number][1])


def _is_inherited(fd: int) -> bool:
    """If a standard stream was closed, its number may now be one of our private files."""
    try:
        return os.get_inheritable(fd)
    except OSError:
        return False
