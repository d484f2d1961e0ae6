"""The ways to run a command: natively, under each of Chimera's engines, and under each peer.

Each is called from this process, captures the output, and discards what was written if it can.
"""

import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.scratch import Scratch
from bench.timing import PATIENCE, AbsentError, NoFigureError
from chimera import ChimeraError, Sandbox
from chimera.policy import options

try:
    import sandlock
except ImportError:
    sandlock = None

NATIVE, BUBBLEWRAP = "native", "bubblewrap"
ENGINES = tuple(engine for engine in options.ENGINES if engine != "auto")
NAMES = (NATIVE, *ENGINES, BUBBLEWRAP, "proot", "sandlock")


@dataclass(frozen=True)
class Tool:
    name: str
    run: Callable[[list[str], Path], str]
    """Runs a command in a directory, and returns its output. Raises NoFigureError."""
    copy_on_write: bool = True


def output_of(status: int, stdout: bytes, stderr: bytes) -> str:
    if status:
        last = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise NoFigureError(f"status {status}: {last or 'no message'}")
    return stdout.decode(errors="replace")


def run_native(argv: list[str], cwd: Path) -> str:
    try:
        done = subprocess.run(argv, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError:
        raise AbsentError(f"{argv[0]} is not installed") from None
    return output_of(done.returncode, done.stdout, done.stderr)


def run_in(sandbox: Sandbox, argv: list[str], cwd: Path) -> str:
    try:
        done = sandbox.run(argv, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True)
    except ChimeraError as error:
        raise NoFigureError(str(error)) from None
    return output_of(done.returncode, done.stdout, done.stderr)


def _chimera(engine: str, argv: list[str], cwd: Path) -> str:
    return run_in(Sandbox(rm=True, engine=engine), argv, cwd)


def bubblewrap(scratch: Scratch, argv: list[str], cwd: Path) -> str:
    area = str(scratch.area)
    view = ["--ro-bind", "/", "/", "--overlay-src", area, "--tmp-overlay", area]
    system = ["--dev", "/dev", "--proc", "/proc"]
    walls = ["--unshare-all", "--share-net", "--die-with-parent"]
    return run_native(["bwrap", *view, *system, *walls, "--chdir", str(cwd), *argv], cwd)


def _proot(argv: list[str], cwd: Path) -> str:
    return run_native(["proot", "-w", str(cwd), *argv], cwd)


def _sandlock(scratch: Scratch, argv: list[str], cwd: Path) -> str:
    if sandlock is None:
        raise AbsentError("the Python package sandlock is not installed")
    try:
        done = sandlock.Sandbox(
            fs_readable=["/"],
            fs_writable=[str(scratch.area), "/dev/null"],
            workdir=str(scratch.area),
            fs_storage=str(scratch.root / "sandlock"),
            cwd=str(cwd),
            on_exit="abort",
        ).run(argv, timeout=PATIENCE)
    except (sandlock.SandlockError, RuntimeError) as error:
        raise NoFigureError(str(error)) from None
    return output_of(done.exit_code, done.stdout, (done.error or "").encode() or done.stderr)


def every(scratch: Scratch) -> list[Tool]:
    return [
        Tool(NATIVE, run_native, copy_on_write=False),
        *(Tool(engine, partial(_chimera, engine)) for engine in ENGINES),
        Tool(BUBBLEWRAP, partial(bubblewrap, scratch)),
        Tool("proot", _proot, copy_on_write=False),
        Tool("sandlock", partial(_sandlock, scratch)),
    ]


def versions() -> list[str]:
    """Of the peers that are installed."""
    found = []
    for name, program in ((BUBBLEWRAP, "bwrap"), ("proot", "proot")):
        if shutil.which(program):
            words = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
            numbers = [word for word in words.split() if word.lstrip("v")[:1].isdigit()]
            found.append(" ".join([name, *numbers[:1]]))
    return found + ([f"sandlock {sandlock.__version__}"] if sandlock else [])
