"""Holds each change against the host as it is now, and decides what to do. Writes nothing."""

import functools
import itertools
import os
import stat
from collections.abc import Collection, Mapping
from typing import Literal

from chimera import paths, text
from chimera.linux import mounts
from chimera.workspace import groups, linediff, state
from chimera.workspace.apply import consent, repository
from chimera.workspace.apply.consent import Consent
from chimera.workspace.apply.steps import AttributeChange, NewEntry, Obstacle, Plan, Swap
from chimera.workspace.bases import MAX_COPIED
from chimera.workspace.changes import ADDED, REMOVED, Changes, Delta
from chimera.workspace.progress import Progress
from chimera.workspace.review import gitignore
from chimera.workspace.state import ABSENT, DELETED, DIRECTORY, FILE, UNKNOWN, State
from chimera.workspace.tree import is_directory
from chimera.workspace.writers import Writers

_UNPROVEN = "the host changed here during the run, so what the guest started from is not known"
_UNSEEN = "the host has a file here that the guest could not see"


class _BlockedError(Exception):
    """The change that is being planned has met an obstacle."""

    def __init__(self, reason: str, *, is_conflict: bool) -> None:
        self.obstacle = Obstacle(reason, is_conflict)


def plan(
    changes: Changes,
    deltas: list[Delta],
    since: int,
    progress: Progress,
    *,
    force: Consent,
    named: Collection[bytes] = (),
) -> Plan:
    """What is in the way is left out, with all that depends on it. `since` is the manifest's.

    `named` has the paths that the user gave.
    """
    planner = _Planner(changes, since, progress, force)
    first = planner.settle(deltas, set(), named)
    broken = {top for path in first.obstacles if (top := groups.repository(path))}
    if not broken:
        return first
    second = planner.settle(deltas, broken, named)
    second.obstacles = {**first.obstacles, **second.obstacles}
    return second


