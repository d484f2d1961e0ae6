"""`RemoteSandbox`: a `Sandbox` that is up on some node, as a Ray actor."""

import io
import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Any, Self

import ray

from chimera import Change, Workspace
from chimera.api import (
    Args,
    CommandTimedOutError,
    Path,
    RunCall,
    Stream,
    StreamCodec,
    Workspaces,
    descriptor_of,
    parse_options,
    takes_arguments_of,
)
from chimera.cluster import placement
from chimera.cluster.actor_client import CHUNK, ActorClient, RemoteFile
from chimera.cluster.jobs import LostError
from chimera.cluster.node.actor import MAX_CALLS, SandboxActor
from chimera.cluster.process import RemoteProcess
from chimera.errors import UsageError

_actor = ray.remote(SandboxActor)


class RemoteWorkspace:
    """The workspace of a `RemoteSandbox`. It lasts until that is closed."""

    def __init__(self, client: ActorClient) -> None:
        self._client = client

    def diff(self, *paths: Path) -> list[Change]:
        """As `Workspace.diff`, against the node's host."""
        return list(self._client.call("diff", paths))

    def push(self, url: str, *, force: bool = False, yes: bool = False) -> str:
        """As `Workspace.push`, from the node. The sandbox restarts, which ends its processes."""
        return str(self._client.call("push", url, force, yes))

    def pull(self, *, name: str | None = None) -> Workspace:
        """A copy on this machine, which comes through Ray. The sandbox restarts, as for `push`."""
        parse_options({"name": name})  # before the sandbox is stopped
        source: Any = RemoteFile(self._client, self._client.call("export"))
        with io.BufferedReader(source, CHUNK) as archive:
            return Workspaces().read_archive(archive, name=name)


class RemoteSandbox:
    """A warm sandbox on a node that can meet its limits. The keywords are those of `Sandbox`.

    It is up on return. Closing it discards its workspace, so push or pull that first.
    """

    def __init__(
        self,
        *,
        from_: str | None = None,
        ray_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        declared = placement.declared_resources()
        request, policy = placement.place(from_, options)
        asked = placement.resources(policy, declared, ray_options or {})
        # An actor that Ray started again would have no sandbox.
        asked |= {"max_concurrency": MAX_CALLS, "max_restarts": 0}
        self._client = ActorClient(_actor.options(**asked).remote())
        try:
            self._id, self._node = map(str, self._client.call("start", request))
        except BaseException:
            self._client.kill()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def id(self) -> str:
        """Its workspace's id, which `chimera exec` takes on the node."""
        return self._id

    @property
    def node(self) -> str:
        """Ray's id of the node."""
        return self._node

    @property
    def workspace(self) -> RemoteWorkspace:
        return RemoteWorkspace(self._client)

    def close(self) -> None:
        """End the sandbox, discard its workspace, and give its resources back to Ray."""
        try:
            with suppress(LostError):
                if self._client.is_open and ray.is_initialized():
                    self._client.call("close")
        finally:
            self._client.kill()

    def checkpoint(self) -> str:
        return str(self._client.call("checkpoint"))

    def rollback(self, checkpoint: str) -> None:
        self._client.call("rollback", checkpoint)

    def events(self, *kinds: str) -> list[dict[str, Any]]:
        return list(self._client.call("events", kinds))

    @takes_arguments_of(RunCall)
    def run(self, call: RunCall) -> subprocess.CompletedProcess[Any]:
        """As `Sandbox.run`. Output that is not captured is written when the command has ended."""
        if call.pass_fds:
            raise UsageError("a descriptor cannot be passed to another machine; leave out pass_fds")
        keywords, relayed = _keywords(call.stdin, call.stdout, call.stderr, call.env)
        keywords.update(stdin=None, input=call.input, timeout=call.timeout, shell=call.shell)
        try:
            done = self._client.call("run", call.args, call.cwd, keywords)
            returncode, limit = done.returncode, None
        except CommandTimedOutError as late:
            done, returncode, limit = late, 0, late.timeout
        outputs = {1: done.stdout, 2: done.stderr}
        for stream, fd in relayed.items():
            with open(fd, "wb", closefd=False) as file:
                file.write(outputs.pop(stream) or b"")
        return call.completed(returncode, limit, outputs.get(1), outputs.get(2))

    def popen(
        self,
        args: Args,
        *,
        bufsize: int = -1,
        stdin: Stream = None,
        stdout: Stream = None,
        stderr: Stream = None,
        text: bool = False,
        encoding: str | None = None,
        errors: str | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        shell: bool = False,
    ) -> RemoteProcess:
        """As `Sandbox.popen`. The pipes have no descriptors, and `pid` is the node's."""
        keywords, relayed = _keywords(stdin, stdout, stderr, env)
        started = self._client.call("popen", args, cwd, {**keywords, "shell": shell})
        # Copies, since a caller may close its files as soon as the command has started.
        copies = {stream: os.dup(fd) for stream, fd in relayed.items()}
        codec = StreamCodec(text, encoding, errors)
        return RemoteProcess(self._client, args, started, copies, bufsize, codec)


def _keywords(
    stdin: Stream, stdout: Stream, stderr: Stream, env: Mapping[str, str] | None
) -> tuple[dict[str, Any], dict[int, int]]:
    """Those for the node, and the descriptor here of each stream that is to be copied to one."""
    if stdin not in (None, PIPE, DEVNULL):
        raise UsageError("a file cannot be a remote command's stdin; use input, or stdin=PIPE")
    keywords: dict[str, Any] = {
        "stdin": stdin or DEVNULL,
        "env": None if env is None else dict(env),
    }
    relayed = {}
    for number, name, stream in ((1, "stdout", stdout), (2, "stderr", stderr)):
        if stream not in (PIPE, DEVNULL) and (number, stream) != (2, STDOUT):
            relayed[number] = descriptor_of(number if stream is None else stream)
        keywords[name] = PIPE if number in relayed else stream
    return keywords, relayed
