"""What the runtime does below each path, and what Landlock holds it to."""

import os
import stat

from chimera import paths, text
from chimera.engines import devices
from chimera.engines.inprocess import wire
from chimera.engines.path_checks import SYSTEM
from chimera.errors import SetupError
from chimera.isolation import namespaces
from chimera.isolation.spec import SandboxSpec
from chimera.linux import dirfd, mounts
from chimera.policy.options import Policy
from chimera.policy.visibility.hidden_paths import DIRECTORY, FILE, MISSING, Hidden
from chimera.policy.visibility.places import MEMORY, NOTHING, READ_ONLY, Places
from chimera.workspace.tree import Tree, is_whiteout

DEVICES = tuple(b"/dev/" + name for name in devices.NAMES)
_TERMINALS = (b"/dev/ptmx", b"/dev/pts")
# Past this many in one directory, the rest are opened by the supervisor, which is slower.
_MAX_SIBLINGS = 128
_NOT_THE_HOSTS = (
    wire.ZONE_MASKED,
    wire.ZONE_PRIVATE,
    wire.ZONE_CLOSED_FILE,
    wire.ZONE_CLOSED_DIRECTORY,
    wire.ZONE_ANCESTOR,
    wire.ZONE_MASKED_READ_ONLY,
    wire.ZONE_MASKED_BELOW,
    wire.ZONE_MASKED_BELOW_READ_ONLY,
)
MASKED = (wire.ZONE_MASKED, wire.ZONE_MASKED_READ_ONLY)
# The rules that give their own path one zone, and all below it another.
_SELF_AND_BELOW = {
    wire.ZONE_ANCESTOR: (wire.ZONE_READ_ONLY, wire.ZONE_ABSENT),
    wire.ZONE_MASKED_BELOW: (wire.ZONE_COW, wire.ZONE_MASKED),
    wire.ZONE_MASKED_BELOW_READ_ONLY: (wire.ZONE_READ_ONLY, wire.ZONE_MASKED_READ_ONLY),
}
_CLOSING = {
    wire.ZONE_COW: wire.ZONE_MASKED_BELOW,
    wire.ZONE_READ_ONLY: wire.ZONE_MASKED_BELOW_READ_ONLY,
}
# Private directories lie in the workspace's work directory, which has these names already.
_TAKEN = (b"/spare", b"/closed-file", b"/closed-folder")
_TUN = os.makedev(10, 200)


def check(spec: SandboxSpec) -> None:
    """Landlock only grants: it cannot take back a part of a directory that it has given."""
    policy = spec.policy
    if policy.rearranges:
        _check_places(policy)
    if namespaces.shares_network(spec):
        for path in (path for path in policy.device if os.stat(path).st_rdev == _TUN):
            raise SetupError(
                f"without namespaces, --device {text.show(path)} would lead to the host's "
                "network despite --net or the network rules; drop one"
            )
    for path in spec.hidden.kinds:
        if paths.within(path, b"/proc"):
            raise SetupError(f"--hide {text.show(path)}: only the kernel engine can hide in /proc")
    for path, kind in spec.hidden.kinds.items():
        if kind != MISSING and _ignores_case(path):
            raise SetupError(
                f"{text.show(path)} lies in a directory that ignores case, where only the kernel "
                "engine can hide it; move it, or --show it"
            )
    kept = [*policy.ro, *(p for p, kind in spec.hidden.kinds.items() if kind != MISSING)]
    for granted in policy.rw:
        for path in kept:
            if paths.within(path, granted):
                what = "read-only" if path in policy.ro else "hidden"
                is_default = path in spec.hidden.credentials
                or_show = f", or add --show {text.quote(path)}" if is_default else ""
                raise SetupError(
                    f"--rw {text.show(granted)} holds {text.show(path)}, which only the kernel "
                    f"engine can keep {what} there; grant a narrower directory{or_show}"
                )


def _ignores_case(path: bytes) -> bool:
    directory, name = paths.split(path)
    other = paths.join(directory, name.swapcase())
    return (
        other != path and os.path.lexists(other) and os.path.samestat(*map(os.lstat, (path, other)))
    )


