"""Runs the user's handler for guests' system calls. native/runtime/mailbox.c is the other side.

A guest thread and its handler's thread write messages in turn, each into memory of its own, and
wait on the other's as a futex.
"""

import ctypes
import errno
import mmap
import os
import struct
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from chimera import syscalls
from chimera.engines.inprocess import wire
from chimera.engines.inprocess.delegate import refuse
from chimera.errors import HandlerError, UsageError
from chimera.linux import calls, host
from chimera.linux.loop import Loop
from chimera.syscalls import NoResult, SystemCall, SystemCalls

MAX_DATA = wire.MESSAGE_SIZE - wire.DATA_OFFSET

_SEQUENCE, _ASLEEP, _KIND = range(3)
_MESSAGE = struct.Struct("II15q")
_REPORT = struct.Struct("8q")
_VALUE_OFFSET = 16
_NO_ARGS = (0,) * 6
_EXECS = (syscalls.number_of("execve"), syscalls.number_of("execveat"))
# A guest that is busy calling comes back sooner than a sleeping thread wakes.
_SPINS = 40
# Seconds between looks at whether the guest's process still lives.
_MIN_PAUSE, _MAX_PAUSE = 0.02, 1.0


class _ThreadGoneError(BaseException):
    """The guest's thread has ended. It unwinds the handler, which has nobody left to answer."""


