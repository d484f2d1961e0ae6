"""Takes the runtimes' requests, one at a time, and answers each on the socket that came with it."""

from __future__ import annotations

import errno
import mmap
import os
import socket
from contextlib import suppress
from struct import pack, unpack_from
from typing import TYPE_CHECKING, NamedTuple

from chimera import paths
from chimera.engines import audit
from chimera.engines.inprocess import wire
from chimera.engines.inprocess.delegate import Delegate, refuse
from chimera.engines.launcher.driver import DriverContext
from chimera.engines.launcher.exec_allowlist import ExecAllowlist, loaders
from chimera.engines.launcher.process_filter import is_guest
from chimera.engines.launcher.traps import proceed
from chimera.engines.protocol import NetworkHooks, PathHider
from chimera.isolation import namespaces
from chimera.isolation.spec import SandboxSpec
from chimera.linux import abi
from chimera.linux.notify import Listener, Notification
from chimera.workspace.store import WorkspaceDir

if TYPE_CHECKING:
    from chimera.engines.inprocess.code_cache import CodeCache
    from chimera.engines.inprocess.mailboxes import Mailboxes
    from chimera.engines.inprocess.upper import Upper

_MAX_REQUEST = wire.REQUEST_HEADER_SIZE + 2 * 4096 + 65536
# More than the channel's buffer holds.
_MAX_FLUSHED = 4096
_TELL_OPEN = pack("I", wire.TELL_OPEN)
_CONTROL_SPACE = socket.CMSG_SPACE(8) + socket.CMSG_SPACE(12)
_SEND_FLAGS = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL


def answer(reply_fd: int, result: int, fd: int | None = None, data: bytes = b"") -> None:
    """Closes both descriptors. The guest may have gone, or sent something that is no socket."""
    try:
        reply = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, reply_fd)
    except OSError:
        os.close(reply_fd)
    else:
        rights = [] if fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, pack("i", fd))]
        with suppress(OSError):
            reply.sendmsg([pack("q", result), data], rights, _SEND_FLAGS)
        reply.close()
    if fd is not None:
        os.close(fd)


def _errno_of(error: Exception) -> int:
    return (error.errno or errno.EIO) if isinstance(error, OSError) else errno.EINVAL


def _is_for_network(request: wire.RuntimeRequest) -> bool:
    if request.ask == wire.ASK_CONNECT:
        return not request.path and int.from_bytes(request.other[:2], "little") in abi.INTERNET
    return wire.ASK_RESOLVER <= request.ask <= wire.ASK_ADDRESS


def _ask_network(
    network: NetworkHooks, request: wire.RuntimeRequest, reply_fd: int, sender: int
) -> None:
    def done(result: int) -> None:
        answer(reply_fd, result)

    if request.ask == wire.ASK_RESOLVER:
        answer(reply_fd, 0, network.resolver(request.numbers[0]))
    elif request.ask == wire.ASK_ADDRESS:
        address = network.address(request.fd, of_peer=bool(request.numbers[0]))
        answer(reply_fd, len(address), data=address)
    elif request.ask == wire.ASK_BIND:
        network.bind(os.dup(request.fd), request.other, done)
    elif request.ask == wire.ASK_LISTEN:
        network.listen(os.dup(request.fd), request.numbers[0], done)
    else:
        network.connect(os.dup(request.fd), request.other, sender, done)


class _RuntimeListener(Listener):
    """Stands in for the seccomp listener, when a runtime asks in the kernel's place."""

    def __init__(self, reply_fd: int) -> None:
        self._reply_fd = reply_fd

    def is_waiting(self, call: Notification) -> bool:
        return os.path.exists(b"/proc/%d" % call.thread)

    def proceed(self, call: Notification) -> bool:
        answer(self._reply_fd, 0)
        return True

    def answer(self, call: Notification, result: int) -> None:
        answer(self._reply_fd, result or -errno.EPERM)


class RuntimeLink(NamedTuple):
    """The supervisor's side of all that it shares with the runtimes."""

    channel: socket.socket
    zones: dict[bytes, int]
    shared: wire.SharedMemory
    config: mmap.mmap
    """The one mapping that can still write to the runtimes' configuration."""
    mailboxes: Mailboxes | None
    code_cache: CodeCache | None


