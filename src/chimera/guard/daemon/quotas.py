"""Whose limits a uid counts against, and each user's share of the daemon's time."""

import functools
import pwd
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from chimera.errors import UsageError
from chimera.guard import layout

ROOT, NAMELESS = 0, -1
"""The second is shared by all uids that have neither an account nor an owner."""
SUBORDINATE_UIDS = "/etc/subuid"

_REMEMBERED_FOR = 60
# A user may take this share of the daemon's time, after so many seconds in one go.
_SHARE, _BURST = 0.5, 30.0


def account_of(uid: int) -> int:
    """A user can act under each of thousands of subordinate uids."""
    return uid and _account_of(uid, int(time.monotonic() / _REMEMBERED_FOR))


@functools.lru_cache(4096)
def _account_of(uid: int, period: int) -> int:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_uid
    for owner, uids in _ranges(period):
        if uid in uids:
            with suppress(KeyError, ValueError, OverflowError):
                entry = pwd.getpwuid(int(owner)) if owner.isdigit() else pwd.getpwnam(owner)
                return entry.pw_uid or NAMELESS  # Root's containers do not get root's rights.
    return NAMELESS


@functools.lru_cache(1)
def _ranges(_period: int) -> list[tuple[str, range]]:
    found = []
    with suppress(OSError), open(SUBORDINATE_UIDS, errors="surrogateescape") as lines:
        for line in lines:
            with suppress(ValueError):
                owner, first, count = line.split(":")
                found.append((owner, range(int(first), int(first) + int(count))))
    return found


def check_quota(account: int, accounts: list[int]) -> None:
    """For one more sandbox. `accounts` has one entry for each that there is."""
    shared = layout.MAX_SANDBOXES - layout.MAX_SANDBOXES_EACH  # The rest is kept for root.
    is_full = account != ROOT and len(accounts) - accounts.count(ROOT) >= shared
    if is_full or accounts.count(account) >= layout.MAX_SANDBOXES_EACH:
        raise UsageError(
            f"it guards at most {layout.MAX_SANDBOXES_EACH} sandboxes for a user, and "
            f"{shared} for all but root together; stop some"
        )


class TimeBudget:
    """Limits each user's share of the daemon's time. Root has no limit."""

    def __init__(self) -> None:
        self._paid_off: dict[int, float] = {}

    def spend(self, account: int, began: float, now: float) -> None:
        if account != ROOT:
            owed = (now - began) / _SHARE
            self._paid_off[account] = max(self._paid_off.get(account, 0), began) + owed

    @contextmanager
    def charging(self, account: int) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.spend(account, began, time.monotonic())

    def wait(self, account: int, now: float) -> float:
        """The seconds until that user is served again."""
        return max(self._paid_off.get(account, 0) - _BURST - now, 0)
