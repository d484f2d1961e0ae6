"""What a guest's /dev holds, on every engine."""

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
