"""Which real paths are hidden: those that the policy names, and well-known credentials."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from chimera import paths
from chimera.linux import dirfd, host, mounts
from chimera.policy.agents import directories
from chimera.policy.options import Policy
from chimera.policy.visibility import credential_paths, homes, host_files, ssh, tool_paths
from chimera.policy.visibility.closed import Visibility

DIRECTORY, FILE, MISSING = "folder", "file", "missing"
_MAX_LOOKED_AT = 200
_IN_SHARED = (
    (tool_paths.CONFIG, credential_paths.IN_CONFIG),
    (tool_paths.DATA, credential_paths.IN_DATA),
    (tool_paths.CACHE, credential_paths.IN_CACHE),
    (tool_paths.STATE, credential_paths.IN_STATE),
)

_NOTHING_CLOSED = Visibility()


class Hidden(NamedTuple):
    """What a sandbox must keep from its guests."""

    kinds: dict[bytes, str]
    """Each path that an engine must hide, free of symlinks, and what is to stand in its place.

    With MISSING the guest finds nothing there, whatever the host has. None lies within another.
    """
    protected: tuple[bytes, ...]
    """What `apply` leaves alone: those, symlinks to them, and credentials in closed directories."""
    credentials: tuple[bytes, ...]
    """The existing paths that are hidden by default, which `--show` would reveal."""
    state: tuple[bytes, ...]
    """Chimera's state directory, by every path that leads to it."""
    asked: frozenset[bytes] = frozenset()
    """The paths that --hide names or matches."""
    visibility: Visibility = _NOTHING_CLOSED

    def shows(self, path: bytes) -> bool:
        return self.visibility.shows(path) and not paths.enclosing(path, self.kinds)


class _PathResolver:
    """Resolves paths, most of which don't exist, with one look at each directory on the way."""

    def __init__(self) -> None:
        self.links: list[bytes] = []
        self._known = {paths.ROOT: (paths.ROOT, DIRECTORY)}

    def find(self, path: bytes) -> tuple[bytes, str]:
        found = self._known.get(path)
        if found is None:
            above, _, name = path.rpartition(b"/")
            directory, kind = self._known.get(above) or self.find(above or paths.ROOT)
            real = path if directory == above != paths.ROOT else paths.join(directory, name)
            found = self._known[path] = self._look(real) if kind == DIRECTORY else (real, MISSING)
        return found

    def _look(self, path: bytes) -> tuple[bytes, str]:
        if not os.access(path, os.F_OK, follow_symlinks=False):
            return path, MISSING
        try:
            mode = os.lstat(path).st_mode
            if stat.S_ISLNK(mode):
                path = os.path.realpath(path)
                mode = os.stat(path).st_mode
        except OSError:
            return path, MISSING
        return path, DIRECTORY if stat.S_ISDIR(mode) else FILE

    def hide(self, path: bytes) -> tuple[bytes, str]:
        real, kind = self.find(path)
        if real != path:
            directory, name = paths.split(path)
            link = paths.join(self.find(directory)[0], name)
            if link != real:
                self.links.append(link)
        return real, kind


def _credentials(
    policy: Policy, resolver: _PathResolver, visibility: Visibility, needed: Iterable[bytes]
) -> dict[bytes, str]:
    """All but those that --show names exactly. To show a directory above one is not to name it."""
    own = homes.own()
    suspects = [*_well_known(own, resolver, visibility), *_others_logins(policy, own)]
    suspects += [
        entry.path
        for directory in visibility.installations
        for entry in dirfd.entries(directory)[:_MAX_LOOKED_AT]
        if credential_paths.is_login_name(entry.name) and entry.is_file(follow_symlinks=False)
        if not os.access(entry.path, os.X_OK)
    ]
    pending = [(path, False) for path in suspects]
    pending += [(path, True) for path in _transcripts(policy, own, visibility)]
    named = set(policy.show)
    revealed = named.intersection(resolver.find(path)[0] for path, _ in pending) if named else ()
    with_needed = named.union(resolver.find(path)[0] for path in needed)
    kinds: dict[bytes, str] = {}
    while pending:
        path, is_transcript = pending.pop()
        real, kind = resolver.hide(path)
        spared = with_needed if is_transcript else named
        if real in kinds or real in spared or (revealed and paths.enclosing(real, revealed)):
            continue
        if kind == DIRECTORY and any(paths.within(each, real) for each in spared):
            pending += [(entry.path, is_transcript) for entry in dirfd.entries(real)]
        elif kind != MISSING and (is_transcript or credential_paths.is_history(path)):
            # Its program must be able to begin a new one. Below --rw only a cover can hide it.
            kinds[real] = kind if paths.enclosing(real, policy.sources("rw")) else MISSING
        else:
            kinds[real] = kind
            if kind == DIRECTORY:
                pending += [(link, False) for link in _links_out(real)]
    return kinds


