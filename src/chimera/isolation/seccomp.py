"""Which system calls a guest is refused, and which go to the supervisor."""

from __future__ import annotations

import errno
from collections.abc import Mapping

from chimera.isolation import bpf, steps
from chimera.isolation.bpf import Case
from chimera.isolation.steps import Step
from chimera.linux import abi

REFUSED = {
    "kernel modules": ("init_module", "finit_module", "delete_module"),
    "kexec": ("kexec_load", "kexec_file_load"),
    "bpf and perf": ("bpf", "perf_event_open"),
    "tracing": ("ptrace", "pidfd_getfd"),
    "mounts": (
        *("mount", "umount2", "pivot_root", "fsopen", "fsconfig", "fsmount", "fspick"),
        *("move_mount", "open_tree", "open_tree_attr", "mount_setattr", "open_by_handle_at"),
    ),
    "namespaces": ("setns",),
    "keyrings": ("add_key", "request_key", "keyctl"),
    "io_uring": ("io_uring_setup", "io_uring_enter", "io_uring_register"),
    "userfaultfd": ("userfaultfd",),
    "the machine": (
        *("reboot", "swapon", "swapoff", "acct", "quotactl", "quotactl_fd", "syslog", "vhangup"),
        *("settimeofday", "clock_settime", "iopl", "ioperm", "uselib"),
    ),
}

_NEW_NAMESPACE = (
    abi.CLONE_NEWNS
    | abi.CLONE_NEWCGROUP
    | abi.CLONE_NEWUTS
    | abi.CLONE_NEWIPC
    | abi.CLONE_NEWUSER
    | abi.CLONE_NEWPID
    | abi.CLONE_NEWNET
)

# Typing into the terminal, taking it over, and remapping a console's keys.
TERMINAL_IOCTLS = {
    "TIOCSTI": 0x5412,
    "TIOCLINUX": 0x541C,
    "TIOCCONS": 0x541D,
    "TIOCSETD": 0x5423,
    "TIOCVHANGUP": 0x5437,
    "KDSKBENT": 0x4B47,
    "KDSKBSENT": 0x4B49,
    "KDSKBDIACR": 0x4B4B,
    "KDSETKEYCODE": 0x4B4D,
    "KDSKBDIACRUC": 0x4BFB,
}

_ALL = 0xFFFFFFFF
_SOCKET_TYPE = 0xF
_SET_MODE_FILTER = 1
_NEW_LISTENER = 1 << 3
_FALLOCATE_FREES = 0x02 | 0x08
_WAIT_KILLABLE_RECV = 1 << 5

INTERNET_LENGTHS = (16, 28)
"""Of socket addresses. A connect with any other length may be to a socket file."""

FILTERS = b"seccomp"
LISTENER = b"the seccomp listener"

_programs: dict[tuple[object, ...], bytes] = {}


def _refusal(listening: bool) -> int:
    return bpf.NOTIFY if listening else bpf.ERRNO | errno.EPERM


