"""Starts the launcher, and talks to its two processes: the keeper and init."""

import fcntl
import os
import select
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from struct import pack, unpack_from

from chimera import errors, native
from chimera.engines.launcher import wire
from chimera.errors import SetupError
from chimera.isolation.steps import PASSED, Step
from chimera.linux import host
from chimera.linux.loop import Loop

_CLOEXEC, _SEND_FLAGS = int(socket.MSG_CMSG_CLOEXEC), socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT
_CONTROL_SPACE = socket.CMSG_SPACE(4) + socket.CMSG_SPACE(12)
_MIN_DESCRIPTORS = PASSED + wire.MAX_PASSED + 8
_GONE = "the sandbox ended unexpectedly; was it killed, or did the machine run out of memory?"


class StepError(SetupError):
    """A step failed."""

    def __init__(self, step: Step, number: int) -> None:
        super().__init__(f"cannot set up the sandbox ({step}): {os.strerror(number)}")
        self.step, self.errno = step, number


class LauncherRequest:
    """A program that was sent, and what has come back of it."""

    def __init__(
        self, id: int, steps: list[Step], listen: Callable[[wire.Report], None] | None
    ) -> None:
        self.id, self.steps, self.listen = id, steps, listen
        self.result: int | None = None
        self.failure: StepError | None = None
        self.descriptors: dict[str, int] = {}


