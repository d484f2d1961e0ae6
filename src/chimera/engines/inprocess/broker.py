"""Takes the runtimes' requests, one at a time, and answers each on the socket that came with it."""

from __future__ import annotations

import errno
import os
import socket
from struct import pack, unpack_from
from typing import TYPE_CHECKING

from chimera import paths
from chimera.engines.inprocess import wire
from chimera.engines.inprocess.handles import Handles, refuse
from chimera.linux import abi

if TYPE_CHECKING:
    import mmap

    from chimera.engines.inprocess.code_cache import CodeCache
    from chimera.engines.inprocess.mailboxes import Mailboxes
    from chimera.engines.inprocess.upper import Upper
    from chimera.isolation.steps import (
        AuditProtocol,
        EngineContext,
        NetworkHooks,
        PathHider,
        SandboxSpec,
    )
    from chimera.linux.notify import Listener, Notification
    from chimera.workspace.store import WorkspaceDir

_MAX_ASKED = wire.QUESTION_SIZE + 2 * 4096 + 65536
# More than the channel's buffer holds.
_MAX_GATHERED = 4096
_TELL_OPEN = pack("I", wire.TELL_OPEN)
_CONTROL_SPACE = socket.CMSG_SPACE(8) + socket.CMSG_SPACE(12)
_QUIETLY = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL


def answer(way_back: int, result: int, fd: int | None = None, data: bytes = b"") -> None:
    """Closes both descriptors. The guest may have gone, or sent something that is no socket."""
    try:
        reply = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, way_back)
    except OSError:
        os.close(way_back)
    else:
        rights = [] if fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, pack("i", fd))]
        try:
            reply.sendmsg([pack("q", result), data], rights, _QUIETLY)
        except OSError:
            pass
        reply.close()
    if fd is not None:
        os.close(fd)


def _number(error: Exception) -> int:
    return (error.errno or errno.EIO) if isinstance(error, OSError) else errno.EINVAL


def _is_for_network(asked: wire.Question) -> bool:
    if asked.ask == wire.ASK_CONNECT:
        return not asked.path and int.from_bytes(asked.other[:2], "little") in abi.INTERNET
    return wire.ASK_RESOLVER <= asked.ask <= wire.ASK_ADDRESS


def _switch(board: NetworkHooks, asked: wire.Question, way_back: int, sender: int) -> None:
    def done(result: int) -> None:
        answer(way_back, result)

    if asked.ask == wire.ASK_RESOLVER:
        answer(way_back, 0, board.resolver(asked.numbers[0]))
    elif asked.ask == wire.ASK_ADDRESS:
        address = board.address(asked.fd, of_peer=bool(asked.numbers[0]))
        answer(way_back, len(address), data=address)
    elif asked.ask == wire.ASK_BIND:
        board.bind(os.dup(asked.fd), asked.other, done)
    elif asked.ask == wire.ASK_LISTEN:
        board.listen(os.dup(asked.fd), asked.numbers[0], done)
    else:
        board.connect(os.dup(asked.fd), asked.other, sender, done)


