"""`Process`: what `Sandbox.popen` returns."""

import os
import select
import signal
import threading
import time
from contextlib import ExitStack, suppress
from typing import IO, Any, Self

from chimera.api.arguments import Args, CommandTimedOutError, StreamCodec
from chimera.api.exec_client import ExecClient
from chimera.api.handle import SandboxHandle
from chimera.api.pipes import PipeEnds
from chimera.control.commands import CommandRequest
from chimera.errors import UsageError
from chimera.linux.loop import Loop

# As with `subprocess`, a command goes on when its `Process` is dropped.
_dropped: list["Process"] = []


def _reap_dropped() -> None:
    for _ in range(len(_dropped)):
        with suppress(Exception):  # Nobody is left to tell.
            _dropped.pop(0).poll()


class Process:
    """A command in a sandbox, with the attributes and methods of `subprocess.Popen`."""

    def __init__(
        self,
        args: Args,
        handle: SandboxHandle,
        command: CommandRequest,
        ends: PipeEnds,
        size: int,
        codec: StreamCodec,
    ) -> None:
        self._holds = False
        _reap_dropped()
        self.args, self._handle, self._codec = args, handle, codec
        self.returncode: int | None = None
        self._unsent: memoryview | None = None
        self._collected: dict[IO[Any], bytearray] = {}
        self._ending = threading.Lock()
        with ExitStack() as undo:
            self.stdin, self.stdout, self.stderr = (
                self._open(undo, ends, number, size) for number in range(3)
            )
            self._ref = handle.hold(command.cwd, command.argv[0])
            undo.callback(handle.release, self._ref)
            self._client = ExecClient(self._ref, command)
            undo.callback(self._client.close)
            self._client.wait(for_start=True)
            if not self._client.pid:
                self._client.result()
            undo.pop_all()
        self._holds = True
        self.pid = self._client.pid
        """As this process sees it."""

    def _open(self, undo: ExitStack, ends: PipeEnds, number: int, size: int) -> IO[Any] | None:
        file = ends.take(number, -1 if size == 1 else size)
        if file is None:
            return None
        undo.callback(file.close)
        return self._codec.wrap(file, line_buffering=size == 1 and number == 0)

    def __repr__(self) -> str:
        return f"<Process: returncode: {self.returncode} args: {self.args!r}>"

    def __del__(self) -> None:
        if self._holds:
            # A copy, since an object is finalised only once. The pipes are left to close.
            orphan = object.__new__(Process)
            vars(orphan).update(vars(self), stdin=None, stdout=None, stderr=None, _collected={})
            _dropped.append(orphan)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is KeyboardInterrupt:  # Ctrl-C has not reached the command's own session.
            self.kill()
        for stream in filter(None, (self.stdout, self.stderr, self.stdin)):
            with suppress(BrokenPipeError):
                stream.close()
        self.wait()

    def poll(self) -> int | None:
        return self._reap() if self._client.wait(0) else None

    def wait(self, timeout: float | None = None) -> int:
        if not self._client.wait(timeout):
            raise CommandTimedOutError(self.args, timeout or 0)
        return self._reap()

    def _reap(self) -> int:
        with self._ending:
            if self._holds:
                self._holds = False
                self._handle.release(self._ref)
        self.returncode = os.waitstatus_to_exitcode(self._client.result().status)
        return self.returncode

    def send_signal(self, sig: int) -> None:
        self._client.signal(sig)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def communicate(
        self, input: str | bytes | None = None, timeout: float | None = None
    ) -> tuple[Any, Any]:
        """After a time-out it can be called again, and no output is lost."""
        if input and (self._unsent is not None or not self.stdin):
            raise UsageError("input needs stdin=PIPE, and can be given only to the first call")
        pipes = [each for each in (self.stdin, self.stdout, self.stderr) if each]
        if timeout is None and self._unsent is None and len(pipes) == 1 and not self.stdin:
            with pipes[0] as only:  # This also gets text that `readline` has decoded ahead.
                rest = only.read()
            self.wait()
            return (rest, None) if self.stdout else (None, rest)
        deadline = None if timeout is None else time.monotonic() + timeout
        if self._unsent is None:
            self._unsent = memoryview(self._codec.encode(input))
            with suppress(BrokenPipeError):
                if self.stdin and not self.stdin.closed:
                    self.stdin.flush()
            self._collected = {each: bytearray() for each in (self.stdout, self.stderr) if each}
        is_whole = self._exchange(timeout)
        left = None if deadline is None else deadline - time.monotonic()
        out, err = (
            bytes(self._collected[each]) if each else None for each in (self.stdout, self.stderr)
        )
        if not (is_whole and self._client.wait(left)):
            raise CommandTimedOutError(self.args, timeout or 0, out or None, err or None)
        self._reap()
        return self._codec.decode(out), self._codec.decode(err)

    def _exchange(self, timeout: float | None) -> bool:
        loop, late = Loop(), []
        streams = [each for each in (self.stdin, *self._collected) if each and not each.closed]
        for stream in streams:
            os.set_blocking(stream.fileno(), False)
            if stream is self.stdin:
                loop.watch(stream.fileno(), lambda _: self._feed(loop), select.POLLOUT)
            else:
                loop.watch(stream.fileno(), lambda _, s=stream: self._collect(loop, s))  # type: ignore[misc]
                self._collect(loop, stream)
        if timeout is not None:
            loop.after(timeout, lambda: late.append(True))
        try:
            loop.run_until(lambda: late or all(each.closed for each in streams))
        finally:
            for stream in streams:
                if not stream.closed:
                    os.set_blocking(stream.fileno(), True)
        return all(each.closed for each in streams)

    def _feed(self, loop: Loop) -> None:
        assert self.stdin
        assert self._unsent is not None
        try:
            self._unsent = self._unsent[os.write(self.stdin.fileno(), self._unsent[:65536]) :]
        except BrokenPipeError:
            self._unsent = self._unsent[:0]
        if not self._unsent:
            loop.unwatch(self.stdin.fileno())
            with suppress(BrokenPipeError):
                self.stdin.close()

    def _collect(self, loop: Loop, stream: IO[Any]) -> None:
        """Through the stream's buffer, where an earlier `readline` may have left some."""
        data = getattr(stream, "buffer", stream).read(1 << 18)
        if data == b"":
            loop.unwatch(stream.fileno())
            stream.close()
        self._collected[stream] += data or b""
