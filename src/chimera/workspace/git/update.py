"""The journalled step that changes a host repository: objects, references, HEAD and index.

Each change is a pair of an old and a new value, and is made only where the old one still holds.
Going back swaps the pairs. Objects stay, since the user may have built on them.
"""

import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

from chimera import paths, text
from chimera.errors import ConflictError
from chimera.linux import dirfd
from chimera.workspace import manifest, store
from chimera.workspace.git import command, formats, index, layout, worktrees
from chimera.workspace.git.command import GitError, GitRunner
from chimera.workspace.git.formats import HEAD, STASH
from chimera.workspace.git.index import INTENDED, Edits, IndexRow
from chimera.workspace.git.layout import Checkout

KEPT = b"refs/chimera/kept/"
_LOCK_TIMEOUT = 1.0
"""An editor's `git status` holds the lock for a moment."""
LOCKED = "git is at work in this work tree on the host (index.lock)"
_BEGUN, _MOVED = b"begun", b"moved"
_MAX_NESTING = 8


def is_locked(directory: bytes) -> bool:
    deadline = time.monotonic() + _LOCK_TIMEOUT
    while os.path.lexists(directory + b"/index.lock"):
        if time.monotonic() > deadline:
            return True
        time.sleep(0.01)
    return False


def head_of(directory: bytes) -> bytes:
    """A branch's full name, or the id of a detached HEAD."""
    return worktrees.read(directory + b"/HEAD").removeprefix(b"ref:").strip()


@dataclass
class CheckoutUpdate:
    """What changes in one work tree's HEAD and index."""

    checkout: Checkout
    heads: tuple[bytes, bytes]
    """As `head_of` gives them."""
    edits: Edits = field(default_factory=dict)
    trees: tuple[str, str] | None = None
    """Git itself rewrites the files in which these differ. The workspace has no version of them."""
    files: list[bytes] = field(default_factory=list)

    def paths(self) -> list[bytes]:
        return [paths.join(self.checkout.top, name) for name in self.edits]


