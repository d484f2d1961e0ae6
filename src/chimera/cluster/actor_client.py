"""Calls to an actor, and files that are read and written through them."""

from __future__ import annotations

import errno
import io
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from chimera.cluster.jobs import LostError, gave_up
from chimera.errors import ChimeraError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

CHUNK = 1 << 20


class ActorClient:
    """Calls the methods of a `SandboxService`, and turns Ray's errors into Chimera's."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self.is_open = True

    def call(self, method: str, *args: Any) -> Any:
        if not (self.is_open and ray.is_initialized()):
            raise ChimeraError("this sandbox is closed, and its workspace gone; make a new one")
        try:
            answer, error = ray.get(self._actor.call.remote(method, *args))
        except RayTaskError as raised:
            raise raised.cause from raised
        except RayActorError as raised:
            raise LostError(
                "the sandbox's worker has ended, and its workspace with it; make a new sandbox, "
                "from a URL if you pushed this one"
            ) from raised
        except RayError as raised:  # such as for want of memory, or of a node that fits
            raise gave_up("the sandbox", raised) from raised
        if error:
            raise error
        return answer

    def send(self, method: str, *args: Any) -> None:
        """Without waiting, so that a finaliser can call it."""
        if self.is_open and ray.is_initialized():
            self._actor.call.remote(method, *args)

    def kill(self) -> None:
        """Ends the actor, which frees its resources."""
        if self.is_open and ray.is_initialized():
            ray.kill(self._actor)
        self.is_open = False


class RemoteFile(io.RawIOBase):
    """A pipe or a file that is open on the node."""

    def __init__(self, client: ActorClient, number: int, *, writes: bool = False) -> None:
        self._client, self._number, self._writes = client, number, writes

    def readable(self) -> bool:
        return not self._writes

    def writable(self) -> bool:
        return self._writes

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer).cast("B")
        data = self._client.call("read", self._number, min(len(view), CHUNK))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(CHUNK), b""))

    def write(self, buffer: ReadableBuffer) -> int:
        data = bytes(memoryview(buffer).cast("B")[:CHUNK])
        if not self._client.call("write", self._number, data):
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
        return len(data)

    def close(self) -> None:
        if not self.closed:
            with suppress(ChimeraError):
                self._client.send("close_file", self._number)
        super().close()
