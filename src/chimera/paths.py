"""Arithmetic on absolute, normalised paths. Paths are bytes; nothing here looks at a disk."""

import os
from collections.abc import Container, Iterable, Iterator

ROOT = b"/"


def join(directory: bytes, name: bytes) -> bytes:
    return directory + name if directory == ROOT else directory + b"/" + name


def split(path: bytes) -> tuple[bytes, bytes]:
    directory, _, name = path.rpartition(b"/")
    return directory or ROOT, name


def parent(path: bytes) -> bytes:
    return path.rpartition(b"/")[0] or ROOT


def parts(path: bytes) -> list[bytes]:
    return [] if path == ROOT else path[1:].split(b"/")


def within(path: bytes, directory: bytes) -> bool:
    """Whether `path` is `directory` or lies below it."""
    return path == directory or directory == ROOT or path.startswith(directory + b"/")


def relative(path: bytes, directory: bytes) -> bytes:
    """The rest of `path` after `directory`, which it lies within; empty if they are equal."""
    return path[len(directory) :].lstrip(b"/")


def ancestors(path: bytes) -> Iterator[bytes]:
    """The directories above `path`, nearest first."""
    while path != ROOT:
        path = parent(path)
        yield path


def above(some: Iterable[bytes]) -> set[bytes]:
    """The directories that any of these paths lies below."""
    found = set()
    for path in some:
        while path != ROOT and (path := path.rpartition(b"/")[0] or ROOT) not in found:
            found.add(path)
    return found


def enclosing(path: bytes, directories: Container[bytes]) -> bytes | None:
    """The deepest of `directories` that `path` lies within."""
    while path not in directories:
        if path == ROOT:
            return None
        path = path.rpartition(b"/")[0] or ROOT
    return path


def normal(path: bytes) -> bytes:
    """os.path.normpath, but for its keeping of two slashes at the start, which mean one here."""
    path = os.path.normpath(path)
    return path[1:] if path.startswith(b"//") else path


def is_normal(path: bytes) -> bool:
    """Whether `path` is absolute and has no empty, `.` or `..` part."""
    closed = path + b"/"
    flawed = b"//" in closed or b"/./" in closed or b"/../" in closed or b"\0" in path
    return path == ROOT or (path.startswith(b"/") and not flawed)
