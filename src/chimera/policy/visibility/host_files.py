"""Cheap looks at the host's files, most of which do not exist. None of them raises."""

import functools
import os

from chimera import paths


def present(directory: bytes, names: tuple[bytes, ...]) -> list[bytes]:
    """The paths of the names whose first part exists. One listing beats a look at each."""
    by_first_part = _by_first_part(names)
    try:
        found = by_first_part.keys() & os.listdir(directory)
    except FileNotFoundError:
        return []
    except OSError:  # It may still be searched.
        found = set(by_first_part)
    ordered = sorted(each for first in found for each in by_first_part[first])
    return [paths.join(directory, name) for _, name in ordered]


@functools.cache
def _by_first_part(names: tuple[bytes, ...]) -> dict[bytes, list[tuple[int, bytes]]]:
    found: dict[bytes, list[tuple[int, bytes]]] = {}
    for position, name in enumerate(names):
        found.setdefault(name.partition(b"/")[0], []).append((position, name))
    return found


@functools.cache
def words(listing: bytes) -> tuple[bytes, ...]:
    """The names in one of the tables."""
    return tuple(listing.split())


def read_start(path: bytes) -> bytes:
    """The start of a regular file, or nothing."""
    if not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(1 << 18)
    except OSError:
        return b""


def matches(pattern: bytes) -> list[bytes]:
    """`glob`, whose import is spared for the one form that nearly everyone writes."""
    directory, name = os.path.split(pattern)
    head, star, tail = name.partition(b"*")
    if any(char in directory + head + tail for char in b"*?["):
        import glob

        return glob.glob(pattern)
    if not star:
        return [pattern]
    try:
        names = os.listdir(directory)
    except OSError:
        return []
    return [os.path.join(directory, n) for n in names if n.startswith(head) and n.endswith(tail)]