class Channel:
    """The socket to the keeper or to init, over which programs go out and reports come back."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._socket, self.far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(True)  # whatever default the host program has set
        self.far_end.setblocking(True)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._requests: dict[int, LauncherRequest] = {}
        self._last_id = 0
        self.ended = False
        self.pid = 0
        """Of the far end, once that has reported."""
        loop.watch(self._socket.fileno(), lambda _: self.catch_up())

    def send(
        self,
        kind: int,
        steps: list[Step],
        fds: Sequence[int] = (),
        *,
        flags: int = 0,
        base: int = PASSED,
        listen: Callable[[wire.Report], None] | None = None,
    ) -> LauncherRequest:
        self._last_id = self._last_id % 0xFFFFFFFF + 1
        request = self._requests[self._last_id] = LauncherRequest(self._last_id, steps, listen)
        memory = host.memory_file("plan")
        try:
            os.write(memory, wire.program(steps))
            rights = (
                socket.SOL_SOCKET,
                socket.SCM_RIGHTS,
                pack(f"{1 + len(fds)}i", memory, *fds),
            )
            header = wire.request(kind, self._last_id, flags, base)
            while not self._offer(header, rights) and not self.ended:
                # The launcher may itself be waiting for room to report.
                waiting = select.poll()
                waiting.register(self._socket.fileno(), select.POLLIN | select.POLLOUT)
                waiting.poll()
                self.catch_up()
        except ConnectionError:
            pass  # The end of the channel is about to be read.
        finally:
            os.close(memory)
        return request

    def _offer(self, header: bytes, rights: tuple[int, int, bytes]) -> bool:
        try:
            self._socket.sendmsg([header], [rights], _SEND_FLAGS)
        except BlockingIOError:
            return False
        return True

    def forget(self, request: LauncherRequest) -> None:
        """Nothing more that is reported of it matters."""
        self._requests.pop(request.id, None)

    def catch_up(self) -> None:
        """Take what has been reported so far."""
        try:
            while not self.ended:
                self.receive(socket.MSG_DONTWAIT)
        except BlockingIOError:
            pass

    def receive(self, flags: int = 0) -> None:
        try:
            raw, control, _, _ = self._socket.recvmsg(
                wire.REPORT_SIZE, _CONTROL_SPACE, _CLOEXEC | int(flags)
            )
        except ConnectionResetError:
            return  # It left requests unread. What it had reported still follows.
        extras = {kind: unpack_from("i", data)[0] for _, kind, data in control}
        fd, pid = extras.get(socket.SCM_RIGHTS, -1), extras.get(socket.SCM_CREDENTIALS, 0)
        report = wire.report(raw, fd, pid) if raw else None
        if report is None or report.kind == wire.REPORT_ENDED:
            self.ended = True
            self._loop.unwatch(self._socket.fileno())
            return
        self.pid = self.pid or pid
        request = self._requests.get(report.id)
        if request is None:
            return
        if report.kind == wire.REPORT_DESCRIPTOR:
            request.descriptors[request.steps[report.step].name] = report.fd
        elif report.kind == wire.REPORT_DONE:
            request.result = report.value
        elif report.kind == wire.REPORT_FAILED:
            step = request.steps[report.step] if report.step >= 0 else Step("fork")
            request.failure = StepError(step, report.value)
        if request.listen:
            request.listen(report)
        elif report.kind != wire.REPORT_DESCRIPTOR:
            del self._requests[report.id]

    def wait(self, request: LauncherRequest, *, alone: bool = False) -> int:
        """The last step's result. With `alone` nothing else is served, so a callback may wait."""

        def over() -> bool:
            return request.result is not None or request.failure is not None or self.ended

        while alone and not over():
            self.receive()
        self._loop.run_until(over)
        if request.result is None:
            while request.descriptors:
                os.close(request.descriptors.popitem()[1])
            raise request.failure or SetupError(_GONE)
        return request.result

    def hang_up(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()
        self.far_end.close()


class Launcher:
    """The keeper's process, and the channels to it and to the init that it may start."""

    def __init__(self, loop: Loop) -> None:
        if os.sysconf("SC_OPEN_MAX") < _MIN_DESCRIPTORS:
            raise SetupError(
                f"a sandbox needs room for {_MIN_DESCRIPTORS} descriptors; raise `ulimit -n`"
            )
        self.keeper, self.init = Channel(loop), Channel(loop)
        self._is_closed = False
        # Moved out of the way first, since either may have the number that the other is to get.
        ends = [
            fcntl.fcntl(channel.far_end.fileno(), fcntl.F_DUPFD_CLOEXEC, wire.INIT_CHANNEL + 1)
            for channel in (self.keeper, self.init)
        ]
        try:
            self.pid = os.posix_spawn(
                native.program("chimera-launcher"),
                ["chimera-launcher"],
                {},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, ends[0], wire.KEEPER_CHANNEL),
                    (os.POSIX_SPAWN_DUP2, ends[1], wire.INIT_CHANNEL),
                    (os.POSIX_SPAWN_OPEN, 0, "/dev/null", os.O_RDWR, 0),
                    (os.POSIX_SPAWN_DUP2, 0, 1),
                    (os.POSIX_SPAWN_DUP2, 0, 2),
                ],
                # Python ignores the first two, and an ignored signal would reach the guest so.
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD),
                setsigmask=range(1, 32),
            )
        except BaseException as error:
            self.keeper.close()
            self.init.close()
            if isinstance(error, OSError):
                raise SetupError(errors.explain(error, "start the launcher")) from None
            raise
        finally:
            for fd in ends:
                os.close(fd)
            self.keeper.far_end.close()
            self.init.far_end.close()

    def run(self, steps: list[Step], fds: Sequence[int] = ()) -> dict[str, int]:
        """Has the keeper carry out steps on `fds`. Returns the descriptors that the steps sent."""
        request = self.keeper.send(wire.REQUEST_RUN, steps, fds)
        self.keeper.wait(request, alone=True)
        return request.descriptors

    def end(self) -> None:
        """Kill every process of the sandbox, and return when none is left."""
        if not self.keeper.ended:
            self.keeper.hang_up()
        while not self.keeper.ended:
            self.keeper.receive()

    def close(self) -> None:
        """Also waits for the keeper, whose exit unmounts the view."""
        if self._is_closed:
            return
        self.end()
        self._is_closed = True
        self.keeper.close()
        self.init.close()
        with suppress(ChildProcessError):  # The host program reaps its children itself.
            os.waitpid(self.pid, 0)
