"""Finds what the patterns of --hide match on the host."""

import fnmatch
import os
import re

from chimera import paths, text
from chimera.errors import UsageError
from chimera.linux import host
from chimera.policy.values import has_wildcard
from chimera.policy.visibility import project

MAX_LOOKED_AT, MAX_MATCHES = 2_000_000, 2_000
_ANY_DEPTH = b"**"


def anchor(top: bytes, pattern: bytes) -> tuple[tuple[bytes, bytes], list[bytes]]:
    """A pattern as it is stored, and the plain path that it may be as well.

    One that starts with `**` covers the whole project, wherever in it the run starts.
    """
    top = os.path.realpath(top)
    literal = paths.normal(paths.join(top, pattern))
    if pattern.partition(b"/")[0] == _ANY_DEPTH:
        top = project.find(top, host.home())
    is_plausible = b"*" not in pattern or os.path.lexists(literal)
    return (top, pattern.removeprefix(b"./")), [literal] if is_plausible else []


def expand(patterns: list[tuple[bytes, bytes]], skipped: set[bytes]) -> list[bytes]:
    """The paths that match. One walk serves a directory's patterns, and keeps out of `skipped`."""
    search = _Search(skipped)
    by_top: dict[bytes, list[tuple[bytes, ...]]] = {}
    for top, pattern in patterns:
        parts = pattern.split(b"/")
        # `secrets/**` means what is in that directory, and hiding those entries covers the rest.
        parts[-1] = b"*" if parts[-1] == _ANY_DEPTH else parts[-1]
        by_top.setdefault(top, []).append(tuple(parts))
    for top, wanted in by_top.items():
        search.walk(top, frozenset(wanted))
    return search.found


class _Search:
    """One walk for all patterns.

    A *rest* is the parts of a pattern that are still to be matched below some directory.
    """

    def __init__(self, skipped: set[bytes]) -> None:
        self.found: list[bytes] = []
        self._skipped = skipped
        self._looked_at = 0
        self._tests: dict[bytes, re.Pattern[bytes]] = {}

    def walk(self, top: bytes, wanted: frozenset[tuple[bytes, ...]]) -> None:
        pending = [(top, wanted)]
        while pending:
            directory, rests = pending.pop()
            deep = frozenset(rest for rest in rests if rest[0] == _ANY_DEPTH)
            tests = [(self._test(rest[0]), rest[1:]) for rest in set(map(_past_any_depth, rests))]
            entries = self._entries(directory)
            for entry in entries:
                after = {rest for test, rest in tests if test.match(entry.name)}
                if () in after:
                    self.found.append(entry.path)
                    continue
                # `**` follows no symlink, so the walk ends.
                if is_directory := entry.is_dir(follow_symlinks=False):
                    after |= deep
                if after and entry.path not in self._skipped:
                    if is_directory or os.path.isdir(entry.path):  # That denies a path too long.
                        pending.append((entry.path, frozenset(after)))
            self._looked_at += len(entries) + 1
            self._check_bounds(top)

    def _test(self, part: bytes) -> re.Pattern[bytes]:
        """A name also matches itself, since brackets are common in names."""
        if part not in self._tests:
            regex = re.escape(part) + rb"\Z"
            if has_wildcard(part):
                regex += b"|" + fnmatch.translate(part.decode("latin-1")).encode("latin-1")
            self._tests[part] = re.compile(regex)
        return self._tests[part]

    def _entries(self, directory: bytes) -> list[os.DirEntry[bytes]]:
        try:
            with os.scandir(directory) as entries:
                return list(entries)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except PermissionError:
            # A guest could still guess names there, or open up a directory of the user's own.
            if os.access(directory, os.X_OK) or _is_own(directory):
                self.found.append(directory)
            return []
        except OSError as error:
            raise UsageError(
                f"the patterns of --hide cannot search {text.show(directory[:200])}: "
                f"{error.strerror}; start them with a narrower directory"
            ) from None

    def _check_bounds(self, top: bytes) -> None:
        if len(self.found) > MAX_MATCHES:
            raise UsageError(
                f"the patterns of --hide match over {MAX_MATCHES:,} paths below "
                f"{text.show(top)}; hide the directories that hold them instead"
            )
        if self._looked_at > MAX_LOOKED_AT:
            raise UsageError(
                f"the patterns of --hide would search over {MAX_LOOKED_AT:,} names below "
                f"{text.show(top)}; start them with a narrower directory"
            )


def _past_any_depth(rest: tuple[bytes, ...]) -> tuple[bytes, ...]:
    while rest[0] == _ANY_DEPTH:
        rest = rest[1:]
    return rest


def _is_own(directory: bytes) -> bool:
    try:
        return os.lstat(directory).st_uid == os.geteuid()
    except OSError:
        return False
