"""The walls behind an in-process runtime, which a guest can always go around.

Such a guest sees the real host. Landlock keeps it from reading and writing there, and what
Landlock does not cover, seccomp refuses or sends to the supervisor.
"""

from __future__ import annotations

import errno
import os
from typing import TYPE_CHECKING

from chimera.isolation import bpf, landlock, namespaces
from chimera.isolation.bpf import Case
from chimera.linux import abi

if TYPE_CHECKING:
    from chimera.isolation.steps import SandboxSpec

ATTRIBUTE_CALLS = (
    *("chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "lchown", "fchown", "fchownat"),
    *("utime", "utimes", "futimesat", "utimensat", "file_setattr"),
    *("setxattr", "lsetxattr", "fsetxattr", "setxattrat"),
    *("removexattr", "lremovexattr", "fremovexattr", "removexattrat"),
)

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
_PRYING_CALLS = (
    "process_vm_readv",
    "process_vm_writev",
    "get_robust_list",
    "move_pages",
    "migrate_pages",
)
PROCESS_CALLS = (*TUNING_CALLS, *PRIORITY_CALLS, *SIGNAL_CALLS, *_PRYING_CALLS, "setpgid", "fcntl")

# Without an ipc namespace these reach the host's objects, by numbers that are easy to guess.
_IPC_CALLS = (
    *("shmget", "shmat", "shmctl", "semget", "semop", "semtimedop", "semctl"),
    *("msgget", "msgsnd", "msgrcv", "msgctl", "mq_open", "mq_unlink"),
)

# File systems' own ioctls change flags and more through a descriptor that is open for reading.
_FILE_SYSTEM_TYPES = (0x6600, 0x7600, 0x5800, 0x7200, 0x9400, 0xF500, 0xBC00, 0xCF00, 0x9700)
_FICLONERANGE, _GETFLAGS, _FIEMAP, _FSGETXATTR = 0x4020940D, 0x80086601, 0xC020660B, 0x801C581F
_HARMLESS_IOCTLS = (abi.FICLONE, _FICLONERANGE, _GETFLAGS, _FIEMAP, _FSGETXATTR)
_F_SETOWN, _F_SETOWN_EX, _FIOSETOWN, _SIOCSPGRP = 8, 15, 0x8901, 0x8902
_ALL, _SOCKET_TYPE = 0xFFFFFFFF, 0xF


def brokers_connect(situation: SandboxSpec) -> bool:
    is_exposed = situation.policy.is_relayed and namespaces.shares_network(situation)
    return is_exposed or situation.landlock < landlock.ABI_SOCKET_PATHS


def scopes_each_command(situation: SandboxSpec, *, listening: bool) -> bool:
    """Whether Landlock keeps a command's signals from init, and so from every other command too.

    Those of a warm sandbox have to reach each other, so there the supervisor judges each signal.
    """
    return situation.landlock >= landlock.ABI_SCOPES and not (situation.is_warm and listening)


def add_rules(table: dict[str, list[Case]], situation: SandboxSpec, *, listening: bool) -> None:
    refuse = bpf.NOTIFY if listening else bpf.ERRNO | errno.EPERM
    quietly = bpf.ERRNO | errno.EACCES
    absent = [Case(bpf.ERRNO | errno.ENOSYS)]
    table.update({name: [Case(refuse)] for name in ATTRIBUTE_CALLS})
    table["ioctl"] += [
        Case(bpf.ALLOW, ((1, _ALL, _HARMLESS_IOCTLS),)),
        Case(bpf.ERRNO | errno.ENOTTY, ((1, 0xFF00, _FILE_SYSTEM_TYPES),)),
    ]
    # Landlock does not check access mode 3, which gives a descriptor for ioctls and signals.
    unchecked = [(os.O_ACCMODE, os.O_ACCMODE)]
    if situation.landlock < landlock.ABI_TRUNCATE:
        table["truncate"] = absent
        unchecked.append((os.O_TRUNC | os.O_ACCMODE, os.O_TRUNC | os.O_RDONLY))
    for name, index in (("open", 1), ("openat", 2)):
        table[name] = [Case(quietly, ((index, mask, (flags,)),)) for mask, flags in unchecked]
    # The flags of openat2 lie in memory. It stays only where such a descriptor is good for
    # nothing; to root, just opening a device can matter.
    if situation.landlock < landlock.ABI_SCOPES or situation.host.uid == 0:
        table["openat2"] = absent
    if brokers_connect(situation):
        table["connect"] = [Case(refuse)]
        # Only a datagram socket can send to an address without connecting to it.
        datagram = Case(
            quietly, ((0, _ALL, (abi.AF_UNIX,)), (1, _SOCKET_TYPE, (abi.SOCK_DGRAM, abi.SOCK_RAW)))
        )
        table["socket"].append(datagram)
        table["socketpair"] = [datagram]
    if namespaces.ALL in situation.lacking:
        table.update({name: [Case(refuse)] for name in _IPC_CALLS})
    if namespaces.shares_network(situation) and situation.policy.is_relayed:
        from chimera.engines.inprocess import confinement_network

        confinement_network.add_rules(table, refuse)
    elif namespaces.shares_network(situation):
        table["socket"] += [Case(bpf.ALLOW, ((0, _ALL, (abi.AF_UNIX,)),)), Case(quietly)]
    if not namespaces.shares_processes(situation):
        return
    table.update({name: [Case(refuse, ((0, _ALL, None),))] for name in TUNING_CALLS})
    if not situation.landlock:
        table.update({name: [Case(refuse, ((0, _ALL, None),))] for name in _PRYING_CALLS})
        table["kcmp"] = absent
    own = {"setpriority": 0, "ioprio_set": 1}  # how each spells "a process"
    for name in PRIORITY_CALLS:
        table[name] = [Case(bpf.ALLOW, ((0, _ALL, (own[name],)), (1, _ALL, (0,)))), Case(refuse)]
    if listening:
        table["setpgid"] = [Case(refuse, ((1, _ALL, None),))]
    if not scopes_each_command(situation, listening=listening):
        table.update({name: [Case(refuse)] for name in SIGNAL_CALLS})
        table["pidfd_send_signal"] = absent
        table["fcntl"] = [
            Case(refuse, ((1, _ALL, (_F_SETOWN,)),)),
            Case(quietly, ((1, _ALL, (_F_SETOWN_EX,)),)),
        ]
        table["ioctl"].append(Case(quietly, ((1, _ALL, (_FIOSETOWN, _SIOCSPGRP)),)))