class Mailbox:
    """The handler's side of one guest thread's exchange."""

    def __init__(
        self, ours: memoryview, theirs: memoryview, process: int, pid: int, tid: int
    ) -> None:
        self.process, self._pid, self._tid = process, pid, tid
        self.offered_fds: list[int] = []
        self._ours, self._theirs = ours, theirs
        ours[: wire.DATA_OFFSET] = theirs[: wire.DATA_OFFSET] = bytes(wire.DATA_OFFSET)
        self._our_words, self._their_words = (each[:12].cast("I") for each in (ours, theirs))
        self._our_futex, self._their_futex = (
            ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in (ours, theirs)
        )
        self._started = _start_time(process)
        self._sequence = 0
        self._gone = False
        self._fence = threading.Lock()
        self._echo: tuple[int, ...] = ()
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
        self._their_words[_SEQUENCE] = self._their_words[_SEQUENCE] ^ 1 << 31
        calls.futex_wake(self._their_futex)

    def serve(self, handler: SystemCalls) -> None:
        """Returns when the guest's thread has ended."""
        try:
            while self._await() == wire.MESSAGE_CALL:
                self._echo = echo = _REPORT.unpack_from(self._theirs, _VALUE_OFFSET)[1:]
                self._made = None
                call = SystemCall(self, echo[0], list(echo[1:]), self._pid, self._tid)
                try:
                    returned = handler.handle(call)
                finally:
                    call._guest = None
                if returned is not None:
                    self._check_returned(call, returned)
                self._conclude(call)
        except _ThreadGoneError:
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
            self._send_call(wire.MESSAGE_PROCEED, call.args)
        else:
            self._send(wire.MESSAGE_FINISH, _NO_ARGS, result)

    def _await(self) -> int:
        """Returns the kind of the guest's next message."""
        theirs, last = self._their_words, self._sequence
        for _ in range(_SPINS):
            if theirs[_SEQUENCE] != last:
                break
            os.sched_yield()
        pause = _MIN_PAUSE
        while theirs[_SEQUENCE] == last and not self._gone:
            self._our_words[_ASLEEP] = 1
            if not calls.futex_wait(self._their_futex, last, pause):
                self._gone |= self._started is None or _start_time(self.process) != self._started
                pause = min(2 * pause, _MAX_PAUSE)
            self._our_words[_ASLEEP] = 0
        if self._gone:
            raise _ThreadGoneError
        self._sequence = theirs[_SEQUENCE]
        return theirs[_KIND]

    def _send(self, kind: int, args: Sequence[int], value: int = 0, in_data: int = 0) -> None:
        if self._gone:
            raise _ThreadGoneError
        _MESSAGE.pack_into(
            self._ours, wire.BODY_OFFSET, kind, in_data, value, 0, *args, *self._echo
        )
        self._our_words[_SEQUENCE] = self._sequence
        with self._fence:  # A locked instruction: the store above comes before the load below.
            pass
        if self._their_words[_ASLEEP]:
            calls.futex_wake(self._our_futex)

    def _send_call(self, kind: int, args: Sequence[int | bytes]) -> None:
        if tuple(args) == self._echo[1:]:
            self._send(kind, self._echo[1:])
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
        if len(data) > MAX_DATA:
            raise UsageError(
                f"a call's arguments can hold {MAX_DATA - 48:,} bytes in all; pass fewer"
            )
        self._put(data)
        self._send(kind, words, in_data=in_data)

    def _put(self, data: bytes | bytearray) -> None:
        self._ours[wire.DATA_OFFSET : wire.DATA_OFFSET + len(data)] = data

    def _got(self, size: int) -> bytes:
        return bytes(self._theirs[wire.DATA_OFFSET : wire.DATA_OFFSET + min(size, MAX_DATA)])

    def _report(self) -> int:
        if self._await() != wire.MESSAGE_RESULT:
            self._gone = True
            raise _ThreadGoneError
        return int(_REPORT.unpack_from(self._theirs, _VALUE_OFFSET)[0])

    def _request(self, kind: int, first: int, second: int) -> int:
        self._send(kind, (syscalls.word(first % (1 << 64)), second, 0, 0, 0, 0))
        result = self._report()
        return result if result > wire.RESTART else -errno.EFAULT

    def perform(self, args: list[int | bytes]) -> int | NoResult:
        self._in_exec = self._echo[0] in _EXECS
        try:
            self._send_call(wire.MESSAGE_PERFORM, args)
            self._made = self._report()
        except _ThreadGoneError:
            return NoResult.REPLACED if self._replaced else NoResult.ENDED
        finally:
            self._in_exec = False
        return NoResult.PUT_OFF if self._made == wire.RESTART else self._made

    def read(self, address: int, size: int) -> bytes | int:
        parts = []
        for done in range(0, size, MAX_DATA):
            length = min(size - done, MAX_DATA)
            if (result := self._request(wire.MESSAGE_READ, address + done, length)) < 0:
                return result
            parts.append(self._got(length))
        return b"".join(parts)

    def read_string(self, address: int, limit: int) -> bytes | int:
        parts: list[bytes] = []
        for done in range(0, limit, MAX_DATA):
            length = self._request(wire.MESSAGE_STRING, address + done, min(limit - done, MAX_DATA))
            if length != -errno.ENAMETOOLONG:
                return length if length < 0 else b"".join((*parts, self._got(length)))
            parts.append(self._got(MAX_DATA))
        return -errno.ENAMETOOLONG

    def write(self, address: int, data: bytes) -> int:
        for done in range(0, len(data), MAX_DATA):
            part = data[done : done + MAX_DATA]
            self._put(part)
            if (result := self._request(wire.MESSAGE_WRITE, address + done, len(part))) < 0:
                return result
        return 0

    def give(self, fd: int, *, inheritable: bool) -> int:
        try:
            self.offered_fds.append(os.dup(fd))
        except OSError as error:
            return -(error.errno or errno.EBADF)
        try:
            return self._request(wire.MESSAGE_DESCRIPTOR, not inheritable, 0)
        finally:
            with suppress(IndexError):  # The guest has taken it.
                os.close(self.offered_fds.pop())


def _start_time(pid: int) -> bytes | None:
    """When a process began, or None if it has ended."""
    try:
        fields = host.stat_fields(pid)
        state, threads, began = fields[0], fields[17], fields[19]
    except (OSError, IndexError):
        return None
    return None if state in b"ZX" and int(threads) <= 1 else began


_EXIT_TIMEOUT = 2.0
"""Seconds that handlers get to return once their sandbox has ended."""


