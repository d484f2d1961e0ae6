"""Runs git, free of the caller's `GIT_DIR` and the like, and with no hook."""

import os
import subprocess
from collections.abc import Mapping
from typing import IO

from chimera import text
from chimera.errors import WorkspaceError

_KEPT_VARIABLES = (b"GIT_CONFIG_GLOBAL", b"GIT_CONFIG_SYSTEM", b"GIT_CONFIG_NOSYSTEM")
_SETTINGS = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "gc.auto=0", "maintenance.auto=0")
NO_USER_SETTINGS = {b"GIT_CONFIG_GLOBAL": b"/dev/null", b"GIT_CONFIG_NOSYSTEM": b"1"}
_MAX_ERROR_LINES = 3


class GitError(WorkspaceError):
    """Git failed, or a repository holds what cannot be carried over."""


class UnfetchableError(GitError):
    """The guest's commits cannot be had, so no new branch can take them either."""


class GitRunner:
    """Runs git commands in one repository."""

    def __init__(
        self, directory: bytes, work_tree: bytes | None = None, env: Mapping[bytes, bytes] = {}
    ) -> None:
        self._cwd = work_tree or directory
        self.env = {
            name: value
            for name, value in os.environb.items()
            if not name.startswith(b"GIT_") or name in _KEPT_VARIABLES
        }
        self.env |= {
            b"GIT_DIR": directory,
            b"GIT_OPTIONAL_LOCKS": b"0",
            b"GIT_NO_REPLACE_OBJECTS": b"1",
            b"GIT_TERMINAL_PROMPT": b"0",
            b"LC_ALL": b"C",
            **env,
        }
        if work_tree:
            self.env[b"GIT_WORK_TREE"] = work_tree

    def start(
        self,
        *arguments: str | bytes,
        stdin: int | IO[bytes] = subprocess.PIPE,
        stdout: int | IO[bytes] = subprocess.PIPE,
        stderr: int = subprocess.PIPE,
    ) -> subprocess.Popen[bytes]:
        settings = [word for setting in _SETTINGS for word in ("-c", setting)]
        try:
            return subprocess.Popen(
                ["git", *settings, *arguments],
                cwd=self._cwd,
                env=self.env,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
            )
        except OSError as error:
            raise GitError(f"git cannot be run: {error.strerror}") from None

    def run(
        self,
        *arguments: str | bytes,
        stdin: bytes | int = b"",
        stdout: int = subprocess.PIPE,
        accept: tuple[int, ...] = (0,),
    ) -> bytes:
        """`stdin` is the input, or a descriptor."""
        given, source = (None, stdin) if isinstance(stdin, int) else (stdin, subprocess.PIPE)
        with self.start(*arguments, stdin=source, stdout=stdout) as process:
            output, stderr = process.communicate(given)
        if process.returncode not in accept:
            message = "; ".join(text.decode(stderr).strip().splitlines()[:_MAX_ERROR_LINES])
            raise GitError(f"git {os.fsdecode(arguments[0])} failed: {text.escape(message)}")
        return output or b""


def on_host(
    directory: bytes, work_tree: bytes | None = None, env: Mapping[bytes, bytes] = {}
) -> GitRunner:
    """For a repository of the user's. A partial clone is kept from fetching."""
    return GitRunner(directory, work_tree, {b"GIT_ALLOW_PROTOCOL": b"none", **env})


def with_settings(settings: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """The variables by which git takes these."""
    env = {b"GIT_CONFIG_COUNT": b"%d" % len(settings)}
    for number, (key, value) in enumerate(settings.items()):
        env |= {b"GIT_CONFIG_KEY_%d" % number: key, b"GIT_CONFIG_VALUE_%d" % number: value}
    return env


def lfs_in(directory: bytes) -> dict[bytes, bytes]:
    """Git LFS stores each file that its filter reads. These variables have it do so elsewhere."""
    return with_settings({b"lfs.storage": directory + b"/lfs"})
