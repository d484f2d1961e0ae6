"""`cluster.map` beside a local pool on the same processors.

Each command starts from a branch of one workspace, and ends with its diff. The local rate is the
better of two pools with a place for each processor: a `Pool` with threads, and processes that each
start their own sandboxes. The cluster has two nodes that share the processors, in a network
Run it alone with `python -m bench.cluster`.
"""

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

from tools import raycluster

from bench import scratch, subprocesses
from chimera import Pool, Sandbox, Workspace, cluster

TARGET = 1 / 0.7
"""The local rate over that of `map`."""
ROUNDS, BASE_FILES = 5, 20
COMMANDS = {
    "one small write": (["sh", "-c", "echo made > made"], 25),
    "a short Python test": (
        [sys.executable, "-B", "-c", "import unittest; open('made', 'w').write('made')"],
        10,
    ),
}
"""Each with how many of it a round has for each processor."""

_own_base: Workspace | None = None


def _finish(box: Sandbox, command: list[str]) -> int:
    try:
        box.run(command, check=True, capture_output=True)
    finally:
        box.close()
    changes = box.workspace.diff()
    box.workspace.remove()
    return len(changes)


def _in_process(url: str, command: list[str]) -> int:
    global _own_base  # Its own, so that the processes never wait for each other.
    _own_base = _own_base or Workspace.pull(url)
    return _finish(Sandbox(from_=_own_base, net="none"), command)


def _rate(way: Callable[[list[list[str]]], list[int]], commands: list[list[str]]) -> float:
    began = time.perf_counter()
    counts = way(commands)
    seconds = time.perf_counter() - began
    if counts != [BASE_FILES + 1] * len(commands):
        raise RuntimeError("a command of the cluster benchmark did not make its change")
    return len(commands) / seconds


def _measure(url: str, cpus: int) -> list[tuple[str, float, float, str]]:
    spawn = multiprocessing.get_context("spawn")
    with (
        Pool(cpus, from_=Workspace.pull(url), net="none") as pool,
        ThreadPoolExecutor(cpus) as threads,
        ProcessPoolExecutor(cpus, spawn) as processes,
    ):
        ways: list[Callable[[list[list[str]]], list[int]]] = [
            lambda some: list(threads.map(lambda each: _finish(pool.get(), each), some)),
            lambda some: list(processes.map(partial(_in_process, url), some)),
            lambda some: [len(each.changes) for each in cluster.map(some, from_=url) if each.ok],
        ]
        found = []
        for label, (command, count) in COMMANDS.items():
            commands = [command] * count * cpus
            rounds = [[_rate(way, commands) for way in ways] for _ in range(1 + ROUNDS)][1:]
            pooled, forked, mapped = map(statistics.harmonic_mean, zip(*rounds, strict=True))
            ratio = max(pooled, forked) / mapped
            detail = (
                f"{100 / ratio:.0f}%; {mapped:.1f} a second, against {pooled:.1f} for a Pool "
                f"and {forked:.1f} for processes"
            )
            found.append((f"a local pool's rate over that of map: {label}", ratio, TARGET, detail))
    return found


def _inside() -> list[tuple[str, float, float, str]]:
    os.environ.update(RAY_worker_niceness="0")  # As the pools have. Ray's default is 15.
    cpus = len(os.sched_getaffinity(0))
    with scratch.made() as at:
        os.chdir(at.small)
        box = Sandbox()
        box.run(f"for n in $(seq {BASE_FILES}); do seq 300 > $n; done", shell=True, check=True)
        url = box.workspace.push(f"file://{at.root}/shelf/base")
        (home := at.root / "home").mkdir()
        with raycluster.running(home, [{"num_cpus": n} for n in (cpus - cpus // 2, cpus // 2)]):
            return _measure(url, cpus)


def rows() -> list[tuple[str, float, float, str]]:
    """Label, measured value, the most that it should be, and detail."""
    if not find_spec("ray"):
        raise RuntimeError("Ray is not installed; run `pip install '.[ray]'`")
    return list(map(tuple, subprocesses.in_closed_network(_inside)))
