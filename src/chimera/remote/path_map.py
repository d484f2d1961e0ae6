"""`--map OLD=NEW`: what a workspace has at or below OLD goes to NEW, with its bases and rules."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

from chimera import paths, text
from chimera.errors import UsageError
from chimera.policy.values import expand_user
from chimera.policy.visibility.places import moved
from chimera.remote.entries import DIRECTORIES, HARD_LINK, PortableEntry
from chimera.workspace import state
from chimera.workspace.bases import implied_by
from chimera.workspace.manifest import Manifest
from chimera.workspace.state import ABSENT, DIRECTORY, State


class PathMap:
    """The pairs that `--map` gave."""

    def __init__(self, pairs: Iterable[tuple[bytes, bytes]] = ()) -> None:
        """OLD is another machine's path, so only NEW is resolved."""
        self._to: dict[bytes, bytes] = {}
        for old, new in pairs:
            if not new or b"\0" in old + new or not old.startswith(b"/"):
                raise UsageError(
                    "--map takes OLD=NEW, where OLD is an absolute path in the workspace and NEW "
                    "a path on this machine"
                )
            old = paths.normal(b"/" + old)
            new = os.path.realpath(expand_user(new))
            if self._to.setdefault(old, new) != new:
                raise UsageError(f"--map gives {text.show(old)} two places; drop one")

    def __bool__(self) -> bool:
        return bool(self._to)

    def and_resolved(self, path: bytes) -> PathMap:
        """These moves, and that of `path` to where its symlinks lead."""
        return PathMap([*self._to.items(), (path, path)])

    def leads_to(self, path: bytes) -> bool:
        return path in self._to.values()

    def of(self, path: bytes) -> bytes:
        old = paths.enclosing(path, self._to)
        return path if old is None else moved(path, old, self._to[old])

    def carry_out(
        self, described: Manifest, entries: dict[bytes, PortableEntry], records: dict[bytes, State]
    ) -> tuple[Manifest, dict[bytes, PortableEntry], dict[bytes, State]]:
        """The paths must have been checked. The directories above each NEW may still be missing."""
        if not self._to:
            return described, entries, records
        for old in self._to:
            self._detach(old, described, entries, records)
        self._drop_parents(entries, records)
        placed: dict[bytes, PortableEntry] = {}
        for path, entry in entries.items():
            new = self.of(path)
            if new in placed:
                raise UsageError(
                    f"--map would put two of the workspace's entries at {text.show(new)}; "
                    "choose another place, or move the other one too"
                )
            target = self.of(entry.target) if entry.kind == HARD_LINK else entry.target
            placed[new] = entry._replace(path=new, target=target)
        bases = {self.of(path): base for path, base in records.items() if path not in entries}
        bases |= {self.of(path): base for path, base in records.items() if path in entries}
        if paths.ROOT in placed and placed.pop(paths.ROOT).kind != DIRECTORY:
            raise UsageError("--map: a file or a replaced directory cannot be the root directory")
        for new in self._to.values():
            for above in paths.ancestors(new):
                if above in placed and placed[above].kind not in DIRECTORIES:
                    raise UsageError(
                        f"--map leads below {text.show(above)}, which is no directory in the "
                        "workspace; choose another place"
                    )
        bases.pop(paths.ROOT, None)
        return self._manifest(described), placed, bases

    def _detach(
        self,
        old: bytes,
        described: Manifest,
        entries: dict[bytes, PortableEntry],
        records: dict[bytes, State],
    ) -> None:
        """See that nothing about `old` is said only by the directories above it."""
        for above in paths.ancestors(old):
            if above in entries and entries[above].kind != DIRECTORY:
                raise UsageError(
                    f"the workspace deleted or replaced {text.show(above)}, so {text.show(old)} "
                    "cannot move without it; give that path to --map"
                )
        known = (described.project, described.cwd, described.home)
        if old not in entries and not any(paths.within(path, old) for path in known):
            raise UsageError(
                f"--map: the workspace has nothing at {text.show(old)}; "
                f"its project is {text.show(described.project)}"
            )
        if old in entries and (recorded := paths.enclosing(old, records)) not in (old, None):
            assert recorded
            records[old] = implied_by(records[recorded]) or state.UNPROVEN

    def _drop_parents(
        self, entries: dict[bytes, PortableEntry], records: dict[bytes, State]
    ) -> None:
        """The directories that only led to what has moved."""
        held = Counter(paths.parent(path) for path in entries if path not in self._to)
        parents = {above for old in self._to for above in paths.ancestors(old) if above in entries}
        for path in sorted(parents, reverse=True):
            entry, base = entries[path], records.get(path, state.NOTHING)
            same = (entry.mode, state.hash_xattrs(entry.user_xattrs)) == (base.mode, base.xattrs)
            if not held[path] and (same or base.kind == ABSENT):
                del entries[path]
                records.pop(path, None)
                held[paths.parent(path)] -= path not in self._to

    def _manifest(self, described: Manifest) -> Manifest:
        """What was hidden or read-only stays so at its old place too."""

        def both(old: tuple[bytes, ...]) -> tuple[bytes, ...]:
            return tuple(dict.fromkeys((*old, *map(self.of, old))))

        policy = described.policy
        patterns = [*policy.hide_patterns]
        for top, rest in policy.hide_patterns:
            patterns.append((self.of(top), rest))
            for old, new in self._to.items():
                if paths.within(old, top) and old != top:
                    patterns += [(new, inner) for inner in _below(rest, paths.relative(old, top))]
        policy = policy._replace(
            hide=both(policy.hide),
            ro=both(policy.ro),
            hide_patterns=tuple(dict.fromkeys(patterns)),
            only=tuple(map(self.of, policy.only)),
            tmpfs=tuple(map(self.of, policy.tmpfs)),
            allow_exec=tuple(map(self.of, policy.allow_exec)),
        )
        return described._replace(
            cwd=self.of(described.cwd),
            project=self.of(described.project),
            home=self.of(described.home),
            hidden=both(described.hidden),
            shown=both(described.shown),
            policy=policy,
        )


def _below(pattern: bytes, relative: bytes) -> list[bytes]:
    """What is left of a pattern for the paths below `relative`, however its start matches that."""
    parts = pattern.split(b"/")
    reached = {0}
    for name in relative.split(b"/"):
        for index, part in enumerate(parts):
            if part == b"**" and index in reached:
                reached.add(index + 1)
        reached = {
            index if parts[index] == b"**" else index + 1
            for index in reached
            if index < len(parts) and fnmatchcase(name, parts[index])
        }
    return [b"/".join(parts[index:]) or b"*" for index in sorted(reached)]
