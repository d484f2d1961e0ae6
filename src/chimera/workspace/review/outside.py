"""Which changes outside the project need a yes.

No list of the files that some tool loads could be complete. So this lists what is harmless.
"""

import os
from collections.abc import Iterable

from chimera import paths
from chimera.workspace import groups
from chimera.workspace.changes import ADDED, REMOVED, Delta
from chimera.workspace.state import DIRECTORY, FILE

DELETION = "a deletion outside the project"
DELETION_IN_HOME = "a deletion, and the project holds all of home"
MAY_RUN = "outside the project, and could be run or loaded later"
INSTALLED = "part of a program that is on PATH"
GENERAL = frozenset((MAY_RUN, INSTALLED))
"""One `pip install` gives thousands of these, so they are shown by directory."""

_SYSTEM = frozenset(
    b"/bin /boot /etc /lib /lib32 /lib64 /nix /opt /sbin /snap /srv /usr /var".split()
)
_DOCUMENTS = frozenset(
    b".txt .md .rst .csv .tsv .json .jsonl .log .out .dat .pdf .png .jpg .jpeg .gif .webp .mp3 "
    b".mp4 .wav .diff .patch".split()
)
_BUILD_FILES = frozenset(
    b"CMakeLists.txt requirements.txt package.json package-lock.json composer.json deno.json "
    b"BUILD WORKSPACE PKGBUILD SConstruct configure".split()
)
_NEVER_LOADED = (b".log", b"/CACHEDIR.TAG", b"/.gitignore")


class OutsideRisks:
    """Judges the changes for which `Risks` has no reason of its own."""

    def __init__(self, places: groups.ProjectPlaces, on_path: Iterable[bytes]) -> None:
        self._places = places
        above = {paths.parent(path) for path in on_path if path.endswith((b"/bin", b"/shims"))}
        self._installations = {top for top in above if not paths.within(places.home, top)}

    def judge(self, delta: Delta) -> str | None:
        places, path = self._places, delta.path
        is_own = places.is_own(path)
        if is_own and not places.holds_home:
            return None
        if delta.kind == REMOVED:
            return DELETION_IN_HOME if is_own else DELETION
        if delta.new.kind == DIRECTORY or self._is_inert(delta):
            return None
        if paths.enclosing(path, self._installations):
            return INSTALLED
        if is_own:
            return None
        return MAY_RUN if self._is_for_tools(path) or not _is_document(delta) else None

    def _is_inert(self, delta: Delta) -> bool:
        if not _is_plain_file(delta):
            return False
        is_empty = delta.kind == ADDED and not delta.new.size
        return is_empty or delta.path.endswith(_NEVER_LOADED) or self._places.is_history(delta.path)

    def _is_for_tools(self, path: bytes) -> bool:
        places = self._places
        if places.bulky_root(path):
            return True
        if paths.within(path, places.home) and places.home != paths.ROOT:
            return paths.relative(path, places.home).startswith(b".")
        return places.group(path) != groups.SCRATCH and bool(paths.enclosing(path, _SYSTEM))


def _is_plain_file(delta: Delta) -> bool:
    return delta.new.kind == FILE and not delta.new.mode & 0o111


def _is_document(delta: Delta) -> bool:
    if groups.repository(delta.path):
        return True  # Its hooks and settings are judged by themselves.
    name = paths.split(delta.path)[1]
    if not _is_plain_file(delta) or name in _BUILD_FILES or name.startswith(b"."):
        return False
    suffix = os.path.splitext(name)[1].lower()
    return suffix in _DOCUMENTS if suffix else not _is_build_script(name)


def _is_build_script(name: bytes) -> bool:
    """Makefile, Dockerfile, justfile and their like."""
    return (name.endswith(b"file") and name != b"file") or name.endswith(b"rc")
