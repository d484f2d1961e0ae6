"""Which system calls a guest is refused, and which go to the supervisor."""

import errno
from collections.abc import Mapping

from chimera.errors import UsageError
from chimera.isolation import bpf
from chimera.isolation.bpf import Case
from chimera.isolation.spec import SandboxSpec
from chimera.isolation.steps import FD_A, Step, send
from chimera.linux import abi, host
from chimera.policy.options import Policy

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


FILTERS = b"seccomp"
LISTENER = b"the seccomp listener"

DEBUGGING = ("ptrace", "pidfd_getfd", "perf_event_open", "userfaultfd")
UNSHARING = ("clone", "unshare")

_VITAL = ("exit", "exit_group", "rt_sigreturn", "restart_syscall")
_GROUPS = {name: group for group, names in REFUSED.items() for name in names}
_OBSTACLES = {
    "mounts": "mounts could uncover hidden paths",
    "namespaces": "it could lead out of the sandbox",
    "keyrings": "your keyrings hold credentials",
    "io_uring": "what it does goes past seccomp",
}


def is_listening(spec: SandboxSpec) -> bool:
    return spec.lacking.isdisjoint((LISTENER, FILTERS))


def refusal(listening: bool) -> int:
    return bpf.NOTIFY if listening else bpf.ERRNO | errno.EPERM


def rules(
    trapped: tuple[str, ...], *, listening: bool, unix_sockets: bool
) -> dict[str, list[Case]]:
    """With a listener, refusals go to the supervisor too, which logs them and answers EPERM."""
    refuse = refusal(listening)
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
    """A number that the tables lack gets ENOSYS, so a newer kernel allows nothing new."""
    by_number = {numbers[name]: cases for name, cases in table.items() if name in numbers}
    return bpf.assemble(arch, set(numbers.values()), by_number, bpf.ERRNO | errno.ENOSYS)


def install(code: bytes, kernel: tuple[int, int], *, listening: bool) -> list[Step]:
    filters = (len(code) // 8, code)
    if not listening:
        return [Step("seccomp", _SET_MODE_FILTER, 0, filters, subject=FILTERS)]
    flags = _NEW_LISTENER | (_WAIT_KILLABLE_RECV if kernel >= (5, 19) else 0)
    return [
        Step("seccomp", _SET_MODE_FILTER, flags, filters, into=FD_A, subject=LISTENER),
        send("listener", FD_A),
    ]


def shows_no_filters(step: Step, number: int) -> bool:
    """For a step that failed. EINVAL for a listener may only mean a kernel too old for one."""
    refusals = (errno.ENOSYS, errno.EPERM, errno.EACCES)
    if step.subject == LISTENER:
        return number in refusals
    return step.subject == FILTERS and number in (*refusals, errno.EINVAL)


def obstacle(name: str) -> str | None:
    """Why a default refusal of this call must stay. None if the promises survive without it."""
    if name == "perf_event_open" and _setting(b"kernel/perf_event_paranoid") < 1:
        return "kernel.perf_event_paranoid lets it watch the host's processes"
    if name == "userfaultfd" and _setting(b"vm/unprivileged_userfaultfd") > 0:
        return "vm.unprivileged_userfaultfd would let a guest stall the supervisor with it"
    if name in (*DEBUGGING, *UNSHARING, "syslog"):
        return None
    if name in _GROUPS:
        return _OBSTACLES.get(_GROUPS[name], "it acts on the whole machine")
    return "the uses of it that are refused would break a promise"


def _setting(name: bytes) -> int:
    try:
        return int(host.read(b"/proc/sys/" + name))
    except (OSError, ValueError):
        return 0


def denied_by(policy: Policy) -> set[str]:
    """What --deny-syscall adds. A stored policy may name a call of another architecture."""
    for name in set(policy.deny_syscall).intersection(_VITAL):
        raise UsageError(f"--deny-syscall {name}: no program can go without it; leave it out")
    return {name for name in policy.deny_syscall if name in abi.SYSCALLS and name not in _GROUPS}


def lift(table: dict[str, list[Case]], name: str) -> None:
    """Takes a call's refusal out of the table, but for that of a new mount namespace."""
    verdict = table.pop(name)[0].verdict
    if name in UNSHARING:
        table[name] = [Case(verdict, ((0, abi.CLONE_NEWNS, None),))]


def deny(table: dict[str, list[Case]], names: set[str], verdict: int) -> None:
    """Whatever would have been allowed is refused. Other verdicts stand."""
    for name in names:
        cases = table.get(name, [])
        table[name] = [c._replace(verdict=verdict) if c.verdict == bpf.ALLOW else c for c in cases]
        if not cases or cases[-1].tests:
            table[name].append(Case(verdict))
