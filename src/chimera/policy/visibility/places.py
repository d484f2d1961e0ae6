"""Which host path a guest has where, under --rootfs, --only, --tmpfs and SRC:DEST.

A *place* is a path of the guest's at which something else begins, as at a mount point. Workspaces
and all other options go by the host's paths, so this is the one translation between the two.
"""

import os
from typing import NamedTuple

from chimera import paths, text
from chimera.errors import UsageError
from chimera.policy.options import ACCESS, Policy

# What a place has.
SHOWN = "shown"  # its source, as the guest would have that without any of these options
READ_ONLY = "read-only"  # the same, but read-only
THROUGH = "through"  # its source on the host itself
MEMORY = "memory"
NOTHING = "nothing"  # only the directories above deeper places

SYSTEM = (b"/proc", b"/sys", b"/dev")
_MAPPED = {"ro": READ_ONLY, "rw": THROUGH, "cow": SHOWN}
_MAX_LINKS = 40


class Place(NamedTuple):
    """What a guest has at and below one path."""

    kind: str
    source: bytes | None
    option: str
    """What asked for it, for messages."""


class Places:
    """All the places that a policy makes."""

    def __init__(self, policy: Policy) -> None:
        if policy.rootfs and policy.only:
            raise UsageError(
                "--rootfs and --only (as in the profile cell) each say what the root holds; "
                "give one of them"
            )
        root = Place(SHOWN, policy.rootfs or paths.ROOT, "--rootfs")
        self.all = {paths.ROOT: Place(NOTHING, None, "--only") if policy.only else root}
        """By the guest's path, which is free of symlinks. Each comes after those above it."""
        if policy.rootfs or policy.only:
            for path in filter(os.path.isdir, SYSTEM):
                self.all[path] = Place(SHOWN, path, f"the sandbox's {text.show(path)}")
        # Of two for one path, the later wins.
        wanted = {path: Place(MEMORY, None, f"--tmpfs {text.show(path)}") for path in policy.tmpfs}
        for path in filter(os.path.lexists, policy.only):
            if not (path in policy.imported and paths.enclosing(path, policy.tmpfs)):
                wanted[path] = Place(READ_ONLY, path, f"--only {text.show(path)}")
        for name in (*ACCESS, "socket"):
            for path in getattr(policy, name):
                in_root = name != "socket" and policy.rootfs and paths.within(path, policy.rootfs)
                if not in_root and not (name == "ro" and path in policy.imported):
                    wanted[path] = Place(SHOWN, path, f"--{name} {text.show(path)}")
        for name, source, dest in policy.mapped:
            option = f"--{name} {text.show(source)}:{text.show(dest)}"
            wanted[dest] = Place(_MAPPED[name], source, option)
        for path in sorted(wanted):
            self._add(path, wanted[path])
        self.all = dict(sorted(self.all.items()))

    def _add(self, path: bytes, place: Place) -> None:
        if place.kind == SHOWN and self.around(path).kind == SHOWN:
            if self.to_host(path) == place.source:
                return  # The guest has it there anyway.
        is_link = place.source == path and os.path.islink(path)
        path = path if is_link else self.follow(path)
        if path == paths.ROOT and not (place.source == path and self.all[path].kind == NOTHING):
            raise UsageError(
                f"{place.option} would cover the whole root directory; --rootfs DIR gives another "
                "one, and --ro DIR or --rw DIR beside it says what becomes of writes"
            )
        if paths.enclosing(path, SYSTEM):
            raise UsageError(
                f"{place.option}: the sandbox has its own /dev, /proc and /sys, so nothing can "
                "be put there; for a device use --device"
            )
        other = self.all.get(path)
        if other and path != paths.ROOT and other.source != place.source:
            raise UsageError(
                f"{other.option} and {place.option} both lead to {text.show(path)}; drop one"
            )
        self.all[path] = place

    def follow(self, path: bytes) -> bytes:
        """`realpath` as the guest would have it, had it changed nothing."""
        done, rest, links = paths.ROOT, paths.parts(path)[::-1], 0
        while rest:
            name = rest.pop()
            if name in (b"", b".", b".."):
                done = paths.parent(done) if name == b".." else done
                continue
            here = paths.join(done, name)
            source = self.to_host(here)
            if source is None or not os.path.islink(source):
                done = here
                continue
            links += 1
            if links > _MAX_LINKS:
                raise UsageError(f"{text.show(path)} leads through a loop of symlinks; mend that")
            target = os.readlink(source)
            done = paths.ROOT if target.startswith(b"/") else done
            rest += target.split(b"/")[::-1]
        return done

    def start_of(self, path: bytes) -> bytes:
        return paths.enclosing(path, self.all) or paths.ROOT

    def around(self, path: bytes) -> Place:
        return self.all[self.start_of(path)]

    def to_host(self, path: bytes) -> bytes | None:
        """The host path that the guest has at `path`, if any."""
        return self.seen_from(self.start_of(path), path)

    def seen_from(self, start: bytes, path: bytes) -> bytes | None:
        """The host path that the place at `start` has for `path`, even if another covers that."""
        source = self.all[start].source
        return None if source is None else moved(path, start, source)

    def to_guest(self, path: bytes) -> list[bytes]:
        """Every path at which the guest has the host's `path`, from the closest source first."""
        found = [
            (-len(place.source), name)
            for start, place in self.all.items()
            if place.source is not None and paths.within(path, place.source)
            if self.start_of(name := moved(path, place.source, start)) == start
        ]
        return [name for _, name in sorted(found)]

    def names_of(self, tops: list[bytes]) -> list[bytes]:
        """The guest's paths at which these parts of the host begin."""
        found = [name for top in tops for name in self.to_guest(top)]
        found += [
            path
            for path, place in self.all.items()
            if place.source and paths.enclosing(place.source, tops)
            if not os.path.islink(place.source)
        ]
        return list(dict.fromkeys(found))

    def working_directory(self, cwd: bytes) -> bytes | None:
        """Where a guest starts whose caller is in `cwd`. None if the guest lacks that directory."""
        names = self.to_guest(cwd)
        if names and cwd not in names:
            return names[0]
        return cwd if names or cwd in self.all else None


def moved(path: bytes, old: bytes, new: bytes) -> bytes:
    """What `path`, which lies within `old`, is called if that is called `new`."""
    rest = paths.relative(path, old)
    return paths.join(new, rest) if rest else new
