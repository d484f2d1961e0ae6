"""Pinning a large project, beside `git worktree add`. A run with --live is taken off each time."""

import os
import statistics
import time
from pathlib import Path

from bench import scratch
from bench.subprocesses import CHIMERA, Place

ROUNDS = 3
FIRST_TARGET, SECOND_TARGET = 1.0, 0.2


def _seconds(place: Place, *argv: str) -> float:
    os.sync()
    started = time.perf_counter()
    place.call(*argv)
    return time.perf_counter() - started


def _blocks(top: Path) -> int:
    """A file with several names counts once."""
    return sum({each.st_ino: each.st_blocks for each in map(os.lstat, top.rglob("*"))}.values())


def rows() -> list[tuple[str, float, float, str]]:
    """Label, measured value, the most that it should be, and detail."""
    seconds: dict[str, list[float]] = {"git": [], "first": [], "second": []}
    with scratch.directory() as root:
        project = root / "project"
        scratch.git(root, "clone", "-q", str(scratch.Scratch(root).repository), project.name)
        for number in range(ROUNDS):
            state, linked = root / f"state{number}", root / f"linked{number}"
            place = Place(project, {**os.environ, "CHIMERA_HOME": str(state)})
            add = ("git", "worktree", "add", "-q", "--detach", str(linked))
            seconds["git"].append(_seconds(place, *add))
            plain = _seconds(place, CHIMERA, "run", "--live", "true")
            seconds["first"].append(_seconds(place, CHIMERA, "run", "--pin", "true") - plain)
            before = _blocks(state)
            seconds["second"].append(_seconds(place, CHIMERA, "run", "--pin", "true") - plain)
            grown, checked_out = _blocks(state) - before, _blocks(linked)
    git, first, second = map(statistics.median, seconds.values())
    label, rival = f"pin of {scratch.CHECKED_OUT:,} files", "times git worktree add"
    sizes = f"{grown // 2:,} kB against {checked_out // 2:,} kB"
    return [
        (f"{label}, {rival}", first / git, FIRST_TARGET, f"{first:.2f} s against {git:.2f} s"),
        (f"second {label}, {rival}", second / git, SECOND_TARGET, f"{second:.2f} s"),
        (f"second {label}, space, {rival}", grown / checked_out, SECOND_TARGET, sizes),
    ]
