"""The mount table, as far as paths can reach it."""

from typing import NamedTuple

from chimera import paths
from chimera.linux import host

# File systems that show the kernel and not files.
NOT_FILES = frozenset(
    b"proc sysfs cgroup cgroup2 devpts devtmpfs mqueue autofs binfmt_misc bpf configfs debugfs "
    b"efivarfs fusectl hugetlbfs nsfs nfsd pstore rpc_pipefs securityfs selinuxfs tracefs".split()
)


class Mount(NamedTuple):
    """One line of mountinfo."""

    point: bytes
    kind: bytes
    device: bytes
    root: bytes
    """The directory of the file system that shows at `point`."""
    options: tuple[bytes, ...]


_last: tuple[bytes | None, dict[bytes, Mount]] = (None, {})


def current() -> dict[bytes, Mount]:
    global _last
    mountinfo, last = host.read(b"/proc/self/mountinfo"), _last
    if mountinfo != last[0]:
        last = _last = (mountinfo, parse(mountinfo))
    return dict(last[1])


def table(mountinfo: bytes) -> list[list[bytes]]:
    """Only a space, tab, newline or backslash is escaped, so `splitlines` would cut some paths."""
    return [line.split(b" ") for line in mountinfo.split(b"\n") if line]


def parse(mountinfo: bytes) -> dict[bytes, Mount]:
    """Mounts by mount point, without those that another mount covers."""
    rows = table(mountinfo)
    known = {row[0] for row in rows}
    children: dict[bytes, dict[bytes, list[bytes]]] = {}
    for row in rows:
        above = row[1] if row[1] in known and row[1] != row[0] else b""
        children.setdefault(above, {})[_unescape(row[4])] = row

    # Inside a chroot the table has no row for the root.
    visible = {paths.ROOT: Mount(paths.ROOT, b"unknown", b"", paths.ROOT, ())}
    pending = [b""]
    while pending:
        siblings = children.get(pending.pop(), {})
        for point, row in siblings.items():
            if point != paths.ROOT and paths.enclosing(paths.parent(point), siblings):
                continue
            kind = row[row.index(b"-") + 1]
            options = tuple(row[5].split(b","))
            visible[point] = Mount(point, kind, row[2], _unescape(row[3]), options)
            pending.append(row[0])
    return visible


def _unescape(field: bytes) -> bytes:
    first, *rest = field.split(b"\\")
    return first + b"".join(bytes([int(part[:3], 8)]) + part[3:] for part in rest)


def holding(path: bytes, mounts: dict[bytes, Mount]) -> Mount:
    return mounts[paths.enclosing(path, mounts) or paths.ROOT]


def aliases(path: bytes, mounts: dict[bytes, Mount]) -> list[bytes]:
    """The other paths at which bind mounts show `path`, or a part of it."""
    own = holding(path, mounts)
    inner = _below(own.root, paths.relative(path, own.point))
    found = []
    for other in mounts.values():
        if other.device != own.device or other is own:
            continue
        if paths.within(inner, other.root):
            alias = _below(other.point, paths.relative(inner, other.root))
            if holding(alias, mounts) is other:
                found.append(alias)
        elif paths.within(other.root, inner):
            found.append(other.point)
    return found


def _below(directory: bytes, rest: bytes) -> bytes:
    return paths.join(directory, rest) if rest else directory
