"""Measurements that need a process of their own: a command's peak memory, or a closed network."""

import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chimera.linux import abi

CHIMERA = str(Path(sysconfig.get_path("scripts"), "chimera"))

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1

# A child inherits its parent's peak memory, so a small process starts it and reports.
_WATCH = """
import os, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, 1, sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)]
started = time.perf_counter()
child = os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Place:
    """Where commands run. One that fails raises RuntimeError."""

    cwd: Path
    env: dict[str, str]

    def call(self, *argv: str) -> str:
        done = subprocess.run(argv, cwd=self.cwd, env=self.env, capture_output=True, text=True)
        if done.returncode:
            last = done.stderr.strip().rpartition("\n")[2]
            raise RuntimeError(f"{Path(argv[0]).name} failed: {last or 'no message'}")
        return done.stdout

    def watch(self, output: Path, *argv: str) -> tuple[float, float]:
        """A command's seconds and peak megabytes. What it prints goes to `output`."""
        report = self.call(sys.executable, "-S", "-c", _WATCH, str(output), *argv)
        seconds, megabytes = map(float, report.split())
        return seconds, megabytes


def in_closed_network(measure: Callable[[], object]) -> Any:
    """The result, through JSON, of a module's function that ran where there is only loopback.

    A process cannot leave a namespace, so another one enters it, before it imports the module.
    """
    name = measure.__name__
    script = "from bench import subprocesses; subprocesses.close_network(); "
    script += f"from {measure.__module__} import {name}; subprocesses.report({name}())"
    checkout = Place(Path(__file__).parents[1], dict(os.environ))
    return json.loads(checkout.call(sys.executable, "-c", script).splitlines()[-1])


def report(result: object) -> None:
    print(f"\n{json.dumps(result)}")


def close_network() -> None:
    uid, gid = os.geteuid(), os.getegid()
    flags = abi.CLONE_NEWNET | (abi.CLONE_NEWUSER if uid else 0)
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
