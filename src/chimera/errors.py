"""Chimera's errors. Each message names the thing, the cause and the way out, on one line."""

import errno
import os

from chimera import text


class ChimeraError(Exception):
    """Base of everything that Chimera raises."""


class UsageError(ChimeraError, ValueError):
    """The caller asked for something that makes no sense."""


class WorkspaceError(ChimeraError):
    """A workspace is missing, in use, damaged or too new."""


class SetupError(ChimeraError):
    """This host cannot give the sandbox that was asked for. The command did not start."""


class HandlerError(Exception):
    """Carries what a `SystemCalls` raised through the tear-down, which leaves it as it is."""

    def __init__(self, raised: BaseException) -> None:
        self.raised = raised


class StartError(ChimeraError, OSError):
    """The sandbox came up, but the program could not be executed."""

    def __str__(self) -> str:
        return str(self.strerror)


class ProgramNotFoundError(StartError, FileNotFoundError):
    """No program of that name exists in the sandbox."""


class ProgramNotRunnableError(StartError, PermissionError):
    """The program exists, but may not or cannot be executed."""


class ConflictError(ChimeraError):
    """`apply` or `undo` refused and left the host as it was.

    `paths` maps each path that stood in the way to the reason.
    """

    def __init__(self, message: str, paths: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.paths = paths or {}


_HINTS = {
    errno.ENOSPC: "free some space and try again",
    errno.EDQUOT: "free some of your quota and try again",
    errno.EMFILE: "raise `ulimit -n` and try again",
    errno.EXDEV: "an outer sandbox causes that if its Landlock rules lack the REFER right, so "
    "grant that there, or run Chimera outside it",
}


def _is_adrift(name: object) -> bool:
    """Whether this name, if any, leads from a working directory that has been deleted."""
    if isinstance(name, str | bytes) and os.path.isabs(name):
        return False
    try:
        os.getcwdb()
    except FileNotFoundError:
        return True
    return False


def explain(error: OSError, doing: str, hint: str = "") -> str:
    """One line for a failed system call: `cannot DOING: cause; way out`."""
    name = error.filename
    where = f" ({text.show(name)})" if isinstance(name, str | bytes) else ""
    hint = _HINTS.get(error.errno or 0, hint)
    if error.errno == errno.ENOENT and _is_adrift(name):
        hint = "the working directory no longer exists, so change to another"
    message = f"cannot {doing}: {error.strerror or error}"
    if where[2:-1] not in doing:
        message += where
    return f"{message}; {hint}" if hint else message
