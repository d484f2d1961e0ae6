"""`workspace push` to SeaweedFS: its requests, what a small change sends, and its memory.

The server and every client run in a network namespace of their own, with no route out. A tap
between them counts the requests and the bytes of their bodies.

Run it alone with `python -m bench.remote`, after `python tools/seaweedfs.py`.
"""

import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from tools import s3server, seaweedfs

from bench.review import _CHIMERA, _WATCH, _WRITE
from chimera.linux import abi, folders

FILES = 20_000
SMALLER, LARGER = 200_000_000, 2_000_000_000
REQUESTS_TARGET, CHANGE_TARGET = 99.0, 1.0
FLAT_TARGET = 1.25
"""Peak memory at LARGER, over that at SMALLER."""

_INSIDE = "--inside"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


class _Case:
    def __init__(self, root: Path, tap: s3server.Tap) -> None:
        self._root, self._project, self._tap = root, root / "project", tap
        self._project.mkdir()
        self._env = {name: value for name, value in os.environ.items() if name in ("PATH", "HOME")}
        self._env |= {**tap.variables, "CHIMERA_HOME": str(root / "state")}

    def call(self, *argv: str) -> str:
        done = subprocess.run(
            argv, cwd=self._project, env=self._env, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"a step of the push benchmark failed: {done.stderr}")
        return done.stdout

    def measure(self, *words: str) -> tuple[float, float, int, int]:
        """Seconds, peak MB, requests and bytes sent."""
        self._tap.seen.clear()
        watch = (sys.executable, "-S", "-c", _WATCH, str(self._root / "output"))
        seconds, megabytes = map(float, self.call(*watch, _CHIMERA, "workspace", *words).split())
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
        self.call(_CHIMERA, "workspace", "rm", name, "pulled")
        return figures


def _measure(case: _Case) -> list[tuple[str, float, float, str]]:
    case.call(_CHIMERA, "run", "--name", "first", "true")
    case.push("first")  # It waits until the server takes writes.
    case.call(_CHIMERA, "run", "--name", "many", sys.executable, "-c", _WRITE, str(FILES), "plain")
    seconds, _, requests, first = case.push("many")
    case.call(_CHIMERA, "run", "-w", "many", "sh", "-c", "echo more >> files/100/10000.txt")
    _, _, _, second = case.push("many")
    pulled, _, pull_requests, _ = case.pull("many")

    pushes, pulls = [], []
    for size in (SMALLER, LARGER):
        name = f"large{size}"
        case.call(_CHIMERA, "run", "--name", name, "sh", "-c", f"head -c {size} /dev/urandom > big")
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


def _close_network() -> None:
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


def _inside(weed: str) -> list[tuple[str, float, float, str]]:
    _close_network()
    # /tmp is often in memory, and projects are on disks.
    root = Path(tempfile.mkdtemp(prefix="chimera-bench-", dir=os.environ.get("TMPDIR", "/var/tmp")))
    try:
        (root / "server").mkdir()
        with s3server.serving(weed, root / "server") as tap:
            return _measure(_Case(root.resolve(), tap))
    finally:
        # A workspace holds read-only folders, which shutil.rmtree cannot empty.
        with folders.Folders(bytes(root.parent)) as above:
            folders.remove_tree(*above.locate(b"/" + os.fsencode(root.name)))


def rows() -> list[tuple[str, float, float, str]]:
    """Label, measured value, the most that it should be, and detail."""
    weed = seaweedfs.find()
    if not weed:
        raise RuntimeError("SeaweedFS is not installed; run `python tools/seaweedfs.py`")
    # A process cannot leave a namespace, so another one enters it.
    argv = [sys.executable, "-m", "bench.remote", _INSIDE, weed]
    done = subprocess.run(argv, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
    return [tuple(row) for row in json.loads(done.stdout)]


if __name__ == "__main__":
    if sys.argv[1:2] == [_INSIDE]:
        json.dump(_inside(sys.argv[2]), sys.stdout)
    else:
        for label, value, target, detail in rows():
            verdict = "ok" if value <= target else "MISSED"
            print(f"{label:64} {value:7.2f}  at most {target:<5g} {verdict:6}  {detail}")
