"""The errors of a command that could not start, under any engine."""

import errno
import fcntl
import os
import stat
from collections.abc import Mapping, Sequence

from chimera import errors, text
from chimera.engines.protocol import StartFailure
from chimera.errors import SetupError

ASK_DOCTOR = "; `chimera doctor` says what this host lacks"
MAX_COMMANDS = 1024
"""That run in one sandbox at a time."""


class FatalSetupError(SetupError):
    """The engine can run here, and failed for another reason, so no weaker one is tried."""


def check_descriptors(fds: Mapping[int, int]) -> None:
    """Call before anything is opened, which could take the number of one that is closed."""
    for number, fd in fds.items():
        try:
            mode, flags = os.fstat(fd).st_mode, fcntl.fcntl(fd, fcntl.F_GETFL)
        except OSError:
            raise errors.UsageError(f"descriptor {number} is not open; leave it out") from None
        if stat.S_ISDIR(mode) or flags & os.O_PATH:
            raise SetupError(
                f"descriptor {number} is a directory or a bare path, which would lead out of the "
                "sandbox; redirect it from a file"
            )


class CwdError(SetupError, OSError):
    """The working directory cannot be entered. The subclasses are what `subprocess` raises."""

    def __str__(self) -> str:
        return str(self.strerror)


class CwdNotFoundError(CwdError, FileNotFoundError):
    """The sandbox lacks the working directory."""


class CwdNotADirectoryError(CwdError, NotADirectoryError):
    """The sandbox has a file in the working directory's place."""


class CwdPermissionError(CwdError, PermissionError):
    """The guest may not enter the working directory."""


_CWD_ERRORS: dict[int, type[CwdError]] = {
    errno.ENOENT: CwdNotFoundError,
    errno.ENOTDIR: CwdNotADirectoryError,
    errno.EACCES: CwdPermissionError,
}


def explain(
    failure: StartFailure, program: bytes, cwd: bytes, warnings: Sequence[str] = ()
) -> errors.ChimeraError:
    cause = os.strerror(failure.errno)
    if failure.step == "chdir":
        return _CWD_ERRORS.get(failure.errno, CwdError)(
            failure.errno,
            f"cannot start in {text.show(cwd)} inside the sandbox: {cause}; it may be "
            "private there, or deleted by this workspace, so start from another directory",
            os.fsdecode(cwd),
        )
    if failure.step == "fork" and failure.errno == errno.EAGAIN:
        return SetupError(
            "cannot start another command: the sandbox is at its limit on processes (--pids), or "
            f"runs {MAX_COMMANDS:,} commands already; wait until one has ended"
        )
    if failure.step != "execve":
        return SetupError(f"cannot set up the sandbox ({failure.step}): {cause}")
    name, shown = os.fsdecode(program), text.quote(program)
    aside = "".join(f" ({warning})" for warning in warnings)
    if failure.errno in (errno.ENOENT, errno.ENOTDIR):
        is_path = "/" in name
        cause = "no such program, or its interpreter is missing" if is_path else "command not found"
        return errors.ProgramNotFoundError(failure.errno, f"{shown}: {cause}{aside}", name)
    return errors.ProgramNotRunnableError(failure.errno, f"{shown}: {cause}{aside}", name)
