"""Decides what goes in a pin: from the host, or from an earlier pin and what has changed since."""

import hashlib
import marshal
import os
import stat
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from chimera import errors, paths, text
from chimera.errors import SetupError
from chimera.linux import host, mounts
from chimera.policy.visibility import project as projects
from chimera.policy.visibility.patterns import expand
from chimera.workspace import pins
from chimera.workspace.host_snapshot import git_directory
from chimera.workspace.pins import Pin, pin_store
from chimera.workspace.pins.pin_store import Identity, PinEntry, PinStore
from chimera.workspace.progress import SILENT, Progress
from chimera.workspace.store import TREE, WorkspaceDir
from chimera.workspace.tree import Tree, is_whiteout

MAX_ENTRIES, MAX_SIZE = 500_000, 8 << 30
"""Without git's objects, and without the directories that follow the host."""
MAX_LIVE = 64
"""Under the kernel engine each is a mount. Further ignored directories are copied."""
_MAX_COPIED_IGNORED = (200, 8 << 20)
_USUALLY_IGNORED = (b"node_modules", b".venv", b"__pycache__", b".tox")
_ATTEMPTS = 4
_LOCK_TIMEOUT = 2.0
_TICK, _COARSE_TICK = 20 * 10**6, 2 * 10**9


class PinScope(NamedTuple):
    """What of the host a workspace's pin is to have."""

    roots: tuple[bytes, ...]
    hidden: frozenset[bytes]
    direct: frozenset[bytes]
    """Written straight through to the host."""


def scope_of(workspace: WorkspaceDir) -> PinScope:
    """By the policy of its last run. Raises SetupError for a project that cannot be pinned."""
    described = workspace.manifest
    project, home, shows = described.project, described.home, described.visibility.shows_whole
    hidden, direct = frozenset(described.hidden), frozenset(described.policy.sources("rw"))
    if paths.within(home, project) or project in (b"/tmp", b"/var/tmp"):
        why = "it is no project, but holds your home directory or other programs' files"
    elif paths.enclosing(project, direct):
        why = "--rw writes it straight through to the host"
    elif paths.enclosing(project, hidden) or not (shows(project) and os.path.isdir(project)):
        why = "the host has no such directory to show"
    elif mounts.holding(project, mounts.current()).kind in mounts.NOT_FILES:
        why = "it holds no ordinary files"
    else:
        roots, common = [project], projects.common_directory(project)
        if common and not paths.within(common, project) and not paths.within(project, common):
            if not paths.enclosing(common, hidden | direct) and shows(common):
                roots.append(common)
        return PinScope(tuple(roots), hidden, direct)
    raise SetupError(f"{text.show(project)} cannot be pinned, since {why}")