@dataclass
class RepositoryUpdate:
    """All that an apply changes in one host repository, as a `JournaledStep`."""

    kind: ClassVar[str] = "git"

    directory: bytes
    refs: dict[bytes, tuple[str | None, str | None]] = field(default_factory=dict)
    stashes: list[tuple[str, bytes]] = field(default_factory=list)
    checkouts: list[CheckoutUpdate] = field(default_factory=list)
    added: list[bytes] = field(default_factory=list)
    """The git directories of work trees that the same apply brings as files."""
    large: list[bytes] = field(default_factory=list)
    """Files of the tree that Git LFS must store. Like objects, they stay when this is undone."""
    ledgers: tuple[bytes | None, bytes] | None = None
    token: str = field(default_factory=lambda: os.urandom(4).hex())

    def __post_init__(self) -> None:
        self._pack: int | None = None
        self._filters: dict[bytes, dict[bytes, bytes]] = {}

    def is_empty(self) -> bool:
        return not (self.refs or self.stashes or self.checkouts or self.added or self.ledgers)

    def open_pack(self, directory: bytes) -> int:
        """A file with no name, for the objects that the host lacks. It goes with this object."""
        self._pack, path = tempfile.mkstemp(dir=directory)
        os.unlink(path)
        weakref.finalize(self, os.close, self._pack)
        return self._pack

    def targets(self) -> list[bytes]:
        found = [paths.join(self.directory, name) for name in self.refs]
        found += [paths.join(self.directory, STASH)] if self.stashes else []
        for each in self.checkouts:
            found += [each.checkout.directory + b"/HEAD"] if len(set(each.heads)) > 1 else []
            found += [each.checkout.directory + b"/index"] if each.edits else []
            found += [paths.join(each.checkout.top, name) for name in each.files]
        return found

    def prepare(self, directory: int) -> None:
        self._lock()
        if moved := self._differences(0):
            path, _ = moved.popitem()
            reason = "changed on the host during the apply"
            raise ConflictError(
                f"{text.show(path)} {reason}, so nothing was applied; try again",
                {os.fsdecode(path): reason},
            )
        self._filters = {
            each.checkout.directory: _filters(each.checkout) for each in self.checkouts
        }

    def commit(self, directory: int) -> None:
        os.close(os.open(_BEGUN, dirfd.CREATE, 0o600, dir_fd=directory))
        os.fsync(directory)
        try:
            self._add_objects()
            with _tree(directory) as tree:
                for path in self.large:
                    with open(tree.open(path), "rb") as file:
                        self._git().run("lfs", "clean", stdin=file.fileno())
            self._move_refs(self.refs, formats.APPLIED)
            os.close(os.open(_MOVED, dirfd.CREATE, 0o600, dir_fd=directory))
            for id, message in self.stashes:
                self._git().run("update-ref", "--create-reflog", "-m", message or b"-", STASH, id)
            for each in self.checkouts:
                self._move_head(each.checkout, *each.heads)
                self._edit_index(each.checkout, each.trees, each.edits)
        except GitError as error:
            reason = {os.fsdecode(self.directory): str(error)}
            raise ConflictError(f"nothing was applied, since {error}", reason) from None
        if self.ledgers:
            self._write_ledger(directory, self.ledgers[1])

    def changed_since_apply(self, directory: int) -> dict[bytes, str]:
        if not layout.is_git_directory(self.directory):
            return {self.directory: "the repository is gone"}
        found = self._differences(1)
        for each in self.checkouts:
            if not self._holds_lock(each.checkout) and is_locked(each.checkout.directory):
                found[each.checkout.directory + b"/index.lock"] = LOCKED
        return found

    def revert(self, directory: int) -> dict[bytes, str]:
        if not os.access(_BEGUN, os.F_OK, dir_fd=directory):
            return {}
        self._lock()
        left, now = {}, self._host_refs()
        refs = {}
        for name, (old, new) in self.refs.items():
            if now.get(name) == new:
                refs[name] = (new, old)
            elif now.get(name) != old and os.access(_MOVED, os.F_OK, dir_fd=directory):
                left[paths.join(self.directory, name)] = "changed since the apply"
        if left:  # What these keep may have no other reference.
            refs = {name: pair for name, pair in refs.items() if not name.startswith(KEPT)}
        for each in self.checkouts:
            if paths.join(self.directory, each.heads[1]) in left:
                continue  # The user has committed on top, so the index is theirs.
            rows = index.rows(self._git(each.checkout))
            edits = {n: (b, a) for n, (a, b) in each.edits.items() if _matches(rows.get(n), b)}
            trees = each.trees[::-1] if each.trees and edits.keys() >= set(each.files) else None
            self._edit_index(each.checkout, trees, edits)
            if head_of(each.checkout.directory) == each.heads[1]:
                self._move_head(each.checkout, each.heads[1], each.heads[0])
        self._move_refs(refs, formats.UNDONE)
        self._drop_stashes()
        if self.ledgers:
            self._write_ledger(directory, self.ledgers[0])
        return left

    def release(self, directory: int) -> None:
        for each in self.checkouts:
            checkout = each.checkout
            if not self._holds_lock(checkout):
                continue
            self._remove_draft(checkout)
            if os.access(_BEGUN, os.F_OK, dir_fd=directory):
                with suppress(GitError, OSError), self._index(checkout) as git:
                    _refresh(git)
            os.unlink(checkout.directory + b"/index.lock")

    def _git(self, checkout: Checkout | None = None, draft: bytes | None = None) -> GitRunner:
        if checkout is None:
            # From a work tree's own directory, git logs a move of its branch for HEAD too.
            directory = self.checkouts[0].checkout.directory if self.checkouts else self.directory
            return command.on_host(directory)
        env = {b"GIT_INDEX_FILE": draft} if draft else {}
        if draft and checkout.directory in self._filters:
            # The apply may have brought the guest's settings, whose filters must not run.
            before = self._filters[checkout.directory]
            keys = [key for key, value in _filters(checkout).items() if before.get(key) != value]
            env |= command.with_settings({key: before.get(key, b"") for key in keys})
        return command.on_host(checkout.directory, checkout.top, env)

    def _host_refs(self) -> dict[bytes, str]:
        with dirfd.DirCache(paths.ROOT) as host:
            return formats.host_refs(host, self.directory)

    def _differences(self, side: int) -> dict[bytes, str]:
        """Where the host does not have the old values (0), or the new ones (1)."""
        now = self._host_refs()
        moved = [name for name, pair in self.refs.items() if now.get(name) != pair[side]]
        found = {paths.join(self.directory, name): "changed since the apply" for name in moved}
        own = {each.checkout.directory for each in self.checkouts}
        for other in layout.checkouts(self.directory):
            name = layout.rebased_branch(other) or head_of(other.directory)
            is_new = side == 1 and other.directory in self.added
            if name in self.refs and other.directory not in own and not is_new:
                found[paths.join(self.directory, name)] = f"checked out in {text.show(other.top)}"
        for each in self.checkouts:
            checkout = each.checkout
            if head_of(checkout.directory) != each.heads[side]:
                found[checkout.directory + b"/HEAD"] = "another branch is checked out now"
                continue
            rows = index.rows(self._git(checkout)) if each.edits else {}
            names = [n for n, pair in each.edits.items() if not _matches(rows.get(n), pair[side])]
            found.update((paths.join(checkout.top, n), "staged since the apply") for n in names)
            edited = index.changed_files(self._git(checkout)) if each.files else set()
            for name in edited.intersection(each.files):
                found[paths.join(checkout.top, name)] = "changed since the apply"
        return found

    def _holds_lock(self, checkout: Checkout) -> bool:
        return worktrees.read(checkout.directory + b"/index.lock") == self.token.encode()

    def _lock(self) -> None:
        """The lock holds the token, by which it is known after a crash."""
        for each in self.checkouts:
            lock, draft = each.checkout.directory + b"/index.lock", self._draft(each.checkout)
            if self._holds_lock(each.checkout):
                continue
            is_locked(each.checkout.directory)
            try:
                with open(draft, "wb") as file:
                    file.write(self.token.encode())
                _link(draft, lock)
            except FileExistsError:
                message = f"{text.show(lock)}: {LOCKED}; try again when it has ended"
                raise ConflictError(message, {os.fsdecode(lock): LOCKED}) from None
            finally:
                self._remove_draft(each.checkout)

    def _draft(self, checkout: Checkout) -> bytes:
        return b"%s/index.chimera-%s" % (checkout.directory, self.token.encode())

    def _remove_draft(self, checkout: Checkout) -> None:
        for ending in (b"", b".lock"):
            with suppress(FileNotFoundError):
                os.unlink(self._draft(checkout) + ending)

    @contextmanager
    def _index(self, checkout: Checkout) -> Iterator[GitRunner]:
        """Git works on a copy, which then takes the index's place."""
        real, draft = checkout.directory + b"/index", self._draft(checkout)
        self._remove_draft(checkout)
        try:
            with suppress(FileNotFoundError):
                shutil.copy2(real, draft)  # By its time, git tells which files to read again.
            yield self._git(checkout, draft)
            with suppress(FileNotFoundError):
                os.rename(draft, real)
        finally:
            self._remove_draft(checkout)

    def _edit_index(self, checkout: Checkout, trees: tuple[str, ...] | None, edits: Edits) -> None:
        if not edits:
            return
        wanted = {name: new for name, (_, new) in sorted(edits.items())}
        with self._index(checkout) as git:
            if trees:
                _refresh(git)
                git.run("read-tree", "-m", "-u", "--no-recurse-submodules", *trees)
            zeros = b"0" * len(git.run("hash-object", "--stdin").strip())
            lines = [b"0 %s\t%s" % (zeros, name) for name in wanted]
            rows = {name: new for name, new in wanted.items() if new and new != INTENDED}
            lines += [b"%o %s\t%s" % (new.mode, new.id.encode(), n) for n, new in rows.items()]
            git.run("update-index", "-z", "--index-info", stdin=_joined(lines))
            if skipped := [name for name, new in rows.items() if new.is_skipped]:
                git.run("update-index", "-z", "--skip-worktree", "--stdin", stdin=_joined(skipped))
            intended = [name for name, new in wanted.items() if new == INTENDED]
            if there := [n for n in intended if os.path.lexists(paths.join(checkout.top, n))]:
                options = ("-N", "-f", "--pathspec-from-file=-", "--pathspec-file-nul")
                git.run("--literal-pathspecs", "add", *options, stdin=_joined(there))

    def _add_objects(self) -> None:
        git = self._git()
        if self._pack is not None and os.pread(self._pack, 4, 8).strip(b"\0"):
            os.lseek(self._pack, 0, os.SEEK_SET)
            git.run("index-pack", "--stdin", "--fsck-objects", stdin=self._pack)
        # The user may have pruned since the plan was made.
        tips = [new for _, new in self.refs.values() if new] + [id for id, _ in self.stashes]
        options = ["--objects", "--quiet", "--stdin", "--not", "--all"]
        if layout.is_partial(self.directory):
            options.insert(0, "--missing=allow-promisor")
        git.run("rev-list", *options, stdin="".join(id + "\n" for id in tips).encode())

    def _move_refs(self, refs: dict[bytes, tuple[str | None, str | None]], why: bytes) -> None:
        """Git cannot delete `a` and make `a/b` at once. No commit is unreachable in between."""
        batches: list[list[bytes]] = [[], [], [], []]
        for name, (old, new) in refs.items():
            before, after = (old or "").encode(), (new or "").encode()
            if not new:
                batches[3 if name.startswith(KEPT) else 1] += [b"delete " + name, before]
            elif not old:
                batches[0 if name.startswith(KEPT) else 2] += [b"create " + name, after]
            else:
                batches[2] += [b"update " + name, after, before]
        for batch in filter(None, batches):
            self._git().run("update-ref", "-m", why, "-z", "--stdin", stdin=_joined(batch))

    def _move_head(self, checkout: Checkout, old: bytes, new: bytes) -> None:
        if old == new:
            return
        # In these words, `git checkout -` finds the earlier branch.
        message = b"checkout: moving from %s to %s" % (formats.short(old), formats.short(new))
        if formats.object_id(new):
            self._git(checkout).run("update-ref", "--no-deref", "-m", message, HEAD, new)
        else:
            self._git(checkout).run("symbolic-ref", "-m", message, HEAD, new)

    def _drop_stashes(self) -> None:
        log = self.directory + b"/logs/" + STASH
        for id, _ in reversed(self.stashes):
            ids = [entry.new for entry in reversed(formats.reflog(worktrees.read(log)))]
            if ids == [id]:
                self._git().run("update-ref", "-d", STASH, id)
            elif id in ids:
                entry = f"refs/stash@{{{ids.index(id)}}}"
                self._git().run("reflog", "delete", "--updateref", "--rewrite", entry)

    def _write_ledger(self, directory: int, content: bytes | None) -> None:
        """It lies in the tree, so that checkpoints and archives have the one that fits."""
        with _tree(directory) as tree, suppress(*dirfd.MISSING):
            inside = tree.at(self.directory)
            dirfd.remove_tree(inside, layout.LEDGER)
            if content is not None:
                with open(os.open(layout.LEDGER, dirfd.CREATE, 0o600, dir_fd=inside), "wb") as out:
                    out.write(content)

    def record(self) -> dict[str, Any]:
        checkouts = [
            {
                "checkout": _texts(each.checkout),
                "heads": _texts(each.heads),
                "edits": {text.decode(name): pair for name, pair in each.edits.items()},
                "trees": each.trees,
                "files": _texts(each.files),
            }
            for each in self.checkouts
        ]
        return {
            "folder": text.decode(self.directory),
            "token": self.token,
            "refs": {text.decode(name): pair for name, pair in self.refs.items()},
            "stashes": [(id, text.decode(message)) for id, message in self.stashes],
            "checkouts": checkouts,
            "added": _texts(self.added),
            "ledgers": self.ledgers and [each and text.decode(each) for each in self.ledgers],
        }


