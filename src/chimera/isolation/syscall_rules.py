"""Which refusals the user can lift, and which calls can be refused by what."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from chimera import text
from chimera.errors import SetupError, UsageError
from chimera.isolation import bpf, seccomp
from chimera.isolation.bpf import Case
from chimera.linux import abi, host

if TYPE_CHECKING:
    from chimera.isolation.steps import SandboxSpec

_VITAL = ("exit", "exit_group", "rt_sigreturn", "restart_syscall")

# What init and its children call between the filter and a command's first instruction. seccomp
# cannot tell them from the guest.
LAUNCHERS = frozenset(
    """
    brk chdir clone close close_range dup3 execve execveat fcntl fstat getpid ioctl kill lseek mmap
    munmap newfstatat poll ppoll read recvmsg rt_sigaction rt_sigprocmask rt_sigtimedwait sendmsg
    set_robust_list setpgid setsid signalfd4 umask wait4
    """.split()
)

# What an in-process runtime answers by itself, or calls for its own ends. Likewise, then.
RUNTIMES = frozenset(
    """
    access arch_prctl bind chdir chmod chown chroot clone clone3 close close_range connect creat dup
    dup2 dup3 epoll_pwait epoll_pwait2 execve execveat exit exit_group faccessat faccessat2
    fanotify_init fanotify_mark fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl fgetxattr
    file_getattr file_setattr flistxattr flock fork fremovexattr fsetxattr fstat fstatfs ftruncate
    futex futimesat getcwd getdents getdents64 geteuid getpeername getpid getsid getsockname
    getsockopt gettid getxattr getxattrat inotify_add_watch ioctl kill lchown lgetxattr link linkat
    listxattr listxattrat llistxattr lremovexattr lseek lsetxattr lstat madvise map_shadow_stack
    mkdir mkdirat mknod mknodat mmap mprotect mremap mseal msync munmap name_to_handle_at newfstatat
    open openat openat2 personality pkey_alloc pkey_free pkey_mprotect poll ppoll prctl pread64
    prlimit64 process_madvise process_vm_writev pselect6 read readlink readlinkat recvmsg
    remap_file_pages removexattr removexattrat rename renameat renameat2 rmdir rseq rseq_slice_yield
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend rt_tgsigqueueinfo sched_yield seccomp
    security sendmmsg sendmsg sendto set_tid_address setpgid setrlimit setxattr setxattrat shmat
    shmctl shutdown sigaltstack socketpair stat statfs statx symlink symlinkat tgkill tkill truncate
    unlink unlinkat utime utimensat utimes vfork write fdatasync fsync
    """.split()
)
# Without a pid namespace, a command is first scoped away from init, which later lists orphans.
_BESIDE_RUNTIME = ("landlock_create_ruleset", "landlock_add_rule", "landlock_restrict_self")
# A runtime answers these too, where it stands in for a network namespace.
SWITCHED = ("socket", "listen", "setsockopt", "recvfrom")

DEBUGGING = ("ptrace", "pidfd_getfd", "perf_event_open", "userfaultfd")
_NAMESPACES = ("clone", "unshare")
_OUTRIGHT = {name: group for group, names in seccomp.REFUSED.items() for name in names}
_PRIVILEGED = "it acts on the whole machine"
_OBSTACLES = {
    "mounts": "mounts could uncover hidden paths",
    "namespaces": "it could lead out of the sandbox",
    "keyrings": "your keyrings hold credentials",
    "io_uring": "what it does goes past seccomp",
}


def obstacle(name: str, situation: SandboxSpec, *, in_process: bool) -> str | None:
    """Why a default refusal of this call must stay. None if the promises survive without it."""
    if name == "perf_event_open" and _setting(b"kernel/perf_event_paranoid") < 1:
        return "kernel.perf_event_paranoid lets it watch the host's processes"
    if name == "userfaultfd" and _setting(b"vm/unprivileged_userfaultfd") > 0:
        return "vm.unprivileged_userfaultfd would let a guest stall the supervisor with it"
    if name in DEBUGGING and in_process and situation.handler is not None:
        return "a guest could use it to go around the handler"
    if name in DEBUGGING and in_process:
        is_walled = situation.landlock and seccomp.FILTERS not in situation.lacking
        return None if is_walled else "without Landlock and seccomp it would defeat the translator"
    if name in _NAMESPACES and in_process:
        return "only the kernel engine can let a guest make namespaces"
    if name in (*DEBUGGING, *_NAMESPACES, "syslog"):
        return None
    if name in _OUTRIGHT:
        return _OBSTACLES.get(_OUTRIGHT[name], _PRIVILEGED)
    return "the uses of it that are refused would break a promise"


def is_liftable(
    name: str, args: tuple[int, ...], situation: SandboxSpec, *, in_process: bool
) -> bool:
    """A path that is hidden during the run would stay open in a guest's own mount namespace."""
    if name in _NAMESPACES and args[0] & abi.CLONE_NEWNS:
        return False
    return obstacle(name, situation, in_process=in_process) is None


