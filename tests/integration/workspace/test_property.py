"""Random work done natively is the oracle for the same work done in a sandbox and applied.

CHIMERA_TEST_SEEDS=500 tries more.
"""

import contextlib
import os
import random
import sys
from pathlib import Path

import pytest

from chimera import ConflictError, Workspace
from chimera.errors import UsageError
from integration.workspace import operations
from support.workspaces import picture

SEEDS = [
    pytest.param(seed, marks=pytest.mark.long if seed >= 4 else ())
    for seed in range(int(os.environ.get("CHIMERA_TEST_SEEDS", "12")))
]


class Twins:
    """The project, and a copy of it in which the guest's work is done natively."""

    def __init__(self, scratch, seed):
        self.scratch, self.rng, self.workspace = scratch, random.Random(seed), None
        self.native = scratch.root / "native"
        self.native.mkdir()
        for operation in self.invent(40, links=False):
            operations.perform(*operation)

    def invent(self, count, **options):
        done = []
        with contextlib.chdir(self.native):
            for _ in range(count):
                done.append(operations.choose(self.rng, **options))
                operations.perform(*done[-1])
        return done

    def work(self, **options):
        done = self.invent(self.rng.randrange(1, 25), **options)
        flags = ["-w", self.workspace.id] if self.workspace else ["--name", "work"]
        program = [sys.executable, "-S", operations.__file__]
        self.scratch.chimera("run", *flags, *program, input=repr(done))
        self.workspace = Workspace.open("work")

    def apply_some(self):
        changes = self.workspace.diff()
        chosen = self.rng.sample(changes, min(len(changes), 2))
        try:
            return self.workspace.apply(*(change.path for change in chosen)).changes
        except UsageError as error:
            if "replaces a file of the host's" not in str(error):
                raise
            return []

    def assert_applied(self):
        self.workspace.apply()
        assert picture(self.scratch.project) == picture(self.native)
        assert self.workspace.diff() == []


@pytest.mark.parametrize("seed", SEEDS)
def test_applied_work_equals_native_work_and_undo_restores(unsynced, seed):
    twins = Twins(unsynced, seed)
    first = picture(unsynced.project)
    twins.work()
    twins.work()
    changes = twins.workspace.diff()
    assert picture(unsynced.project) == first

    for _ in range(2):
        twins.assert_applied()
        if changes:
            twins.workspace.undo()
        assert picture(unsynced.project) == first
        assert twins.workspace.diff() == changes


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS)
def test_any_mix_of_resume_partial_apply_and_undo_ends_like_native_work(unsynced, seed):
    twins = Twins(unsynced, seed)
    for _ in range(3):
        # Copy-up splits a host's hard links, so none are made before the last apply.
        twins.work(links=False)
        before = picture(unsynced.project)
        applied = (
            twins.apply_some() if twins.rng.random() < 0.6 else twins.workspace.apply().changes
        )
        if twins.rng.random() < 0.5:
            twins.work(links=False)
        if applied and twins.rng.random() < 0.6:
            twins.workspace.undo()
            assert picture(unsynced.project) == before
    twins.assert_applied()


def _lines(names):
    files = filter(operations.is_file, names)
    return {name: set(Path(name).read_text().splitlines()) for name in files}


@pytest.mark.parametrize("seed", SEEDS)
def test_no_host_edit_is_lost(unsynced, seed):
    twins = Twins(unsynced, seed)
    first = picture(unsynced.project)
    first_lines = _lines(first)
    twins.work()
    for _ in range(twins.rng.randrange(1, 10)):
        operations.perform(*operations.choose(twins.rng, links=False))
    edited = picture(unsynced.project)
    typed = {name: new - first_lines.get(name, set()) for name, new in _lines(edited).items()}

    conflicts = twins.workspace.apply(dry_run=True).conflicts
    if conflicts:
        with pytest.raises(ConflictError):
            twins.workspace.apply()
    assert picture(unsynced.project) == edited
    applied = twins.workspace.apply(skip_conflicts=True)

    now, guests = picture(unsynced.project), picture(twins.native)
    for name in edited.keys() - first.keys():
        assert name in now
    for name in first.keys() - edited.keys():
        # It may only be back as something of the guest's that replaced it anyway.
        assert name not in now or guests[name]["mode"][0] != first[name]["mode"][0]
    for name in edited:
        for fact in ("mode", "target", "xattrs"):
            if name not in first or first[name].get(fact) != edited[name].get(fact):
                assert now[name].get(fact) == edited[name].get(fact), (name, fact)
    now_lines = _lines(now)
    for name, lines in typed.items():
        assert lines <= now_lines.get(name, set())

    if applied.changes:
        twins.workspace.undo()
        assert picture(unsynced.project) == edited
    if twins.workspace.apply(force=True, dry_run=True).conflicts == {}:
        if twins.workspace.apply(force=True).changes:
            twins.workspace.undo()
        assert picture(unsynced.project) == edited