def of(spec: SandboxSpec, tree: Tree) -> dict[bytes, int]:
    policy = spec.policy
    zones = {b"/proc": wire.ZONE_SYSTEM, b"/sys": wire.ZONE_SYSTEM, b"/dev": wire.ZONE_PRIVATE}
    # Through a second /proc the supervisor would open its own files, and a second /dev has disks.
    for point, mount in spec.mounts.items():
        if mount.kind in mounts.NOT_FILES and not paths.enclosing(point, SYSTEM):
            if mount.kind != b"autofs":
                zones[point] = (
                    wire.ZONE_CLOSED_DIRECTORY if os.path.isdir(point) else wire.ZONE_CLOSED_FILE
                )
    zones.update(dict.fromkeys(policy.ro, wire.ZONE_READ_ONLY))
    zones.update(dict.fromkeys(policy.cow, wire.ZONE_COW))
    zones.update(dict.fromkeys((*open_devices(policy), *_TERMINALS), wire.ZONE_SYSTEM))
    zones.update(dict.fromkeys(policy.socket, wire.ZONE_SYSTEM))
    for path in (*policy.rw, *(p for p in policy.socket if paths.enclosing(p, policy.rw))):
        zones[path] = wire.ZONE_DIRECT
    for path, kind in spec.hidden.kinds.items():
        if paths.enclosing(path, (*policy.rw, b"/dev")):
            continue
        held = tree.stat(path) if path in spec.hidden.asked else None
        if held and not is_whiteout(held):  # An earlier run has made it.
            kind = DIRECTORY if stat.S_ISDIR(held.st_mode) else FILE
        if kind == MISSING or path in spec.hidden.state:
            zones[path] = wire.ZONE_MASKED
        else:
            zones[path] = wire.ZONE_CLOSED_FILE if kind == FILE else wire.ZONE_CLOSED_DIRECTORY
    if policy.rearranges:
        zones = _narrowed(policy, zones)
    zones = _with_closed(zones, spec.hidden)
    for path in (path for each in spec.provided for path in each.covers):
        is_blanked = zones.get(path) == wire.ZONE_CLOSED_FILE and path not in spec.hidden.asked
        is_shown = zone_at(path, zones) in (wire.ZONE_COW, wire.ZONE_READ_ONLY, wire.ZONE_DIRECT)
        if is_shown or is_blanked:
            zones[path] = wire.ZONE_PRIVATE
    return zones


def _with_closed(zones: dict[bytes, int], hidden: Hidden) -> dict[bytes, int]:
    """Mask what the host has in closed directories, and keep the zones of the shown paths."""
    visibility = hidden.visibility
    result = {p: zone for p, zone in zones.items() if p in hidden.kinds or visibility.shows(p)}
    for path in (*visibility.closed, *visibility.shown):
        zone = zone_at(path, zones)
        if zone in _CLOSING and zones.get(path) != wire.ZONE_ANCESTOR:
            result[path] = _CLOSING[zone] if path in visibility.closed else zone
    for path, zone in result.items():
        if zone == wire.ZONE_MASKED and zone_at(paths.parent(path), zones) == wire.ZONE_READ_ONLY:
            result[path] = wire.ZONE_MASKED_READ_ONLY
    return result


def open_devices(policy: Policy) -> list[bytes]:
    nodes = [path for path in devices.granted(policy.device) if not os.path.islink(path)]
    return [path for path in (*DEVICES, *nodes) if os.path.exists(path)]


def zone_at(path: bytes, zones: dict[bytes, int]) -> int:
    rule = paths.enclosing(path, zones)
    if rule is not None and zones[rule] in _SELF_AND_BELOW:
        return _SELF_AND_BELOW[zones[rule]][rule != path]
    return wire.ZONE_COW if rule is None else zones[rule]


def is_copied(path: bytes, zones: dict[bytes, int]) -> bool:
    """Whether the tree may take the host's entry, be it only as the way to a deeper one."""
    zone = zone_at(path, zones)
    if zone == wire.ZONE_PRIVATE:
        inner = (rule for rule in zones if paths.within(rule, path))
        return any(zone_at(rule, zones) == wire.ZONE_COW for rule in inner)
    return zone in (wire.ZONE_COW, wire.ZONE_READ_ONLY)