def load(record: dict[str, Any]) -> RepositoryUpdate:
    """Raises ValueError, KeyError or TypeError if the record is damaged."""
    update = RepositoryUpdate(_checked(record["folder"], paths.is_normal))
    update.token = _checked(record["token"], bytes.isalnum).decode()
    update.added = [_checked(path, paths.is_normal) for path in record["added"]]
    for name, (old, new) in dict(record["refs"]).items():
        update.refs[_checked(name, formats.is_ref_name)] = (old and _id(old), new and _id(new))
    update.stashes = [(_id(id), _checked(message)) for id, message in record["stashes"]]
    if record["ledgers"]:
        old, new = record["ledgers"]
        update.ledgers = (None if old is None else _checked(old), _checked(new))
    for each in record["checkouts"]:
        checkout = Checkout(*(_checked(path, paths.is_normal) for path in each["checkout"]))
        before, after = (_checked(head, _is_head) for head in each["heads"])
        edits = {
            _checked(name, formats.is_tracked_name): (_row(old), _row(new))
            for name, (old, new) in dict(each["edits"]).items()
        }
        found = CheckoutUpdate(checkout, (before, after), edits)
        found.files = [_checked(name, formats.is_tracked_name) for name in each["files"]]
        if each["trees"]:
            old, new = map(_id, each["trees"])
            found.trees = (old, new)
        update.checkouts.append(found)
    return update


