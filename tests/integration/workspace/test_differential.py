"""Random work in a sandbox, beside a host that writes before, during and after each step.

Where the two work in different directories, the same operations done natively are the oracle. Where
they share files, nothing that the host wrote may be lost. CHIMERA_TEST_SEEDS=500 tries more.
"""

import contextlib
import itertools
import os
import random
import shlex
import sys
from pathlib import Path

import pytest

from chimera import ConflictError, Workspace
from chimera.linux import calls
from integration.workspace import operations
from support.scratch import ENGINES as EVERY_ENGINE
from support.workspaces import LINES, picture, running

SEEDS = [
    pytest.param(seed, marks=pytest.mark.long if seed >= 4 else ())
    for seed in range(int(os.environ.get("CHIMERA_TEST_SEEDS", "8")))
]
ENGINES = [name for name in EVERY_ENGINE if name in ("kernel", "dispatch", "translate")]


def timeless(root):
    """An apply gives what it writes the time of the apply."""
    found = picture(root)
    for facts in found.values():
        facts.pop("mtime", None)
    return found


@contextlib.contextmanager
def interleaved(monkeypatch, rng, write):
    """Has the host `write` just before some of the calls by which an apply changes anything."""
    is_writing = False

    def wrapped(real):
        def call(*arguments, **options):
            nonlocal is_writing
            if not is_writing and rng.random() < 0.08:
                is_writing = True
                try:
                    write()
                finally:
                    is_writing = False
            return real(*arguments, **options)

        return call

    with monkeypatch.context() as patched:
        for name in ("rename", "mkdir", "unlink", "link", "chmod", "utime"):
            patched.setattr(os, name, wrapped(getattr(os, name)))
        patched.setattr(calls, "renameat2", wrapped(calls.renameat2))
        yield


class Apart:
    """The guest has one directory and the host another. `native` gets the work of both."""

    def __init__(self, scratch, seed):
        self.scratch, self.rng, self.workspace = scratch, random.Random(seed), None
        self.native = scratch.root / "native"
        for root, name in itertools.product((scratch.project, self.native), ("guest", "host")):
            (root / name).mkdir(parents=True)
        for name in ("guest", "host"):
            self.on_host(name, 20)

    def invent(self, name, count):
        done = []
        with contextlib.chdir(self.native / name):
            for _ in range(count):
                done.append(operations.choose(self.rng, links=False))
                operations.perform(*done[-1])
        return done

    def on_host(self, name="host", count=2):
        done = self.invent(name, count)
        with contextlib.chdir(self.scratch.project / name):
            for operation in done:
                operations.perform(*operation)

    def run(self):
        flags = ["--engine", self.rng.choice(ENGINES), "--show", operations.__file__]
        flags += ["-w", self.workspace.id] if self.workspace else []
        program = shlex.join([sys.executable, "-S", operations.__file__])
        with running(self.scratch, *flags) as guest:
            self.on_host()
            done = ascii(self.invent("guest", self.rng.randrange(1, 20)))
            guest.do(f"(cd guest; {program} <<< {shlex.quote(done)})")
            self.on_host()
        self.workspace = Workspace.open(guest.id)
        self.on_host()


@pytest.mark.parametrize("seed", SEEDS)
def test_work_in_other_directories_ends_as_it_would_natively(unsynced, monkeypatch, seed):
    apart, guests = Apart(unsynced, seed), unsynced.project / "guest"
    for _ in range(2):
        before = picture(guests)
        apart.run()
        assert picture(guests) == before
        if apart.rng.random() < 0.5:
            continue
        with interleaved(monkeypatch, apart.rng, apart.on_host):
            applied = apart.workspace.apply()
        assert timeless(unsynced.project) == timeless(apart.native)
        if applied.changes and apart.rng.random() < 0.5:
            with interleaved(monkeypatch, apart.rng, apart.on_host):
                apart.workspace.undo()
            assert picture(guests) == before

    apart.workspace.apply()

    assert timeless(unsynced.project) == timeless(apart.native)
    assert apart.workspace.diff() == []


class Together:
    """Both sides edit the same few files. Each line that the host writes is unique."""

    FILES = ("a", "b", "c", "dir/d", "dir/e")

    def __init__(self, scratch, seed):
        self.scratch, self.rng, self.written = scratch, random.Random(seed), []
        scratch.write(dict.fromkeys(self.FILES, LINES))

    def on_host(self):
        path = self.scratch.project / self.rng.choice((*self.FILES, "new", "dir/new"))
        line, how = f"host {len(self.written)}\n", self.rng.randrange(3)
        try:
            os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
        except BlockingIOError:
            return  # The apply holds a lease, and cannot give it up while this thread waits.
        except FileNotFoundError:
            pass
        if how == 0 or not path.exists():
            with path.open("a") as file:
                file.write(line)
        else:
            lines = path.read_text().splitlines(keepends=True)
            lines.insert(self.rng.randrange(len(lines) + 1), line)
            draft = path if how == 1 else self.scratch.home / "draft"
            draft.write_text("".join(lines))
            draft.replace(path)
        self.written.append(line)

    def guests_step(self):
        """It drops lines of the host's only by writing what it read before."""
        name = self.rng.choice(self.FILES)
        seen, number = "seen_" + name[-1], self.rng.randrange(1, 10)
        return self.rng.choice(
            [
                f"{seen}=$(cat {name})",
                f"touch {name}",
                f"echo guest >> {name}",
                f"sed -i 's/^line {number}$/guest/' {name}",
                f"mv {name} aside; mv aside {name}",
                f'printf "%s\\nguest\\n" "${seen}" > {name}',
                f'printf "%s\\n" "${seen}" 1<> {name}; truncate -s $((${{#{seen}}} + 1)) {name}',
                f'chmod +x {name}; echo "${{{seen}/line {number}/guest}}" > t; mv t {name}',
            ]
        )

    def run(self, *flags):
        with running(self.scratch, "--engine", self.rng.choice(ENGINES), *flags) as guest:
            guest.do("; ".join(f"seen_{name[-1]}=$(cat {name})" for name in self.FILES))
            for _ in range(self.rng.randrange(2, 9)):
                if self.rng.random() < 0.4:
                    self.on_host()
                guest.do(self.guests_step())
        return Workspace.open(guest.id)

    def assert_nothing_is_lost(self):
        files = [path for path in self.scratch.project.rglob("*") if path.is_file()]
        assert list(self.scratch.project.rglob(".chimera-*")) == []
        kept = "".join(map(Path.read_text, files))
        assert [line for line in self.written if line not in kept] == []


@pytest.mark.parametrize("seed", SEEDS)
def test_no_line_of_the_hosts_is_lost(unsynced, monkeypatch, seed):
    together = Together(unsynced, seed)
    together.on_host()
    workspace = together.run()
    for _ in range(2):
        together.on_host()
        applied = None
        with (
            contextlib.suppress(ConflictError),
            interleaved(monkeypatch, together.rng, together.on_host),
        ):
            applied = workspace.apply(skip_conflicts=True)
        together.assert_nothing_is_lost()
        if applied and applied.changes and together.rng.random() < 0.6:
            with (
                contextlib.suppress(ConflictError),
                interleaved(monkeypatch, together.rng, together.on_host),
            ):
                workspace.undo()
            together.assert_nothing_is_lost()
        together.run("-w", workspace.id)

    workspace.apply(skip_conflicts=True)

    together.assert_nothing_is_lost()
