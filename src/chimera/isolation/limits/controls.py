"""Sets the limits of a cgroup, and reads from its counters which were hit."""

import os
import time

from chimera import text
from chimera.errors import SetupError
from chimera.isolation.limits import cgroup, hits
from chimera.isolation.limits.hits import LimitHits
from chimera.linux import host
from chimera.policy.options import Policy

CONTROLLERS = {
    "mem": {b"memory"},
    "cpu": {b"cpu"},
    "pids": {b"pids"},
    "io_rbps": {b"io"},
    "io_wbps": {b"io", b"memory"},  # Without memory, nobody knows whose a cached write is.
}

_PERIOD, _MAX_PERIOD, _MIN_QUOTA = 100_000, 1_000_000, 1000
_MAX_PIDS = 1 << 22
_INIT = 1
_RATES = {"io_rbps": b"rbytes=", "io_wbps": b"wbytes="}
# The kernel does not count the times that it held a disk back. A rate this near the limit shows it.
_NEARLY, _RATE_WINDOW = 0.8, 1.0


def quota(processors: float) -> bytes:
    period = _PERIOD if processors * _PERIOD >= _MIN_QUOTA else _MAX_PERIOD
    if processors * period < _MIN_QUOTA:
        raise SetupError("--cpu cannot be less than 0.001, the least that the kernel deals out")
    return b"%d %d" % (min(processors, 1e6) * period, period)


class Controls:
    """The interface files of the guests' cgroup."""

    def __init__(
        self, directory: bytes, policy: Policy, names: list[str], limit_hits: LimitHits
    ) -> None:
        self._directory, self._policy, self._names, self._hits = (
            directory,
            policy,
            names,
            limit_hits,
        )
        self._files: dict[bytes, int] = {}
        self._seen = {"mem": 0, "pids": 0, "cpu": 0}
        self._moved: dict[tuple[str, bytes], int] = {}
        self._moved_at = time.monotonic()

    def _set(self, name: bytes, value: bytes) -> None:
        cgroup.write(self._directory + b"/" + name, value)

    def impose(self) -> None:
        policy = self._policy
        if policy.pids and "pids" in self._names:
            self._set(b"pids.max", b"%d" % min(policy.pids + _INIT, _MAX_PIDS))
        if policy.cpu and "cpu" in self._names:
            self._set(b"cpu.max", quota(policy.cpu))
        rates = [(b"rbps", policy.io_rbps), (b"wbps", policy.io_wbps)]
        if setting := b" ".join(b"%s=%d" % (key, max(rate, 2)) for key, rate in rates if rate):
            self._throttle(setting)
        if policy.mem and "mem" in self._names:
            if os.path.exists(self._directory + b"/memory.swap.max"):
                self._set(b"memory.swap.max", b"0")
            self._set(b"memory.max", b"%d" % policy.mem)

    def _throttle(self, rates: bytes) -> None:
        """The kernel has no limit for all disks together, so each gets its own."""
        disks = 0
        for name in os.listdir(b"/sys/block"):
            try:
                number = host.read(b"/sys/block/%s/dev" % name).strip()
            except FileNotFoundError:  # a hidden path to a disk that has another name
                continue
            try:
                self._set(b"io.max", number + b" " + rates)
            except OSError as error:
                raise SetupError(
                    f"the kernel cannot limit the rate of the disk {text.show(name)} "
                    f"({error.strerror}); leave out --io-rbps and --io-wbps"
                ) from None
            disks += 1
        if not disks:
            raise SetupError("this host shows no disk to limit; leave out --io-rbps and --io-wbps")

    def _read(self, name: bytes) -> bytes:
        if name not in self._files:
            self._files[name] = os.open(self._directory + b"/" + name, os.O_RDONLY)
        return os.pread(self._files[name], 65536, 0)

    def _increase(self, limit: str, name: bytes, key: bytes) -> int:
        """How far a counter has risen."""
        if limit not in self._names:
            return 0
        words = self._read(name).split()
        before, self._seen[limit] = self._seen[limit], int(words[words.index(key) + 1])
        return self._seen[limit] - before

    def _peak(self, name: bytes, otherwise: int) -> int:
        try:
            return int(self._read(name))
        except FileNotFoundError:  # before Linux 5.19, or 6.1 for pids
            return otherwise

    def poll(self) -> None:
        policy, add = self._policy, self._hits.add
        try:
            if killed := self._increase("mem", b"memory.events", b"oom_kill"):
                # The kills of a machine that ran out of memory are counted here too.
                if b"\noom 0\n" not in self._read(b"memory.events"):
                    add("mem", self._peak(b"memory.peak", policy.mem or 0), hits.KILLED, killed)
            if refused := self._increase("pids", b"pids.events", b"max"):
                # Before Linux 6.11, this also counts the forks that an outer cgroup refused.
                if self._peak(b"pids.peak", _MAX_PIDS) >= (policy.pids or 0):
                    add("pids", policy.pids or 0, hits.REFUSED, refused)
            if not self._seen["cpu"] and self._increase("cpu", b"cpu.stat", b"nr_throttled"):
                add("cpu", policy.cpu or 0, hits.SLOWED)
            if policy.io_rbps or policy.io_wbps:
                self._poll_rates()
        except OSError:
            pass  # systemd has removed the scope of a sandbox that has ended.

    def _poll_rates(self) -> None:
        passed = time.monotonic() - self._moved_at
        if passed < _RATE_WINDOW:
            return
        self._moved_at += passed
        for line in self._read(b"io.stat").splitlines():
            for name, key in _RATES.items():
                if (limit := getattr(self._policy, name)) and key in line:
                    which, moved = (name, line.split()[0]), int(line.partition(key)[2].split()[0])
                    rate = (moved - self._moved.get(which, 0)) / passed
                    self._moved[which] = moved
                    if rate >= _NEARLY * limit:
                        self._hits.add(name, round(rate), hits.SLOWED)

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])
