"""The cost of warm commands, of pools, of many commands and sandboxes, and of --audit."""

import gc
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, chdir
from functools import partial
from pathlib import Path

from bench import targets, timing, tools, workloads
from bench.report import Cell
from bench.scratch import Scratch
from bench.timing import NoFigureError
from chimera import ChimeraError, Pool, Sandbox

COMMANDS, SANDBOXES = 10_000, 100

_WARM_UP = 500
# Long enough for a pool to refill.
_PAUSE = 0.1


def _seconds(run: Callable[..., subprocess.CompletedProcess[bytes]]) -> float:
    def work() -> str:
        return tools.output_of(run(["true"]).returncode, b"", b"")

    return timing.timed(work)[0]


def _command(at: Scratch, engine: str, target: float | None) -> Cell:
    with Sandbox(rm=True, engine=engine) as box:
        return Cell.compared(
            lambda: _seconds(box.run), lambda: _seconds(subprocess.run), 1001, target
        )


def _first_command(at: Scratch, engine: str, target: float | None) -> Cell:
    def pooled() -> float:
        time.sleep(_PAUSE)
        with ExitStack() as taken:
            return _seconds(lambda argv: taken.enter_context(pool.get()).run(argv))

    def bubblewrap() -> float:
        time.sleep(_PAUSE)
        return timing.timed(lambda: tools.bubblewrap(at, ["true"], at.small))[0]

    with Pool(2, rm=True, engine=engine) as pool:
        return Cell.compared(pooled, bubblewrap, 31, target)


def _held() -> tuple[float, int]:
    """Resident megabytes and descriptors, of this process and all below it."""
    gc.collect()
    pids, kilobytes, descriptors = [os.getpid()], 0, 0
    for pid in pids:
        facts = Path(f"/proc/{pid}/status").read_text()
        kilobytes += int(facts.partition("VmRSS:")[2].split()[0])
        descriptors += len(os.listdir(f"/proc/{pid}/fd")) if pid == pids[0] else 0
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            pids += map(int, children.read_text().split())
    return kilobytes * 1024 / 1e6, descriptors


def _many_commands(at: Scratch, engine: str, target: float | None) -> Cell:
    readings = []
    with Sandbox(engine=engine) as box:
        for count in (_WARM_UP, COMMANDS):
            for _ in range(count):
                box.run(["true"], capture_output=True, check=True)
            time.sleep(_PAUSE)
            readings.append(_held())
    box.workspace.remove()
    megabytes, descriptors = (after - before for before, after in zip(*readings, strict=True))
    return Cell(f"{descriptors:+} descriptors, {megabytes:+.1f} MB", megabytes, target)


def _many_sandboxes(at: Scratch, engine: str, target: float | None) -> Cell:
    before = _held()
    with ExitStack() as stack:
        boxes = [stack.enter_context(Sandbox(rm=True, engine=engine)) for _ in range(SANDBOXES)]
        for number, box in enumerate(boxes):
            box.run(f"echo {number} > own", shell=True, check=True)
        found = [int(box.run(["cat", "own"], capture_output=True).stdout) for box in boxes]
        if found != list(range(SANDBOXES)):
            raise NoFigureError("the sandboxes' files were mixed up")
        megabytes, descriptors = (
            (now - then) / SANDBOXES for then, now in zip(before, _held(), strict=True)
        )
    return Cell(f"{megabytes:.1f} MB and {descriptors:.0f} descriptors each")


def _audit(at: Scratch, engine: str, target: float | None) -> Cell:
    def audited(argv: list[str], cwd: Path) -> str:
        return tools.run_in(Sandbox(rm=True, engine=engine, audit=True), argv, cwd)

    native = tools.Tool(tools.NATIVE, tools.run_native, copy_on_write=False)
    job = workloads.WORKLOADS["build"].job(at)
    trial, base = (
        partial(workloads.trial, tool, job) for tool in (tools.Tool(engine, audited), native)
    )
    return Cell.compared(trial, base, 5, target)


Measure = Callable[[Scratch, str, float | None], Cell]


def _in_project(measure: Measure) -> Measure:
    def measured(at: Scratch, engine: str, target: float | None) -> Cell:
        try:
            with chdir(at.small):
                return measure(at, engine, target)
        except ChimeraError as error:
            raise NoFigureError(str(error)) from None

    return measured


ROWS: dict[str, tuple[str, Measure]] = {
    name: (label, _in_project(measure))
    for name, label, measure in (
        (targets.WARM, 'a warm `run(["true"])`, to `subprocess.run`', _command),
        (targets.POOL, "a pooled sandbox's first command, to bubblewrap", _first_command),
        (targets.COMMANDS, f"growth over {COMMANDS:,} warm commands", _many_commands),
        (targets.SANDBOXES, f"{SANDBOXES} sandboxes up at once", _many_sandboxes),
        (targets.AUDIT, "the C build with `--audit`, to native", _audit),
    )
}
