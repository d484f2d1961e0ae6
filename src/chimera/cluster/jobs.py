"""What goes into `map`, and what comes out."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from chimera import text
from chimera.api import Args, Change, Path
from chimera.errors import ChimeraError


class LostError(ChimeraError):
    """A worker or its node is gone, with the sandbox that it had."""


def gave_up(what: str, raised: Exception) -> LostError:
    cause = text.escape(str(raised).strip().partition("\n")[0])
    return LostError(f"Ray gave up on {what}: {cause}")


@dataclass(frozen=True, slots=True)
class Job:
    """A command that needs more than its words. The fields are as for `Sandbox.run`."""

    args: Args
    _: KW_ONLY
    input: str | bytes | None = None
    cwd: Path | None = None
    env: Mapping[str, str] | None = None
    timeout: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """How one command of a `map` went."""

    index: int
    """The command's place among those that `map` was given."""
    args: Args
    returncode: int | None = None
    """None if the command did not run to an end."""
    timed_out: bool = False
    stdout: Any = field(default=b"", repr=False)
    stderr: Any = field(default=b"", repr=False)
    omitted: int = 0
    """How many bytes were cut from the middle of the two streams."""
    changes: list[Change] = field(default_factory=list, repr=False)
    """Against the node's host, so the base's changes are among them."""
    patch: bytes | None = field(default=None, repr=False)
    url: str | None = None
    """Where the workspace was pushed, if it was kept."""
    node: str | None = None
    """Ray's id of the node that ran it."""
    error: ChimeraError | None = None
    """Why the command could not be run, or its workspace not be read or kept."""

    @property
    def ok(self) -> bool:
        return self.returncode == 0 and not self.timed_out and self.error is None
