"""Reads and writes the commits and trees of a temporary repository."""

import hashlib
import os
import subprocess
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from chimera import text
from chimera.workspace.git.command import GitError, GitRunner
from chimera.workspace.git.formats import TREE, GitEntry

MAX_DEPTH = 400
MAX_PATHS = 5_000_000
"""A few small trees that hold each other many times can stand for billions of paths."""
MAX_READ = 64 << 20
_SIGNATURES = (b"gpgsig", b"mergetag")

Diff = dict[bytes, tuple[GitEntry | None, GitEntry | None]]


class OverlapError(GitError):
    """A file and a directory would have one name."""

    def __init__(self, name: bytes) -> None:
        super().__init__(f"{text.show(name)} would be both a file and a directory")


class CommitObject(NamedTuple):
    """A parsed commit."""

    tree: str
    parents: tuple[str, ...]
    headers: tuple[bytes, ...]
    """The others, but for signatures, which no rewritten commit can keep."""
    message: bytes

    @property
    def subject(self) -> str:
        return text.decode(self.message.strip().partition(b"\n")[0])


class Objects:
    """The object database of one temporary repository."""

    def __init__(self, directory: bytes, git: GitRunner, object_format: str) -> None:
        self.directory, self.git, self._format = directory, git, object_format
        self._hash_size = hashlib.new(object_format, usedforsecurity=False).digest_size
        self._readers: dict[str, subprocess.Popen[bytes]] = {}
        self._commits: dict[str, CommitObject] = {}

    def close(self) -> None:
        for reader in self._readers.values():
            with suppress(BrokenPipeError), reader:
                reader.kill()
        self._readers.clear()

    def _ask(self, option: str, id: str) -> tuple[list[bytes], subprocess.Popen[bytes]]:
        if option not in self._readers:
            self._readers[option] = self.git.start("cat-file", option, stderr=subprocess.DEVNULL)
        reader = self._readers[option]
        assert reader.stdin and reader.stdout
        with suppress(BrokenPipeError):
            os.write(reader.stdin.fileno(), id.encode() + b"\n")
        answer = reader.stdout.readline().split()
        if not answer:  # git gives up on an object that a partial clone lacks.
            with self._readers.pop(option):
                pass
        return answer, reader

    def kind(self, id: str) -> bytes | None:
        """None if it is missing."""
        answer = self._ask("--batch-check", id)[0]
        return answer[1] if len(answer) == 3 else None

    def read(self, id: str, kind: bytes) -> bytes:
        answer, reader = self._ask("--batch", id)
        if len(answer) != 3:
            raise GitError(f"the object {id[:12]} is missing")
        if answer[1] != kind or int(answer[2]) > MAX_READ:
            self.close()
            raise GitError(f"the object {id[:12]} is no {kind.decode()}, or is over 64 MiB")
        assert reader.stdout
        return reader.stdout.read(int(answer[2]) + 1)[:-1]

    def name(self, kind: bytes, content: bytes) -> str:
        whole = b"%s %d\0%s" % (kind, len(content), content)
        return hashlib.new(self._format, whole, usedforsecurity=False).hexdigest()

    def write(self, kind: bytes, content: bytes) -> str:
        id = self.name(kind, content)
        directory = b"%s/objects/%s" % (self.directory, id[:2].encode())
        os.makedirs(directory, exist_ok=True)
        with suppress(FileExistsError), open(b"%s/%s" % (directory, id[2:].encode()), "xb") as file:
            file.write(zlib.compress(b"%s %d\0%s" % (kind, len(content), content), 1))
        return id

    def commit(self, id: str) -> CommitObject:
        if id not in self._commits:
            head, _, message = self.read(id, b"commit").partition(b"\n\n")
            first, *lines = head.replace(b"\n ", b"\0").split(b"\n")
            parents = []
            while lines and lines[0].startswith(b"parent "):
                parents.append(lines.pop(0)[7:].decode())
            kept = [
                line.replace(b"\0", b"\n ") for line in lines if not line.startswith(_SIGNATURES)
            ]
            tree = first.removeprefix(b"tree ").decode()
            self._commits[id] = CommitObject(tree, tuple(parents), tuple(kept), message)
        return self._commits[id]

    def write_commit(self, commit: CommitObject) -> str:
        lines = [f"tree {commit.tree}", *(f"parent {id}" for id in dict.fromkeys(commit.parents))]
        head = b"\n".join([*(line.encode() for line in lines), *commit.headers])
        return self.write(b"commit", head + b"\n\n" + commit.message)

    def tree_of(self, commit: str | None) -> str | None:
        return self.commit(commit).tree if commit else None

    def between(self, tips: Iterable[str | None], known: Iterable[str | None]) -> list[str]:
        """The commits that only `tips` lead to, with parents first."""
        wanted = [id for id in tips if id]
        if not wanted:
            return []
        listed = "".join(f"{id}\n" for id in (*wanted, *(f"^{id}" for id in known if id)))
        options = ("--topo-order", "--reverse", "--ignore-missing", "--stdin")
        return self.git.run("rev-list", *options, stdin=listed.encode()).decode().split()

    def is_ancestor(self, old: str | None, new: str | None) -> bool:
        return old == new or not self.between([old], [new])

    def _entries(self, tree: str | None) -> dict[bytes, GitEntry]:
        content, offset, found = self.read(tree, b"tree") if tree else b"", 0, {}
        while offset < len(content):
            end = content.index(b"\0", offset) + 1
            mode, _, name = content[offset : end - 1].partition(b" ")
            offset = end + self._hash_size
            found[name] = GitEntry(int(mode, 8), content[end:offset].hex())
        return found

    def diff(self, old: str | None, new: str | None) -> Diff:
        """The files that differ between two trees."""
        found: Diff = {}
        pending, budget = [(b"", old, new)], MAX_PATHS
        while pending:
            prefix, old, new = pending.pop()
            if old == new:
                continue
            before, after = self._entries(old), self._entries(new)
            budget -= len(before) + len(after)
            if budget < 0 or prefix.count(b"/") > MAX_DEPTH:
                raise GitError(f"a commit has over {MAX_PATHS:,} paths or {MAX_DEPTH} levels")
            for name in {name for name, _ in before.items() ^ after.items()}:
                pair = (before.get(name), after.get(name))
                trees = [each.id if each and each.mode == TREE else None for each in pair]
                was, now = (each if each and each.mode != TREE else None for each in pair)
                if any(trees):
                    pending.append((prefix + name + b"/", trees[0], trees[1]))
                if was != now:
                    found[prefix + name] = (was, now)
        return found

    def files(self, tree: str | None) -> dict[bytes, GitEntry]:
        return {name: new for name, (_, new) in self.diff(None, tree).items() if new}

    def entry(self, tree: str | None, name: bytes) -> GitEntry | None:
        """None for a directory too."""
        found = GitEntry(TREE, tree) if tree else None
        for part in name.split(b"/"):
            found = self._entries(found.id).get(part) if found and found.mode == TREE else None
        return found if found and found.mode != TREE else None

    def edit(self, tree: str | None, edits: Mapping[bytes, GitEntry | None]) -> str:
        """A tree with these files set or removed. Raises OverlapError."""
        return self._edit(tree, edits, b"") or self.write(b"tree", b"")

    def _edit(
        self, tree: str | None, edits: Mapping[bytes, GitEntry | None], prefix: bytes
    ) -> str | None:
        if prefix.count(b"/") > MAX_DEPTH:
            raise GitError(f"a path has over {MAX_DEPTH} levels")
        entries = self._entries(tree)
        trees = {name: each.id for name, each in entries.items() if each.mode == TREE}
        files = {name: each for name, each in entries.items() if each.mode != TREE}
        below: dict[bytes, dict[bytes, GitEntry | None]] = {}
        for path, entry in edits.items():
            name, slash, rest = path.partition(b"/")
            if slash:
                below.setdefault(name, {})[rest] = entry
            elif entry:
                files[name] = entry
            else:
                files.pop(name, None)
        for name, inner in below.items():
            if id := self._edit(trees.pop(name, None), inner, prefix + name + b"/"):
                trees[name] = id
        if both := trees.keys() & files.keys():
            raise OverlapError(prefix + min(both))
        rows = [(name, name, entry) for name, entry in files.items()]
        rows += [(name + b"/", name, GitEntry(TREE, id)) for name, id in trees.items()]
        content = b"".join(
            b"%o %s\0%s" % (entry.mode, name, bytes.fromhex(entry.id))
            for _, name, entry in sorted(rows)
        )
        return self.write(b"tree", content) if content else None