class Mailboxes:
    """A sandbox's mailboxes, each with the thread that runs the handler for it."""

    def __init__(self, handler: SystemCalls, config: int, shared: int) -> None:
        self._handler = handler
        size = wire.MAILBOX_COUNT * wire.MESSAGE_SIZE
        self._maps = [mmap.mmap(fd, size, offset=wire.MAILBOX_OFFSET) for fd in (config, shared)]
        self._free = list(reversed(range(wire.MAILBOX_COUNT)))
        self._open: dict[int, tuple[Mailbox, threading.Thread]] = {}
        self._leaving: list[threading.Thread] = []
        """They have given up their mailboxes, but may not have ended yet."""
        self._lock = threading.Lock()
        self._raised: list[BaseException] = []
        self._error_event: int | None = os.eventfd(0)
        self._loop: Loop | None = None

    def serve(self, loop: Loop) -> None:
        assert self._error_event is not None
        self._loop = loop
        loop.watch(self._error_event, self._raise)

    def _raise(self, _: int) -> None:
        raise HandlerError(self._raised[0])

    def open(self, process: int, pid: int, tid: int, after_exec: int) -> int:
        """`process` is the caller's pid here, which the kernel vouches for."""
        with self._lock:
            former = None
            if after_exec:  # All of the old program's threads are gone.
                for old, its_thread in self._open.values():
                    if old.process == process and old.replace():
                        former = its_thread
            if not self._free:
                raise refuse(errno.EAGAIN)
            number = self._free.pop()
            place = slice(number * wire.MESSAGE_SIZE, (number + 1) * wire.MESSAGE_SIZE)
            ours, theirs = (memoryview(each)[place] for each in self._maps)
            mailbox = Mailbox(ours, theirs, process, pid, tid)
            thread = threading.Thread(
                target=self._serve_thread,
                args=(number, mailbox, former),
                name=f"chimera guest {tid}",
                daemon=True,
            )
            try:
                thread.start()
            except RuntimeError:
                mailbox.release()
                self._free.append(number)
                raise refuse(errno.EAGAIN) from None
            self._open[number] = (mailbox, thread)
        return number

    def take_offered_fd(self, process: int, number: int) -> int:
        mailbox = self._open.get(number, (None,))[0]
        if mailbox is None or mailbox.process != process or not mailbox.offered_fds:
            raise refuse(errno.EBADF)
        try:
            return mailbox.offered_fds.pop()
        except IndexError:
            raise refuse(errno.EBADF) from None

    def _serve_thread(self, number: int, mailbox: Mailbox, former: threading.Thread | None) -> None:
        raised = None
        try:
            if former:  # An exec's handler returns before the new program's first call comes.
                former.join()
            mailbox.serve(self._handler)
        except BaseException as error:
            raised = error
        with self._lock:
            del self._open[number]
            mailbox.release()
            if raised is None:
                self._free.append(number)
            else:  # The mailbox stays taken: its guest waits until it is killed.
                self._raised.append(raised)
                if self._error_event is not None:
                    os.eventfd_write(self._error_event, 1)
            self._leaving = [each for each in self._leaving if each.is_alive()]
            self._leaving.append(threading.current_thread())
            self._unmap_if_unused()

    def _unmap_if_unused(self) -> None:
        if self._error_event is None and not self._open:
            for each in self._maps:
                each.close()

    def close(self) -> None:
        with self._lock:
            left = [*self._leaving, *(thread for _, thread in self._open.values())]
            for mailbox, _ in self._open.values():
                mailbox.abandon()
        deadline = time.monotonic() + _EXIT_TIMEOUT
        for thread in left:
            thread.join(max(deadline - time.monotonic(), 0))
        with self._lock:
            error_event, self._error_event = self._error_event, None
            self._unmap_if_unused()
        if error_event is not None:
            if self._loop:
                self._loop.unwatch(error_event)
            os.close(error_event)

    def check(self) -> None:
        """Raises what a handler has raised, even after the command's end."""
        if self._raised:
            raise HandlerError(self._raised[0])
