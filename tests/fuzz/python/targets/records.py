"""A workspace's own files, each read by itself."""

import os

from chimera.workspace import bases, manifest
from chimera.workspace.apply import journal
from chimera.workspace.state import State
from fuzz.python import jail, mutations, samples


class _InDirectory:
    is_structured = True

    def __init__(self):
        self._fd = os.open(jail.INPUTS, os.O_RDONLY)

    def _put(self, name, given):
        with mutations.building():
            content = mutations.damaged(mutations.lines(given["rows"]), given["damage"])
        (jail.INPUTS / name.decode()).write_bytes(content)


class Manifest:
    watched = ("chimera.workspace.manifest", "chimera.policy.options")
    is_structured = True

    def seeds(self):
        portable = {"spelling": "portable", "whiteout": "a" * 48, "name": "work"}
        grants = {"mapped": [["rw", "/a", "/b"]], "env": ["A=b"], "agent": ["claude"], "net": "nat"}
        grants |= {"rootfs": "/a", "secret": ["K@a.test"], "publish": ["1:2"], "judge": "no"}
        return [samples.MANIFEST, samples.MANIFEST | portable | {"policy": grants}]

    def take(self, fields):
        try:
            read = manifest.decode(mutations.spell(fields))
        except ValueError:
            return False
        assert manifest.decode(read.encode()) == read
        return True


class Bases(_InDirectory):
    watched = ("chimera.workspace.bases",)

    def seeds(self):
        return [{"rows": samples.BASES[-3:], "damage": [[-1, " "]]}]

    def take(self, given):
        self._put(bases.FILE, given)
        try:
            records, _ = bases.read(self._fd)
        except ValueError:
            return False
        bases.write(self._fd, bases.FILE, records)
        assert bases.read(self._fd)[0] == records
        return True


class Journal(_InDirectory):
    """An undo acts on the host by what this says, so nothing in it may be of another type."""

    watched = ("chimera.workspace.apply.journal",)

    def seeds(self):
        old, directory = ["file", 420, 4, 5, 6, 7, 8, 9], list(State("folder", 0o755))
        rows = [["apply", "ee6fecf3", 2, 1], ["swap", "/p/a", old, [["", [*old, "ab", ""]]]]]
        rows += [["folder", "/p", directory, directory, {"user.a": [None, "00"]}]]
        rows += [["read_only", "/p", 7, 0o500], ["retired", ["/p/a"]]]
        return [{"rows": rows, "damage": damage} for damage in ([], [[0, "["]])]

    def take(self, given):
        self._put(journal.FILE, given)
        try:
            read = journal.Journal.read(self._fd)
        except ValueError:
            return False
        states = [state for each in read.entries for _, state in [(b"", each.old), *each.staged]]
        states += [state for each in read.directories for state in (each.old, each.new)]
        assert all(list(map(type, each)) == list(map(type, State(""))) for each in states)
        numbers = [read.began, read.since, *(n for each in read.read_only for n in each[1:])]
        assert all(type(each) is int for each in numbers)
        assert all(read.spare(n, it.path).startswith(b"/") for n, it in enumerate(read.entries))
        read.write(self._fd)
        assert journal.Journal.read(self._fd).directories == read.directories
        return True
