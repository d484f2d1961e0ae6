"""`diff` and `apply` of many changed files, beside `find -ls` and `cp -a` plus `sync`.

Each apply but the first follows an undo, and so must hash the host's files again. That makes the
figure for modified files an upper bound.
"""

import os
import statistics
import sys
from pathlib import Path

from bench import scratch
from bench.subprocesses import CHIMERA, Place

FEW, MANY = 5_000, 50_000
ROUNDS = 3
DIFF_TARGET, APPLY_TARGET, MEMORY_TARGET = 4.0, 3.0, 150.0
LINEAR_TARGET = 1.25
"""The time a file at MANY, over that at FEW."""

# Files of about 1 kB, 100 to a directory. Every other edit keeps the size, so diff has to read it.
WRITE = """
import os, sys
count, edited = int(sys.argv[1]), sys.argv[2] == "edited"
for number in range(count):
    folder = f"files/{number // 100}"
    if number % 100 == 0:
        os.makedirs(folder, exist_ok=True)
    first = "first\\n" if not edited else "FIRST\\n" if number % 2 else "a longer first\\n"
    with open(f"{folder}/{number}.txt", "w") as file:
        file.write(first + f"a line of file number {number} in the project\\n" * 24)
"""


class _Case:
    """A project, and a workspace in which `count` of its files are added or modified."""

    def __init__(self, root: Path, kind: str, count: int) -> None:
        self._root, self._project, self._count = root, root / "project", count
        self._project.mkdir(parents=True)
        self._place = Place(self._project, {**os.environ, "CHIMERA_HOME": str(root / "state")})
        write = [sys.executable, "-c", WRITE, str(count)]
        if kind == "modified":
            self._place.call(*write, "plain")
        self._place.call(CHIMERA, "run", "--name", "bench", *write, "edited")
        (workspace,) = (root / "state/workspaces").iterdir()
        self._changed = str(workspace / "tree" / self._project.relative_to("/") / "files")
        self.seconds: dict[str, list[float]] = {"find": [], "diff": [], "cp": [], "apply": []}
        self.megabytes = {"diff": 0.0, "apply": 0.0}

    def _time(self, name: str, *argv: str) -> str:
        output = self._root / "output"
        os.sync()
        seconds, megabytes = self._place.watch(output, *argv)
        self.seconds[name].append(seconds)
        if name in self.megabytes:
            self.megabytes[name] = max(self.megabytes[name], megabytes)
        return output.read_text()

    def round(self, number: int) -> None:
        self._time("find", "find", self._changed, "-ls")
        listed = self._time("diff", CHIMERA, "workspace", "diff", "bench")
        if listed.count(".txt\n") != self._count:
            raise RuntimeError("diff did not list every changed file")
        copy = str(self._root / f"copy{number}")
        self._time("cp", "sh", "-c", 'cp -a "$0" "$1" && sync', self._changed, copy)
        self._time("apply", CHIMERA, "workspace", "apply", "bench")
        self._place.call("diff", "-rq", copy, "files")
        if number + 1 < ROUNDS:
            self._place.call(CHIMERA, "workspace", "undo", "bench")

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])


def rows() -> list[tuple[str, float, float, str]]:
    """Label, measured value, the most that it should be, and detail."""
    found = []
    with scratch.directory() as root:
        for kind in ("added", "modified"):
            few, many = (_Case(root / f"{kind}{n}", kind, n) for n in (FEW, MANY))
            for number in range(ROUNDS):
                few.round(number)
                many.round(number)
            for name, rival, spelled, target in (
                ("diff", "find", "find -ls", DIFF_TARGET),
                ("apply", "cp", "cp -a and sync", APPLY_TARGET),
            ):
                own, theirs, small = many.median(name), many.median(rival), few.median(name)
                label = f"{name} of {MANY:,} {kind} files"
                found += [
                    (
                        f"{label}, times {spelled}",
                        own / theirs,
                        target,
                        f"{own:.2f} s against {theirs:.2f} s",
                    ),
                    (
                        f"{label}, time a file over that of {FEW:,}",
                        own / MANY / (small / FEW),
                        LINEAR_TARGET,
                        f"{own:.2f} s against {small:.2f} s",
                    ),
                    (
                        f"{label}, peak MB",
                        many.megabytes[name],
                        MEMORY_TARGET,
                        f"{few.megabytes[name]:.0f} MB at {FEW:,}",
                    ),
                ]
    return found
