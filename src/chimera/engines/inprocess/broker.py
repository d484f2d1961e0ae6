"""Takes the runtimes' requests, one at a time, and answers each on the socket that came with it."""

from __future__ import annotations

import _socket
import errno
import os
from _struct import pack, unpack_from

from chimera.engines.inprocess import wire
from chimera.engines.inprocess.handles import Handles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from chimera.engines.inprocess.mailboxes import Mailboxes
    from chimera.engines.inprocess.upper import Upper
    from chimera.linux.notify import Listener, Notification
    from chimera.plan import Running, Situation
    from chimera.workspace.store import Stored

_MOST_ASKED = wire.QUESTION_SIZE + 4096 + 65536
_CONTROL_SPACE = _socket.CMSG_SPACE(8) + _socket.CMSG_SPACE(12)
_QUIETLY = _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL


def answer(way_back: int, result: int, fd: int | None = None) -> None:
    """Closes both descriptors. The guest may have gone, or sent something that is no socket."""
    try:
        reply = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, way_back)
    except OSError:
        os.close(way_back)
    else:
        rights = [] if fd is None else [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, pack("i", fd))]
        try:
            reply.sendmsg([pack("q", result)], rights, _QUIETLY)
        except OSError:
            pass
        reply.close()
    if fd is not None:
        os.close(fd)


def _number(error: Exception) -> int:
    return (error.errno or errno.EIO) if isinstance(error, OSError) else errno.EINVAL


class Broker:
    def __init__(
        self,
        channel: _socket.socket,
        workspace: Stored,
        situation: Situation,
        zones: dict[bytes, int],
        shared: wire.Shared,
        mailboxes: Mailboxes | None,
    ) -> None:
        self._channel, self._workspace, self._at = channel, workspace, situation
        self._zones, self._shared = zones, shared
        self._mailboxes = mailboxes
        channel.setblocking(False)
        if mailboxes:  # Each request then says which process sent it, by this side's pid.
            channel.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
        self._running: Running | None = None
        self._handles = Handles(workspace, situation, zones)
        self._upper: Upper | None = None

    def serve(self, running: Running) -> None:
        self._running = running
        self._handles.outputs = running.outputs
        running.loop.watch(self._channel.fileno(), self._ready)
        if self._mailboxes:
            self._mailboxes.serve(running.loop)

    def new_terminal(self) -> int:
        return self._handles.open(b"/dev/ptmx", os.O_RDWR)

    def close(self) -> None:
        if self._running:
            self._running.loop.unwatch(self._channel.fileno())
        self._channel.close()
        self._handles.close()
        if self._mailboxes:
            self._mailboxes.close()
        if self._upper:
            self._upper.close()

    def _ready(self, _: int) -> None:
        try:
            raw, control, _, _ = self._channel.recvmsg(
                _MOST_ASKED, _CONTROL_SPACE, _socket.MSG_CMSG_CLOEXEC
            )
        except OSError:
            return
        fds = [
            fd
            for _, kind, data in control
            if kind == _socket.SCM_RIGHTS
            for fd in unpack_from(f"{len(data) // 4}i", data)
        ]
        senders = (data for _, kind, data in control if kind == _socket.SCM_CREDENTIALS)
        try:
            if fds and len(raw) >= wire.QUESTION_SIZE:
                asked = wire.question(raw, fds[1] if len(fds) > 1 else -1)
                self._take(asked, fds.pop(0), unpack_from("i", next(senders, bytes(4)))[0])
            elif not raw and not fds and self._running:  # A guest has shut the channel down.
                self._running.loop.unwatch(self._channel.fileno())
        finally:
            for fd in fds:
                os.close(fd)

    def trap(self, listener: Listener, call: Notification) -> None:
        """It does not matter whose descriptor this gets, since that is checked by itself."""
        ask, number, *numbers = unpack_from("6q", pack("6Q", *call.args))
        try:
            fd = os.open(b"/proc/%d/fd/%d" % (call.thread, number), os.O_PATH)
        except OSError:  # as for a process that is not dumpable
            listener.answer(call, -errno.ENOSYS)
            return
        try:
            self._handles.change(wire.Question(ask, tuple(numbers), b"", b"", fd))
            listener.answer(call, 0)
        except (OSError, ValueError, OverflowError) as error:
            listener.answer(call, -_number(error))
        finally:
            os.close(fd)

    def _take(self, asked: wire.Question, way_back: int, sender: int) -> None:
        assert self._running
        try:
            if asked.ask == wire.ASK_OPEN:
                answer(way_back, 0, self._handles.open(asked.path, asked.numbers[0]))
            elif asked.ask == wire.ASK_CONNECT:
                self._handles.connect(asked, lambda result: answer(way_back, result))
            elif asked.ask == wire.ASK_JUDGE and len(asked.other) == 7 * 8:
                number, *args = unpack_from("7Q", asked.other)
                answer(way_back, self._running.judge(number, tuple(args)))
            elif asked.ask == wire.ASK_IS_GUEST:
                answer(way_back, 0 if self._running.is_guest(asked.numbers[0]) else -errno.EACCES)
            elif asked.ask == wire.ASK_MAILBOX and self._mailboxes:
                answer(way_back, self._mailboxes.open(sender, *asked.numbers[:3]))
            elif asked.ask == wire.ASK_DESCRIPTOR and self._mailboxes:
                answer(way_back, 0, self._mailboxes.take_gift(sender, asked.numbers[0]))
            else:
                self._change(asked)
                answer(way_back, 0)
        except (OSError, ValueError, OverflowError) as error:
            answer(way_back, -_number(error))

    def _change(self, asked: wire.Question) -> None:
        if asked.ask > wire.ASK_OPEN:
            self._handles.change(asked)
        else:
            if self._upper is None:
                from chimera.engines.inprocess.upper import Upper

                assert self._running
                self._upper = Upper(
                    self._workspace, self._at, self._zones, self._shared, self._running.note
                )
            try:
                self._upper.change(asked)
            finally:
                self._shared.count_change()
