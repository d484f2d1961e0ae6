"""The tools. Their docstrings are what the agent reads. None takes an option of the sandbox's."""

import asyncio
import base64
import codecs
import functools
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from chimera import AsyncSandbox, text
from chimera.api import CapturedStream, CapturingReporter, Workspaces, expand_home
from chimera.errors import ProgramNotFoundError, UsageError
from chimera.mcp import changes

MAX_OUTPUT = 32 << 10
MAX_READ = 1 << 20
MAX_LISTED = 1000
MAX_CONCURRENT = 32
MAX_TIMEOUT = 3600

_MAX_COMMAND = 100_000
_Path = Annotated[str, Field(description="Absolute, from ~, or from the starting directory.")]
_Encoding = Literal["utf-8", "base64"]


class RunOutput(BaseModel):
    """How a command went."""

    status: int = Field(description="The exit status, or 128 plus the signal that killed it.")
    timed_out: bool
    stdout: str
    stderr: str
    notes: list[str] = Field(description="What the sandbox refused, limited or left out.")


class ReadOutput(BaseModel):
    """A part of a file."""

    content: str
    encoding: _Encoding
    next_offset: int | None = Field(description="Where to go on, or null at the end of the file.")


class WriteOutput(BaseModel):
    """What was written."""

    size: int


class ListedEntry(BaseModel):
    """One name in a directory."""

    name: str
    kind: str = Field(description="file, folder, link or other.")
    size: int


class ListOutput(BaseModel):
    """A directory's entries."""

    entries: list[ListedEntry]
    more: bool = Field(description="There are entries that are not listed.")


class CheckpointOutput(BaseModel):
    """The checkpoint that the sandbox is at now."""

    checkpoint: str
    notes: list[str]


class _SharedLock:
    """A readers-writer lock. Calls can overlap, and a restart waits for those before it."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._change = asyncio.Event()
        self._busy = 0

    async def _wait(self, limit: int) -> None:
        while self._busy > limit:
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
    async def exclusive(self) -> AsyncIterator[None]:
        async with self._queue:
            await self._wait(0)
            yield


class Tools:
    """The tools of one sandbox."""

    def __init__(self, box: AsyncSandbox, cwd: bytes) -> None:
        self._box, self._id, self._cwd = box, box.id, cwd
        self._lock = _SharedLock()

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
        if len(text.encode(command)) > _MAX_COMMAND:
            raise UsageError(
                f"a command has at most {_MAX_COMMAND:,} bytes; write a script with write_file"
            )
        capture = functools.partial(
            self._box.capture,
            limit=MAX_OUTPUT,
            input=text.encode(stdin),
            timeout=timeout,
            cwd=os.path.join(self._cwd, expand_home(cwd)),
        )
        async with self._lock.shared():
            try:
                done = await capture(("bash", "-c", command))
            except ProgramNotFoundError:
                done = await capture(("/bin/sh", "-c", command))
        notes = list(map(text.escape, done.warnings))
        if done.timeout is not None:
            notes.append(f"time was up after {done.timeout:g} s, and the command was killed")
        elif done.returncode < 0:
            number = -done.returncode
            notes.append(f"killed by signal {number}: {signal.strsignal(number)}")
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
        async with self._lock.shared():
            data, more = await self._box.read_file(path, offset=offset, limit=limit)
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
        async with self._lock.shared():
            await self._box.write_file(path, data)
        return WriteOutput(size=len(data))

    async def list_folder(self, path: _Path = ".") -> ListOutput:
        """List a directory as the sandbox has it, up to 1,000 entries."""
        async with self._lock.shared():
            found, more = await self._box.list_dir(path)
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
        async with self._lock.shared():
            return await asyncio.to_thread(changes.diff, self._id, self._cwd, paths, patch=patch)

    async def checkpoint(self) -> CheckpointOutput:
        """Save the sandbox's files as they are, for `rollback`. The latest 32 are kept.

        It waits for calls in progress. Then the sandbox restarts, which ends background processes.
        """
        async with self._lock.exclusive():
            return await asyncio.to_thread(self._restart, None)

    async def rollback(
        self, checkpoint: Annotated[str | int, Field(description="As `checkpoint` gave it.")]
    ) -> CheckpointOutput:
        """Discard all that was written since a checkpoint. Later checkpoints stay.

        It waits for calls in progress. Then the sandbox restarts, which ends background processes.
        """
        async with self._lock.exclusive():
            return await asyncio.to_thread(self._restart, str(checkpoint))

    def _restart(self, checkpoint: str | None) -> CheckpointOutput:
        reporter = CapturingReporter()
        workspace = Workspaces(reporter).find(self._id)
        if checkpoint is None:
            checkpoint = workspace.checkpoint()
        else:
            workspace.rollback(checkpoint)
        notes = list(map(text.escape, reporter.warnings))
        return CheckpointOutput(checkpoint=checkpoint, notes=notes)


def _joined(output: CapturedStream) -> str:
    gap = f"\n[{text.count(output.omitted, 'byte')} left out]\n" if output.omitted else ""
    return (output.head + gap.encode() + output.tail).decode(errors="replace")