class Broker:
    def __init__(
        self,
        channel: socket.socket,
        workspace: WorkspaceDir,
        situation: SandboxSpec,
        zones: dict[bytes, int],
        shared: wire.Shared,
        pen: mmap.mmap,
        mailboxes: Mailboxes | None,
        shelf: CodeCache | None,
    ) -> None:
        self._channel, self._workspace, self._at = channel, workspace, situation
        self._zones, self._shared, self._pen = zones, shared, pen
        self._closed: set[bytes] = set()
        """The paths that were denied during the run."""
        self._mailboxes, self._shelf = mailboxes, shelf
        channel.setblocking(False)
        # Each request then says which process sent it, by this side's pid.
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._running: EngineContext | None = None
        self._handles = Handles(workspace, situation, zones)
        self._upper: Upper | None = None
        self._audit: AuditProtocol | None = None

    def serve(self, running: EngineContext) -> None:
        self._running, self._audit = running, running.overseer.audit
        self._handles.outputs = running.outputs
        running.loop.watch(self._channel.fileno(), self._ready)
        if self._mailboxes:
            self._mailboxes.serve(running.loop)

    def new_terminal(self) -> int:
        return self._handles.open(b"/dev/ptmx", os.O_RDWR)

    def hider(self) -> PathHider:
        from chimera.engines.inprocess.live import LiveRules

        return LiveRules(self._workspace, self._zones, self._pen, self._closed)

    def gather(self) -> None:
        for _ in range(_MAX_GATHERED):
            if not self._take_one():
                break

    def close(self) -> None:
        if self._running:
            self._running.loop.unwatch(self._channel.fileno())
        self._channel.close()
        self._pen.close()
        self._handles.close()
        if self._mailboxes:
            self._mailboxes.close()
        if self._shelf:
            self._shelf.close()
        if self._upper:
            self._upper.close()

    def _ready(self, _: int) -> None:
        self._take_one()

    def _take_one(self) -> bool:
        """False if nothing was waiting."""
        try:
            raw, control, _, _ = self._channel.recvmsg(
                _MAX_ASKED, _CONTROL_SPACE, socket.MSG_CMSG_CLOEXEC
            )
        except OSError:
            return False
        if len(control) == 1 and raw.startswith(_TELL_OPEN) and len(raw) >= wire.QUESTION_SIZE:
            if self._audit:  # These come by the thousand.
                (sender,), (flags,) = unpack_from("i", control[0][2]), unpack_from("q", raw, 8)
                self._audit.opens(sender, raw[wire.QUESTION_SIZE :], flags)
            return True
        fds = [
            fd
            for _, kind, data in control
            if kind == socket.SCM_RIGHTS
            for fd in unpack_from(f"{len(data) // 4}i", data)
        ]
        senders = (data for _, kind, data in control if kind == socket.SCM_CREDENTIALS)
        try:
            if len(raw) >= wire.QUESTION_SIZE:
                asked = wire.question(raw, fds[1] if len(fds) > 1 else -1)
                sender = unpack_from("i", next(senders, bytes(4)))[0]
                if fds and asked.ask == wire.TELL_TRANSLATIONS:
                    if self._shelf:
                        self._shelf.put(fds[0])
                elif fds:
                    self._take(asked, fds.pop(0), sender)
                else:
                    self._hear(asked, sender)
            elif not raw and not fds and self._running:  # A guest has shut the channel down.
                self._running.loop.unwatch(self._channel.fileno())
        finally:
            for fd in fds:
                os.close(fd)
        return bool(raw)

    def _hear(self, told: wire.Question, sender: int) -> None:
        assert self._running
        overseer, audit = self._running.overseer, self._audit
        if told.ask == wire.TELL_EXEC and audit:
            words = told.other.removesuffix(b"\0").split(b"\0") if told.other else []
            audit.executes(sender, told.path, words)
        elif told.ask == wire.TELL_CONNECT and audit:
            audit.connects(sender, told.other, told.path)
        elif told.ask == wire.TELL_HIDDEN:
            overseer.notice_hidden(sender, told.path)
        elif told.ask == wire.TELL_SOCKET and told.path.startswith(b"/") and b"\0" not in told.path:
            overseer.notice_socket(sender, told.path)

    def _check_open(self, asked: wire.Question) -> None:
        """A runtime may have looked a path up just before it was denied."""
        for path in (asked.path, asked.other) if asked.ask < wire.ASK_OPEN else (asked.path,):
            if paths.enclosing(path, self._closed):
                raise refuse(errno.EACCES)
            if asked.ask == wire.ASK_RENAME and any(paths.within(p, path) for p in self._closed):
                raise refuse(errno.EBUSY)

    def trap(self, listener: Listener, call: Notification) -> None:
        """The descriptor is checked by itself, so the guest gains nothing by swapping it."""
        words = unpack_from("6q", pack("6Q", *call.args))
        try:
            fd = self._handles.fetch(call.thread, words[1])
        except OSError:  # as for a process that is not dumpable
            listener.answer(call, -errno.ENOSYS)
            return
        try:
            if listener.is_waiting(call):  # Otherwise it may be a host process's pipe or memfd.
                self._handles.change_status(words[0], fd, words[2:])
                listener.answer(call, 0)
        except (OSError, ValueError, OverflowError) as error:
            listener.answer(call, -_number(error))
        finally:
            os.close(fd)

    def _take(self, asked: wire.Question, way_back: int, sender: int) -> None:
        assert self._running
        overseer = self._running.overseer
        try:
            if self._closed:
                self._check_open(asked)
            if overseer.deputy and asked.ask == wire.ASK_OPEN:
                overseer.deputy.opens(sender, asked.path, asked.numbers[0])
            elif overseer.deputy and asked.ask == wire.ASK_CONNECT:
                overseer.deputy.connects(sender, asked.other, asked.path)
            if asked.ask == wire.ASK_OPEN:
                answer(way_back, 0, self._handles.open(asked.path, asked.numbers[0]))
            elif overseer.switchboard and _is_for_network(asked):
                _switch(overseer.switchboard, asked, way_back, sender)
            elif asked.ask == wire.ASK_CONNECT:
                self._handles.connect(asked, lambda result: answer(way_back, result))
            elif asked.ask in (wire.ASK_JUDGE, wire.ASK_CALL) and len(asked.other) == 7 * 8:
                overseer.judge(
                    *(sender, unpack_from("7Q", asked.other)),
                    lambda result: answer(way_back, result),
                    by_default=asked.ask == wire.ASK_JUDGE,
                )
            elif asked.ask == wire.ASK_PROGRAM and self._at.policy.allow_exec:
                answer(way_back, 0 if overseer.may_run(sender, asked.path) else -errno.EACCES)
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
            self._shared.count_change()
            try:
                self._shared.await_renames()
                self._upper.change(asked)
            finally:
                self._shared.count_change()
