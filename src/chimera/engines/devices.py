"""What a guest's /dev holds, on every engine."""

from chimera import paths

NAMES = (b"null", b"zero", b"full", b"random", b"urandom", b"tty")
LINKS = {
    b"fd": b"/proc/self/fd",
    b"stdin": b"/proc/self/fd/0",
    b"stdout": b"/proc/self/fd/1",
    b"stderr": b"/proc/self/fd/2",
    b"ptmx": b"pts/ptmx",
}


def is_own(path: bytes) -> bool:
    """Whether the guest's /dev has something of this name, other than what holds nothing."""
    names = {*NAMES, *LINKS, b"pts", b"console"} - {b"null"}
    return path == b"/dev" or (path.startswith(b"/dev/") and path[5:] in names)


def granted(devices: tuple[bytes, ...]) -> list[bytes]:
    """Those of --device that the guest's /dev lacks otherwise: nodes, and symlinks to them."""
    return [path for path in devices if path != b"/dev/null" and not is_own(path)]


def directories_for(devices: list[bytes]) -> list[bytes]:
    """The directories that /dev needs to hold these, outermost first."""
    needed = {directory for path in devices for directory in paths.ancestors(path)}
    return sorted(needed - {paths.ROOT, b"/dev"})
