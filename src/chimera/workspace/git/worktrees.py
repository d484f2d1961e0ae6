"""Reads where a work tree on the host has its git settings, as git would. It runs nothing."""

import os

from chimera import paths
from chimera.linux import host
from chimera.workspace import host_snapshot
from chimera.workspace.git import gitconfig

MAX_FILE_SIZE = 1 << 20


def read(path: bytes) -> bytes:
    """Nothing if it is missing, too large or no regular file."""
    try:
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_FILE_SIZE:
            return host.read(os.path.realpath(path))
    except OSError:
        pass
    return b""


def settings(path: bytes) -> list[gitconfig.Setting]:
    return gitconfig.parse_or_empty(read(path))


def git_directories(work_tree: bytes) -> tuple[bytes, bytes]:
    """Its own git directory, and the one that it shares with the repository's other work trees."""
    own = host_snapshot.git_directory(work_tree)
    common = read(paths.join(own, b"commondir")).strip()
    if not common or b"\0" in common:
        return own, own
    return own, os.path.realpath(os.path.join(own, common))


def object_format(directory: bytes) -> str:
    """The hash by which the repository around `directory` names its objects."""
    for top in (directory, *paths.ancestors(directory)):
        if os.path.lexists(paths.join(top, b".git")):
            found = dict(settings(paths.join(git_directories(top)[1], b"config")))
            return "sha256" if found.get("extensions.objectformat") == b"sha256" else "sha1"
    return "sha1"
