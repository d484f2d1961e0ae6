"""Checks a policy's paths against the host, and pins each to the real path that it means."""

from __future__ import annotations

import os
import stat

from chimera import paths, text
from chimera.errors import UsageError
from chimera.hiding.resolve import MISSING

TYPE_CHECKING = False
if TYPE_CHECKING:
    from chimera.hiding.resolve import Hidden
    from chimera.policy.model import Policy

_GRANTS = ("ro", "rw", "socket")


def pin(given: Policy) -> Policy:
    """A policy as the user gave it, ready to be stored."""
    pinned = {
        name: tuple(map(os.path.realpath, getattr(given, name))) for name in (*_GRANTS, "show")
    }
    for name in _GRANTS:
        for path in pinned[name]:
            _check(name, path)
    both = set(pinned["ro"]) & set(pinned["rw"])
    if both:
        raise UsageError(f"{text.show(both.pop())} is given to both --ro and --rw; drop one")
    # A link is kept beside its target, so that both stay hidden if it is pointed elsewhere.
    links = [
        os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        for path in given.hide
        if os.path.islink(path)
    ]
    hide = tuple(dict.fromkeys([*map(os.path.realpath, given.hide), *links]))
    return given._replace(hide=hide, **pinned)


def _check(name: str, path: bytes) -> None:
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        raise UsageError(
            f"--{name} {text.show(path)}: {error.strerror}; give a path that exists"
        ) from None
    if name == "socket" and not stat.S_ISSOCK(mode):
        raise UsageError(f"--socket {text.show(path)} is not a socket; for files use --ro or --rw")
    if name != "socket" and not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        raise UsageError(
            f"--{name} {text.show(path)} is neither a file nor a folder; for a socket use --socket"
        )


def still_valid(stored: Policy) -> tuple[Policy, list[str]]:
    """A stored policy without the grants whose paths have gone or now lead elsewhere."""
    kept: dict[str, tuple[bytes, ...]] = {}
    notes = []
    for name in (*_GRANTS, "show"):
        kept[name] = ()
        for path in getattr(stored, name):
            real = os.path.realpath(path)
            if (real == path or name == "ro") and (name == "show" or os.path.exists(path)):
                kept[name] += (real,)
            else:
                notes.append(f"--{name} {text.show(path)} has gone or moved, and is left out")
    return stored._replace(**kept), notes


def check_visible(policy: Policy, hidden: Hidden, cwd: bytes) -> None:
    wanted = [(f"--{name}", path) for name in _GRANTS for path in getattr(policy, name)]
    for what, path in (("the working directory", cwd), *wanted):
        cover = paths.enclosing(path, hidden.kinds)
        if cover is None or hidden.kinds[cover] == MISSING:
            continue
        if cover in hidden.state:
            way_out = "no guest may see Chimera's state folder"
        elif cover in hidden.credentials:
            way_out = f"add --show {text.quote(cover)}"
        else:
            way_out = "drop that --hide"
        raise UsageError(
            f"{what} {text.show(path)} is hidden, as part of {text.show(cover)}; {way_out}"
        )
