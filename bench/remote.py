"""`workspace push` to SeaweedFS: its requests, what a small change sends, and its memory.

The server and every client run in a network namespace of their own, with no route out. A tap
between them counts the requests and the bytes of their bodies.
"""

import os
import sys
from pathlib import Path

from tools import s3server, seaweedfs

from bench import scratch, subprocesses
from bench.review import WRITE
from bench.subprocesses import CHIMERA

FILES = 20_000
SMALLER, LARGER = 200_000_000, 2_000_000_000
REQUESTS_TARGET, CHANGE_TARGET = 99.0, 1.0
FLAT_TARGET = 1.25
"""Peak memory at LARGER, over that at SMALLER."""


class _Case:
    def __init__(self, root: Path, tap: s3server.Tap) -> None:
        self._root, self._project, self._tap = root, root / "project", tap
        self._project.mkdir()
        env = {name: value for name, value in os.environ.items() if name in ("PATH", "HOME")}
        env |= {**tap.variables, "CHIMERA_HOME": str(root / "state")}
        self._place = subprocesses.Place(self._project, env)
        self.call = self._place.call

    def measure(self, *words: str) -> tuple[float, float, int, int]:
        """Seconds, peak MB, requests and bytes sent."""
        self._tap.seen.clear()
        seconds, megabytes = self._place.watch(self._root / "output", CHIMERA, "workspace", *words)
        return seconds, megabytes, len(self._tap.seen), sum(each.size for each in self._tap.seen)

    def push(self, name: str) -> tuple[float, float, int, int]:
        return self.measure("push", name, f"s3://{s3server.BUCKET}/{name}/work")

    def pull(self, name: str) -> tuple[float, float, int, int]:
        """Also checks that the files arrived as they were, and removes both workspaces."""
        figures = self.measure("pull", f"s3://{s3server.BUCKET}/{name}/work", "--name", "pulled")
        trees = [
            self._root / "state/workspaces" / os.readlink(self._root / "state/names" / each)
            for each in (name, "pulled")
        ]
        self.call("diff", "-rq", *(f"{tree}/tree{self._project}" for tree in trees))
        self.call(CHIMERA, "workspace", "rm", name, "pulled")
        return figures


def _measure(case: _Case) -> list[tuple[str, float, float, str]]:
    case.call(CHIMERA, "run", "--name", "first", "true")
    case.push("first")  # It waits until the server takes writes.
    case.call(CHIMERA, "run", "--name", "many", sys.executable, "-c", WRITE, str(FILES), "plain")
    seconds, _, requests, first = case.push("many")
    case.call(CHIMERA, "run", "-w", "many", "sh", "-c", "echo more >> files/100/10000.txt")
    _, _, _, second = case.push("many")
    pulled, _, pull_requests, _ = case.pull("many")

    pushes, pulls = [], []
    for size in (SMALLER, LARGER):
        name = f"large{size}"
        case.call(CHIMERA, "run", "--name", name, "sh", "-c", f"head -c {size} /dev/urandom > big")
        pushes.append(case.push(name))
        pulls.append(case.pull(name))
    return [
        (
            f"push of {FILES:,} small files, requests",
            requests,
            REQUESTS_TARGET,
            f"{seconds:.1f} s; the pull takes {pull_requests} and {pulled:.1f} s",
        ),
        (
            "push after a change to one of them, % of the first push's bytes",
            100 * second / first,
            CHANGE_TARGET,
            f"{second:,} against {first:,}",
        ),
        *(
            (
                f"{verb} of a {LARGER / 1e9:g} GB file, peak memory over {SMALLER / 1e9:g} GB's",
                large[1] / small[1],
                FLAT_TARGET,
                f"{large[1]:.0f} MB against {small[1]:.0f} MB; {large[0]:.0f} s",
            )
            for verb, (small, large) in (("push", pushes), ("pull", pulls))
        ),
    ]


def _inside() -> list[tuple[str, float, float, str]]:
    weed = seaweedfs.find()
    if not weed:
        raise RuntimeError("SeaweedFS is not installed; run `python tools/seaweedfs.py`")
    with scratch.directory() as root:
        (root / "server").mkdir()
        with s3server.serving(weed, root / "server") as tap:
            return _measure(_Case(root, tap))


def rows() -> list[tuple[str, float, float, str]]:
    """Label, measured value, the most that it should be, and detail."""
    return list(map(tuple, subprocesses.in_closed_network(_inside)))
