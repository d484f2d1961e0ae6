"""Steps: the system calls that make a sandbox.

Python cannot run between clone and exec, so it writes down what is to happen there, and the
launcher carries that out. Any step that fails ends the run.
"""

import os
from typing import TypeAlias

from chimera import text
from chimera.linux import abi

Argument: TypeAlias = int | bytes | tuple[int | bytes, ...]
"""A number; a string or struct to point at; or an array of numbers and such pointers."""

OP_CALL, OP_USERNS, OP_SEND, OP_FOREGROUND, OP_EXEC, OP_PAIR = range(6)
TOLERATE_ANY = -1
KEEPER_GONE = 63

# Descriptor numbers in the launcher. Those that come with a request start at PASSED.
FD_LOCK, FD_USERNS, FD_RULESET, FD_A, FD_B, FD_HOST = range(10, 16)
PASSED = 128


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
        """`into` is the number that a resulting descriptor gets.

        `subject` is the host path or the feature that the step is about. If the step fails, the
        set-up may be tried again without that.
        """
        self.name, self.args, self.op = name, args, op
        self.into, self.tolerate, self.subject = into, tolerate, subject

    def __repr__(self) -> str:
        named = self.subject or next((arg for arg in self.args if isinstance(arg, bytes)), b"")
        return f"{self.name} {text.show(named)}" if named and b"\0" not in named else self.name


def open_as(fd: int, path: bytes, flags: int, mode: int = 0, *, tolerate: int = 0) -> Step:
    return Step(
        "openat", abi.AT_FDCWD, path, flags | os.O_CLOEXEC, mode, into=fd, tolerate=tolerate
    )


def write_file(path: bytes, data: bytes) -> list[Step]:
    return [open_as(FD_A, path, os.O_WRONLY), Step("write", FD_A, data, len(data), subject=path)]


def send(name: str, fd: int, *, tolerate: int = 0) -> Step:
    """Hand a descriptor to the supervisor, which files it under `name`."""
    return Step(name, fd, op=OP_SEND, tolerate=tolerate)
