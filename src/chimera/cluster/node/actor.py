"""The Ray actor behind a `RemoteSandbox`: one warm sandbox, and the processes started in it."""

from __future__ import annotations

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

from chimera.api import Change
from chimera.api.arguments import Args, Path
from chimera.api.process import Process
from chimera.cluster.node.sandbox import NodeSandbox
from chimera.cluster.placement import NodeRequest
from chimera.errors import ChimeraError, UsageError
from chimera.linux import dirfd
from chimera.workspace.archive import writer
from chimera.workspace.progress import SILENT

MAX_CALLS = 1000


class SandboxActor:
    def __init__(self) -> None:
        self._host = SandboxService()
        self._threads = ThreadPoolExecutor(MAX_CALLS)

    async def call(self, method: str, *args: Any) -> tuple[Any, ChimeraError | None]:
        """An error goes back as a value, since Ray would wrap it in a class of its own."""
        work = getattr(self._host, method)
        try:
            return await asyncio.wrap_future(self._threads.submit(work, *args)), None
        except ChimeraError as error:
            return None, error


class SandboxService:
    _berth: NodeSandbox

    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._numbers = itertools.count()
        self._processes: dict[int, Process] = {}
        self._files: dict[int, IO[bytes]] = {}

    def start(self, order: NodeRequest) -> tuple[str, str]:
        """The ids of the workspace and of the node."""
        self._berth = NodeSandbox(order)
        try:
            self._bring_up()
        except BaseException:
            self._berth.close()
            raise
        return self._berth.workspace.id, ray.get_runtime_context().get_node_id()

    def close(self) -> None:
        with self._turn:
            self._berth.close()

    def _bring_up(self) -> None:
        with self._turn:
            lifetime = self._berth.box._lifetime
            if not lifetime.is_up:
                lifetime.hold(self._berth.path(None), shared=True).sandbox.keep()

    @contextmanager
    def _stopped(self) -> Iterator[None]:
        """The next command brings the sandbox up again."""
        with self._turn:
            self._berth.box.close()
            yield

    def run(self, args: Args, cwd: Path | None, keywords: dict[str, Any]) -> Any:
        self._bring_up()
        return self._berth.box.run(args, cwd=self._berth.path(cwd), **keywords)

    def popen(
        self, args: Args, cwd: Path | None, keywords: dict[str, Any]
    ) -> tuple[int, int, list[int | None]]:
        """The process's number, its pid, and a number for each of its streams that is a pipe."""
        self._bring_up()
        process = self._berth.box.popen(args, cwd=self._berth.path(cwd), bufsize=0, **keywords)
        self._processes[number := next(self._numbers)] = process
        streams = (process.stdin, process.stdout, process.stderr)
        return number, process.pid, [self._lend(each) if each else None for each in streams]

    def wait(self, number: int, timeout: float | None) -> int:
        return self._processes[number].wait(timeout)

    def signal(self, number: int, signal: int) -> None:
        self._processes[number].send_signal(signal)

    def forget(self, number: int) -> None:
        self._processes.pop(number, None)

    def _lend(self, file: IO[bytes]) -> int:
        self._files[number := next(self._numbers)] = file
        return number

    def read(self, number: int, most: int) -> bytes:
        file = self._files.get(number)
        return os.read(file.fileno(), most) if file else b""

    def write(self, number: int, data: bytes) -> bool:
        """False if nobody reads any more."""
        with suppress(BrokenPipeError):
            dirfd.write_all(self._files[number].fileno(), data)
            return True
        return False

    def shut(self, number: int) -> None:
        if file := self._files.pop(number, None):
            file.close()

    def checkpoint(self) -> str:
        with self._turn:
            return self._berth.box.checkpoint()

    def rollback(self, checkpoint: str) -> None:
        with self._turn:
            self._berth.box.rollback(checkpoint)

    def events(self, kinds: tuple[str, ...]) -> list[dict[str, Any]]:
        return self._berth.box.events(*kinds)

    def diff(self, paths: tuple[Path, ...]) -> list[Change]:
        if not all(paths):
            raise UsageError("a path is empty")
        return self._berth.workspace.diff(*map(self._berth.path, paths))

    def push(self, url: str, force: bool, yes: bool) -> str:
        with self._stopped():
            return self._berth.workspace.push(url, force=force, yes=yes)

    def export(self) -> int:
        """The number of an archive to read. It has no name, so it cannot be left behind."""
        store = self._berth.store
        with self._stopped(), store.open(self._berth.workspace.id) as stored:
            file = tempfile.TemporaryFile(dir=store.path)  # noqa: SIM115
            writer.export(stored, file, SILENT)
        file.flush()
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        return self._lend(file)
