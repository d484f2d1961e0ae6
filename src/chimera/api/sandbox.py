"""`Sandbox`."""

from __future__ import annotations

import subprocess
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from chimera.api import arguments
from chimera.api.arguments import Args, Path, Stream
from chimera.api.base import BaseSandbox
from chimera.api.handle import SandboxHandle, Stay
from chimera.api.pipes import PipeEnds, Pipes
from chimera.control.commands import CommandRequest, CommandResult
from chimera.linux.loop import Loop

if TYPE_CHECKING:
    from chimera.api.process import Process


class Sandbox(BaseSandbox):
    """A policy and a workspace to run commands in. The keywords mirror `chimera run`'s options.

    In a `with` block one sandbox stays up, and runs any number of commands at once. Outside one,
    each `run` starts a sandbox and ends it. Those runs share the workspace and take turns, unless
    `rm=True`: then each has a workspace of its own, and they can overlap.
    """

    def __enter__(self) -> Self:
        self._lifetime.enter()
        return self

    def __exit__(self, *_: object) -> None:
        self._lifetime.leave()

    def close(self) -> None:
        """End the sandbox that is up, as the end of a `with` block does."""
        self._lifetime.leave(for_good=True)

    def checkpoint(self) -> str:
        """Save the workspace as it is. A sandbox that is up restarts, which ends its processes."""
        self._lifetime.make_workspace()
        return self.workspace.checkpoint()

    def rollback(self, checkpoint: str) -> None:
        """Discard what was written since a checkpoint. A sandbox that is up restarts."""
        self.workspace.rollback(checkpoint)

    def run(
        self,
        args: Args,
        *,
        input: str | bytes | None = None,
        stdin: Stream = None,
        stdout: Stream = None,
        stderr: Stream = None,
        capture_output: bool = False,
        text: bool = False,
        encoding: str | None = None,
        errors: str | None = None,
        check: bool = False,
        timeout: float | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        shell: bool = False,
        pass_fds: Iterable[int] = (),
    ) -> subprocess.CompletedProcess[Any]:
        """Run a command as `subprocess.run` does, and return when it has exited."""
        codec = arguments.codec(text, encoding, errors)
        streams = (input, stdin, stdout, stderr, capture_output, codec)
        run = arguments.RunCall(args, *streams, check, timeout, cwd, env, shell, pass_fds)
        loop = Loop()
        with Pipes(loop) as pipes:
            return run.result(carry_out(self._lifetime, run.command(pipes), loop), pipes)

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
        pass_fds: Iterable[int] = (),
    ) -> Process:
        """Start a command as `subprocess.Popen` does, and return once its program runs."""
        from chimera.api.process import Process

        with PipeEnds() as ends:
            fds = ends.connect(stdin, stdout, stderr)
            command = arguments.command(args, fds, cwd, env, pass_fds, shell=shell)
            codec = arguments.codec(text, encoding, errors)
            return Process(args, self._lifetime, command, ends, bufsize, codec)


def carry_out(lifetime: SandboxHandle, command: CommandRequest, loop: Loop) -> CommandResult:
    stay = lifetime.run(command, loop)
    if not isinstance(stay, Stay):
        return stay
    try:
        from chimera.api.exec_client import ExecClient

        errand = ExecClient(stay, command, quiet=True)
        try:
            loop.watch(errand.fd, errand.hear)
            loop.run_until(lambda: errand.is_over)
        finally:
            errand.close()
        return errand.result()
    finally:
        lifetime.release(stay)
