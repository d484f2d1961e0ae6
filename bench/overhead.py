"""What Chimera itself costs: the command line, start-up at scale, and memory."""

import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from bench import gateway, scratch, targets, timing, tools, warm
from bench.report import Cell, Row
from bench.scratch import FILES, Scratch
from bench.subprocesses import CHIMERA
from bench.timing import NoFigureError
from chimera import Sandbox, SystemCall, SystemCalls, host_syscall

KEPT = 500

_ROUNDS = 101
_HANDLED = 20_000
_LAUNCHER = "chimera-launcher"[:15]  # as the kernel shortens it


def _command_line(at: Scratch, engine: str, target: float | None) -> Cell:
    def trial(*argv: str) -> float:
        return timing.timed(lambda: tools.run_native(list(argv), at.small))[0]

    chimera = partial(trial, CHIMERA, "run", "--engine", engine, "--rm", "true")
    return Cell.compared(chimera, partial(trial, sys.executable, "-c", "pass"), _ROUNDS, target)


def _run_time(at: Scratch, engine: str, *words: str) -> float:
    argv = [CHIMERA, "run", "--engine", engine, "--rm", *words]
    return timing.timed(lambda: tools.run_native(argv, at.small))[0]


def _default_network(at: Scratch, engine: str, target: float | None) -> Cell:
    run = partial(_run_time, at, engine)
    return Cell.compared(
        partial(run, "true"), partial(run, "--net", "host", "true"), _ROUNDS, target
    )


def _first_connection(at: Scratch, engine: str, target: float | None) -> Cell:
    """Nothing listens on the guest's loopback, so no server's time counts."""
    run = partial(_run_time, at, engine, "bash", "-c")
    trials = {
        "idle": partial(run, ":"),
        "connects": partial(run, "true </dev/tcp/127.0.0.1/9 || true"),
    }
    idle, connects = timing.medians(trials, _ROUNDS).values()
    if isinstance(idle, NoFigureError):
        raise idle
    if isinstance(connects, NoFigureError):
        raise connects
    added = (connects - idle) * 1000
    return Cell(f"+{added:.0f} ms", added, target)


def _kept_run(engine: str, project: Path, state: Path, *, remove: bool = True) -> float:
    """A run that is kept does all that one with --rm does at the start, and surveys the project."""
    with scratch.state_directory(state):
        sandbox = Sandbox(engine=engine)
        seconds, _ = timing.timed(lambda: tools.run_in(sandbox, ["true"], project))
        if remove:
            sandbox.workspace.remove()
    return seconds


def _project_size(at: Scratch, engine: str, target: float | None) -> Cell:
    large, small = (partial(_kept_run, engine, p, at.root / "state") for p in (at.large, at.small))
    return Cell.compared(large, small, _ROUNDS, target)


def _kept_workspaces(at: Scratch, engine: str, target: float | None) -> Cell:
    crowded, empty = (
        partial(_kept_run, engine, at.small, at.root / f"{name}-{engine}")
        for name in ("crowded", "empty")
    )
    for _ in range(KEPT):
        crowded(remove=False)
    return Cell.compared(crowded, empty, _ROUNDS, target)


def _memory(at: Scratch, engine: str, target: float | None) -> Cell:
    """The pause lets the supervisor start all that it does in the background of a long run."""
    script = f"git status -s; tar -xf {shlex.quote(str(at.archive))}; sleep 2"
    argv = [CHIMERA, "run", "--engine", engine, "sh", "-ec", script]
    peaks: dict[int, int] = {}
    deadline = time.monotonic() + timing.PATIENCE
    with (
        tempfile.TemporaryFile(dir=at.root) as log,
        subprocess.Popen(argv, cwd=at.large, stdin=subprocess.DEVNULL, stderr=log) as run,
    ):
        while run.poll() is None:
            _note_peaks(run.pid, peaks)
            if time.monotonic() > deadline:
                run.kill()
            time.sleep(0.002)
        log.seek(0)
        said = log.read()
    tools.output_of(run.returncode, b"", said)
    if b" added" not in said:
        raise NoFigureError("the run recorded no changes")
    megabytes = sum(peaks.values()) * 1024 / 1e6
    return Cell(f"{megabytes:.1f} MB", megabytes, target)


