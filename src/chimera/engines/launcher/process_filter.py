"""Without a pid namespace, lets a guest signal and tune guests, and nobody else."""

import errno
import os

from chimera.engines.launcher.traps import Trap
from chimera.linux import abi, host
from chimera.linux.notify import Listener, Notification

# Calls that act on the process in their first argument, with no check that Landlock takes part in.
TUNING_CALLS = (
    "prlimit64",
    "sched_setaffinity",
    "sched_setparam",
    "sched_setscheduler",
    "sched_setattr",
)
PRIORITY_CALLS = ("setpriority", "ioprio_set")
SIGNAL_CALLS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
# Landlock keeps these to the sandbox at every ABI.
PRYING_CALLS = (
    "process_vm_readv",
    "process_vm_writev",
    "get_robust_list",
    "move_pages",
    "migrate_pages",
)
PROCESS_CALLS = (*TUNING_CALLS, *PRIORITY_CALLS, *SIGNAL_CALLS, *PRYING_CALLS, "setpgid", "fcntl")

_MAX_GENERATIONS = 10_000


def _signed(value: int) -> int:
    return (value & 0xFFFFFFFF ^ 0x80000000) - 0x80000000


def _family(pid: int) -> tuple[int, int] | None:
    """The parent and the process group."""
    try:
        fields = host.stat_fields(pid)
        return int(fields[1]), int(fields[2])
    except (OSError, IndexError):
        return None


def is_guest(pid: int, keeper: int, caller: int = -1) -> bool | None:
    """None if there is no such process. The keeper adopts every orphan, so all descend from it."""
    current = pid
    for _ in range(_MAX_GENERATIONS):
        family = _family(current)
        if family is None and current == pid:
            return None
        if family is None:
            current = pid  # An ancestor has just ended, and someone has adopted its children.
        elif family[0] == caller:  # which is how init ends them if the keeper has died
            return True
        elif family[0] == keeper or family[0] <= 1:
            return family[0] == keeper and current != pid  # Init itself is no guest.
        else:
            current = family[0]
    return False


class ProcessFilter:
    """Answers PROCESS_CALLS. It judges only registers, where the guest cannot change them."""

    def __init__(self, keeper: int, refuse: Trap) -> None:
        self._keeper, self._refuse = keeper, refuse
        self._caller = 0
        self._names = {number: name for name, number in abi.SYSCALLS.items()}

    def __call__(self, listener: Listener, call: Notification) -> None:
        self._caller = call.thread
        allowed = self._judge(self._names[call.number], *map(_signed, call.args[:3]))
        if allowed is None:
            listener.answer(call, -errno.ESRCH)
        elif allowed:
            listener.proceed(call)
        else:
            self._refuse(listener, call)

    def _judge(self, name: str, first: int, second: int, third: int) -> bool | None:
        """None if there is no such process. A guest's own group is always safe to name as 0."""
        if name == "setpgid":
            return second < 0 or bool(self._is_guest_group(second)) or bool(self._is_guest(second))
        if name in PRIORITY_CALLS:
            scope = first - (name == "ioprio_set")
            if scope == os.PRIO_PROCESS:
                return self._is_guest(second)
            return scope == os.PRIO_PGRP and (second == 0 or self._is_guest_group(second))
        target = third if name == "fcntl" else first
        if target > 0:
            return self._is_guest(target)
        if name not in ("kill", "fcntl") or target == 0:
            return True  # or invalid, which the kernel will say
        return target != -1 and self._is_guest_group(-target)

    def _is_guest(self, pid: int) -> bool | None:
        return is_guest(pid, self._keeper, self._caller)

    def _is_guest_group(self, group: int) -> bool | None:
        leader = _family(group)
        if leader and leader[1] == group:
            return self._is_guest(group)
        pids = map(int, filter(str.isdigit, os.listdir("/proc")))
        members = [pid for pid in pids if (_family(pid) or (0, 0))[1] == group]
        return all(self._is_guest(pid) is not False for pid in members) if members else None
