"""What no engine can grant or hide."""

from __future__ import annotations

from chimera import paths, text
from chimera.errors import SetupError
from chimera.hiding.resolve import MISSING

TYPE_CHECKING = False
if TYPE_CHECKING:
    from chimera.plan import Situation
    from chimera.policy.model import Policy

SYSTEM = (b"/proc", b"/sys", b"/dev")


def check_not_system(policy: Policy) -> None:
    for flag, granted in (("--ro", policy.ro), ("--rw", policy.rw), ("--socket", policy.socket)):
        for path in granted:
            if paths.enclosing(path, SYSTEM):
                raise SetupError(
                    f"{flag} {text.show(path)}: the sandbox has its own /dev, /proc and /sys, "
                    "so nothing there can be granted"
                )


def loosely_hidden(situation: Situation) -> list[str]:
    """Below --rw the guest sees the host itself, and a wall needs something to stand on."""
    policy, kinds = situation.policy, situation.hidden.kinds
    return [
        f"--hide {text.show(path)} does not exist and lies below --rw, so what is put there "
        "during this run is not hidden; create it first"
        for path in policy.hide
        if kinds.get(path) == MISSING and paths.enclosing(path, policy.rw)
    ]
