"""The tools. Their docstrings are what the agent reads. None takes an option of the sandbox's."""

import asyncio
import base64
import codecs
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from chimera import text
from chimera.api import capture, files
from chimera.api.base import BaseSandbox
from chimera.errors import ProgramNotFoundError, UsageError
from chimera.mcp import changes
from chimera.workspace import checkpoints
from chimera.workspace.progress import SILENT
from chimera.workspace.store import Store

MAX_OUTPUT = 32 << 10
MAX_READ = 1 << 20
MAX_LISTED = 1000
MAX_CONCURRENT = 32
MAX_TIMEOUT = 3600

_LONGEST_COMMAND = 100_000
_Path = Annotated[str, Field(description="Absolute, from ~, or from the starting directory.")]
_Encoding = Literal["utf-8", "base64"]


class RunOutput(BaseModel):
    status: int = Field(description="The exit status, or 128 plus the signal that killed it.")
    timed_out: bool
    stdout: str
    stderr: str
    notes: list[str] = Field(description="What the sandbox refused, limited or left out.")


class ReadOutput(BaseModel):
    content: str
    encoding: _Encoding
    next_offset: int | None = Field(description="Where to go on, or null at the end of the file.")


class WriteOutput(BaseModel):
    size: int


class ListedEntry(BaseModel):
    name: str
    kind: str = Field(description="file, directory, link or other.")
    size: int


class ListOutput(BaseModel):
    entries: list[ListedEntry]
    more: bool = Field(description="There are entries that are not listed.")


class CheckpointOutput(BaseModel):
    checkpoint: str
    notes: list[str]