class _PinContents:
    """The entries of a pin that is about to be written."""

    def __init__(self, wanted: PinScope) -> None:
        self.wanted = wanted
        self.entries: dict[bytes, PinEntry] = {}
        self.live: list[bytes] = []
        self.omitted: list[bytes] = []
        self.in_git: list[bytes] = []
        """The host's files that say what is checked out, and where references point."""
        self._ignored: set[bytes] = set()
        self._counted = self._size = 0
        self._special = {*wanted.hidden, *wanted.direct, *mounts.current()} - {*wanted.roots}

    def add_host(self, top: bytes) -> None:
        pending: list[tuple[bytes, bytes | None]] = []
        git = top if top in self.wanted.roots[1:] else None
        if self._take(top, os.lstat(top), git):
            pending.append((top, git))
        while pending:
            directory, git = pending.pop()
            try:
                with os.scandir(directory) as listing:
                    found = list(listing)
            except (FileNotFoundError, NotADirectoryError):
                continue
            if git is None and any(entry.name == b".git" for entry in found):
                self._ignored.update(ignored_directories(directory))
            for entry in found:
                path = entry.path
                try:
                    status = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                if self._take(path, status, git):
                    pending.append((path, path if entry.name == b".git" else git))
            self._check_limits()

    def _take(self, path: bytes, status: os.stat_result, git: bytes | None) -> bool:
        """Returns whether it is a directory to go into."""
        mode = status.st_mode
        if path in self._special and self._take_special(path, status):
            return False
        if stat.S_ISDIR(mode):
            self.entries[path] = (path, status, False)
            if not os.access(path, os.R_OK | os.X_OK) or self._is_to_follow(path, git):
                self.live.append(path)
                return False
            self._counted += 1
            return True
        if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            return False
        is_object = False
        if git is not None:
            if path.endswith((b".lock", b"/gc.pid")):
                return False  # It would never be released.
            is_object = _is_object(path[len(git) :])
            if not is_object:
                self.in_git.append(path)
        if stat.S_ISREG(mode) and (status.st_uid != _UID or not mode & 0o400):
            if not os.access(path, os.R_OK):
                self._omit(path, status)
                return False
        self.entries[path] = (path, status, is_object)
        if not is_object:
            self._counted += 1
            self._size += min(status.st_size, status.st_blocks * 512)
        return False

    def _take_special(self, path: bytes, status: os.stat_result) -> bool:
        if stat.S_ISLNK(status.st_mode):
            return False  # Only what it leads to is hidden.
        if path in self.wanted.hidden:
            self._omit(path, status)
        elif stat.S_ISDIR(status.st_mode):
            self.entries[path] = (path, status, False)
            self.live.append(path)
        else:
            return False
        return True

    def _omit(self, path: bytes, status: os.stat_result) -> None:
        """An engine needs something there to cover. A socket has no content to give away."""
        self.omitted.append(path)
        kind = stat.S_IFDIR | 0o700 if stat.S_ISDIR(status.st_mode) else stat.S_IFSOCK
        times = {"st_atime_ns": 0, "st_mtime_ns": 0, "st_ctime_ns": 0}
        placeholder = os.stat_result((kind, 0, 0, 1, *status[4:6], 0, 0, 0, 0), times)
        self.entries[path] = (b"", placeholder, False)

    def _is_to_follow(self, directory: bytes, git: bytes | None) -> bool:
        if git is not None or len(self.live) >= MAX_LIVE or directory in self.wanted.roots:
            return False
        is_usual = paths.split(directory)[1] in _USUALLY_IGNORED
        is_ignored = directory in self._ignored or (is_usual and not self._has_git)
        return is_ignored and _is_large(directory)

    @property
    def _has_git(self) -> bool:
        return os.path.lexists(paths.join(self.wanted.roots[0], b".git"))

    def _check_limits(self) -> None:
        if self._counted > MAX_ENTRIES or self._size > MAX_SIZE:
            raise SetupError(
                f"{text.show(self.wanted.roots[0])} is too large to pin: it has over "
                f"{MAX_ENTRIES:,} files or {MAX_SIZE >> 30} GiB outside its ignored directories"
            )

    def add_pin(self, pin: Pin) -> None:
        pending = list(pin.roots)
        self.entries.update(
            {root: (pin.tree + root, os.lstat(pin.tree + root), True) for root in pending}
        )
        while pending:
            with os.scandir(pin.tree + pending.pop()) as listing:
                for entry in listing:
                    path, status = entry.path[len(pin.tree) :], entry.stat(follow_symlinks=False)
                    self.entries[path] = (entry.path, status, True)
                    if stat.S_ISDIR(status.st_mode):
                        pending.append(path)
        self.live, self.omitted = list(pin.live), list(pin.omitted)

    def remove(self, gone: Collection[bytes]) -> None:
        if gone:
            self.entries = {p: e for p, e in self.entries.items() if not paths.enclosing(p, gone)}
            self.live = [path for path in self.live if not paths.enclosing(path, gone)]
            self.omitted = [path for path in self.omitted if not paths.enclosing(path, gone)]

    def has_directory(self, path: bytes) -> bool:
        return path in self.entries and stat.S_ISDIR(self.entries[path][1].st_mode)

    def described(self) -> Pin:
        return Pin(b"", self.wanted.roots, tuple(sorted(self.live)), tuple(sorted(self.omitted)))


_UID = os.geteuid()


def _is_object(inside_git: bytes) -> bool:
    """A loose object, a part of a pack, or an object of LFS. Each is named by its hash."""
    _, found, rest = inside_git.rpartition(b"/objects/")
    if not found or b"/refs/" in inside_git:
        return False
    return rest.startswith(b"pack/pack-") or (rest[2:3] == b"/" and len(rest) > 40)


def ignored_directories(work_tree: bytes) -> list[bytes]:
    """Those that hold nothing but what git ignores. None, if git cannot say."""
    import subprocess

    argv = [b"git", b"-c", b"core.fsmonitor=false", b"-C", work_tree, b"--work-tree=."]
    argv += b"ls-files -z --others --ignored --exclude-standard --directory".split()
    variables = {name: value for name, value in os.environb.items() if name[:4] != b"GIT_"}
    try:
        output = subprocess.run(
            argv, env=variables, stdin=subprocess.DEVNULL, capture_output=True, check=False
        ).stdout
    except OSError:
        return []
    return [paths.join(work_tree, name[:-1]) for name in output.split(b"\0") if name.endswith(b"/")]