def rules(
    trapped: tuple[str, ...], *, listening: bool, unix_sockets: bool
) -> dict[str, list[Case]]:
    """With a listener, refusals go to the supervisor too, which logs them and answers EPERM."""
    refuse = _refusal(listening)
    outright = [Case(refuse)]
    table = {name: outright for names in REFUSED.values() for name in names}
    table["clone"] = [Case(refuse, ((0, _NEW_NAMESPACE, None),))]
    table["unshare"] = [Case(refuse, ((0, _NEW_NAMESPACE | abi.CLONE_NEWTIME, None),))]
    # Its flags lie in memory, where seccomp cannot look. On ENOSYS libc falls back to clone.
    table["clone3"] = [Case(bpf.ERRNO | errno.ENOSYS)]
    table["ioctl"] = [Case(refuse, ((1, _ALL, tuple(TERMINAL_IOCTLS.values())),))]
    # vsock reaches the hypervisor and the host's services past any network namespace.
    table["socket"] = [Case(refuse, ((0, _ALL, (abi.AF_VSOCK,)),))]
    if listening:
        table.update({name: [Case(bpf.NOTIFY)] for name in trapped})
        if "unlinkat" in trapped:  # only as rmdir
            table["unlinkat"] = [Case(bpf.NOTIFY, ((2, abi.AT_REMOVEDIR, None),))]
        # For the disk's reserve. Punching a hole and collapsing a range take no space.
        table["fallocate"] = [Case(bpf.NOTIFY, ((1, _FALLOCATE_FREES, (0,)),))]
        # The kernel says the same, but only while the supervisor lives. After that a guest's own
        # listener would get the refused calls, and could let them through.
        takeover = ((0, _ALL, (_SET_MODE_FILTER,)), (1, _NEW_LISTENER, None))
        table["seccomp"] = [Case(bpf.ERRNO | errno.EBUSY, takeover)]
    if unix_sockets:
        unix = (0, _ALL, (abi.AF_UNIX,))
        # Of a pair, only datagram sockets can be pointed at another address later.
        datagram = (1, _SOCKET_TYPE, (abi.SOCK_DGRAM, abi.SOCK_RAW))
        table["socket"].append(Case(refuse, (unix,)))
        table["socketpair"] = [Case(refuse, (unix, datagram))]
    return table


def program(
    table: Mapping[str, list[Case]],
    arch: int = abi.AUDIT_ARCH,
    numbers: Mapping[str, int] = abi.SYSCALLS,
) -> bytes:
    """A number that the tables lack gets ENOSYS, so a newer kernel opens no new door."""
    by_number = {numbers[name]: cases for name, cases in table.items() if name in numbers}
    return bpf.assemble(arch, set(numbers.values()), by_number, bpf.ERRNO | errno.ENOSYS)


def table_for(
    situation: steps.SandboxSpec,
    trapped: tuple[str, ...],
    *,
    listening: bool,
    unix_sockets: bool,
    in_process: bool,
) -> dict[str, list[Case]]:
    """All rules but those of --deny-syscall."""
    table = rules(trapped, listening=listening, unix_sockets=unix_sockets)
    if in_process:
        from chimera.engines.inprocess import confinement

        confinement.add_rules(table, situation, listening=listening)
    if situation.policy.allow_syscall:
        from chimera.isolation import syscall_rules

        syscall_rules.lift(table, situation, trapped, in_process=in_process)
    if listening and not in_process:
        to_internet = Case(bpf.ALLOW, ((2, _ALL, INTERNET_LENGTHS),))
        table.setdefault("connect", [to_internet, Case(bpf.NOTIFY)])
    return table


def assembled(
    situation: steps.SandboxSpec,
    trapped: tuple[str, ...],
    *,
    listening: bool,
    unix_sockets: bool,
    in_process: bool,
) -> bytes:
    policy = situation.policy
    key: tuple[object, ...] = (trapped, listening, unix_sockets)
    if in_process:
        key += (situation.landlock, policy.has_own_network, situation.lacking, situation.host.uid)
        key += (situation.is_warm, policy.is_relayed)
    is_usual = not (policy.deny_syscall or policy.allow_syscall)
    if is_usual and key in _programs:
        return _programs[key]
    table = table_for(
        situation, trapped, listening=listening, unix_sockets=unix_sockets, in_process=in_process
    )
    if is_usual:
        return _programs.setdefault(key, program(table))
    from chimera.isolation import syscall_rules

    syscall_rules.deny(
        table, syscall_rules.by_filter(situation, in_process=in_process), _refusal(listening)
    )
    return program(table)


def install(code: bytes, kernel: tuple[int, int], *, listening: bool) -> list[Step]:
    filters = (len(code) // 8, code)
    if not listening:
        return [Step("seccomp", _SET_MODE_FILTER, 0, filters, subject=FILTERS)]
    flags = _NEW_LISTENER | (_WAIT_KILLABLE_RECV if kernel >= (5, 19) else 0)
    return [
        Step("seccomp", _SET_MODE_FILTER, flags, filters, into=steps.FD_A, subject=LISTENER),
        steps.send("listener", steps.FD_A),
    ]
