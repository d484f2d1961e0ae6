"""The work that every tool is timed on. Each workload prints proof that it was done."""

import hashlib
import shlex
import shutil
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench import packages, scratch, targets, timing, tools
from bench.report import Cell, Row
from bench.scratch import CHECKED_OUT, FILES, Scratch
from bench.timing import NoFigureError

SPAWNS = 200
CALLS = 3_000_000

_HASHINGS = 10
_FIBONACCI = "f = lambda n: n if n < 2 else f(n - 1) + f(n - 2); print(f(34))"


@dataclass(frozen=True)
class Job:
    project: Path
    argv: list[str]
    proof: str


@dataclass(frozen=True)
class Workload:
    label: str
    job: Callable[[Scratch], Job]
    rounds: int
    is_long: bool = False
    """A native run warms the caches, in place of a whole round."""


def _shell(project: Path, script: str, proof: object) -> Job:
    return Job(project, ["sh", "-ec", script], str(proof))


def _start(at: Scratch) -> Job:
    return Job(at.small, ["true"], "")


def _build(at: Scratch) -> Job:
    return _shell(at.c_program, "make -s -j2; ./program", scratch.C_UNITS * scratch.C_FUNCTIONS)


def _search(at: Scratch) -> Job:
    script = f"git status --porcelain; grep -r {scratch.NEEDLE} src | wc -l"
    return _shell(at.large, script, FILES // scratch.NEEDLE_EVERY)


def _unpack(at: Scratch) -> Job:
    script = f"tar -xf {shlex.quote(str(at.archive))}; rm -rv unpacked | grep -c txt; ls"
    return _shell(at.small, script, f"{FILES}\nREADME")


def _spawn(at: Scratch) -> Job:
    script = f"n=0; while [ $n -lt {SPAWNS} ]; do /bin/true; n=$((n + 1)); done; echo $n"
    return _shell(at.small, script, SPAWNS)


def _python(at: Scratch) -> Job:
    return Job(at.small, [sys.executable, "-c", _FIBONACCI], "5702887")


def _gzip(at: Scratch) -> Job:
    script = f"gzip < {shlex.quote(str(at.numbers))} | gunzip | wc -l"
    return _shell(at.small, script, scratch.NUMBERS)


def _sha256sum(at: Scratch) -> Job:
    digest = hashlib.sha256(at.numbers.read_bytes()).hexdigest()
    argv = ["sha256sum", *[str(at.numbers)] * _HASHINGS]
    return Job(at.small, argv, "\n".join([f"{digest}  {at.numbers}"] * _HASHINGS))


def _getppid(at: Scratch) -> Job:
    return Job(at.small, [str(at.caller), str(CALLS)], str(CALLS))


def _pip(at: Scratch) -> Job:
    """Into a new virtual environment, whose Python then imports each package."""
    pip = [sys.executable, "-m", "pip", "--python=env", "--isolated", "--no-cache-dir", "--quiet"]
    # The fetched ones may lie in the user's home, which is closed to guests.
    copies = shutil.copytree(packages.PIP.directory(), at.area / "wheels", dirs_exist_ok=True)
    wheels = ["--no-index", f"--find-links={copies}", *packages.REQUIREMENTS]
    names = list(packages.WHEELS)
    check = f"import {', '.join(names)}, importlib.metadata as m; print(*map(m.version, {names}))"
    commands = (
        [sys.executable, "-m", "venv", "--without-pip", "env"],
        [*pip, "install", *wheels],
        ["env/bin/python", "-c", check],
    )
    script = "; ".join(map(shlex.join, commands))
    return _shell(at.small, script, " ".join(packages.WHEELS.values()))


def _npm(at: Scratch) -> Job:
    """Node then loads each package."""
    each = "name => (require(name), require(name + '/package.json').version)"
    commands = (
        ["npm", "ci", "--offline", "--silent", *packages.NPM_ALONE],
        ["node", "-p", f"{list(packages.MODULES)}.map({each}).join(' ')"],
    )
    script = "; ".join(map(shlex.join, commands))
    return _shell(at.node_project, script, " ".join(packages.MODULES.values()))


def _checkout(at: Scratch) -> Job:
    """The clone borrows the repository's objects, so all that it writes is the checkout."""
    clone = f"git clone -q --shared {shlex.quote(str(at.repository))} clone"
    return _shell(at.small, f"{clone}; find clone/src -type f | wc -l", CHECKED_OUT)


WORKLOADS = {
    targets.START: Workload("run `true`", _start, 101),
    "build": Workload("C build, `make -j2`", _build, 7),
    "search": Workload(f"`git status` and `grep -r`, {FILES:,} files", _search, 11),
    "unpack": Workload(f"unpack and delete {FILES:,} files", _unpack, 7),
    "spawn": Workload(f"{SPAWNS} spawns", _spawn, 21),
    "python": Workload("recursive Python", _python, 7),
    "gzip": Workload("`gzip` and `gunzip`, 22 MB", _gzip, 7),
    "sha256sum": Workload("`sha256sum`, 220 MB", _sha256sum, 7),
    "getppid": Workload(f"{CALLS:,} calls of `getppid`", _getppid, 7),
    "pip": Workload("`pip install` of local wheels", _pip, 3, is_long=True),
    "npm": Workload("`npm ci --offline`", _npm, 3, is_long=True),
    "checkout": Workload(f"git checkout of {CHECKED_OUT:,} files", _checkout, 3, is_long=True),
}


def trial(tool: tools.Tool, job: Job) -> float:
    try:
        seconds, output = timing.timed(lambda: tool.run(job.argv, job.project))
    finally:
        strays = scratch.clean(job.project)
    if output.strip() != job.proof:
        raise NoFigureError(f"it printed {output.strip()[:60]!r}, not {job.proof!r}")
    if strays and tool.copy_on_write:
        raise NoFigureError("its writes reached the host")
    return seconds


def measure(name: str, at: Scratch, chosen: Collection[str]) -> Row:
    """Start-up is compared with bubblewrap's, and all else with a native run."""
    workload = WORKLOADS[name]
    base = tools.BUBBLEWRAP if name == targets.START else tools.NATIVE
    rivals = [tool for tool in tools.every(at) if tool.name in (*chosen, tools.NATIVE, base)]
    try:
        job = workload.job(at)
    except NoFigureError as error:
        return Row(workload.label, {tool.name: Cell.missing(error) for tool in rivals})
    trials = {tool.name: partial(trial, tool, job) for tool in rivals}
    if workload.is_long:
        timing.medians({tools.NATIVE: trials[tools.NATIVE]}, 1, warm_up=0)
    figures = timing.medians(trials, workload.rounds, warm_up=0 if workload.is_long else 1)
    cells = {
        tool: Cell.timing(figure, None if tool == base else figures[base], targets.of(tool, name))
        for tool, figure in figures.items()
    }
    return Row(workload.label, cells)
