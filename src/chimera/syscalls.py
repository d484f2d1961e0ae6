"""System calls, programmable from Python: `SystemCalls`, `SystemCall` and `host_syscall`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection
from enum import Enum, auto
from typing import Any, Protocol

from chimera import text
from chimera.errors import ChimeraError, UsageError
from chimera.linux import syscalls_x86_64

MAX_BYTES = 1 << 30
"""What one `read` or `write` of guest memory can move."""

_NAMES = {number: name for name, number in syscalls_x86_64.NUMBERS.items()}
_LAST_ERRNO = 4095
_NEVER_RETURN = frozenset(("exit", "exit_group", "rt_sigreturn"))


class GuestError(ChimeraError, OSError):
    """The guest's thread could not do what a handler asked of it."""


class NoResult(Enum):
    """Why a call that was made has no result."""

    PUT_OFF = auto()
    """A signal came first. The guest makes the call again after that."""
    REPLACED = auto()
    """It was an exec, and the new program runs."""
    ENDED = auto()
    """The thread is gone, or the call is one that never returns."""


class GuestThread(Protocol):
    """The guest's thread, which waits in its call. Failures are negated errnos."""

    def perform(self, args: list[int | bytes]) -> int | NoResult: ...

    def read(self, address: int, size: int) -> bytes | int: ...

    def read_string(self, address: int, limit: int) -> bytes | int: ...

    def write(self, address: int, data: bytes) -> int: ...

    def give(self, fd: int, *, inheritable: bool) -> int: ...


class SystemCall:
    """One system call of one guest thread, which waits until `handle` returns."""

    __slots__ = ("_guest", "_is_due", "_result", "args", "name", "number", "pid", "tid")

    def __init__(
        self, guest: GuestThread, number: int, args: list[int], pid: int, tid: int
    ) -> None:
        self.number = number
        self.name = _NAMES.get(number) or f"syscall_{number}"
        self.args: list[Any] = args
        """The six registers, as signed numbers. Put bytes in one to pass a pointer to them."""
        self.pid, self.tid = pid, tid
        """As the guest knows them."""
        self._guest: GuestThread | None = guest
        self._result: int | None = None
        self._is_due = False
        """It never returns, and so is made once `handle` has."""

    def __repr__(self) -> str:
        return f"<SystemCall {self.name}{tuple(self.args)} of {self.tid}>"

    def set_result(self, result: int | None) -> None:
        """Have the guest get a value, or a negated errno. None leaves things as they are."""
        self._waiting()
        if result is None:
            return
        if not isinstance(result, int) or not -_LAST_ERRNO <= result < 1 << 63:
            raise UsageError(
                f"{result!r} cannot be a result: give a number from 0 up, or a negated errno"
            )
        self._result = int(result)

    def read(self, address: int, size: int) -> bytes:
        """Raises OSError with EFAULT if the guest could not read all of it."""
        return self._unless_failed(self._waiting().read(word(address), _size(size)), address)

    def read_string(self, address: int, limit: int = 4096) -> bytes:
        """Up to a NUL, which must come within `limit` bytes: otherwise ENAMETOOLONG."""
        found = self._waiting().read_string(word(address), _size(limit))
        return self._unless_failed(found, address)

    def write(self, address: int, data: bytes) -> None:
        """Raises OSError with EFAULT if the guest could not write all of it."""
        try:
            data = bytes(memoryview(data))
        except TypeError:
            raise UsageError(f"guest memory takes bytes, not {type(data).__name__}") from None
        _size(len(data))
        self._unless_failed(self._waiting().write(word(address), data) or b"", address)

    def give(self, fd: int, *, inheritable: bool = True) -> int:
        """Hand the guest a copy of a descriptor of this process. Returns its number there."""
        if not isinstance(fd, int) or not 0 <= fd < 1 << 31:
            raise UsageError(f"{fd!r} is no descriptor: give a number, such as a file's fileno()")
        number = self._waiting().give(fd, inheritable=inheritable)
        if number < 0:
            raise GuestError(-number, f"cannot give the guest a descriptor: {os.strerror(-number)}")
        return number

    def _unless_failed(self, found: bytes | int, address: int) -> bytes:
        if isinstance(found, int):
            raise GuestError(-found, f"guest memory at {address:#x}: {os.strerror(-found)}")
        return found

    def _waiting(self) -> GuestThread:
        if self._guest is None:
            raise UsageError(f"this {self.name} call is over; use a call only within `handle`")
        return self._guest


class SystemCalls(ABC):
    """Decides what a sandbox's system calls do. Give one to `Sandbox(system_calls=...)`."""

    calls: Collection[str] | None = None
    """The names of the calls to handle. None is all of them."""

    @abstractmethod
    def handle(self, call: SystemCall) -> None:
        """Runs on a thread of its own for each guest thread.

        A call that is given no result and is not made with `host_syscall` goes ahead.
        """


def host_syscall(call: SystemCall) -> int | None:
    """Make the call in the guest's thread, with `call.args`, under the overlay and the policy.

    Returns a value or a negated errno, which is also the guest's unless `set_result` gives another.
    Returns None if there is none: for an exit, a successful exec, a return from a signal handler, a
    thread that was killed, and a call that a signal has put off, which then comes again.
    """
    result = perform(call)
    return None if isinstance(result, NoResult) else result


def perform(call: SystemCall) -> int | NoResult:
    if not isinstance(call, SystemCall):
        raise UsageError(f"host_syscall takes the call that `handle` was given, not {call!r}")
    guest = call._waiting()
    if call.name in _NEVER_RETURN:
        call._is_due = True
        return NoResult.ENDED
    return guest.perform(call.args)


def word(value: int) -> int:
    """A register's value, signed."""
    if not isinstance(value, int) or not -(1 << 63) <= value < 1 << 64:
        raise UsageError(f"{value!r} does not fit a register: give a 64-bit number")
    return value - (1 << 64) if value >> 63 > 0 else value


def _size(size: int) -> int:
    if not isinstance(size, int) or not 0 <= size <= MAX_BYTES:
        raise UsageError(f"{size!r} cannot be a size: give a number from 0 to {MAX_BYTES:,}")
    return size


def wanted(handler: SystemCalls) -> frozenset[int] | None:
    """The numbers of the calls that a handler asks for, or None for all."""
    if not isinstance(handler, SystemCalls):
        raise UsageError(f"system_calls takes an instance of a SystemCalls class, not {handler!r}")
    from inspect import iscoroutinefunction

    if iscoroutinefunction(handler.handle):
        raise UsageError("`handle` cannot be async; it runs on a thread of its own, and may block")
    if handler.calls is None:
        return None
    names = [handler.calls] if isinstance(handler.calls, str) else handler.calls
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"`calls` takes a set of names, such as {{'openat'}}, not {names!r}")
    return frozenset(map(number_of, names))


def number_of(name: str) -> int:
    if name not in syscalls_x86_64.NUMBERS:
        import difflib

        near = difflib.get_close_matches(name, syscalls_x86_64.NUMBERS, 1)
        hint = f"did you mean {near[0]}?" if near else "syscalls(2) lists them"
        raise UsageError(f"there is no system call {text.quote(name)}; {hint}")
    return syscalls_x86_64.NUMBERS[name]
