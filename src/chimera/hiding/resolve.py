"""From the policy and the list of well-known credentials to real paths."""

from __future__ import annotations

import os
import stat

from chimera import paths
from chimera.hiding import ssh
from chimera.linux import host, mounts
from chimera.policy import agentfolders, secrets
from chimera.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterator

    from chimera.policy.model import Policy

FOLDER, FILE, MISSING = "folder", "file", "missing"
_MOST_LOOKED_AT = 200


class Hidden(Record):
    kinds: dict[bytes, str]
    """Each hidden path, free of symlinks, and what is there now. None lies within another."""
    links: tuple[bytes, ...]
    """Symlinks to hidden paths. A guest may see them, but `apply` leaves them alone."""
    credentials: tuple[bytes, ...]
    """The existing paths that are hidden by default, which `--show` would reveal."""
    state: tuple[bytes, ...]
    """Chimera's state folder, by every path that leads to it."""
    asked: frozenset[bytes] = frozenset()
    """The paths that --hide names or matches."""

    @property
    def protected(self) -> tuple[bytes, ...]:
        return (*self.kinds, *self.links)


class _Finder:
    """Resolves paths, most of which don't exist, with one look at each folder on the way."""

    def __init__(self) -> None:
        self.links: list[bytes] = []
        self._known = {paths.ROOT: (paths.ROOT, FOLDER)}

    def find(self, path: bytes) -> tuple[bytes, str]:
        found = self._known.get(path)
        if found is None:
            above, _, name = path.rpartition(b"/")
            folder, kind = self._known.get(above) or self.find(above or paths.ROOT)
            real = path if folder == above != paths.ROOT else paths.join(folder, name)
            found = self._known[path] = self._look(real) if kind == FOLDER else (real, MISSING)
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
        return path, FOLDER if stat.S_ISDIR(mode) else FILE

    def hide(self, path: bytes) -> tuple[bytes, str]:
        real, kind = self.find(path)
        if real != path:
            folder, name = paths.split(path)
            link = paths.join(self.find(folder)[0], name)
            if link != real:
                self.links.append(link)
        return real, kind


def resolve(policy: Policy, state: bytes, table: dict[bytes, mounts.Mount]) -> Hidden:
    finder = _Finder()
    shown = {finder.find(path)[0] for path in policy.show}
    kinds: dict[bytes, str] = {}
    homes = _homes()
    pending = [*_well_known(homes), *_others_logins(policy, homes)]
    while pending:
        real, kind = finder.hide(pending.pop())
        if real in kinds or (shown and paths.enclosing(real, shown)):
            continue
        if kind == FOLDER and any(paths.within(path, real) for path in shown):
            pending += [entry.path for entry in _entries(real)]
            continue
        kinds[real] = kind
        if kind == FOLDER:
            pending += _links_out(real)
    credentials = tuple(sorted(path for path, kind in kinds.items() if kind != MISSING))
    asked = dict(map(finder.hide, _asked_for(policy, state)))
    kinds.update(asked)
    kinds[state] = FOLDER

    devices = [mount.device for mount in table.values()]
    bound = {point for point, mount in table.items() if devices.count(mount.device) > 1}
    for path in list(kinds) if bound else ():
        if paths.enclosing(path, table) in bound:
            kinds.update(map(finder.find, mounts.aliases(path, table)))

    folders = {path for path, kind in kinds.items() if kind != FILE}
    within = {above for above in paths.above(kinds) if paths.enclosing(above, folders)}
    outermost = {
        path: kind
        for path, kind in kinds.items()
        if not within or path == paths.ROOT or paths.parent(path) not in within
    }
    states = (state, *mounts.aliases(state, table))
    return Hidden(outermost, tuple(finder.links), credentials, states, frozenset(asked))


def _asked_for(policy: Policy, state: bytes) -> list[bytes]:
    """A path could be meant as the host's or as the guest's, so both are hidden."""
    plain, wanted = list(policy.hide), list(policy.hide_patterns)
    if (plain or wanted) and (policy.rootfs or policy.mapped):
        from chimera.hiding.places import Places

        places = Places(policy)
        plain += filter(None, [places.to_host(places.follow(path)) for path in plain])
        for top, pattern in policy.hide_patterns:
            if (source := places.to_host(places.follow(top))) not in (None, top):
                wanted.append((source or top, pattern))
    if wanted:
        from chimera.hiding import patterns

        plain += patterns.expand(wanted, {state, b"/proc", b"/sys", b"/dev", *plain})
    return plain


