"""The Ray actor behind a `RemoteSandbox`: one warm sandbox, and the processes started in it."""

import asyncio
import itertools
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import IO, Any

import ray

from chimera import Change, Process
from chimera.api import Args, Path, state_directory
from chimera.cluster.node.sandbox import NodeSandbox
from chimera.cluster.placement import NodeRequest
from chimera.errors import ChimeraError, UsageError

MAX_CALLS = 1000


class SandboxActor:
    """Runs each call of a `SandboxService` on a thread, so that they can overlap."""

    def __init__(self) -> None:
        self._service = SandboxService()
        self._threads = ThreadPoolExecutor(MAX_CALLS)

    async def call(self, method: str, *args: Any) -> tuple[Any, ChimeraError | None]:
        """An error goes back as a value, since Ray would wrap it in a class of its own."""
        work = getattr(self._service, method)
        try:
            return await asyncio.wrap_future(self._threads.submit(work, *args)), None
        except ChimeraError as error:
            return None, error


class SandboxService:
    """The node's side of each method of `RemoteSandbox`. Processes and files go by numbers."""

    _sandbox: NodeSandbox

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_up = False
        self._numbers = itertools.count()
        self._processes: dict[int, Process] = {}
        self._files: dict[int, IO[bytes]] = {}

    def start(self, request: NodeRequest) -> tuple[str, str]:
        """The ids of the workspace and of the node."""
        self._sandbox = NodeSandbox(request)
        try:
            self._bring_up()
        except BaseException:
            self._sandbox.close()
            raise
        return self._sandbox.workspace.id, ray.get_runtime_context().get_node_id()

    def close(self) -> None:
        with self._lock:
            self._sandbox.close()

    def _bring_up(self) -> None:
        with self._lock:
            if not self._is_up:
                self._sandbox.box.start(cwd=self._sandbox.path(None))
                self._is_up = True

    @contextmanager
    def _stopped(self) -> Iterator[None]:
        """The next command brings the sandbox up again."""
        with self._lock:
            self._is_up = False
            self._sandbox.box.close()
            yield

    def run(self, args: Args, cwd: Path | None, keywords: dict[str, Any]) -> Any:
        self._bring_up()
        return self._sandbox.box.run(args, cwd=self._sandbox.path(cwd), **keywords)

    def popen(
        self, args: Args, cwd: Path | None, keywords: dict[str, Any]
    ) -> tuple[int, int, list[int | None]]:
        """The process's number, its pid, and a number for each of its streams that is a pipe."""
        self._bring_up()
        process = self._sandbox.box.popen(args, cwd=self._sandbox.path(cwd), bufsize=0, **keywords)
        self._processes[number := next(self._numbers)] = process
        streams = (process.stdin, process.stdout, process.stderr)
        return number, process.pid, [self._register(each) if each else None for each in streams]

    def wait(self, number: int, timeout: float | None) -> int:
        return self._processes[number].wait(timeout)

    def signal(self, number: int, signal: int) -> None:
        self._processes[number].send_signal(signal)

    def forget(self, number: int) -> None:
        self._processes.pop(number, None)

    def _register(self, file: IO[bytes]) -> int:
        self._files[number := next(self._numbers)] = file
        return number

    def read(self, number: int, size: int) -> bytes:
        file = self._files.get(number)
        return os.read(file.fileno(), size) if file else b""

    def write(self, number: int, data: bytes) -> bool:
        """False if nobody reads any more."""
        with suppress(BrokenPipeError):
            with open(self._files[number].fileno(), "wb", closefd=False) as file:
                file.write(data)
            return True
        return False

    def close_file(self, number: int) -> None:
        if file := self._files.pop(number, None):
            file.close()

    def checkpoint(self) -> str:
        with self._lock:
            return self._sandbox.box.checkpoint()

    def rollback(self, checkpoint: str) -> None:
        with self._lock:
            self._sandbox.box.rollback(checkpoint)

    def events(self, kinds: tuple[str, ...]) -> list[dict[str, Any]]:
        return self._sandbox.box.events(*kinds)

    def diff(self, paths: tuple[Path, ...]) -> list[Change]:
        if not all(paths):
            raise UsageError("a path is empty")
        return self._sandbox.workspace.diff(*map(self._sandbox.path, paths))

    def push(self, url: str, force: bool, yes: bool) -> str:
        with self._stopped():
            return self._sandbox.workspace.push(url, force=force, yes=yes)

    def export(self) -> int:
        """The number of an archive to read. It has no name, so it cannot be left behind."""
        with self._stopped():
            file = tempfile.TemporaryFile(dir=state_directory())  # noqa: SIM115
            self._sandbox.workspace.write_archive(file)
        file.flush()
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        return self._register(file)
