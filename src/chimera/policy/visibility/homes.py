"""Finds the directories that are closed to guests: every user's home, and mounted drives."""

import os
import pwd
from contextlib import suppress

from chimera import paths
from chimera.linux import host, mounts
from chimera.policy.visibility import tool_paths

ALL_HOMES = b"/home"
_FIRST_PERSON, _NOBODY = 1000, 65534
# Containers and services give an account such a home, and no program would run without it.
_SYSTEM = frozenset(
    b"/ /bin /dev /etc /lib /opt /proc /run /sbin /sys /tmp /usr /usr/bin /usr/lib /usr/local "
    b"/usr/sbin /usr/share /var /var/lib /var/tmp /dev/null /dev/shm".split()
)


def can_be_closed(home: bytes) -> bool:
    return home not in _SYSTEM and os.path.isdir(home)


def own_users() -> set[str]:
    return {str(os.geteuid()), os.environ.get("SUDO_UID", "")}


def own() -> set[bytes]:
    """$HOME may point elsewhere than the account's home, and sudo has a second user behind it."""
    homes = {host.home()}
    for uid in own_users():
        with suppress(KeyError, ValueError, OverflowError):
            homes.add(os.fsencode(pwd.getpwuid(int(uid)).pw_dir))
    return {paths.normal(home) for home in homes if home.startswith(b"/")}


def private(table: dict[bytes, mounts.Mount]) -> set[bytes]:
    """Real paths. Only a drive's may be missing, since one can be mounted at any time."""
    mine = own()
    # Where a directory service keeps the accounts, the others' homes lie beside the user's.
    beside = {paths.parent(home) for home in mine if _holds_homes(paths.parent(home))}
    others = {ALL_HOMES, b"/root", *beside, *_local_accounts()}
    # To look at a home may be to mount it.
    others = {p for p in others if paths.parent(p) != ALL_HOMES or os.path.islink(p)}
    others = _real_directories(others)
    found = {path for path in others if not paths.enclosing(paths.parent(path), others)}
    found |= _real_directories(mine)
    for home in list(found):
        found.update(alias for alias in mounts.aliases(home, table) if _is_same(alias, home))
    found.update(map(os.path.realpath, tool_paths.DRIVES))
    return {path for path in found - _SYSTEM if not paths.enclosing(path, (b"/dev", b"/proc"))}


def _real_directories(given: set[bytes]) -> set[bytes]:
    return set(map(os.path.realpath, filter(os.path.isdir, given))) - _SYSTEM


def _holds_homes(directory: bytes) -> bool:
    return paths.split(directory)[1].lower().rstrip(b"0123456789") in (b"home", b"homes", b"users")


def _local_accounts() -> list[bytes]:
    """From the file, since listing a directory service's accounts can take minutes."""
    try:
        passwd = host.read(os.path.realpath(b"/etc/passwd"))
    except OSError:
        return []
    rows = [line.split(b":") for line in passwd.split(b"\n")]
    return [
        paths.normal(row[5])
        for row in rows
        if len(row) == 7 and row[2].isdigit() and row[5].startswith(b"/")
        if int(row[2]) == 0 or _FIRST_PERSON <= int(row[2]) != _NOBODY
    ]


def _is_same(one: bytes, other: bytes) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False