def _is_large(top: bytes) -> bool:
    count = size = 0
    pending = [top]
    while pending:
        try:
            with os.scandir(pending.pop()) as listing:
                for entry in listing:
                    count, size = count + 1, size + entry.stat(follow_symlinks=False).st_size
                    if count > _MAX_COPIED_IGNORED[0] or size > _MAX_COPIED_IGNORED[1]:
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except OSError:
            return True
    return False


def take(
    workspace: WorkspaceDir,
    wanted: PinScope,
    directory: int,
    name: bytes,
    progress: Progress = SILENT,
    *,
    cached: bool = False,
) -> Pin:
    """Pin the host as it is now, and attach that to `directory` under `name`."""
    project = text.show(wanted.roots[0])
    try:
        with pin_store.locked(workspace.store.path) as store:
            for _ in range(_ATTEMPTS):
                pin, is_consistent = _take(store, wanted, progress)
                if is_consistent:
                    pins.attach(pin, directory, name)
                    break
            store.sweep(cached_too=True)
            if not is_consistent:
                raise SetupError(f"{project} cannot be pinned while git keeps changing it")
            if cached:
                store.cache(pin)
            return pin
    except OSError as error:
        if isinstance(error, errors.ChimeraError):
            raise
        raise SetupError(errors.explain(error, f"pin {project}")) from None
    finally:
        progress.end()


def _take(store: PinStore, wanted: PinScope, progress: Progress) -> tuple[Pin, bool]:
    """Also says whether the host's git left the repository alone meanwhile."""
    _await_git(wanted.roots[0])
    listing = _PinContents(wanted)
    for root in reversed(wanted.roots):  # The index comes before the files that it describes.
        listing.add_host(root)
    entries, described = listing.entries, listing.described()
    identities: dict[bytes, Identity] = {}
    others: list[tuple[object, ...]] = []
    for path, (_, status, is_object) in entries.items():
        if stat.S_ISDIR(status.st_mode):  # git's lock files keep changing its directories' times.
            others.append((path, status.st_mode, status.st_uid, status.st_gid))
        elif is_object:
            others.append((path, status.st_size))
        else:
            identities[path] = pin_store.identity(status)
    # Version 2 gives equal values the same bytes.
    state = marshal.dumps((host.boot_id(), described.encode(), identities, others), 2)
    key = hashlib.sha256(state).hexdigest()[:32].encode()
    if found := store.find(key):
        return found, True

    _pass_tick(max((each[3] for each in identities.values()), default=0))
    if earlier := store.latest(wanted.roots):
        for path, then in pin_store.sources(earlier).items():
            if identities.get(path) == then and stat.S_ISREG(then[4]):
                entries[path] = (earlier.tree + path, entries[path][1], True)
    progress.begin("pinning", len(entries))
    pin = store.write(key, described, entries, dict(identities), progress.tick)
    in_git = (
        path for path in listing.in_git if path.endswith((b"HEAD", b"/index")) or b"refs" in path
    )
    is_whole = pin.entries >= len(entries) or all(
        os.path.lexists(pin.tree + path) for path, entry in entries.items() if entry[2]
    )
    return pin, is_whole and all(_identity(path) == identities[path] for path in in_git)


def _identity(path: bytes) -> Identity | None:
    try:
        return pin_store.identity(os.lstat(path))
    except OSError:
        return None


def _await_git(project: bytes) -> None:
    """In the middle of a checkout, the files are of two commits."""
    lock, deadline = git_directory(project) + b"/index.lock", time.monotonic() + _LOCK_TIMEOUT
    while os.path.lexists(lock) and time.monotonic() < deadline:
        time.sleep(0.02)


def _pass_tick(newest: int) -> None:
    """Wait until a further change would give a file another ctime, and so the pin another key."""
    tick = _TICK if newest % 10**9 else _COARSE_TICK
    time.sleep(max(0, min(tick, newest + tick - time.time_ns())) / 10**9)


def is_whole(pin: Pin) -> bool:
    if pin.boot == host.boot_id():
        return True
    listing = _PinContents(PinScope(pin.roots, frozenset(), frozenset()))
    try:
        listing.add_pin(pin)
    except OSError:
        return False
    return (len(listing.entries), pin_store.total_size(listing.entries)) == (pin.entries, pin.size)


