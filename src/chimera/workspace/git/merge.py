"""Decides what becomes of one repository's references and indexes. Writes nothing to the host."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from chimera import paths, text
from chimera.workspace import groups, state
from chimera.workspace.git import command, formats, index, layout, listing, quarantine, replay
from chimera.workspace.git.choice import PathChoice
from chimera.workspace.git.command import GitError, UnfetchableError
from chimera.workspace.git.formats import BRANCHES, GITLINK, HEAD, STASH, TAGS, GitEntry
from chimera.workspace.git.guest import GuestRepository, Ledger, RefChange
from chimera.workspace.git.layout import Checkout
from chimera.workspace.git.objects import Objects
from chimera.workspace.git.replay import ReplayConflictError
from chimera.workspace.git.uncommitted import seen_on
from chimera.workspace.git.update import KEPT, CheckoutUpdate, RepositoryUpdate, head_of
from chimera.workspace.groups import ProjectPlaces

_MAX_TAG_DEPTH = 20
_SIGNATURE = re.compile(rb"^-----BEGIN [A-Z ]+-----$", re.MULTILINE)


@dataclass
class MergeResult:
    """The update that one repository is to get, and what the user should know of it."""

    update: RepositoryUpdate
    commits: list[listing.Commit] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    clashes: list[str] = field(default_factory=list)
    """The result is what --force makes of these."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The new id of each commit that was rewritten."""
    stays: bool = False
    """The workspace keeps its `.git`, with a ledger of what has arrived."""


def show(ref: bytes) -> str:
    return "a detached HEAD" if ref == HEAD else text.show(formats.short(ref))


