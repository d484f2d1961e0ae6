"""The socket calls that the kernel engine traps: for network rules, and to keep the host's out."""

import errno
import os

from chimera.engines.kernel.confinement import INTERNET_LENGTHS
from chimera.engines.launcher.channel import Launcher, StepError
from chimera.engines.launcher.traps import Trap
from chimera.engines.protocol import EngineHooks, NetworkHooks
from chimera.isolation.steps import FD_A, FD_B, OP_PAIR, Step, send
from chimera.linux import abi, host, notify
from chimera.linux.notify import Listener, Notification
from chimera.linux.sockets import is_unix_socket

_CONNECT, _LISTEN = abi.SYSCALLS["connect"], abi.SYSCALLS["listen"]
_MAX_ADDRESS = 28
_LOCAL = abi.words(abi.AF_UNIX, size=2)


def noting_socket_files(hooks: EngineHooks, onward: Trap) -> Trap:
    """The view is what refuses the call, so nothing depends on what is read here."""

    def trap(listener: Listener, call: Notification) -> None:
        length, path = call.args[2] & 0xFFFFFFFF, b""
        if length not in INTERNET_LENGTHS:
            try:
                address = notify.read_memory(call, call.args[1], min(length, 128))
                path = address[2:].partition(b"\0")[0] if address.startswith(_LOCAL) else b""
            except OSError:
                pass
        if path.startswith(b"/") and listener.is_waiting(call):
            hooks.tried_socket(call.thread, path)
        onward(listener, call)

    return trap


class NetworkTraps:
    """Hands guests' sockets to the network's rules.

    The network namespace is what isolates, so any call may simply proceed.
    """

    def __init__(self, network: NetworkHooks) -> None:
        self._network = network
        self._is_open = True

    def __call__(self, listener: Listener, call: Notification) -> None:
        try:
            if call.number == _CONNECT:
                self._connect(listener, call)
            elif call.number == _LISTEN:
                self._listen(listener, call)
            else:
                self._getpeername(listener, call)
        except OSError:
            listener.proceed(call)

    def close(self) -> None:
        """The network's thread answers no more calls, since the listener is about to close."""
        self._is_open = False

    def _connect(self, listener: Listener, call: Notification) -> None:
        length = min(call.args[2] & 0xFFFFFFFF, _MAX_ADDRESS)
        address = notify.read_memory(call, call.args[1], length)
        if int.from_bytes(address[:2], "little") not in abi.INTERNET:
            listener.proceed(call)
            return
        fd = _copy_of(call.thread, call.args[0] & 0xFFFFFFFF)
        is_blocking = os.get_blocking(fd)

        def done(result: int) -> None:
            if not self._is_open:
                return
            if is_blocking and result in (-errno.EINPROGRESS, -errno.EALREADY):
                listener.proceed(call)  # Its own call now only waits for the handshake.
            else:
                listener.answer(call, result)

        if listener.is_waiting(call):
            self._network.connect(fd, address, call.thread, done)
        else:
            os.close(fd)

    def _listen(self, listener: Listener, call: Notification) -> None:
        def done(result: int) -> None:
            if self._is_open:
                listener.answer(call, result)

        fd = _copy_of(call.thread, call.args[0] & 0xFFFFFFFF)
        # Clients of a Unix socket learn who called listen, so that is left to the guest.
        if not is_unix_socket(fd) and listener.is_waiting(call):
            self._network.listen(fd, call.args[1] & 0xFFFFFFFF, done)
        else:
            os.close(fd)
            listener.proceed(call)

    def _getpeername(self, listener: Listener, call: Notification) -> None:
        link = b"/proc/%d/fd/%d" % (call.thread, call.args[0] & 0xFFFFFFFF)
        address = b""
        if os.readlink(link).startswith(b"socket:"):
            address = self._network.peer(os.stat(link).st_ino)
        space = int.from_bytes(notify.read_memory(call, call.args[2], 4), "little", signed=True)
        if not address or space < 0 or not listener.is_waiting(call):
            listener.proceed(call)
            return
        notify.write_memory(call, call.args[1], address[:space])
        notify.write_memory(call, call.args[2], abi.words(len(address), size=4))
        listener.answer(call, 0)


def _copy_of(thread: int, fd: int) -> int:
    """Before Linux 6.9, only a whole process has a pidfd."""
    from chimera.linux import calls

    try:
        process = calls.pidfd_open(thread, os.O_EXCL)  # PIDFD_THREAD
    except OSError:
        status = host.read(b"/proc/%d/status" % thread)
        process = calls.pidfd_open(int(status.partition(b"\nTgid:")[2].split()[0]))
    try:
        return calls.pidfd_getfd(process, fd)
    finally:
        os.close(process)


class PrivateSockets:
    """Gives the guest Unix sockets that the keeper made in an empty network namespace.

    Such a socket reaches paths as any other does, but no abstract name of the host's. The
    decision rests on register arguments alone, so the guest has nothing to race.
    """

    TRAPPED = ("socket", "socketpair")

    def __init__(self, launcher: Launcher, otherwise: Trap) -> None:
        self._launcher, self._otherwise = launcher, otherwise
        self._entered = False

    def __call__(self, listener: Listener, call: Notification) -> None:
        family, kind, protocol = (arg & 0xFFFFFFFF for arg in call.args[:3])
        if family != abi.AF_UNIX:
            self._otherwise(listener, call)
            return
        paired = call.number == abi.SYSCALLS["socketpair"]
        try:
            made = self._make(kind, protocol, paired=paired)
        except StepError as error:
            listener.answer(call, -error.errno)
            return
        try:
            if paired and listener.is_waiting(call):  # No descriptor can be taken back on EFAULT.
                notify.write_memory(call, call.args[3], b"\xff" * 8)
            numbers = [listener.install(call, fd, kind & os.O_CLOEXEC) for fd in made]
            if paired:
                notify.write_memory(call, call.args[3], abi.words(*numbers, size=4))
            listener.answer(call, 0 if paired else numbers[0])
        except OSError as error:
            listener.answer(call, -(error.errno or errno.EIO))
        finally:
            for fd in made:
                os.close(fd)

    def _make(self, kind: int, protocol: int, *, paired: bool) -> list[int]:
        steps = [] if self._entered else [Step("unshare", abi.CLONE_NEWNET)]
        if paired:
            steps.append(
                Step("socketpair", abi.AF_UNIX, kind, protocol, FD_B, op=OP_PAIR, into=FD_A)
            )
            steps += [send("first", FD_A), send("second", FD_B)]
        else:
            steps += [Step("socket", abi.AF_UNIX, kind, protocol, into=FD_A), send("first", FD_A)]
        steps.append(Step("close_range", FD_A, FD_B, 0))
        made = self._launcher.run(steps)
        self._entered = True
        return list(made.values())
