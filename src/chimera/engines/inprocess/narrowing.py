"""--only and --tmpfs as zones. The runtime can leave paths out, but has no way to move one."""

from __future__ import annotations

import os

from chimera import paths, text
from chimera.engines.inprocess import wire
from chimera.errors import SetupError
from chimera.linux import dirfd
from chimera.policy.options import Policy
from chimera.policy.visibility.places import MEMORY, NOTHING, READ_ONLY, SYSTEM, Places

# Private directories lie in the workspace's work directory, which has these names already.
_TAKEN = (b"/spare", b"/closed-file", b"/closed-folder")


def check(policy: Policy) -> None:
    moving = ["--rootfs"] if policy.rootfs else []
    moving += [f"--{name} {text.show(old)}:{text.show(new)}" for name, old, new in policy.mapped]
    if moving:
        raise SetupError(
            f"only the kernel engine can show a path at another place, as {moving[0]} asks"
        )
    places = Places(policy)
    for path, place in places.all.items():
        if place.kind == MEMORY and (not os.path.isdir(path) or paths.enclosing(path, _TAKEN)):
            raise SetupError(
                f"{place.option}: only the kernel engine can put that where the host has no "
                "directory; create one first"
            )
        outer = paths.enclosing(path, policy.rw)
        if outer and place.kind in (MEMORY, READ_ONLY):
            raise SetupError(
                f"--rw {text.show(outer)} holds {place.option}, which only the kernel engine can "
                "keep there; grant a narrower directory"
            )


def narrowed(policy: Policy, zones: dict[bytes, int]) -> dict[bytes, int]:
    """The zones of the whole host, cut down to the places."""
    places = Places(policy)
    kept = {
        path: zone
        for path, zone in zones.items()
        if places.to_host(path) is not None or paths.enclosing(path, SYSTEM)
    }
    for path, place in places.all.items():
        if place.kind == MEMORY:
            kept[path] = wire.ZONE_PRIVATE
        elif place.kind == READ_ONLY:
            kept.setdefault(path, wire.ZONE_READ_ONLY)
        for way in paths.ancestors(path):
            if places.around(way).kind == NOTHING:
                kept[way] = wire.ZONE_WAY
    return kept


def furnish(work: int, policy: Policy) -> None:
    """Each private directory, and for its listings the names of the places inside it."""
    places = Places(policy)
    for path, place in places.all.items():
        if place.kind == MEMORY or places.around(paths.parent(path)).kind == MEMORY:
            spot = dirfd.through_proc(work, path[1:])
            os.makedirs(os.path.dirname(spot), exist_ok=True)
            if os.path.isdir(path):
                os.makedirs(spot, exist_ok=True)
                os.chmod(spot, 0o1777)
            else:
                os.mknod(spot)
