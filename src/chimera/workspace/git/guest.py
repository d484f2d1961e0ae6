"""What a guest did to the references of one repository, and what each was before.

A reference's earlier value comes from its base record or from the guest's reflog. Where neither
tells, the caller goes by ancestry alone.
"""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from chimera import jsontext, paths, text
from chimera.workspace import pins, state
from chimera.workspace.changes import REMOVED, Changes
from chimera.workspace.git import formats, layout
from chimera.workspace.git.formats import BRANCHES, HEAD, STASH, TAGS, ReflogEntry
from chimera.workspace.git.layout import Checkout, Repository
from chimera.workspace.state import ABSENT, DIRECTORY, FILE

_SWITCH = b"checkout: moving from "
_MAKES_COMMIT = re.compile(
    rb"(commit|cherry-pick|revert|am)\b|[^:]*\((pick|continue|reword|edit|squash|fixup)\):"
    rb"|[^:]*: Merge made"
)


class RefChange(NamedTuple):
    """Where a reference pointed at first, and where the guest left it."""

    base: str | None
    """None if the guest made it, or if there is no telling."""
    tip: str | None
    """None if the guest deleted it."""


@dataclass
class Ledger:
    """What earlier applies delivered from a workspace that then stayed on its own branch."""

    refs: dict[str, str | None] = field(default_factory=dict)
    stashes: list[str] = field(default_factory=list)
    rejected: list[list[list[str]]] = field(default_factory=list)
    """Pairs of commits and of the names whose changes those arrived without."""

    def encode(self) -> bytes:
        return json.dumps(vars(self), sort_keys=True).encode()

    def rejections(self) -> dict[str, set[bytes]]:
        """By commit."""
        found: dict[str, set[bytes]] = {}
        for commits, names in self.rejected:
            encoded = set(map(text.encode, names))
            found.update((id, found[id] | encoded if id in found else encoded) for id in commits)
        return found

    @staticmethod
    def decode(content: bytes | None) -> "Ledger":
        """The guest can write it. One that is damaged is empty."""
        try:
            found = Ledger(**jsontext.loads(content or b"{}"))
            refs = {text.decode(text.encode(name)): id for name, id in found.refs.items()}
            ids = [*filter(None, refs.values()), *found.stashes, *found.rejections()]
            if all(formats.object_id(id.encode()) == id for id in ids):
                tips = {name: id or None for name, id in refs.items()}
                return Ledger(tips, list(found.stashes), list(found.rejected))
        except (ValueError, TypeError, AttributeError):
            pass
        return Ledger()


