"""One guest thread's exchange with its handler. native/runtime/mailbox.c is the other side.

The two write letters in turn, each into memory of its own, and wait on the other's as a futex.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct
import threading
from collections.abc import Sequence

from chimera import syscalls
from chimera.engines.inprocess import wire
from chimera.errors import UsageError
from chimera.linux import calls, host
from chimera.syscalls import NoResult, SystemCall, SystemCalls

ROOM = wire.LETTER_SIZE - wire.DATA_OFFSET

_TURN, _ASLEEP, _TOPIC = range(3)
_LETTER = struct.Struct("II15q")
_REPORT = struct.Struct("8q")
_VALUE_OFFSET = 16
_NO_ARGS = (0,) * 6
_EXECS = (syscalls.number_of("execve"), syscalls.number_of("execveat"))
# A guest that is busy calling comes back sooner than a sleeping thread wakes.
_SPINS = 40
# Seconds between looks at whether the guest's process still lives.
_FIRST_NAP, _LONGEST_NAP = 0.02, 1.0


class _GoneError(BaseException):
    """The guest's thread has ended. It unwinds the handler, which has nobody left to answer."""


class Mailbox:
    def __init__(
        self, ours: memoryview, theirs: memoryview, process: int, pid: int, tid: int
    ) -> None:
        self.process, self._pid, self._tid = process, pid, tid
        self.gifts: list[int] = []
        self._ours, self._theirs = ours, theirs
        ours[: wire.DATA_OFFSET] = theirs[: wire.DATA_OFFSET] = bytes(wire.DATA_OFFSET)
        self._our_words, self._their_words = (each[:12].cast("I") for each in (ours, theirs))
        self._our_futex, self._their_futex = (
            ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in (ours, theirs)
        )
        self._born = _birth(process)
        self._turn = 0
        self._gone = False
        self._fence = threading.Lock()
        self._about: tuple[int, ...] = ()
        self._made: int | None = None
        self._in_exec = self._replaced = False

    def release(self) -> None:
        """Let go of the memory, which an error's traceback or a kept call would otherwise hold."""
        for view in (self._our_words, self._their_words, self._ours, self._theirs):
            view.release()

    def replace(self) -> bool:
        """From another thread. A new program runs in the process. True if this thread began it."""
        self._replaced = self._in_exec and not self._gone
        self.abandon()
        return self._replaced

    def abandon(self) -> None:
        """From another thread. The guest's has ended."""
        self._gone = True
        self._their_words[_TURN] = self._their_words[_TURN] ^ 1 << 31
        calls.futex_wake(self._their_futex)

    def attend(self, handler: SystemCalls) -> None:
        """Returns when the guest's thread has ended."""
        try:
            while self._await() == wire.TOPIC_CALL:
                self._about = about = _REPORT.unpack_from(self._theirs, _VALUE_OFFSET)[1:]
                self._made = None
                call = SystemCall(self, about[0], list(about[1:]), self._pid, self._tid)
                try:
                    returned = handler.handle(call)
                finally:
                    call._guest = None
                if returned is not None:
                    self._check_returned(call, returned)
                self._conclude(call)
        except _GoneError:
            pass

    def _check_returned(self, call: SystemCall, returned: object) -> None:
        """`return -errno.EPERM` looks like a denial, and the call would go ahead."""
        if returned != (self._made if call._result is None else call._result):
            raise UsageError(
                f"`handle` returned {returned!r} for {call.name}, which decides nothing; "
                "give a result with call.set_result(), and return None"
            )

    def _conclude(self, call: SystemCall) -> None:
        result = self._made if call._result is None else call._result
        if result is None or call._is_due:
            self._send_call(wire.TOPIC_PROCEED, call.args)
        else:
            self._send(wire.TOPIC_FINISH, _NO_ARGS, result)

    def _await(self) -> int:
        """Returns the topic of the guest's next letter."""
        theirs, last = self._their_words, self._turn
        for _ in range(_SPINS):
            if theirs[_TURN] != last:
                break
            os.sched_yield()
        nap = _FIRST_NAP
        while theirs[_TURN] == last and not self._gone:
            self._our_words[_ASLEEP] = 1
            if not calls.futex_wait(self._their_futex, last, nap):
                self._gone |= self._born is None or _birth(self.process) != self._born
                nap = min(2 * nap, _LONGEST_NAP)
            self._our_words[_ASLEEP] = 0
        if self._gone:
            raise _GoneError
        self._turn = theirs[_TURN]
        return theirs[_TOPIC]

    def _send(self, topic: int, args: Sequence[int], value: int = 0, in_data: int = 0) -> None:
        if self._gone:
            raise _GoneError
        _LETTER.pack_into(
            self._ours, wire.BODY_OFFSET, topic, in_data, value, 0, *args, *self._about
        )
        self._our_words[_TURN] = self._turn
        with self._fence:  # A locked instruction: the store above comes before the load below.
            pass
        if self._their_words[_ASLEEP]:
            calls.futex_wake(self._our_futex)

    def _send_call(self, topic: int, args: Sequence[int | bytes]) -> None:
        if tuple(args) == self._about[1:]:
            self._send(topic, self._about[1:])
            return
        if len(args) != len(_NO_ARGS):
            raise UsageError(f"a call has six arguments, not {len(args)}; change them in place")
        words, data, in_data = [], bytearray(), 0
        for index, arg in enumerate(args):
            if isinstance(arg, bytes | bytearray):
                words.append(len(data))
                data += arg + bytes(8 - len(arg) % 8)
                in_data |= 1 << index
            elif isinstance(arg, int):
                words.append(syscalls.word(arg))
            else:
                raise UsageError(f"{arg!r} cannot be an argument: give a number, or bytes")
        if len(data) > ROOM:
            raise UsageError(f"a call's arguments can hold {ROOM - 48:,} bytes in all; pass fewer")
        self._put(data)
        self._send(topic, words, in_data=in_data)

    def _put(self, data: bytes | bytearray) -> None:
        self._ours[wire.DATA_OFFSET : wire.DATA_OFFSET + len(data)] = data

    def _got(self, size: int) -> bytes:
        return bytes(self._theirs[wire.DATA_OFFSET : wire.DATA_OFFSET + min(size, ROOM)])

    def _report(self) -> int:
        if self._await() != wire.TOPIC_RESULT:
            self._gone = True
            raise _GoneError
        return int(_REPORT.unpack_from(self._theirs, _VALUE_OFFSET)[0])

    def _errand(self, topic: int, first: int, second: int) -> int:
        self._send(topic, (syscalls.word(first % (1 << 64)), second, 0, 0, 0, 0))
        result = self._report()
        return result if result > wire.RESTART else -errno.EFAULT

    def perform(self, args: list[int | bytes]) -> int | NoResult:
        self._in_exec = self._about[0] in _EXECS
        try:
            self._send_call(wire.TOPIC_PERFORM, args)
            self._made = self._report()
        except _GoneError:
            return NoResult.REPLACED if self._replaced else NoResult.ENDED
        finally:
            self._in_exec = False
        return NoResult.PUT_OFF if self._made == wire.RESTART else self._made

    def read(self, address: int, size: int) -> bytes | int:
        parts = []
        for done in range(0, size, ROOM):
            length = min(size - done, ROOM)
            if (result := self._errand(wire.TOPIC_READ, address + done, length)) < 0:
                return result
            parts.append(self._got(length))
        return b"".join(parts)

    def read_string(self, address: int, most: int) -> bytes | int:
        parts: list[bytes] = []
        for done in range(0, most, ROOM):
            length = self._errand(wire.TOPIC_STRING, address + done, min(most - done, ROOM))
            if length != -errno.ENAMETOOLONG:
                return length if length < 0 else b"".join((*parts, self._got(length)))
            parts.append(self._got(ROOM))
        return -errno.ENAMETOOLONG

    def write(self, address: int, data: bytes) -> int:
        for done in range(0, len(data), ROOM):
            part = data[done : done + ROOM]
            self._put(part)
            if (result := self._errand(wire.TOPIC_WRITE, address + done, len(part))) < 0:
                return result
        return 0

    def give(self, fd: int, *, inheritable: bool) -> int:
        try:
            self.gifts.append(os.dup(fd))
        except OSError as error:
            return -(error.errno or errno.EBADF)
        try:
            return self._errand(wire.TOPIC_DESCRIPTOR, not inheritable, 0)
        finally:
            try:
                os.close(self.gifts.pop())
            except IndexError:
                pass  # The guest has taken it.


def _birth(pid: int) -> bytes | None:
    """When a process began, or None if it has ended."""
    try:
        fields = host.stat_fields(pid)
        state, threads, began = fields[0], fields[17], fields[19]
    except (OSError, IndexError):
        return None
    return None if state in b"ZX" and int(threads) <= 1 else began