def _note_peaks(pid: int, peaks: dict[int, int]) -> None:
    """The highest resident size so far, in KiB, of a process and the launchers below it."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        peaks[pid] = int(status.partition("VmHWM:")[2].split()[0])
        for child in children:
            if Path(f"/proc/{child}/comm").read_text().strip() == _LAUNCHER:
                _note_peaks(int(child), peaks)
            else:
                peaks.pop(int(child), None)  # It was seen before it became the guest.
    except (OSError, IndexError):
        pass  # It has just ended.


def _guest_memory(at: Scratch, engine: str, target: float | None) -> Cell:
    """What a shell that has read the project holds at its peak, beyond a native one."""
    script = "for f in src/*/*/*; do read line < $f; done; grep VmHWM /proc/$$/status"
    argv = ["sh", "-ec", script]
    inside = tools.run_in(Sandbox(rm=True, engine=engine), argv, at.large)
    native = tools.run_native(argv, at.large)
    megabytes = (int(inside.split()[1]) - int(native.split()[1])) * 1024 / 1e6
    return Cell(f"{megabytes:.1f} MB", megabytes, target)


class _Forwarder(SystemCalls):
    calls = ("getppid",)
    heard = 0

    def handle(self, call: SystemCall) -> None:
        self.heard += 1
        call.set_result(host_syscall(call))


def _handler(at: Scratch, engine: str, target: float | None) -> Cell:
    if engine == "kernel":
        return Cell("none")
    argv = [str(at.caller), str(_HANDLED)]
    log = at.temporary / "strace.log"

    def handled() -> float:
        handler = _Forwarder()
        sandbox = Sandbox(rm=True, engine=engine, system_calls=handler)
        seconds, _ = timing.timed(lambda: tools.run_in(sandbox, argv, at.small))
        if handler.heard != _HANDLED:
            raise NoFigureError(f"the handler heard {handler.heard} calls")
        return seconds

    def traced() -> float:
        strace = ["strace", "-qq", "-o", str(log), "-e", "trace=getppid", *argv]
        return timing.timed(lambda: tools.run_native(strace, at.small))[0]

    return Cell.compared(handled, traced, 7, target)


ROWS: dict[str, tuple[str, Callable[[Scratch, str, float | None], Cell]]] = {
    targets.COMMAND_LINE: ("`chimera run --rm true`, to `python -c pass`", _command_line),
    targets.DEFAULT_NETWORK: ("the same, to a run with `--net host`", _default_network),
    targets.FIRST_CONNECTION: ("added by a guest's first connection", _first_connection),
    targets.PROJECT_SIZE: (f"start-up in a project of {FILES:,} files, to one", _project_size),
    targets.KEPT_WORKSPACES: (f"start-up beside {KEPT} kept workspaces, to none", _kept_workspaces),
    targets.MEMORY: (f"supervisor's peak memory, {FILES:,} files written", _memory),
    targets.GUEST_MEMORY: ("memory added to a guest process", _guest_memory),
    targets.HANDLER: (f"{_HANDLED:,} calls forwarded by a Python handler, to strace", _handler),
    **warm.ROWS,
    **gateway.ROWS,
}


def measure(name: str, at: Scratch, chosen: Collection[str]) -> Row:
    label, cell = ROWS[name]
    cells = {}
    for engine in (name for name in tools.ENGINES if name in chosen):
        try:
            cells[engine] = cell(at, engine, targets.of(engine, name))
        except NoFigureError as error:
            cells[engine] = Cell.missing(error)
    return Row(label, cells)