class GuestRepository:
    """A repository of the host's, as the guest left it."""

    def __init__(self, changes: Changes, repository: Repository, since: int) -> None:
        self.changes, self.repository, self.since = changes, repository, since
        self._directory = repository.directory
        self.deltas = {delta.path: delta for delta in repository.internals}
        self.host_refs = formats.host_refs(changes.host, self._directory)
        pin = pins.of(changes.tree.workspace)
        self.pin = pin if pin and pin.covers(self._directory) else None
        ledger = paths.join(self._directory, layout.LEDGER)
        self.ledger = Ledger.decode(self.read(ledger))
        if ledger not in self.deltas:  # It went into the pin, with the references of that time.
            self.ledger = Ledger(rejected=self.ledger.rejected)

    def on_host(self, path: bytes) -> bytes | None:
        return formats.read(self.changes.host, path)

    def read(self, path: bytes) -> bytes | None:
        """As the guest would see it."""
        if self.changes.tree.replaced(path):
            return formats.read(self.changes.tree, path)
        return self.below(path)

    def below(self, path: bytes) -> bytes | None:
        """What lies below the tree: the pin's file, or else the host's."""
        return self.on_host(self.pin.real(path) if self.pin else path)

    def _written(self, name: bytes, directory: bytes | None = None) -> bytes | None:
        path = paths.join(directory or self._directory, name)
        return formats.read(self.changes.tree, path) if path in self.deltas else None

    def _before(self, path: bytes) -> bytes | None:
        """What the guest started from: empty if there was no file, and None if it is not known."""
        base = self.changes.bases.of(path)
        if base.kind != FILE:
            return b"" if base.kind in (ABSENT, DIRECTORY) else None
        if (copy := self.changes.bases.content(path, base)) is not None:
            return copy
        # A log only grows, so the start of either side's may be the base.
        for content in (self.below(path), self.read(path)):
            start = (content or b"")[: base.size]
            if state.hash_content(path, start) == base.digest:
                return start
        return None

    def logged(self, name: bytes, directory: bytes | None = None) -> list[ReflogEntry]:
        """The guest's own entries in a reflog."""
        entries = formats.reflog(self._written(b"logs/" + name, directory))
        if not entries:
            return []
        path = paths.join(directory or self._directory, b"logs/" + name)
        before = self._before(path)
        if before is None:
            entries = [entry for entry in entries if entry.time >= self.since // 10**9]
            before = self.on_host(path)
        # Dropping an entry rewrites the old id of the next.
        earlier = {entry[1:] for entry in formats.reflog(before)}
        return self._from_undone(path, [entry for entry in entries if entry[1:] not in earlier])

    def _from_undone(self, log: bytes, entries: list[ReflogEntry]) -> list[ReflogEntry]:
        """A guest that went on after an apply has the host's log up to there.

        Once that is undone, its entry stands for the guest's work. Those before are the user's.
        """
        if all(entry.message != formats.APPLIED for entry in entries):
            return entries
        hosts = set(formats.reflog(self.on_host(log)))
        undone = {(entry.new, entry.old) for entry in hosts if entry.message == formats.UNDONE}
        for position, entry in enumerate(entries):
            if entry not in hosts:
                break
            if entry.message == formats.APPLIED and (entry.old, entry.new) in undone:
                return entries[position:]
        return entries

    @cached_property
    def _packed(self) -> dict[bytes, str]:
        return formats.packed_refs(self.read(self._directory + b"/packed-refs"))

    @cached_property
    def _packed_before(self) -> dict[bytes, str] | None:
        path = self._directory + b"/packed-refs"
        if self.changes.tree.replaced(path):
            before = self._before(path)
            return None if before is None else formats.packed_refs(before)
        is_old = self.pin or self.changes.on_host(path).mtime <= self.since
        return self._packed if is_old else None

    def tip(self, ref: bytes) -> str | None:
        if ref in self.moved:
            return self.moved[ref].tip
        loose = self.read(paths.join(self._directory, ref))
        return formats.object_id(loose) or self._packed.get(ref)

    @cached_property
    def moved(self) -> dict[bytes, RefChange]:
        """Every reference that the guest changed, but for the stash."""
        names = set()
        for path, delta in self.deltas.items():
            names.add(paths.relative(path, self._directory))
            if delta.kind == REMOVED and paths.within(path, self._directory + b"/refs"):
                below = self.changes.bases.below(path)
                names.update(paths.relative(inner, self._directory) for inner, _ in below)
        if b"packed-refs" in names:
            before = self._packed_before or {}
            names.update(name for name, _ in self._packed.items() ^ before.items())
        names.update(map(text.encode, self.ledger.refs))
        found = {}
        for name in sorted(filter(formats.is_ref_name, names - {STASH})):
            moved = self._move_of(name)
            if moved and moved.base != moved.tip:
                found[name] = moved
        return found

    def _move_of(self, name: bytes) -> RefChange | None:
        path = paths.join(self._directory, name)
        tree = self.changes.tree
        loose = formats.read(tree, path)
        if loose is not None and not formats.object_id(loose):
            return None  # a symbolic reference, or rubbish
        tip = formats.object_id(loose) or self._packed.get(name)
        logged = self.logged(name)
        is_replaced = tree.replaced(path) is not None
        if text.decode(name) in self.ledger.refs:
            is_own = is_replaced or tree.replaced(self._directory + b"/packed-refs")
            return RefChange(self.ledger.refs[text.decode(name)], tip) if is_own else None
        if not is_replaced and not logged and self.below(path):
            return None  # The host's loose one wins over whatever is packed.
        base = self.changes.bases.of(path) if is_replaced else state.NOTHING
        earlier = formats.reflog(self._written(b"logs/" + name))[: -len(logged)] if logged else []
        is_renamed = any(entry.message.startswith(b"Branch: ") for entry in logged)
        if earlier and earlier[-1].new == logged[0].old and not is_renamed:
            return RefChange(logged[0].old, tip)  # A base may have been recorded later than this.
        if base.kind == FILE:
            guesses = [tip, self.host_refs.get(name), *(entry.old for entry in logged[:1])]
            guesses.append(formats.object_id(self._before(path)))
            log = self.on_host(b"%s/logs/%s" % (self._directory, name))
            guesses += [entry.new for entry in formats.reflog(log)]
            for id in filter(None, guesses):
                if state.hash_content(path, id.encode() + b"\n") == base.digest:
                    return RefChange(id, tip)
        if logged and logged[-1].new == tip and (logged[0].old or base.kind != FILE):
            # A branch that was renamed has an entry that leads from its tip to its tip.
            return RefChange(None if is_renamed else logged[0].old, tip)
        if base.kind in (ABSENT, DIRECTORY) and self._packed_before is not None:
            return RefChange(self._packed_before.get(name), tip)
        # One that was only packed may be one that the host has deleted since.
        return RefChange(None, tip) if loose else None

    @cached_property
    def arriving(self) -> dict[bytes, RefChange]:
        """The branches, and the tags that are new."""
        return {
            name: moved
            for name, moved in self.moved.items()
            if name.startswith(BRANCHES) or (name.startswith(TAGS) and moved.base is None)
        }

    @cached_property
    def stashes(self) -> list[ReflogEntry]:
        known = formats.reflog(self.on_host(self._directory + b"/logs/" + STASH))
        delivered = {*self.ledger.stashes, *(entry.new for entry in known), None}
        return [entry for entry in self.logged(STASH) if entry.new not in delivered]

    def made(self) -> list[str]:
        """The commits that its reflogs say it made, oldest first."""
        logs = [self.logged(HEAD, each.directory) for each in self.repository.checkouts]
        made = (entry.new for log in logs for entry in log if _MAKES_COMMIT.match(entry.message))
        return list(dict.fromkeys(filter(None, made)))

    def has_used(self, checkout: Checkout) -> bool:
        """Whether it staged, committed or switched there, or is pinned to another branch."""
        if self.pin and layout.has_left_pin(self.changes, self.pin, checkout.directory):
            return checkout.top == self.pin.roots[0] or self._has_written(checkout)
        return self._has_written(checkout)

    def _has_written(self, checkout: Checkout) -> bool:
        names = (HEAD, b"index", b"logs/HEAD", *layout.OPERATIONS)
        written = [name for name in names if paths.join(checkout.directory, name) in self.deltas]
        return bool(self.logged(HEAD, checkout.directory) if written == [b"logs/HEAD"] else written)

    def head(self, checkout: Checkout) -> tuple[bytes, str | None]:
        """The branch that the guest was on, or HEAD if on none; and its commit."""
        path = checkout.directory + b"/HEAD"
        content = self.read(path)
        ref, id = formats.head_ref(content), formats.object_id(content)
        if not self.changes.tree.replaced(path) and self.changes.on_host(path).ctime > self.since:
            ref, id = self._head_at_the_time(checkout, ref, id)
        return ref, (id if ref == HEAD else self.tip(ref))

    def _head_at_the_time(
        self, checkout: Checkout, ref: bytes, id: str | None
    ) -> tuple[bytes, str | None]:
        """The guest never wrote HEAD, and the host has since."""
        if logged := self.logged(HEAD, checkout.directory):
            last = logged[-1]
            same = [name for name in self.arriving if self.logged(name)[-1:] == [last]]
            if same:
                return (ref if ref in same else same[0]), None
        if self.pin:
            return ref, id
        # The host's first switch after the guest's first step tells where both were before it.
        log = checkout.directory + b"/logs/HEAD"
        seen = set(formats.reflog(formats.read(self.changes.tree, log)))
        index = self.changes.bases.of(checkout.directory + b"/index")
        entries = formats.reflog(self.on_host(log))
        began = max(self.since, index.mtime) // 10**9
        later = [entry for entry in entries if entry not in seen and entry.time >= began]
        for entry in later:
            if entry.message.startswith(_SWITCH):
                name = entry.message.removeprefix(_SWITCH).partition(b" ")[0]
                if formats.object_id(name) or not formats.is_ref_name(BRANCHES + name):
                    return HEAD, entry.old
                return BRANCHES + name, None
            if entry.message.startswith(b"rebase"):
                path = checkout.directory + b"/rebase-merge/head-name"
                if rebased := self.on_host(path):
                    return formats.head_ref(rebased), None
        return ref, id

    def first_commit(self, checkout: Checkout) -> str | None:
        """Where HEAD was when the guest first moved it, if it did."""
        logged = self.logged(HEAD, checkout.directory)
        return logged[0].old if logged else None

    def operation(self, checkout: Checkout) -> str | None:
        """One that the guest began and left unfinished."""
        for name, what in layout.OPERATIONS.items():
            delta = self.deltas.get(paths.join(checkout.directory, name))
            if delta and delta.kind != REMOVED:
                return what
        return None

    def index(self, checkout: Checkout) -> formats.Index | None:
        """None if the guest has none of its own."""
        if not self.changes.tree.replaced(checkout.directory + b"/index"):
            return None
        return formats.index(checkout.directory, self.read)