class RepositoryMerge:
    """Merges a guest's references and indexes with the host's.

    A checkout that the guest used either *follows*, and gets the guest's files, or *waits*.
    """

    def __init__(
        self,
        guest: GuestRepository,
        objects: Objects,
        places: ProjectPlaces,
        may_write: Callable[[bytes], bool],
    ) -> None:
        """`may_write` tells whether this apply is for the work tree at a path."""
        self.guest, self.objects, self._places = guest, objects, places
        self._repository, self._changes = guest.repository, guest.changes
        self._may_write = may_write
        used = list(filter(guest.has_used, self._repository.checkouts))
        self.heads = {checkout: guest.head(checkout) for checkout in used}
        self.following = [checkout for checkout in used if self._follows(checkout)]
        self.waiting = [checkout for checkout in used if checkout not in self.following]

    def host_head(self, checkout: Checkout) -> tuple[bytes, str | None]:
        content = self.guest.on_host(checkout.directory + b"/HEAD")
        ref = formats.head_ref(content)
        return ref, (formats.object_id(content) if ref == HEAD else self.guest.host_refs.get(ref))

    def _follows(self, checkout: Checkout) -> bool:
        if not self._may_write(checkout.top) or not os.path.isdir(checkout.top):
            return False
        ref = self.heads[checkout][0]
        if ref == self.host_head(checkout)[0]:
            return ref != HEAD or not layout.rebased_branch(checkout)
        others = [each for each in self._repository.checkouts if each != checkout]
        if ref != HEAD and any(self.host_head(each)[0] == ref for each in others):
            return False
        return not self.guest.ledger.refs and self._is_idle(checkout)

    def _is_as_found(self, path: bytes) -> bool:
        """Whether the host's file is the one that the guest started from."""
        changes = self._changes
        now, base = changes.on_host(path), changes.bases.of(path)
        if path in self.guest.deltas and base.kind != state.UNKNOWN:
            # Git gives the file a new mode each time, by the umask.
            return state.is_still(changes.host, path, now._replace(mode=base.mode), base)
        if self.guest.pin and path not in self.guest.deltas:
            sides = (self.guest.below(path), self.guest.on_host(path))
            return len({state.hash_content(path, content or b"") for content in sides}) == 1
        return now.mtime <= self.guest.since

    def _is_idle(self, checkout: Checkout) -> bool:
        """Whether the user has done nothing there since the guest began."""
        guest, (ref, tip) = self.guest, self.heads[checkout]
        if not self._is_as_found(checkout.directory + b"/HEAD") or layout.operation(checkout):
            return False
        logged = guest.logged(HEAD, checkout.directory)
        if logged and (logged[0].old, logged[-1].new) != (self.host_head(checkout)[1], tip):
            return False
        base = guest.moved[ref].base if ref in guest.moved else tip
        if ref != HEAD and base != guest.host_refs.get(ref):
            return False
        own_index = checkout.directory + b"/index"
        since = max(guest.since, self._changes.bases.of(own_index).mtime)
        stashes = self._repository.directory + b"/logs/" + STASH
        if self._changes.on_host(stashes).mtime > since and not self._is_as_found(stashes):
            return False
        edited = [paths.join(checkout.top, name) for name in self._edited(checkout)]
        if edited and not self._is_as_found(own_index):
            return False
        return all(self._last_change(path) <= since for path in edited)

    def _last_change(self, path: bytes) -> int:
        found = (self._changes.on_host(each) for each in (path, *paths.ancestors(path)))
        return next((now.mtime for now in found if now.kind != state.ABSENT), 0)

    def _edited(self, checkout: Checkout) -> set[bytes]:
        env = command.lfs_in(self.objects.directory)
        return index.changed_files(command.on_host(checkout.directory, checkout.top, env))

    @cached_property
    def _indexes(self) -> dict[Checkout, formats.Index]:
        """The guest's own."""
        used = [*self.following, *self.added]
        return {each: found for each in used if (found := self.guest.index(each))}

    @cached_property
    def added(self) -> list[Checkout]:
        """The work trees that the guest made."""
        found = []
        for directory in self._repository.new_checkouts:
            pointer = (self.guest.read(directory + b"/gitdir") or b"").strip()
            top = paths.parent(paths.normal(os.path.join(directory, pointer)))
            found.append(Checkout(directory, top))
        return found

    @cached_property
    def _host_indexes(self) -> dict[Checkout, formats.Index]:
        return {each: formats.index(each.directory, self.guest.on_host) for each in self.following}

    @cached_property
    def _tips(self) -> list[tuple[bytes, str]]:
        heads = [self.guest.head(each) for each in self.added]
        return listing.tips(self.guest) + [(ref, id) for ref, id in heads if id and ref == HEAD]

    def fetch(self) -> None:
        guest = self.guest
        wanted = [id for _, id in (*self._tips, *self.heads.values())]
        wanted += [moved.base for moved in guest.arriving.values()]
        wanted += self._staged_ids()
        quarantine.fetch(self.objects, guest, wanted)
        for name, id in self._tips:
            kind = self.objects.kind(id)
            if kind is None or (kind != b"commit" and not name.startswith(TAGS)):
                raise UnfetchableError(
                    f"{show(name)} names a commit that is missing, or was pruned"
                )

    def shared_files(self) -> Iterator[tuple[bytes, dict[bytes, GitEntry]]]:
        """The work trees in which the host has come to the guest's branch, with what it got."""
        guest = self.guest
        for checkout in self.following:
            ref, tip = self.heads[checkout]
            has_switched = checkout.directory + b"/HEAD" in guest.deltas
            is_shared = has_switched or text.decode(ref) in guest.ledger.refs
            base = guest.moved[ref].base if ref in guest.moved else tip
            if is_shared and base and ref != HEAD and ref == self.host_head(checkout)[0]:
                with suppress(GitError):  # `decide` reports it.
                    quarantine.fetch(self.objects, guest, [base])
                    files = self.objects.files(self.objects.tree_of(base))
                    lost = {text.encode(n) for _, names in guest.ledger.rejected for n in names}
                    yield checkout.top, {n: each for n, each in files.items() if n not in lost}

    def _staged_ids(self) -> set[str]:
        known = {each for found in self._host_indexes.values() for each in found.entries.values()}
        entries = {each for found in self._indexes.values() for each in found.entries.values()}
        return {entry.id for entry in entries - known if entry.mode != GITLINK}

    def decide(self, choice: PathChoice, inner: Mapping[str, str]) -> MergeResult:
        """`inner` has what was rewritten in submodules."""
        guest = self.guest
        for checkout in self.heads:
            what = guest.operation(checkout)
            if what or (checkout in self._indexes and self._indexes[checkout].is_unmerged):
                raise GitError(
                    f"the guest is in the middle of {what or 'a conflict'}; "
                    "finish or abort that in the workspace"
                )
        self.fetch()
        tops = [each.top for each in (*self.heads, *self.added) if self._may_write(each.top)]
        self._choice, self._tops = choice, tops or [self._repository.top(self._places)]
        self._result = result = MergeResult(RepositoryUpdate(self._repository.directory))
        self._known = listing.on_host(guest)
        self._stripped = self._strip(inner)
        result.renamed.update(self._stripped)
        for name, moved in guest.arriving.items():
            if name.startswith(BRANCHES):
                self._branch(name, moved)
        for name, moved in guest.arriving.items():
            if name.startswith(TAGS) and moved.tip:
                self._tag(name, moved.tip)
        result.update.stashes = [
            (self._stripped.get(each.new, each.new), each.message)
            for each in guest.stashes
            if each.new
        ]
        for checkout in self._repository.checkouts:
            self._checkout(checkout)
        result.update.added = list(self._repository.new_checkouts)
        check_names(guest.host_refs, result.update.refs)
        self._finish()
        return result

    def _is_rejected(self, name: bytes) -> bool:
        return any(self._choice.is_rejected(paths.join(top, name)) for top in self._tops)

    def _strip(self, inner: Mapping[str, str]) -> dict[str, str]:
        objects, earlier = self.objects, self.guest.ledger.rejections()
        commits = own_commits(self.guest, objects, [id for _, id in self._tips])
        stashes = [id for name, id in self._tips if name == STASH]
        parts = {part for id in stashes for part in objects.commit(id).parents[1:]}
        unpicked = self._choice.unpicked(self.guest, objects, self._tops, commits, stashes)
        names = set()

        def is_left_out(id: str, name: bytes) -> bool:
            if name in unpicked or self._is_rejected(name):
                names.add(name)
                return True
            return name in earlier.get(id, ())

        found = replay.strip(objects, commits, is_left_out, inner, parts)
        self._rejected = [[commits, sorted(map(text.decode, names))]] if names else []
        if names:
            left_out = text.some(list(map(text.show, sorted(names))))
            self._result.warnings.append(f"the commits are rewritten without {left_out}")
        return found

    def _branch(self, name: bytes, moved: RefChange) -> None:
        result, host = self._result, self.guest.host_refs.get(name)
        base, tip = (id and self._stripped.get(id, id) for id in moved)
        if tip is None:
            heads = [self._final_head(each) for each in self._repository.checkouts]
            if host and (host != base or name in heads):
                result.warnings.append(f"the guest deleted {show(name)}, which you use; it stays")
            elif host:
                result.update.refs[name] = (host, None)
            return
        if host is None and base:
            result.clashes.append(f"the guest changed {show(name)}, which the host has deleted")
        new = self._combine(name, base, tip, host) if host else tip
        if new != host:
            result.update.refs[name] = (host, new)

    def _combine(self, name: bytes, base: str | None, tip: str, host: str) -> str:
        objects, result = self.objects, self._result
        if host in (base, tip):
            return tip
        base = base if base and objects.kind(base) == b"commit" else None
        if base == tip or (objects.is_ancestor(tip, host) and objects.is_ancestor(base, tip)):
            return host
        if objects.is_ancestor(host, tip) and objects.is_ancestor(base, host):
            return tip
        if not objects.is_ancestor(base, tip):
            raise GitError(f"the guest rewrote {show(name)}, and the host has changed it too")
        seen = seen_on(self.guest, objects, base)
        try:
            found = replay.replay(objects, base, tip, host, seen)
        except ReplayConflictError as clash:
            result.clashes.append(f"on {show(name)}, {clash} with the host's commits")
            found = replay.replay(objects, base, tip, host, seen, force=True)
        result.warnings.append(f"the guest's commits go on top of the host's on {show(name)}")
        result.renamed = found | {old: found.get(id, id) for old, id in result.renamed.items()}
        return found[tip]

    def _tag(self, name: bytes, id: str) -> None:
        new, host = self._retagged(id, 0), self.guest.host_refs.get(name)
        if host is None:
            self._result.update.refs[name] = (None, new)
        elif host not in (id, new):
            self._result.warnings.append(f"the host has its own tag {show(name)}, which stays")

    def _retagged(self, id: str, depth: int) -> str:
        """A tag follows its commit, and then loses its signature."""
        if self.objects.kind(id) != b"tag":
            return self._result.renamed.get(id, id)
        if depth > _MAX_TAG_DEPTH:
            raise GitError(f"a tag leads through over {_MAX_TAG_DEPTH} other tags")
        first, _, rest = self.objects.read(id, b"tag").partition(b"\n")
        old = first.removeprefix(b"object ").decode()
        new = self._retagged(old, depth + 1)
        if new == old:
            return id
        unsigned = _SIGNATURE.split(rest)[0]
        return self.objects.write(b"tag", b"object %s\n%s" % (new.encode(), unsigned))

    def _final_head(self, checkout: Checkout) -> bytes:
        if checkout in self.following:
            return self.heads[checkout][0]
        return layout.rebased_branch(checkout) or self.host_head(checkout)[0]

    def _checkout(self, checkout: Checkout) -> None:
        result, ref = self._result, self._final_head(checkout)
        old_ref, old = self.host_head(checkout)
        new = result.update.refs.get(ref, (None, self.guest.host_refs.get(ref)))[1]
        if checkout not in self.following and ref not in result.update.refs:
            return
        if ref == HEAD:
            new = self._detached(checkout, old_ref, old)
        if what := layout.operation(checkout):
            raise GitError(f"the host is in the middle of {what} on {show(ref)}; finish that first")
        head = new.encode() if ref == HEAD and new else ref
        update = CheckoutUpdate(checkout, (head_of(checkout.directory), head))
        if checkout in self.following:
            self._merge_index(update, old, new)
        elif self._may_write(checkout.top) and os.path.isdir(checkout.top):
            self._check_out(update, old, new)
        else:
            raise GitError(
                f"{show(ref)} is checked out in {text.show(checkout.top)}, "
                "which this apply leaves alone"
            )
        if ref != old_ref:
            where = self._places.short(checkout.top)
            inside = "" if checkout.top == self._places.project else f" in {where}"
            result.warnings.append(f"this switches from {show(old_ref)} to {show(ref)}{inside}")
        if update.edits or old != new or ref != old_ref:
            result.update.checkouts.append(update)

    def _detached(self, checkout: Checkout, host_ref: bytes, host: str | None) -> str:
        tip = self.heads[checkout][1]
        if tip is None or self.objects.kind(tip) != b"commit":
            raise GitError("the guest's HEAD is damaged")
        base = self.guest.first_commit(checkout) or tip
        base, tip = (self._stripped.get(id, id) for id in (base, tip))
        if host_ref != HEAD or not host or self._is_as_found(checkout.directory + b"/HEAD"):
            return tip
        return self._combine(HEAD, base, tip, host)

    def _host_index(self, checkout: Checkout) -> formats.Index:
        found = self._host_indexes.get(checkout)
        found = found or formats.index(checkout.directory, self.guest.on_host)
        if found.is_unmerged:
            raise GitError("the host has unmerged files; resolve those first")
        return index.expand(self.objects, found)

    def _merge_index(self, update: CheckoutUpdate, old: str | None, new: str | None) -> None:
        objects, checkout, changes = self.objects, update.checkout, self._changes
        host, tip = self._host_index(checkout), self.heads[checkout][1]
        own = self._indexes.get(checkout)
        own = own and index.expand(objects, own)
        changed = {delta.path: delta for delta in changes.within([checkout.top])}

        def is_own(name: bytes) -> bool:
            path = paths.join(checkout.top, name)
            delta = changed.get(paths.enclosing(path, changed) or b"")
            return bool(delta and delta.new.kind != state.DIRECTORY) and not self._is_rejected(name)

        def was_seen(name: bytes, staged: GitEntry) -> bool:
            path = paths.join(checkout.top, name)
            content = objects.read(staged.id, b"blob") if staged.mode != GITLINK else b""
            return changes.bases.of(path).digest == state.hash_content(path, content)

        start = self.guest.first_commit(checkout) or (tip if old else None)
        if own and start == old and self._is_as_found(checkout.directory + b"/index"):
            tips, renamed = (tip, new), self._result.renamed
            update.edits = index.take_over(objects, host, own, tips, self._is_rejected, renamed)
        else:
            merger = index.IndexMerger(objects, host, old, new)
            if clashes := merger.add_commits(was_seen):
                listed = text.some(list(map(text.show, clashes)))
                self._result.clashes.append(f"the commits clash with what you staged in {listed}")
            if own:
                merger.add_staged(own, tip, is_own)
            update.edits = merger.edits(own.skipped if own else ())

        # A commit can hold an edit that the guest found in a file, which the host has lost since.
        stale = {}
        for name, (_, entry) in objects.diff(objects.tree_of(old), objects.tree_of(new)).items():
            path = paths.join(checkout.top, name)
            if is_own(name) or self._is_rejected(name) or paths.enclosing(path, changes.hidden):
                continue
            now = changes.on_host(path)
            if entry and (entry.mode == GITLINK or (own and name in own.skipped)):
                continue
            is_lost = now.kind == state.ABSENT or now.ctime > self.guest.since
            is_tracked = name in host.entries or now.kind == state.ABSENT
            if is_lost and is_tracked and (entry or self.guest.ledger.refs):
                stale[name] = entry
        edited = self._edited(checkout) if stale else set()
        self._set_files(update, old, {n: e for n, e in stale.items() if n not in edited})

    def _check_out(self, update: CheckoutUpdate, old: str | None, new: str | None) -> None:
        """The guest moved the branch that the host is on, and then left it."""
        objects, checkout = self.objects, update.checkout
        host, edited = self._host_index(checkout), self._edited(checkout)
        changed = objects.diff(objects.tree_of(old), objects.tree_of(new))
        for name, (before, _) in changed.items():
            path = paths.join(checkout.top, name)
            is_occupied = before is None and os.path.lexists(path) and not os.path.isdir(path)
            if name in edited or is_occupied or paths.enclosing(path, self._changes.hidden):
                raise GitError(f"the commits would overwrite your {self._places.short(path)}")
        merger = index.IndexMerger(objects, host, old, new)
        merger.add_commits(lambda *_: False)
        update.edits = merger.edits(())
        self._set_files(update, old, {name: entry for name, (_, entry) in changed.items()})

    def _set_files(
        self, update: CheckoutUpdate, old: str | None, files: Mapping[bytes, GitEntry | None]
    ) -> None:
        if files := {name: entry for name, entry in files.items() if name in update.edits}:
            tree = self.objects.tree_of(old) or self.objects.edit(None, {})
            update.trees, update.files = (tree, self.objects.edit(tree, files)), sorted(files)

    def _finish(self) -> None:
        guest, objects, result = self.guest, self.objects, self._result
        update = result.update
        arriving = [(name, new) for name, (_, new) in update.refs.items() if new]
        arriving += [(STASH, id) for id, _ in update.stashes]
        heads = [each.heads for each in update.checkouts]
        arriving += [(HEAD, new.decode()) for _, new in heads if formats.object_id(new)]
        for checkout in self.added:
            ref, id = guest.head(checkout)
            stripped = self._stripped.get(id or "", id)
            new = stripped if ref == HEAD else update.refs.get(ref, (id, id))[1]
            if new != id:  # Its index arrives as a file, and would not fit.
                raise GitError(
                    f"the commits of the guest's work tree {text.show(checkout.top)} would be "
                    "rewritten; remove that work tree in the workspace"
                )
            arriving += [(HEAD, id)] if id and ref == HEAD else []
        staying = [id for name, id in guest.host_refs.items() if name not in update.refs]
        final = [*staying, *(id for _, id in arriving)]
        for checkout in self.waiting:
            ref, id = self.heads[checkout]
            stripped = self._stripped.get(id or "", id)
            if ref == HEAD and objects.between([stripped], final + self._known):
                raise GitError("the guest committed on no branch, and the host has moved on")
        dropped = [old for old, _ in update.refs.values()]
        dropped += [formats.object_id(old) for old, new in heads if old != new]
        for id in filter(None, dropped):
            if objects.between([id], final):
                name = KEPT + id[:12].encode()
                update.refs[name] = (guest.host_refs.get(name), id)
                result.warnings.append(f"commits that the guest dropped stay in {text.show(name)}")
        result.commits = list(
            listing.describe(objects, self._repository, self._places, arriving, self._known)
        )
        if left := [text.show(name) for name in guest.moved if name not in guest.arriving]:
            result.warnings.append(
                f"only branches, new tags and stashes arrive, not {text.some(left)}"
            )
        # A pinned guest goes on from its own commits, so what they lost must be remembered.
        needs_ledger = bool(guest.pin and self._rejected)
        result.stays = needs_ledger or not all(map(self._is_done, self.waiting))
        if result.stays and (self._rejected or not update.is_empty()):
            self._write_ledger()
        rows = [row for each in update.checkouts for _, row in each.edits.values() if row]
        others = [row.id for row in rows if row.id and row.mode != GITLINK]
        others += [tree for each in update.checkouts for tree in each.trees or ()]
        for checkout in self.added:
            if found := self._indexes.get(checkout):
                pairs = index.staged(objects, index.expand(objects, found), guest.head(checkout)[1])
                others += [new.id for _, new in pairs.values() if new and new.mode != GITLINK]
        pack(objects, update, [*(id for _, id in arriving), *others], self._known)

    def uncommitted(self, checkout: Checkout) -> list[bytes]:
        """The changed paths of a work tree that are not as the guest's commit has them."""
        done = listing.committed(self.objects, self._changes, checkout.top, self.heads[checkout][1])
        inside = [delta.path for delta in self._changes.within([checkout.top])]
        return [path for path in inside if path not in done and not groups.repository(path)]

    def _is_done(self, checkout: Checkout) -> bool:
        """Whether all its work is in commits, and a pin can keep the guest's view of it."""
        guest = self.guest
        if not guest.pin or checkout.top != guest.pin.roots[0] or self.uncommitted(checkout):
            return False
        own = guest.index(checkout)
        committed = self.objects.files(self.objects.tree_of(self.heads[checkout][1]))
        return bool(guest.deltas and own and index.expand(self.objects, own).entries == committed)

    def _write_ledger(self) -> None:
        guest = self.guest
        earlier = guest.ledger
        delivered = {text.decode(name): moved.tip for name, moved in guest.arriving.items()}
        ledger = Ledger(
            earlier.refs | delivered,
            earlier.stashes + [each.new for each in guest.stashes if each.new],
            earlier.rejected + self._rejected,
        )
        if ledger != earlier:
            path = paths.join(self._repository.directory, layout.LEDGER)
            self._result.update.ledgers = (formats.read(self._changes.tree, path), ledger.encode())