class Broker:
    """The supervisor's end of the runtimes' channel. Nothing that comes through it is trusted."""

    def __init__(
        self, link: RuntimeLink, spec: SandboxSpec, workspace: WorkspaceDir, context: DriverContext
    ) -> None:
        self._link, self._spec, self._workspace, self._context = link, spec, workspace, context
        self._channel, self._hooks, self._mailboxes = link.channel, context.hooks, link.mailboxes
        self._closed: set[bytes] = set()
        """The paths that were denied during the run."""
        self._delegate = Delegate(workspace, spec, link.zones, context.outputs)
        self._upper: Upper | None = None
        self._audit = audit.AuditLog(self._hooks.events) if spec.policy.audit else None
        self._allowlist: ExecAllowlist | None = None
        if allowed := spec.policy.allow_exec:
            # musl's loader is a link to a file whose name gives nothing away.
            real_loaders = set(map(os.path.realpath, loaders(allowed)))
            self._allowlist = ExecAllowlist(frozenset(allowed), real_loaders)
        self._channel.setblocking(False)
        # Each request then says which process sent it, by this side's pid.
        self._channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        context.loop.watch(self._channel.fileno(), self._ready)
        if self._mailboxes:
            self._mailboxes.serve(context.loop)

    def open_pty(self) -> int:
        return self._delegate.open(b"/dev/ptmx", os.O_RDWR)

    def hider(self) -> PathHider:
        from chimera.engines.inprocess.hider import RuntimeHider

        return RuntimeHider(self._workspace, self._link.zones, self._link.config, self._closed)

    def flush_events(self) -> None:
        for _ in range(_MAX_FLUSHED):
            if not self._take_one():
                break

    def close(self) -> None:
        self._context.loop.unwatch(self._channel.fileno())
        self._delegate.close()
        if self._upper:
            self._upper.close()

    def _ready(self, _: int) -> None:
        self._take_one()

    def _take_one(self) -> bool:
        """False if nothing was waiting."""
        try:
            raw, control, _, _ = self._channel.recvmsg(
                _MAX_REQUEST, _CONTROL_SPACE, socket.MSG_CMSG_CLOEXEC
            )
        except OSError:
            return False
        if (
            len(control) == 1
            and raw.startswith(_TELL_OPEN)
            and len(raw) >= wire.REQUEST_HEADER_SIZE
        ):
            if self._audit:  # These come by the thousand.
                (sender,), (flags,) = unpack_from("i", control[0][2]), unpack_from("q", raw, 8)
                self._audit.opens(sender, raw[wire.REQUEST_HEADER_SIZE :], flags)
            return True
        fds = [
            fd
            for _, kind, data in control
            if kind == socket.SCM_RIGHTS
            for fd in unpack_from(f"{len(data) // 4}i", data)
        ]
        senders = (data for _, kind, data in control if kind == socket.SCM_CREDENTIALS)
        try:
            if len(raw) >= wire.REQUEST_HEADER_SIZE:
                request = wire.parse_request(raw, fds[1] if len(fds) > 1 else -1)
                sender = unpack_from("i", next(senders, bytes(4)))[0]
                if fds and request.ask == wire.TELL_TRANSLATIONS:
                    if self._link.code_cache:
                        self._link.code_cache.put(fds[0])
                elif fds:
                    self._take(request, fds.pop(0), sender)
                else:
                    self._notified(request, sender)
            elif not raw and not fds:  # A guest has shut the channel down.
                self._context.loop.unwatch(self._channel.fileno())
        finally:
            for fd in fds:
                os.close(fd)
        return bool(raw)

    def _notified(self, notice: wire.RuntimeRequest, sender: int) -> None:
        if notice.ask == wire.TELL_EXEC and self._audit:
            words = notice.other.removesuffix(b"\0").split(b"\0") if notice.other else []
            self._audit.executes(sender, notice.path, words)
        elif notice.ask == wire.TELL_CONNECT and self._audit:
            self._audit.connects(sender, notice.other, notice.path)
        elif notice.ask == wire.TELL_HIDDEN:
            self._hooks.tried_path(sender, notice.path)
        elif (
            notice.ask == wire.TELL_SOCKET
            and notice.path.startswith(b"/")
            and b"\0" not in notice.path
        ):
            self._hooks.tried_socket(sender, notice.path)

    def _check_open(self, request: wire.RuntimeRequest) -> None:
        """A runtime may have looked a path up just before it was denied."""
        for path in (
            (request.path, request.other) if request.ask < wire.ASK_OPEN else (request.path,)
        ):
            if paths.enclosing(path, self._closed):
                raise refuse(errno.EACCES)
            if request.ask == wire.ASK_RENAME and any(paths.within(p, path) for p in self._closed):
                raise refuse(errno.EBUSY)

    def trap(self, listener: Listener, call: Notification) -> None:
        """The descriptor is checked by itself, so the guest gains nothing by swapping it."""
        words = unpack_from("6q", pack("6Q", *call.args))
        try:
            fd = self._delegate.fetch(call.thread, words[1])
        except OSError:  # as for a process that is not dumpable
            listener.answer(call, -errno.ENOSYS)
            return
        try:
            if listener.is_waiting(call):  # Otherwise it may be a host process's pipe or memfd.
                self._delegate.change_status(words[0], fd, words[2:])
                listener.answer(call, 0)
        except (OSError, ValueError, OverflowError) as error:
            listener.answer(call, -_errno_of(error))
        finally:
            os.close(fd)

    def _take(self, request: wire.RuntimeRequest, reply_fd: int, sender: int) -> None:
        network = self._hooks.network
        try:
            if self._closed:
                self._check_open(request)
            if self._spec.policy.guard:
                self._log_for_guard(request, sender)
            if request.ask == wire.ASK_OPEN:
                answer(reply_fd, 0, self._delegate.open(request.path, request.numbers[0]))
            elif network and _is_for_network(request):
                _ask_network(network, request, reply_fd, sender)
            elif request.ask == wire.ASK_CONNECT:
                self._delegate.connect(request, lambda result: answer(reply_fd, result))
            elif request.ask in (wire.ASK_FILTER, wire.ASK_CALL) and len(request.other) == 7 * 8:
                self._judge(request, reply_fd, sender)
            elif request.ask == wire.ASK_PROGRAM and self._allowlist:
                if not self._allowlist.permits(request.path):
                    self._hooks.denied_exec(sender, request.path)
                    raise refuse(errno.EACCES)
                answer(reply_fd, 0)
            elif request.ask == wire.ASK_IS_GUEST:
                answer(reply_fd, 0 if self._is_guest(request.numbers[0]) else -errno.EACCES)
            elif request.ask == wire.ASK_MAILBOX and self._mailboxes:
                answer(reply_fd, self._mailboxes.open(sender, *request.numbers[:3]))
            elif request.ask == wire.ASK_DESCRIPTOR and self._mailboxes:
                answer(reply_fd, 0, self._mailboxes.take_offered_fd(sender, request.numbers[0]))
            else:
                self._change(request)
                answer(reply_fd, 0)
        except (OSError, ValueError, OverflowError) as error:
            answer(reply_fd, -_errno_of(error))

    def _log_for_guard(self, request: wire.RuntimeRequest, pid: int) -> None:
        """The guard does not see what is done here in a guest's place, outside its cgroup."""
        log = self._hooks.events.write
        if request.ask == wire.ASK_OPEN:
            writes = request.numbers[0] & os.O_ACCMODE != os.O_RDONLY
            log("open", path=request.path, write=writes, pid=pid, source="supervisor")
        elif request.ask == wire.ASK_CONNECT:
            address = request.path or (request.other and audit.format_address(request.other))
            log("connect", address=address, pid=pid, source="supervisor")

    def _judge(self, request: wire.RuntimeRequest, reply_fd: int, sender: int) -> None:
        """For a call that seccomp would have trapped, or else that --deny-syscall names."""
        number, *args = unpack_from("7Q", request.other)
        listener, call = _RuntimeListener(reply_fd), Notification(0, sender, number, tuple(args))
        if number not in abi.SYSCALLS.values():
            listener.answer(call, -errno.EPERM)
        elif request.ask == wire.ASK_FILTER:
            self._context.traps.dispatch(listener, call)
        else:
            self._context.traps.refuse(listener, call, proceed)

    def _is_guest(self, pid: int) -> bool:
        """For a pid that a guest knows. In a pid namespace it knows no others."""
        if not namespaces.shares_processes(self._spec):
            return True
        return is_guest(pid, self._context.launcher.pid) is not False

    def _change(self, request: wire.RuntimeRequest) -> None:
        if request.ask > wire.ASK_OPEN:
            self._delegate.change(request)
        else:
            if self._upper is None:
                from chimera.engines.inprocess.upper import Upper

                self._upper = Upper(
                    self._workspace,
                    self._spec,
                    self._link.zones,
                    self._link.shared,
                    self._hooks.before_write,
                )
            self._link.shared.count_change()
            try:
                self._link.shared.await_renames()
                self._upper.change(request)
            finally:
                self._link.shared.count_change()