def find(
    policy: Policy,
    state: bytes,
    table: dict[bytes, mounts.Mount],
    visibility: Visibility = _NOTHING_CLOSED,
    needed: Iterable[bytes] = (),
) -> Hidden:
    """`needed` has the conversations that the policy's agent is to find among its others."""
    resolver = _PathResolver()
    kinds = _credentials(policy, resolver, visibility, needed)
    credentials = tuple(sorted(path for path, kind in kinds.items() if kind != MISSING))
    asked = dict(map(resolver.hide, _asked_for(policy, state)))
    kinds.update(asked)
    kinds[state] = DIRECTORY

    devices = [mount.device for mount in table.values()]
    bound = {point for point, mount in table.items() if devices.count(mount.device) > 1}
    for path in list(kinds) if bound else ():
        if paths.enclosing(path, table) in bound:
            kinds.update(map(resolver.find, mounts.aliases(path, table)))

    holding = {path for path, kind in kinds.items() if kind != FILE}
    within = {above for above in paths.above(kinds) if paths.enclosing(above, holding)}
    outermost = {
        path: kind
        for path, kind in kinds.items()
        if not within or path == paths.ROOT or paths.parent(path) not in within
    }
    states = (state, *mounts.aliases(state, table))
    # In a closed directory a path is absent already, but an earlier run may have made it anew.
    covered = {
        path: kind if visibility.shows(path) else MISSING
        for path, kind in outermost.items()
        if path in asked or visibility.shows(path)
    }
    protected = (*outermost, *resolver.links)
    return Hidden(covered, protected, credentials, states, frozenset(asked), visibility)


def _asked_for(policy: Policy, state: bytes) -> list[bytes]:
    """A path could be meant as the host's or as the guest's, so both are hidden."""
    plain, wanted = list(policy.hide), list(policy.hide_patterns)
    if (plain or wanted) and (policy.rootfs or policy.mapped):
        from chimera.policy.visibility.places import Places

        places = Places(policy)
        plain += filter(None, [places.to_host(places.follow(path)) for path in plain])
        for top, pattern in policy.hide_patterns:
            if (source := places.to_host(places.follow(top))) not in (None, top):
                wanted.append((source or top, pattern))
    if wanted:
        from chimera.policy.visibility import patterns

        plain += patterns.expand(wanted, {state, b"/proc", b"/sys", b"/dev", *plain})
    return plain


def _well_known(
    own_homes: set[bytes], resolver: _PathResolver, visibility: Visibility
) -> Iterator[bytes]:
    def named_in(directory: bytes, names: tuple[bytes, ...]) -> list[bytes]:
        """In a closed directory, what is missing now stays absent, and most of these are."""
        real, kind = resolver.find(directory)
        if visibility.shows_whole(directory if kind == MISSING else real):
            return [paths.join(directory, name) for name in names]
        return host_files.present(directory, names)

    environ = host.variables()
    for home in own_homes:
        yield from named_in(home, credential_paths.IN_HOME)
        for (_, usual), names in _IN_SHARED:
            yield from named_in(paths.join(home, usual), names)
        yield from ssh.private_files(home)
    moved = [(name, rest) for name, rest in credential_paths.MOVED_BY if name in environ]
    for (variable, _), names in _IN_SHARED:
        moved += [(variable, b"/" + name) for name in names] if variable in environ else []
    for variable, rest in moved:
        for value in environ[variable].split(b":"):
            if value.startswith(b"/") and not value.startswith(b"/dev/"):
                yield paths.normal(b"/" + value + rest)
    if os.geteuid() == 0:
        yield from (key.path for key in dirfd.entries(b"/etc/ssh") if key.name.endswith(b"_key"))


