"""What the user is asked about a denial, and what they can answer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    Ask: TypeAlias = Callable[["Denial", Callable[[str], None]], None]
    """Puts the question without waiting. The callback gets one of ANSWERS, later, in the loop."""

ONCE, NO, ALWAYS, KILL = ANSWERS = ("once", "no", "always", "kill")


class Denial(NamedTuple):
    """Something that a guest tried and the policy refuses."""

    kind: str
    """`call` for a system call, `host` for a connection, `request` for one over HTTP."""
    subject: str
    """The call's name, `HOST:PORT`, or the method and the URL."""
    program: str = ""
    """The name that the guest's process goes by, which it can choose."""
