"""Compiles the programs with clang, once for each version of their source."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from chimera import native, text
from chimera.errors import SetupError
from chimera.guard import layout
from chimera.linux import abi

CACHE = "/var/cache/chimera"

_COMPILERS = ("clang", *(f"clang-{version}" for version in range(30, 11, -1)))
_CALLS = ("open", "creat", "openat", "openat2", "connect", "execve", "execveat")


def flags(machine: str = abi.MACHINE, calls: dict[str, int] = abi.SYSCALLS) -> list[str]:
    values = {
        f"MACHINE_{machine}": 1,
        "MAX_SANDBOXES": layout.MAX_SANDBOXES,
        "MAX_WATCHES": layout.MAX_WATCHES,
        # While rules are replaced, the old and the new are both there.
        "MAX_BRANCHES": (layout.MAX_SANDBOXES + 1) * layout.MAX_NAMES,
        "MAX_STEPS": layout.MAX_STEPS,
        "COMMAND_SIZE": layout.COMMAND_SIZE,
        **{f"NR_{name}": calls[name] for name in _CALLS if name in calls},
    }
    fixed = "-target bpf -mcpu=v2 -O2 -g -Wall -nostdinc -fno-stack-protector -fno-strict-aliasing"
    return [*fixed.split(), *(f"-D{name}={value}" for name, value in values.items())]


def source() -> Path:
    return Path(native.program("bpf/guard.c"))


def compiled(cache: str = CACHE) -> Path:
    """The object file, which is made in `cache` unless it is there."""
    digest = hashlib.sha256(" ".join(flags()).encode())
    for path in sorted(source().parent.glob("*.[ch]")):
        digest.update(path.read_bytes())
    built = Path(cache, f"guard-{digest.hexdigest()[:16]}.o")
    os.makedirs(cache, 0o755, exist_ok=True)
    _check_own(built.parent)
    if not built.exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            fresh = Path(scratch, built.name)
            _compile(fresh)
            fresh.chmod(0o644)
            with fresh.open("rb") as file:
                os.fsync(file.fileno())
            fresh.rename(built)
    _check_own(built)
    return built


def _check_own(path: Path) -> None:
    status = path.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise SetupError(
            f"another user can change {text.show(str(path))}, and so what the kernel would run; "
            "remove it"
        )


def _compile(into: Path) -> None:
    clang = next(filter(None, map(shutil.which, _COMPILERS)), None)
    if clang is None:
        raise SetupError(
            "the guard compiles its programs with clang, which is not on PATH; install the "
            "package clang"
        )
    argv = [clang, *flags(), "-c", str(source()), "-o", str(into)]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        lines = done.stderr.splitlines() or [b"it said nothing"]
        first = next((line for line in lines if b"error" in line), lines[0])
        raise SetupError(
            f"{text.show(clang)} cannot compile the guard's programs ({text.show(first)}); "
            "install clang 14 or later, with its BPF target"
        )