def readable(spec: SandboxSpec, zones: dict[bytes, int]) -> list[bytes]:
    """The siblings of hidden paths and of their ancestors. Landlock grants no ancestor."""
    closed = {path for path, zone in zones.items() if zone in _NOT_THE_HOSTS}
    covered = {p for each in spec.provided for p in each.covers} - spec.hidden.kinds.keys()
    closed -= {path for path in covered if zones.get(path) == wire.ZONE_PRIVATE}
    parents = {above for path in closed for above in paths.ancestors(path)}
    wanted = {spec.cwd, *paths.ancestors(spec.cwd)}
    layered = [p for p, zone in zones.items() if zone in (wire.ZONE_COW, wire.ZONE_READ_ONLY)]
    # What is opened up again, inside something closed.
    granted = [path for path in layered if path not in parents and paths.enclosing(path, closed)]
    if paths.ROOT in closed:
        granted.append(b"/sys")
    for parent in parents:
        if zones.get(paths.enclosing(parent, zones) or b"") in _NOT_THE_HOSTS:
            continue
        try:
            with os.scandir(parent) as entries:
                inner = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        except OSError:
            inner = [path for path in wanted if path != parent and paths.parent(path) == parent]
        free = [path for path in inner if path not in parents and path not in closed]
        granted += sorted(free, key=lambda path: path not in wanted)[:_MAX_SIBLINGS]
    if pin := spec.pin:  # It holds nothing that is hidden, but --only may leave parts out.
        for path in filter(pin.covers, (*pin.roots, *layered)):
            if zone_at(paths.join(path, b"."), zones) in (wire.ZONE_COW, wire.ZONE_READ_ONLY):
                granted += filter(os.path.exists, [pin.real(path)])
    return [*granted, b"/proc"]


def populate(work: int, spec: SandboxSpec, zones: dict[bytes, int]) -> None:
    """The guest's /dev, its private directories and files, and placeholders for hidden paths."""
    policy = spec.policy
    for name, mode in ((b"dev", 0o755), (b"dev/shm", 0o1777), (b"dev/pts", 0), (b"spare", 0o1777)):
        os.mkdir(name, dir_fd=work)
        os.chmod(name, mode, dir_fd=work)
    os.mkdir(b"closed-folder", 0, dir_fd=work)
    os.mknod(b"closed-file", stat.S_IFSOCK, dir_fd=work)
    for path in DEVICES:  # only for listings: a lookup goes to the host's
        os.link(b"closed-file", path[1:], src_dir_fd=work, dst_dir_fd=work)
    for name, target in devices.LINKS.items():
        os.symlink(target, b"dev/" + name, dir_fd=work)
    granted = devices.granted(policy.device)
    inner = devices.directories_for(granted)
    for path in inner:
        os.mkdir(path[1:], dir_fd=work)
    for path in granted:
        if os.path.islink(path):
            os.symlink(os.path.realpath(path), path[1:], dir_fd=work)
        else:
            os.link(b"closed-file", path[1:], src_dir_fd=work, dst_dir_fd=work)
    for each in spec.provided:
        for path in (each.path, *(p for p in each.covers if zones.get(p) == wire.ZONE_PRIVATE)):
            spot = dirfd.through_proc(work, path[1:])
            os.makedirs(os.path.dirname(spot), exist_ok=True)
            with open(spot, "xb") as file:
                file.write(each.content)
                os.fchmod(file.fileno(), 0o444)
    for path in (*inner, b"/dev"):
        dirfd.chmod_at(work, path[1:], 0o555)
    if policy.tmpfs:
        _make_private_directories(work, policy)


def _check_places(policy: Policy) -> None:
    """The runtime can leave paths out, as --only asks, but has no way to move one."""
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


def _narrowed(policy: Policy, zones: dict[bytes, int]) -> dict[bytes, int]:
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
        for parent in paths.ancestors(path):
            if places.around(parent).kind == NOTHING:
                kept[parent] = wire.ZONE_ANCESTOR
    return kept


def _make_private_directories(work: int, policy: Policy) -> None:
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