def _tree(directory: int) -> dirfd.DirCache:
    """That of the workspace which a step's directory lies in."""
    above = (b"../" * depth for depth in range(1, _MAX_NESTING))
    top = next(up for up in above if os.access(up + manifest.FILE, os.F_OK, dir_fd=directory))
    return dirfd.DirCache(top + store.TREE, directory)


def _checked(value: object, is_valid: Callable[[bytes], object] = lambda _: True) -> bytes:
    if not isinstance(value, str) or not is_valid(text.encode(value)):
        raise ValueError("a step has the wrong form")
    return text.encode(value)


def _id(value: object) -> str:
    return _checked(value, formats.object_id).decode()


def _is_head(value: bytes) -> bool:
    return formats.is_ref_name(value) or bool(formats.object_id(value))


def _row(value: Any) -> IndexRow | None:
    if value is None or IndexRow(*value) == INTENDED:
        return value and INTENDED
    return IndexRow(int(value[0]), _id(value[1]), bool(value[2]))


def _texts(some: Iterable[bytes]) -> list[str]:
    return list(map(text.decode, some))


def _joined(lines: Iterable[bytes]) -> bytes:
    return b"".join(line + b"\0" for line in lines)


def _matches(now: IndexRow | None, planned: IndexRow | None) -> bool:
    """Git lists an intended entry as an empty file, and leaves it out if the file is missing."""
    if planned == INTENDED:
        return now is None or now.id in formats.EMPTY_BLOBS
    return (now and now[:2]) == (planned and planned[:2])


def _link(draft: bytes, lock: bytes) -> None:
    try:
        os.link(draft, lock)
    except PermissionError:  # The file system has no hard links.
        with open(draft, "rb") as source, open(lock, "xb") as target:
            target.write(source.read())


def _refresh(git: GitRunner) -> None:
    options = ("-q", "--unmerged", "--ignore-submodules", "--refresh")
    git.run("update-index", *options, accept=(0, 1))


def _filters(checkout: Checkout) -> dict[bytes, bytes]:
    git = command.on_host(checkout.directory, checkout.top)
    listed = git.run("config", "-z", "--get-regexp", r"^filter\.", accept=(0, 1))
    return dict(line.partition(b"\n")[::2] for line in listed.split(b"\0")[:-1])