class _SharedLock:
    """A client may send several calls at once, and a restart must not kill those before it."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._change = asyncio.Event()
        self._busy = 0

    async def _wait(self, most: int) -> None:
        while self._busy > most:
            self._change.clear()
            await self._change.wait()

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        async with self._queue:
            await self._wait(MAX_CONCURRENT - 1)
            self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self._change.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._queue:
            await self._wait(0)
            yield


class Tools:
    def __init__(self, box: BaseSandbox, cwd: bytes) -> None:
        self._box, self._id, self._cwd = box, box.id, cwd
        self._turns = _SharedLock()

    async def run(
        self,
        command: Annotated[str, Field(min_length=1, description="A bash command line.")],
        timeout: Annotated[float, Field(gt=0, le=MAX_TIMEOUT, description="Seconds.")] = 120,
        cwd: _Path = ".",
        stdin: str = "",
    ) -> RunOutput:
        """Run a shell command in the sandbox and wait for it.

        Each call has a new shell, so `cd` and variables do not carry over; files do. Of each
        stream, the first and last 16 KiB come back. A background process goes on until the next
        checkpoint or rollback, and has to write to a file: `server >/tmp/log 2>&1 &`.
        """
        if len(text.encode(command)) > _LONGEST_COMMAND:
            raise UsageError(
                f"a command has at most {_LONGEST_COMMAND:,} bytes; write a script with write_file"
            )
        place = os.path.join(self._cwd, files.expanded(cwd))
        job = capture.CaptureRequest(
            ("bash", "-c", command), MAX_OUTPUT, timeout, text.encode(stdin), place
        )
        async with self._turns.shared():
            try:
                done = await capture.run_async(self._box, job)
            except ProgramNotFoundError:
                with_sh = job._replace(args=("/bin/sh", "-c", command))
                done = await capture.run_async(self._box, with_sh)
        notes = list(map(text.escape, done.warnings))
        if done.timeout is not None:
            notes.append(f"time was up after {done.timeout:g} s, and the command was killed")
        elif done.returncode < 0:
            notes.append(
                f"killed by signal {-done.returncode}: {signal.strsignal(-done.returncode)}"
            )
        return RunOutput(
            status=done.returncode if done.returncode >= 0 else 128 - done.returncode,
            timed_out=done.timeout is not None,
            stdout=_joined(done.stdout),
            stderr=_joined(done.stderr),
            notes=notes,
        )

    async def read_file(
        self,
        path: _Path,
        offset: Annotated[int, Field(ge=0, description="In bytes.")] = 0,
        limit: Annotated[int, Field(ge=4, le=MAX_READ, description="In bytes.")] = 64 << 10,
    ) -> ReadOutput:
        """Read a file as the sandbox has it. What is not UTF-8 text comes back in base64."""
        async with self._turns.shared():
            data, more = await files.read_async(self._box, path, offset=offset, most=limit)
        encoding: _Encoding = "utf-8"
        try:
            # A character that the limit has cut is left for the next read.
            content, length = codecs.utf_8_decode(data, "strict", not more)
        except UnicodeDecodeError:
            content = "\0"
        if "\0" in content:
            content, length, encoding = base64.b64encode(data).decode(), len(data), "base64"
        return ReadOutput(
            content=content, encoding=encoding, next_offset=offset + length if more else None
        )

    async def write_file(
        self, path: _Path, content: str, encoding: _Encoding = "utf-8"
    ) -> WriteOutput:
        """Make or replace a file in the sandbox, and the directories on the way to it."""
        data = text.encode(content)
        if encoding == "base64":
            try:
                data = base64.b64decode(b"".join(data.split()), validate=True)
            except ValueError as error:
                raise UsageError(f"the content is not base64: {error}") from None
        async with self._turns.shared():
            await files.write_async(self._box, path, data)
        return WriteOutput(size=len(data))

    async def list_folder(self, path: _Path = ".") -> ListOutput:
        """List a directory as the sandbox has it, up to 1,000 entries."""
        async with self._turns.shared():
            found, more = await files.listing_async(self._box, path)
        entries = [
            ListedEntry(name=text.escape(each.name, "\n\t"), kind=each.kind, size=each.size)
            for each in found[:MAX_LISTED]
        ]
        return ListOutput(entries=entries, more=more or len(found) > MAX_LISTED)

    async def diff(
        self,
        paths: Annotated[
            tuple[str, ...], Field(max_length=1000, description="Only at or below these.")
        ] = (),
        patch: Annotated[bool, Field(description="Also give the edits, in git's format.")] = False,
    ) -> changes.Diff:
        """Say what the sandbox has added (A), modified (M) and deleted (D), against the host."""
        async with self._turns.shared():
            return await asyncio.to_thread(changes.diff, self._id, self._cwd, paths, patch=patch)

    async def checkpoint(self) -> CheckpointOutput:
        """Save the sandbox's files as they are, for `rollback`. The latest 32 are kept.

        It waits for calls in progress. Then the sandbox restarts, which ends background processes.
        """
        async with self._turns.alone():
            return await asyncio.to_thread(self._restart, None)

    async def rollback(
        self, checkpoint: Annotated[str | int, Field(description="As `checkpoint` gave it.")]
    ) -> CheckpointOutput:
        """Discard all that was written since a checkpoint. Later checkpoints stay.

        It waits for calls in progress. Then the sandbox restarts, which ends background processes.
        """
        async with self._turns.alone():
            return await asyncio.to_thread(self._restart, str(checkpoint))

    def _restart(self, checkpoint: str | None) -> CheckpointOutput:
        notes: list[str] = []
        with Store().open(self._id) as stored:
            if checkpoint is None:
                checkpoint = checkpoints.take(stored, SILENT, notes.append)
            else:
                checkpoints.roll_back(stored, checkpoint, SILENT, notes.append)
        return CheckpointOutput(checkpoint=checkpoint, notes=list(map(text.escape, notes)))


def _joined(output: capture.CapturedStream) -> str:
    gap = b"\n[%s left out]\n" % text.count(output.omitted, "byte").encode()
    return (output.head + gap * bool(output.omitted) + output.tail).decode(errors="replace")