def adjust(
    workspace: WorkspaceDir, pin: Pin, wanted: PinScope, patterns: Iterable[tuple[bytes, bytes]]
) -> Pin:
    """For a later run, which may hide, show or write through other paths than the first did."""
    hidden = {path for path in wanted.hidden if pin.covers(path)}
    if inside := [(pin.tree + top, rest) for top, rest in _from_roots(pin, patterns)]:
        # The host may have lost a file that the pin still has.
        hidden.update(path[len(pin.tree) :] for path in expand(inside, set()))
    gone = {p for p in hidden if pin.holds(p) and os.path.lexists(pin.tree + p)} - {*pin.roots}
    gone = {path for path in gone if not os.path.islink(pin.tree + path)}
    back = {p for p in pin.omitted if not paths.enclosing(p, hidden) and os.access(p, os.R_OK)}
    back.update(p for p in wanted.direct if pin.holds(p) and not os.path.lexists(pin.tree + p))
    lost = {p for p in pin.live if os.path.realpath(p) != p or not os.path.isdir(p)}
    if not (gone or back or lost):
        return pin
    listing = _PinContents(wanted._replace(roots=pin.roots))
    listing.add_pin(pin)
    listing.remove(gone | back | lost)
    for path in sorted(gone | back):
        for directory in reversed(list(paths.ancestors(path))):
            if path in wanted.direct and pin.covers(directory) and directory not in listing.entries:
                listing.entries[directory] = (directory, os.lstat(directory), False)
        is_listed = path in back or path in wanted.hidden
        if is_listed and os.path.lexists(path) and listing.has_directory(paths.parent(path)):
            listing.add_host(path)
    return _write_derived(workspace, pin, listing, workspace.fd, pins.FILE)


def _from_roots(pin: Pin, patterns: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [
        (top, rest)
        for top, rest in patterns
        if pin.covers(top) or any(paths.within(root, top) for root in pin.roots)
    ]


def _write_derived(
    workspace: WorkspaceDir, old: Pin, listing: _PinContents, directory: int, name: bytes
) -> Pin:
    identities = {
        path: identity
        for path, identity in pin_store.sources(old).items()
        if path in listing.entries and listing.entries[path][2]
    }
    with pin_store.locked(workspace.store.path) as store:
        key = os.urandom(16).hex().encode()
        described = listing.described()._replace(origin=old.origin)
        pin = store.write(key, described, listing.entries, identities, SILENT.tick)
        pins.attach(pin, directory, name)
        store.sweep(cached_too=False)
    return pin


def absorb(
    workspace: WorkspaceDir, pin: Pin, tree: Tree, tops: list[bytes], directory: int, name: bytes
) -> None:
    """Attach a pin that is this one with what the tree has at and below `tops`. Needs the lock."""
    listing = _PinContents(scope_of(workspace)._replace(roots=pin.roots))
    listing.add_pin(pin)
    ignored = {*ignored_directories(pin.roots[0]), *pin.live}
    pending = [path for path in tops if pin.covers(path) or path in pin.live]
    pending += [root for root in pin.roots if paths.enclosing(paths.parent(root), tops)]
    gone = {path for path in pending if tree.replaced(path)}
    added: dict[bytes, PinEntry] = {}
    live: list[bytes] = []
    for path in pending:
        status = tree.stat(path)
        if status is None or is_whiteout(status) or stat.S_ISSOCK(status.st_mode):
            if status or path not in pin.roots:
                gone.add(path)
            continue
        if stat.S_ISREG(status.st_mode) and not status.st_mode & 0o400:
            os.close(tree.open(path))  # The tree lends itself the right to read it.
        added[path] = (b"%s/%s%s" % (workspace.path, TREE, path), status, False)
        if not stat.S_ISDIR(status.st_mode) or tree.is_opaque(path):
            gone.add(path)
        if not stat.S_ISDIR(status.st_mode):
            continue
        may_add_live = len(pin.live) + len(live) < MAX_LIVE
        if path in pin.live or (may_add_live and path in ignored and _is_large(path)):
            live.append(path)
            gone.add(path)
        else:
            pending += [paths.join(path, inner) for inner in tree.names(path)]
    listing.remove(gone)
    listing.entries.update(added)
    listing.live += live
    if not all(map(listing.has_directory, pin.roots)):
        raise SetupError("the project is gone")
    _write_derived(workspace, pin, listing, directory, name)
