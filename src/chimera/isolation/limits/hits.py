"""The limits that have been hit, in the events log and in words."""

from chimera import text
from chimera.events import EventLog
from chimera.isolation.limits import DEFAULT_PIDS
from chimera.policy.options import Policy

KILLED, REFUSED, SLOWED, ENDED = "killed", "refused", "slowed", "ended"

_SUBJECTS = {
    "mem": "memory",
    "cpu": "processor",
    "pids": "process",
    "disk": "disk",
    "io_rbps": "disk reading",
    "io_wbps": "disk writing",
}
_EFFECTS = {
    KILLED: "a process was killed",
    REFUSED: "no more could start",
    SLOWED: "the sandbox was slowed",
    ENDED: "the sandbox was ended",
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _amount(name: str, value: float) -> str:
    if name in ("cpu", "pids"):
        return f"{value:g}" if name == "cpu" else f"{value:.0f}"
    return text.size(value).replace(".0", "") + ("/s" if name.startswith("io_") else "")


class LimitHits:
    """Logs each hit of a limit, and keeps one line for the user of each kind."""

    def __init__(self, policy: Policy, events: EventLog) -> None:
        self._policy, self._events = policy, events
        self._times: dict[tuple[str, str], int] = {}
        self._lines: dict[tuple[str, str], str] = {}

    def add(self, name: str, peak: float, effect: str, times: int = 1) -> None:
        """Being slowed is what a rate is for, so that is reported only once."""
        key = (name, effect)
        if effect in (SLOWED, ENDED) and key in self._times:
            return
        total = self._times[key] = self._times.get(key, 0) + times
        value = getattr(self._policy, name) or DEFAULT_PIDS
        self._events.write(
            "limit", limit=name, flag=flag(name), value=value, peak=peak, effect=effect
        )
        self._lines[key] = (
            f"the {_SUBJECTS[name]} limit of {_amount(name, value)} was reached "
            f"(peak {_amount(name, peak)}), so {_EFFECTS[effect]}"
            + (f" ({total:,} times)" if total > 1 else "")
            + f"; raise it with {flag(name)}"
        )

    def lines(self) -> list[str]:
        return list(self._lines.values())
