"""`RemoteProcess`: what `RemoteSandbox.popen` returns."""

import io
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, Self

from chimera.api import Args, CommandTimedOutError, StreamCodec
from chimera.cluster.actor_client import CHUNK, ActorClient, RemoteFile
from chimera.errors import ChimeraError, UsageError

# Seconds to wait for the last output after an exit. A background process may hold the pipe.
_LINGER = 1


class RemoteProcess:
    """A command on a node, with the attributes and methods of `subprocess.Popen`."""

    def __init__(
        self,
        client: ActorClient,
        args: Args,
        started: tuple[int, int, list[int | None]],
        relayed: dict[int, int],
        size: int,
        codec: StreamCodec,
    ) -> None:
        """`relayed` has a descriptor for each stream that is copied there. It takes them over."""
        self._client, self.args, self._codec = client, args, codec
        self._number, self.pid, files = started
        self.returncode: int | None = None
        self._relays: list[threading.Thread] = []
        self._exchanges: list[threading.Thread] | None = None
        self._collected: dict[IO[Any] | None, Any] = {}
        self._failure: Exception | None = None
        streams: list[IO[Any] | None] = [None] * 3
        for stream, file in enumerate(files):
            if file is not None:
                raw = RemoteFile(client, file, writes=stream == 0)
                if stream in relayed:
                    self._relays.append(self._in_thread(_relay, raw, relayed[stream]))
                else:
                    streams[stream] = _buffered(raw, size, codec)
        self.stdin, self.stdout, self.stderr = streams

    def __repr__(self) -> str:
        return f"<RemoteProcess: returncode: {self.returncode} args: {self.args!r}>"

    def __del__(self) -> None:
        self._client.send("forget", self._number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self.kill()
        # A stream that `communicate` still uses is locked, and is closed by its thread.
        if self._exchanges is None:
            for stream in filter(None, (self.stdout, self.stderr, self.stdin)):
                with suppress(BrokenPipeError):
                    stream.close()
        self.wait()

    def _in_thread(self, work: Callable[..., None], *args: Any) -> threading.Thread:
        def attempt() -> None:
            try:
                work(*args)
            except Exception as error:
                self._failure = error

        thread = threading.Thread(target=attempt, name="chimera stream", daemon=True)
        thread.start()
        return thread

    def poll(self) -> int | None:
        with suppress(CommandTimedOutError):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            self.returncode = int(self._client.call("wait", self._number, timeout))
            for relay in self._relays:
                relay.join(_LINGER)
        return self.returncode

    def send_signal(self, sig: int) -> None:
        if self.returncode is None:
            self._client.call("signal", self._number, int(sig))

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def communicate(
        self, input: str | bytes | None = None, timeout: float | None = None
    ) -> tuple[Any, Any]:
        """After a time-out it can be called again, and no output is lost."""
        if input and (self._exchanges is not None or not self.stdin):
            raise UsageError("input needs stdin=PIPE, and can be given only to the first call")
        if self._exchanges is None:
            self._codec.encode(input)  # It refuses the wrong type.
            outputs = filter(None, (self.stdout, self.stderr))
            self._exchanges = [self._in_thread(self._collect, each) for each in outputs]
            if self.stdin and not self.stdin.closed:
                self._exchanges.append(self._in_thread(_feed, self.stdin, input))
        began = time.monotonic()

        def left() -> float | None:
            return None if timeout is None else max(0, began + timeout - time.monotonic())

        for thread in self._exchanges:
            thread.join(left())
            if thread.is_alive():
                raise CommandTimedOutError(self.args, timeout or 0)
        if self._failure:
            raise self._failure
        self.wait(left())
        return self._collected.get(self.stdout), self._collected.get(self.stderr)

    def _collect(self, stream: IO[Any]) -> None:
        if not stream.closed:
            with stream:
                self._collected[stream] = stream.read()


def _buffered(raw: RemoteFile, size: int, codec: StreamCodec) -> IO[Any]:
    kind = io.BufferedWriter if raw.writable() else io.BufferedReader
    file: Any = kind(raw, size if size > 1 else 1 << 16) if size or codec.is_text else raw
    return codec.wrap(file, line_buffering=size in (0, 1) and raw.writable())


def _feed(stream: IO[Any], given: str | bytes | None) -> None:
    with suppress(BrokenPipeError), stream:
        while given:
            given = given[stream.write(given) :]


def _relay(source: RemoteFile, fd: int) -> None:
    with suppress(ChimeraError), source, open(fd, "wb") as file:
        while data := source.read(CHUNK):
            file.write(data)
            file.flush()