def _transcripts(policy: Policy, own_homes: set[bytes], visibility: Visibility) -> list[bytes]:
    return [
        paths.join(paths.normal(directory), name)
        for agent, names in credential_paths.AGENT_HISTORIES.items()
        for directory in agent_directories(agent, policy.env, own_homes)
        if os.path.lexists(directory) or visibility.shows(paths.normal(directory))
        for name in names
    ]


def agent_directories(
    agent: str, env: tuple[bytes, ...], own_homes: Collection[bytes]
) -> list[bytes]:
    """Its usual ones, and all that the host's variables or a policy's `env` have moved it to."""
    found = directories.candidates(agent, os.environb, own_homes)
    for name, _, value in (entry.partition(b"=") for entry in env):
        found += directories.candidates(agent, {name: value}, ())
    return found


def _others_logins(policy: Policy, own_homes: set[bytes]) -> Iterator[bytes]:
    if "claude" not in policy.agent:
        for directory in directories.console_candidates(os.environb, own_homes):
            yield paths.normal(directory + b"/credentials")
    for agent, names in directories.LOGINS.items():
        if agent in policy.agent:
            continue
        for directory in map(paths.normal, agent_directories(agent, policy.env, own_homes)):
            yield from [paths.join(directory, name) for name in names]
            if agent != "claude":
                continue
            # Signing in with a Console account puts a key among the settings, and their copies.
            for settings in (directory + b".json", directory + b"/.claude.json"):
                if b'"primaryApiKey"' in host_files.read_start(settings):
                    yield from (settings, settings + b".backup", paths.join(directory, b"backups"))


def _links_out(directory: bytes, *, deeper: bool = True) -> list[bytes]:
    """Dotfile managers keep the real file elsewhere, and profiles get moved to another disk.

    Two levels are looked at. A link to a directory counts only on the first: deeper ones lead to
    such places as Downloads.
    """
    found = []
    for entry in dirfd.entries(directory)[:_MAX_LOOKED_AT]:
        if deeper and entry.is_dir(follow_symlinks=False):
            found += _links_out(entry.path, deeper=False)
        elif entry.is_symlink():
            target = os.path.realpath(entry.path)
            is_secret = os.path.isfile(target) or (deeper and os.path.isdir(target))
            needed = paths.within(host.home(), target) or paths.within(target, b"/usr")
            if is_secret and not needed and str(os.stat(target).st_uid) in homes.own_users():
                found.append(entry.path)
    return found


def is_missing_at(path: bytes, mark: bytes) -> bool:
    """Whether the host lacks the last name on the path that holds `mark`."""
    start, _, rest = path.rpartition(mark)
    return not os.path.lexists(start + mark + rest.partition(b"/")[0])


def by_work_tree(hidden: Hidden) -> dict[bytes, set[bytes]]:
    """The work trees that the guest has, each with the names of what is hidden in it."""
    existing = {path for path, kind in hidden.kinds.items() if kind != MISSING}
    existing.update(path for path in hidden.credentials if path in hidden.kinds)
    existing.difference_update(hidden.state)
    shown = (top for top in paths.above(existing) if hidden.shows(paths.join(top, b".git")))
    tops = {directory for directory in shown if os.access(paths.join(directory, b".git"), os.F_OK)}
    found: dict[bytes, set[bytes]] = {}
    for path in existing if tops else ():
        top = paths.enclosing(paths.parent(path), tops)
        if top and not paths.within(path, paths.join(top, b".git")):
            found.setdefault(top, set()).add(paths.relative(path, top))
    return found