def _setting(name: bytes) -> int:
    try:
        return int(host.read(b"/proc/sys/" + name))
    except (OSError, ValueError):
        return 0


def _denied(situation: SandboxSpec) -> set[str]:
    """A stored policy may name a call that only another architecture has."""
    for name in set(situation.policy.deny_syscall).intersection(_VITAL):
        raise UsageError(f"--deny-syscall {name}: no program can go without it; leave it out")
    return {name for name in situation.policy.deny_syscall if name in abi.SYSCALLS} - {*_OUTRIGHT}


def by_runtime(situation: SandboxSpec) -> set[str]:
    """The calls of --deny-syscall that only an in-process runtime can refuse."""
    if seccomp.FILTERS in situation.lacking:
        return _denied(situation)
    needed = {*RUNTIMES, *LAUNCHERS, *_BESIDE_RUNTIME}
    return _denied(situation) & needed.union(SWITCHED * situation.policy.is_relayed)


def by_filter(situation: SandboxSpec, *, in_process: bool) -> set[str]:
    if in_process:
        return _denied(situation) - by_runtime(situation)
    if needed := sorted(_denied(situation) & LAUNCHERS):
        raise SetupError(
            f"the kernel engine needs {text.some(needed)} to start commands, and cannot refuse "
            "that; leave it out of --deny-syscall, or on x86-64 use --engine translate"
        )
    return _denied(situation)


def lift(
    table: dict[str, list[Case]],
    situation: SandboxSpec,
    trapped: tuple[str, ...],
    *,
    in_process: bool,
) -> None:
    """Takes out the refusals that --allow-syscall names. --deny-syscall goes before it."""
    policy = situation.policy
    for name in sorted(set(policy.allow_syscall).difference(policy.deny_syscall)):
        if name not in table or name in trapped or name == "fallocate":
            continue
        if why := obstacle(name, situation, in_process=in_process):
            raise SetupError(f"--allow-syscall {name} is refused, since {why}; leave it out")
        refusal = table.pop(name)[0].verdict
        if name in _NAMESPACES:
            table[name] = [Case(refusal, ((0, abi.CLONE_NEWNS, None),))]


def deny(table: dict[str, list[Case]], names: set[str], refusal: int) -> None:
    """Whatever would have been allowed is refused. Other verdicts stand."""
    for name in names:
        cases = table.get(name, [])
        table[name] = [c._replace(verdict=refusal) if c.verdict == bpf.ALLOW else c for c in cases]
        if not cases or cases[-1].tests:
            table[name].append(Case(refusal))


def notes(situation: SandboxSpec, *, in_process: bool) -> list[str]:
    policy, found = situation.policy, []
    if both := sorted(set(policy.allow_syscall).intersection(policy.deny_syscall)):
        found.append(f"--deny-syscall goes before --allow-syscall for {text.some(both)}")
    if in_process and "ptrace" in set(policy.allow_syscall).difference(both):
        found.append("under this engine a debugger sees Chimera's runtime, and not the program")
    for path in policy.allow_exec:
        if os.access(path, os.W_OK):
            found.append(f"the guest can write to {text.show(path)}, and run what it puts there")
    return found