def own_commits(guest: GuestRepository, objects: Objects, tips: Iterable[str | None]) -> list[str]:
    """With parents first. Also those that the user has already fetched to look at."""
    new = objects.between(tips, listing.on_host(guest))
    arrived = [*(moved.base for moved in guest.arriving.values()), *guest.ledger.refs.values()]
    made = [id for id in guest.made() if objects.kind(id) == b"commit"]
    fetched = set(objects.between(made, arrived)).difference(new)
    return [id for id in made if id in fetched] + new


def check_names(
    host_refs: Mapping[bytes, str], refs: Mapping[bytes, tuple[str | None, str | None]]
) -> None:
    """Git cannot have both `a` and `a/b`."""
    final = {b"/" + name for name in host_refs if name not in refs}
    final.update(b"/" + name for name, (_, new) in refs.items() if new)
    for name in sorted(final & paths.above(final)):
        raise GitError(f"{show(name[1:])} would be both a branch and a directory of branches")


def pack(objects: Objects, update: RepositoryUpdate, wanted: list[str], known: list[str]) -> None:
    """Only what these lead to reaches the host."""
    if wanted:
        listed = [*wanted, *(f"^{id}" for id in known if objects.kind(id))]
        ids = "".join(id + "\n" for id in dict.fromkeys(listed)).encode()
        options = ("--revs", "--stdout", "--quiet", "--missing=allow-promisor")
        objects.git.run(
            "pack-objects", *options, stdin=ids, stdout=update.open_pack(objects.directory)
        )