def _well_known(homes: set[bytes]) -> Iterator[bytes]:
    environ = host.variables()
    for home in homes:
        prefix = home.rstrip(b"/") + b"/"
        yield from [prefix + name for name in secrets.IN_HOME]
        yield from [prefix + b".config/" + name for name in secrets.IN_CONFIG]
        yield from [prefix + b".local/share/" + name for name in secrets.IN_DATA]
        yield from ssh.private_files(home)
        for name, marks in secrets.MARKED_IN_HOME:
            if _holds(prefix + name, marks):
                yield prefix + name
    moved = (
        *secrets.MOVED_BY,
        *((b"XDG_CONFIG_HOME", b"/" + name) for name in secrets.IN_CONFIG),
        *((b"XDG_DATA_HOME", b"/" + name) for name in secrets.IN_DATA),
    )
    for variable, rest in moved:
        for value in environ[variable].split(b":") if variable in environ else ():
            if value.startswith(b"/") and not value.startswith(b"/dev/"):
                yield paths.normal(b"/" + value + rest)
    if os.geteuid() == 0:
        yield from [entry.path for entry in _entries(b"/etc/ssh") if entry.name.endswith(b"_key")]


def agent_folders(agent: str, env: tuple[bytes, ...], homes: Collection[bytes]) -> list[bytes]:
    """Its usual ones, and all that the host's variables or a policy's `env` have moved it to."""
    found = agentfolders.folders(agent, os.environb, homes)
    for name, _, value in (entry.partition(b"=") for entry in env):
        found += agentfolders.folders(agent, {name: value}, ())
    return found


def _others_logins(policy: Policy, homes: set[bytes]) -> Iterator[bytes]:
    if "claude" not in policy.agent:
        for folder in agentfolders.console_folders(os.environb, homes):
            yield paths.normal(folder + b"/credentials")
    for agent, names in agentfolders.LOGINS.items():
        for folder in () if agent in policy.agent else agent_folders(agent, policy.env, homes):
            folder = paths.normal(folder)
            yield from [paths.join(folder, name) for name in names]
            # Signing in with a Console account puts a key among the settings, and their copies.
            for settings in (folder + b".json", folder + b"/.claude.json") * (agent == "claude"):
                if _holds(settings, (b'"primaryApiKey"',)):
                    yield from (settings, settings + b".backup", paths.join(folder, b"backups"))


def _users() -> set[str]:
    return {str(os.geteuid()), os.environ.get("SUDO_UID", "")}


def _homes() -> set[bytes]:
    """$HOME may point elsewhere than the account's home, and sudo has a second user behind it."""
    import pwd

    homes = {host.home()}
    for uid in _users():
        try:
            homes.add(os.fsencode(pwd.getpwuid(int(uid)).pw_dir))
        except (KeyError, ValueError, OverflowError):
            pass
    return {paths.normal(home) for home in homes if home.startswith(b"/")}


def _entries(folder: bytes) -> list[os.DirEntry[bytes]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def _links_out(folder: bytes, *, deeper: bool = True) -> list[bytes]:
    """Dotfile managers keep the real file elsewhere, and profiles get moved to another disk.

    Two levels are looked at. A link to a folder counts only on the first: deeper ones lead to
    such places as Downloads.
    """
    found = []
    for entry in _entries(folder)[:_MOST_LOOKED_AT]:
        if deeper and entry.is_dir(follow_symlinks=False):
            found += _links_out(entry.path, deeper=False)
        elif entry.is_symlink():
            target = os.path.realpath(entry.path)
            is_secret = os.path.isfile(target) or (deeper and os.path.isdir(target))
            needed = paths.within(host.home(), target) or paths.within(target, b"/usr")
            if is_secret and not needed and str(os.stat(target).st_uid) in _users():
                found.append(entry.path)
    return found


def _holds(path: bytes, marks: tuple[bytes, ...]) -> bool:
    content = ssh.read_settings(path)
    return any(mark in content for mark in marks)


def is_missing_at(path: bytes, mark: bytes) -> bool:
    """Whether the host lacks the last name on the path that holds `mark`."""
    start, _, rest = path.rpartition(mark)
    return not os.path.lexists(start + mark + rest.partition(b"/")[0])