class _Planner:
    """Turns changes into swaps, or into the obstacles that stop them."""

    def __init__(self, changes: Changes, since: int, progress: Progress, force: Consent) -> None:
        self._changes, self._host, self._progress = changes, changes.host, progress
        self._since, self._consent = since, force
        self._outdated: set[bytes] = set()
        """The conflicts at which the host no longer has the version that was shown."""
        self._asked: set[bytes] = set()
        self._ignored: set[bytes] = set()
        """Those of the paths that were asked about which git ignores."""
        self._staying: dict[bytes, set[bytes]] = {}
        """For a deleted directory, the ignored paths in it that the host has added or changed."""
        self._writers = Writers(self._host)
        self._twins: dict[tuple[int, ...], bytes | None] = {}
        self._used: dict[bytes, bool] = {}
        self._mounts = set(mounts.current())
        self._above_mounts = {above for point in self._mounts for above in paths.ancestors(point)}
        self._above_hidden = {
            above
            for path in changes.hidden
            if os.path.lexists(path)
            for above in paths.ancestors(path)
        }

    def settle(self, deltas: list[Delta], blocked: set[bytes], named: Collection[bytes]) -> Plan:
        """Versions are read after the states in the plan, so no swap is for a later one."""
        by_path = {delta.path: delta for delta in deltas}
        while True:
            plan = self._run(deltas, set(blocked))
            contested = {*plan.obstacles, *plan.overridden, *plan.merged} - self._asked
            if contested and self._find_ignored([by_path[path] for path in contested], named):
                continue
            for found in (plan.obstacles, plan.overridden):
                for path, obstacle in found.items():
                    if obstacle.is_conflict:
                        found[path] = consent.describe(
                            self._changes, by_path[path], obstacle, self._staying.get(path, ())
                        )
            outdated = {
                path
                for path, version in consent.versions(plan.overridden).items()
                if isinstance(self._consent, Mapping) and self._consent[path] != version
            }
            if not outdated:
                return plan
            self._outdated |= outdated

    def _find_ignored(self, contested: list[Delta], named: Collection[bytes]) -> bool:
        """Returns whether there are any. One that the user named and forces counts as any other."""
        changes, own = self._changes, {delta.path for delta in contested}
        self._asked |= own
        inside = {
            path: delta.path
            for delta in contested
            if delta.new.kind == DELETED and not groups.repository(delta.path)
            for path, now in consent.on_host(changes, delta)
            if path != delta.path
            and (not consent.is_as_met(changes, path, now) or self._writers.reason(path))
        }
        forced = set(named) if self._consent else set()
        found = gitignore.ignored(changes, {*own, *inside, *forced})
        forced &= found
        found = {path for path in found if not paths.enclosing(path, forced)}
        self._ignored |= found & own
        for path in found.intersection(inside):
            if not paths.enclosing(paths.parent(path), found):
                self._staying.setdefault(inside[path], set()).add(path)
        return bool(found)

    def _may_override(self, path: bytes) -> bool:
        if path in self._ignored:
            return False
        if isinstance(self._consent, bool):
            return self._consent
        return path in self._consent and path not in self._outdated

    def _run(self, deltas: list[Delta], blocked: set[bytes]) -> Plan:
        self._plan = plan = Plan()
        self._fresh: dict[bytes, Swap] = {}
        self._writable: dict[bytes, State] = {}
        self._idle: set[bytes] = set()
        hidden = self._changes.hidden
        is_in_hidden = functools.cache(lambda directory: paths.enclosing(directory, hidden))
        self._progress.begin("planning", len(deltas))
        for path, group in itertools.groupby(deltas, key=lambda delta: delta.path):
            self._progress.tick()
            here = list(group)
            if path in hidden or is_in_hidden(paths.parent(path)):
                plan.hidden += here
                continue
            if blocked and paths.enclosing(path, blocked):
                plan.skipped += here
                continue
            self._force, self._overridden = self._may_override(path), ""
            try:
                self._decide(here[-1], replaces=here[0].kind == REMOVED)
                plan.taken += here
                if self._overridden:
                    plan.overridden[path] = Obstacle(self._overridden, True)
                for inner in sorted(self._staying.get(path, ())):
                    plan.ignored[inner] = (
                        "changed on the host, in a directory that the guest deleted"
                    )
                continue
            except _BlockedError as error:
                plan.obstacles[path] = error.obstacle
            except PermissionError:
                plan.obstacles[path] = Obstacle("the host does not let you look there", False)
            if path in self._ignored:
                plan.ignored[path] = plan.obstacles.pop(path).reason
            plan.skipped += here
            if here[-1].kind == ADDED and here[-1].new.kind == DIRECTORY:
                blocked.add(path)
        plan.swaps.sort(key=repository.rank)
        return plan

    def _conflict(self, reason: str) -> None:
        if not self._force:
            raise _BlockedError(reason, is_conflict=True)
        self._overridden = self._overridden or reason

    def _check_seen(self, path: bytes, base: State, reason: str = _UNSEEN) -> None:
        """For an entry of the host's that is about to go. Other conflicts would mislead here."""
        if base.kind == ABSENT and not self._changes.tree.visibility.shows(path):
            self._conflict(reason)

    def _decide(self, delta: Delta, *, replaces: bool) -> None:
        path, new, base = delta.path, delta.new, delta.base
        directory = paths.parent(path)
        if directory in self._fresh:
            if new.kind != DELETED:
                self._join(self._fresh[directory], self._piece(path, new))
            return
        now = state.of(self._host.stat(path))
        if now.kind == ABSENT and new.kind == DELETED:
            return
        if now.kind == new.kind == DIRECTORY:
            self._change_attributes(delta, now)
            return
        if top := groups.repository(path):
            self._check_idle(top)
            if repository.is_object(path) and self._keeps_object(top, delta, now):
                return
        if now.kind == ABSENT:
            if base.kind == UNKNOWN:
                self._conflict(_UNPROVEN)
            elif base.kind != ABSENT and not replaces:
                self._conflict("deleted on the host")
            self._add(self._piece(path, new))
        elif now.kind == DIRECTORY:
            self._check_seen(
                path, base, "the host has a directory here that the guest could not see"
            )
            if base.kind != DIRECTORY:
                self._conflict(
                    _UNPROVEN if base.kind == UNKNOWN else "the host has a directory here now"
                )
            self._check_deleted(path, now)
            staying = self._staying.get(path, set())
            self._clear_directory(path, now, new, staying, paths.above(staying))
        elif new.kind == DELETED:
            self._check_seen(path, base)
            if not state.is_still(self._host, path, now, base):
                self._conflict(_UNPROVEN if base.kind == UNKNOWN else "changed on the host")
            self._swap(path, now, None)
        elif state.is_still(self._host, path, now, base):
            # The base stands in for its equal, to save memory.
            self._swap(path, base if now[:8] == base[:8] else now, self._piece(path, new))
        else:
            self._reconcile(delta, now)

    def _check_idle(self, top: bytes) -> None:
        if top not in self._idle:
            if self._host.stat(top + b"/index.lock"):
                self._conflict("git is at work in this repository on the host (index.lock)")
            self._idle.add(top)

    def _keeps_object(self, top: bytes, delta: Delta, now: State) -> bool:
        """What the guest pruned may be just what a commit or branch of the user's now rests on."""
        if delta.new.kind != DELETED:
            # A loose object is named by its hash, so two of a name differ only in compression.
            both_made = delta.base.kind == ABSENT and now.kind == delta.new.kind == FILE
            return both_made and b"/pack/" not in delta.path[len(top) :]
        if top not in self._used:
            self._used[top] = repository.is_used_since(self._host, top, self._since)
        if self._used[top]:
            self._plan.spared.append(delta.path)
        return self._used[top]

    def _drop_set_id(self, path: bytes, new: State) -> State:
        """On a directory the setgid bit only hands its group down."""
        bits = stat.S_ISUID if new.kind == DIRECTORY else stat.S_ISUID | stat.S_ISGID
        if not new.mode & bits:
            return new
        self._plan.disarmed.append(path)
        return new._replace(mode=new.mode & ~bits)

    def _piece(self, path: bytes, new: State, merged: bytes | None = None) -> NewEntry:
        new = self._drop_set_id(path, new)
        if merged is not None or new.inode not in self._changes.links:
            return NewEntry(path, new, merged)
        key = (new.inode, new.mode, new.uid, new.gid)
        if key not in self._twins:
            self._twins[key] = self._find_twin(path, new)
        return NewEntry(path, new, twin=self._twins[key])

    def _find_twin(self, path: bytes, new: State) -> bytes | None:
        changes = self._changes
        for twin in changes.links[new.inode]:
            if twin in changes.unchanged:
                new = new if new.digest else state.examined(changes.tree, path, new)
                if state.same(state.examined(self._host, twin, changes.on_host(twin)), new):
                    return twin
        return None

    def _join(self, swap: Swap, piece: NewEntry) -> None:
        swap.pieces.append(piece)
        if piece.new.kind == DIRECTORY:
            self._fresh[piece.path] = swap

    def _add(self, piece: NewEntry) -> None:
        """With --force, directories that the host has lost meanwhile are made again."""
        chain = [piece]
        while (directory := paths.parent(chain[-1].path)) not in self._fresh:
            if directory in self._writable or is_directory(self._host.stat(directory)):
                top = chain.pop()
                now = state.of(self._host.stat(top.path)) if chain else state.NOTHING
                self._swap(top.path, now, top)
                break
            self._conflict(f"the host no longer has the directory {text.show(directory)}")
            status = self._changes.tree.stat(directory)
            assert status
            chain.append(NewEntry(directory, state.in_tree(self._changes.tree, status)))
        for inner in reversed(chain):
            self._join(self._fresh[paths.parent(inner.path)], inner)

    def _swap(
        self,
        path: bytes,
        now: State,
        piece: NewEntry | None,
        inside: dict[bytes, State] | None = None,
    ) -> None:
        directory = self._make_writable(paths.parent(path))
        if now.kind != ABSENT:
            if path in self._mounts or path in self._above_mounts:
                raise _BlockedError("a file system is mounted there", is_conflict=False)
            mine = os.geteuid() in (0, now.uid)
            guarded = directory.mode & stat.S_ISVTX and directory.uid != os.geteuid()
            if not mine and (guarded or (piece and not state.allows(self._host, path, os.W_OK))):
                raise _BlockedError("it belongs to another user", is_conflict=False)
        for each, there in ((path, now), *(inside or {}).items()):
            if there.kind in (FILE, ABSENT) and (reason := self._writers.reason(each)):
                self._conflict(reason if each == path else f"{text.show(each)}: {reason}")
                self._plan.held_open.add(each)
        swap = Swap(path, now, [], inside)
        self._plan.swaps.append(swap)
        if piece:
            self._join(swap, piece)

    def _make_writable(self, directory: bytes) -> State:
        """A read-only directory is opened for the moment, if the guest met it so and did the
        same."""
        if directory not in self._writable:
            fd = self._host.at(directory)
            now = state.of(os.fstat(fd))
            if not os.access(".", os.W_OK | os.X_OK, dir_fd=fd, effective_ids=True):
                base = self._changes.bases.of(directory)
                as_met = (
                    base.kind == DIRECTORY and base.mode == now.mode and now.mode & 0o300 != 0o300
                )
                if not as_met or now.uid != os.geteuid() or os.statvfs(fd).f_flag & os.ST_RDONLY:
                    reason = f"the directory {text.show(directory)} is not writable"
                    raise _BlockedError(reason, is_conflict=False)
                self._plan.attribute_changes.setdefault(
                    directory, AttributeChange(directory, now, now)
                )
            self._writable[directory] = now
        return self._writable[directory]

    def _change_attributes(self, delta: Delta, now: State) -> None:
        path, new, base = delta.path, delta.new, delta.base
        if base.kind not in (DIRECTORY, UNKNOWN):
            return  # Both sides made this directory, and the host's stays as it is.
        wanted = self._drop_set_id(path, self._merge_attributes(base, now, new))
        new_xattrs = state.directory_xattrs(self._changes.tree, path)
        old_xattrs = state.directory_xattrs(self._host, path)
        ours, theirs = state.hash_xattrs(new_xattrs), state.hash_xattrs(old_xattrs)
        sets_xattrs = self._changes.holds_xattrs and ours not in (base.xattrs, theirs)
        if sets_xattrs and theirs != base.xattrs:
            self._conflict("its extended attributes changed on both sides")
        if sets_xattrs or not state.same_attributes(wanted, now):
            if os.geteuid() not in (0, now.uid):
                raise _BlockedError("it belongs to another user", is_conflict=False)
            self._plan.attribute_changes[path] = AttributeChange(path, now, wanted, sets_xattrs)

    def _merge_attributes(self, base: State, now: State, new: State) -> State:
        """`new`, with the host's mode and owner where the guest left them alone."""
        if state.same_attributes(now, new):
            return new
        if base.kind == now.kind and state.same_attributes(base, new):
            return new._replace(mode=now.mode, uid=now.uid, gid=now.gid)
        if not (base.kind == now.kind and state.same_attributes(base, now)):
            self._conflict(_UNPROVEN if base.kind == UNKNOWN else "its mode changed on both sides")
        return new

    def _clear_directory(
        self, path: bytes, now: State, new: State, staying: set[bytes], above_staying: set[bytes]
    ) -> None:
        if path not in self._above_hidden and path not in above_staying:
            piece = None if new.kind == DELETED else self._piece(path, new)
            self._swap(path, now, piece, self._check_inside(path, now))
            return
        if new.kind != DELETED:
            raise _BlockedError("the host's directory holds a hidden path", is_conflict=False)
        # The directories above a hidden or ignored path that stays do so too, and the rest goes.
        mark = len(self._plan.swaps)
        try:
            for name in self._host.names(path):
                inner = paths.join(path, name)
                if inner in self._changes.hidden or inner in staying:
                    continue
                there = state.of(self._host.stat(inner))
                self._check_deleted(inner, there)
                if there.kind == DIRECTORY:
                    self._clear_directory(inner, there, new, staying, above_staying)
                else:
                    self._swap(inner, there, None)
        except BaseException:
            del self._plan.swaps[mark:]
            raise

    def _check_inside(self, top: bytes, now: State) -> dict[bytes, State]:
        inside = {}
        pending = [(top, now)]
        while pending:
            directory, status = pending.pop()
            mine = os.geteuid() in (0, status.uid)
            if not mine and not state.allows(self._host, directory, os.W_OK):
                raise _BlockedError(
                    f"{text.show(directory)} belongs to another user", is_conflict=False
                )
            for name in self._host.names(directory):
                path = paths.join(directory, name)
                there = inside[path] = state.of(self._host.stat(path))
                self._check_deleted(path, there)
                if there.kind == DIRECTORY:
                    pending.append((path, there))
        return inside

    def _check_deleted(self, path: bytes, now: State) -> None:
        base = self._changes.bases.records.get(path, state.NOTHING)
        if self._overridden:
            return
        self._check_seen(path, base, f"the guest could not see {text.show(path)}")
        if base.kind == ABSENT:
            self._conflict(f"the host has added {text.show(path)}")
        if now.kind == DIRECTORY:
            is_still = state.same(state.examined(self._host, path, now), base)
        else:
            is_still = state.is_still(self._host, path, now, base)
        if not is_still:
            self._conflict(f"the host has changed {text.show(path)}")

    def _reconcile(self, delta: Delta, now: State) -> None:
        """Both sides have something other than the base, and the host's is no directory."""
        path, base = delta.path, delta.base
        tree = self._changes.tree
        now, new = state.examined(self._host, path, now), state.examined(tree, path, delta.new)
        if state.same(now, new) or self._equal_though_large(path, now, new):
            return
        self._check_seen(path, base)
        if base.kind == now.kind == FILE and base.mode & ~now.mode & 0o200:
            self._conflict("made read-only on the host")
        merged = None if path in self._ignored else self._merge(path, base, now, new)
        if merged is None:
            reasons = {UNKNOWN: _UNPROVEN, ABSENT: "made on the host too, with other content"}
            self._conflict(reasons.get(base.kind, "changed on both sides"))
            self._swap(path, now, self._piece(path, delta.new))
            return
        wanted = self._merge_attributes(base, now, delta.new)
        self._swap(path, now, self._piece(path, wanted, None if merged is True else merged))
        self._plan.merged.append(path)

    def _equal_though_large(self, path: bytes, now: State, new: State) -> bool:
        large = now.kind == new.kind == FILE and now.size == new.size > state.MAX_HASHED
        alike = large and state.same_attributes(now, new)
        return alike and state.equal_files(self._changes.tree, self._host, path)

    def _merge(
        self, path: bytes, base: State, now: State, new: State
    ) -> bytes | Literal[True] | None:
        """The merged content; True if that is the guest's own; None if there is none."""
        if not base.kind == now.kind == new.kind == FILE or groups.repository(path):
            return None
        if self._changes.holds_xattrs and now.xattrs not in (base.xattrs, new.xattrs):
            return None
        if state.same_content(now, base) or state.same_content(now, new):
            return True
        if max(now.size, new.size) > 8 * MAX_COPIED or not now.digest:
            return None
        theirs = state.read_file(self._host, path, now.size)
        if state.same_content(new, base):
            return theirs
        first = self._changes.bases.content(path, base)
        ours = state.read_file(self._changes.tree, path, new.size)
        if first is None or not (linediff.is_text(ours) and linediff.is_text(theirs)):
            return None
        return linediff.merge(first, ours, theirs)
