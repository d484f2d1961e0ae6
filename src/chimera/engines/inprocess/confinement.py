"""The seccomp and Landlock rules behind the runtime, which a guest can always go around.

Such a guest sees the real host. Landlock keeps it from reading and writing there, and what
Landlock does not cover, seccomp refuses or sends to the supervisor.
"""

import errno
import os
import socket

from chimera import text
from chimera.engines.launcher.confinement import LAUNCHER_CALLS, Confinement
from chimera.engines.launcher.process_filter import (
    PRIORITY_CALLS,
    PRYING_CALLS,
    SIGNAL_CALLS,
    TUNING_CALLS,
)
from chimera.isolation import bpf, landlock, namespaces, seccomp
from chimera.isolation.bpf import Case
from chimera.isolation.landlock import Writable
from chimera.isolation.spec import Gap, SandboxSpec
from chimera.isolation.steps import Step
from chimera.linux import abi

ATTRIBUTE_CALLS = (
    *("chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "lchown", "fchown", "fchownat"),
    *("utime", "utimes", "futimesat", "utimensat", "file_setattr"),
    *("setxattr", "lsetxattr", "fsetxattr", "setxattrat"),
    *("removexattr", "lremovexattr", "fremovexattr", "removexattrat"),
)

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
_NETLINK_ROUTE = 0
# Options that send a packet elsewhere than to the address that the supervisor connects to, or
# put the connection off until a send names one.
_DETOURS = {
    socket.SOL_SOCKET: (socket.SO_BINDTODEVICE, 62),  # and SO_BINDTOIFINDEX
    socket.IPPROTO_IP: (socket.IP_OPTIONS, 50),  # and IP_UNICAST_IF
    socket.IPPROTO_IPV6: (socket.IPV6_RTHDR, 6, 76),  # and IPV6_2292PKTOPTIONS, IPV6_UNICAST_IF
    socket.IPPROTO_TCP: (30,),  # TCP_FASTOPEN_CONNECT
}

# What an in-process runtime answers by itself, or calls for its own ends. seccomp cannot tell
# them from the guest's.
RUNTIME_CALLS = frozenset(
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
NETWORK_CALLS = ("socket", "listen", "setsockopt", "recvfrom")

_ONLY_ACCIDENTS = "that stops accidents, but may not stop hostile code"


class RuntimeConfinement(Confinement):
    """Stands behind the runtime, and declares what is left to the runtime alone."""

    def __init__(
        self,
        spec: SandboxSpec,
        trapped: tuple[str, ...],
        readable: list[bytes],
        runtime: bytes,
        *,
        listening: bool,
    ) -> None:
        """Guests may read only below `readable`, and execute only the program `runtime`."""
        super().__init__(spec, trapped, listening=listening)
        self._readable, self._runtime = readable, runtime

    def rules(self) -> dict[str, list[Case]]:
        table = seccomp.rules(self.trapped, listening=self.listening, unix_sockets=False)
        _add_rules(table, self.spec, listening=self.listening)
        self._lift_allowed(table)
        return table

    def denied_by_filter(self) -> set[str]:
        return seccomp.denied_by(self.spec.policy) - denied_by_runtime(self.spec)

    def obstacle(self, name: str) -> str | None:
        if why := super().obstacle(name):
            return why
        if name in seccomp.DEBUGGING and self.spec.handler is not None:
            return "a guest could use it to go around the handler"
        if name in seccomp.DEBUGGING and self._missing():
            return "without Landlock and seccomp it would defeat the translator"
        if name in seccomp.UNSHARING:
            return "only the kernel engine can let a guest make namespaces"
        return None

    def _restrict(self, writable: Writable) -> list[Step]:
        spec = self.spec
        return [
            # A core file would be written to the real working directory.
            *namespaces.drop_privileges(spec, no_cores=not spec.landlock),
            *landlock.restrict_all(spec.landlock, writable, self._readable, self._runtime),
        ]

    def _missing(self) -> str:
        """What this host lacks, so that the runtime has to stand in."""
        names = [] if self.spec.landlock else ["Landlock"]
        if seccomp.FILTERS in self.spec.lacking:
            names.append("seccomp")
        return " or ".join(names)

    def gaps(self) -> list[Gap]:
        spec, policy, found = self.spec, self.spec.policy, []
        if policy.only:
            found.append(Gap("only the runtime keeps writes below --only out of the workspace"))
        if policy.ro:
            found.append(Gap("only the runtime keeps writes below --ro out of the workspace"))
        if spec.handler is not None:
            found.append(Gap("only the runtime brings system calls to their handler"))
        options = ["--allow-exec"] if policy.allow_exec else []
        if names := sorted(denied_by_runtime(spec)):
            options.append(f"--deny-syscall {text.some(names)}")
        warning = f"only the runtime enforces {' and '.join(options)}: {_ONLY_ACCIDENTS}"
        if missing := self._missing():
            warning = f"this host has no {missing}, so the translator stands in: {_ONLY_ACCIDENTS}"
        found += [Gap(f"only the runtime enforces {option}", warning) for option in options]
        if policy.audit:
            found.append(Gap("only the runtime reports to --audit"))
        if missing:
            found.append(Gap(f"this host has no {missing}", warning))
        if namespaces.shares_processes(spec):
            found.append(Gap("without a pid namespace, guests could outlive a killed sandbox"))
        return found + super().gaps()

    def differences(self) -> list[str]:
        policy, found = self.spec.policy, super().differences()
        if "ptrace" in policy.allow_syscall and "ptrace" not in policy.deny_syscall:
            found.append("under this engine a debugger sees Chimera's runtime, and not the program")
        return found

    def _lost_without_listener(self) -> str:
        if not namespaces.shares_processes(self.spec):
            return "refused calls are not logged"
        acts = "signal or tune" if self.spec.landlock < landlock.ABI_SCOPES else "tune"
        return f"refused calls are not logged, and no guest can {acts} another"


def denied_by_runtime(spec: SandboxSpec) -> set[str]:
    """The calls of --deny-syscall that only the runtime can refuse."""
    denied = seccomp.denied_by(spec.policy)
    if not denied or seccomp.FILTERS in spec.lacking:
        return denied
    needed = {*RUNTIME_CALLS, *LAUNCHER_CALLS, *_BESIDE_RUNTIME}
    if spec.policy.is_relayed:
        needed.update(NETWORK_CALLS)
    return denied & needed


def brokers_connect(spec: SandboxSpec) -> bool:
    is_exposed = spec.policy.is_relayed and namespaces.shares_network(spec)
    return is_exposed or spec.landlock < landlock.ABI_SOCKET_PATHS


def scopes_each_command(spec: SandboxSpec, *, listening: bool) -> bool:
    """Whether Landlock keeps a command's signals from init, and so from every other command too.

    Those of a warm sandbox have to reach each other, so there the supervisor judges each signal.
    """
    return spec.landlock >= landlock.ABI_SCOPES and not (spec.is_warm and listening)


def _add_rules(table: dict[str, list[Case]], spec: SandboxSpec, *, listening: bool) -> None:
    refuse = seccomp.refusal(listening)
    quietly = bpf.ERRNO | errno.EACCES
    absent = [Case(bpf.ERRNO | errno.ENOSYS)]
    table.update({name: [Case(refuse)] for name in ATTRIBUTE_CALLS})
    table["ioctl"] += [
        Case(bpf.ALLOW, ((1, _ALL, _HARMLESS_IOCTLS),)),
        Case(bpf.ERRNO | errno.ENOTTY, ((1, 0xFF00, _FILE_SYSTEM_TYPES),)),
    ]
    # Landlock does not check access mode 3, which gives a descriptor for ioctls and signals.
    unchecked = [(os.O_ACCMODE, os.O_ACCMODE)]
    if spec.landlock < landlock.ABI_TRUNCATE:
        table["truncate"] = absent
        unchecked.append((os.O_TRUNC | os.O_ACCMODE, os.O_TRUNC | os.O_RDONLY))
    for name, index in (("open", 1), ("openat", 2)):
        table[name] = [Case(quietly, ((index, mask, (flags,)),)) for mask, flags in unchecked]
    # The flags of openat2 lie in memory. It stays only where such a descriptor is good for
    # nothing; to root, just opening a device can matter.
    if spec.landlock < landlock.ABI_SCOPES or spec.host.uid == 0:
        table["openat2"] = absent
    if brokers_connect(spec):
        table["connect"] = [Case(refuse)]
        # Only a datagram socket can send to an address without connecting to it.
        datagram = Case(
            quietly, ((0, _ALL, (abi.AF_UNIX,)), (1, _SOCKET_TYPE, (abi.SOCK_DGRAM, abi.SOCK_RAW)))
        )
        table["socket"].append(datagram)
        table["socketpair"] = [datagram]
    if namespaces.ALL in spec.lacking:
        table.update({name: [Case(refuse)] for name in _IPC_CALLS})
    if namespaces.shares_network(spec) and spec.policy.is_relayed:
        _add_network_rules(table, refuse)
    elif namespaces.shares_network(spec):
        table["socket"] += [Case(bpf.ALLOW, ((0, _ALL, (abi.AF_UNIX,)),)), Case(quietly)]
    if not namespaces.shares_processes(spec):
        return
    table.update({name: [Case(refuse, ((0, _ALL, None),))] for name in TUNING_CALLS})
    if not spec.landlock:
        table.update({name: [Case(refuse, ((0, _ALL, None),))] for name in PRYING_CALLS})
        table["kcmp"] = absent
    own = {"setpriority": 0, "ioprio_set": 1}  # how each says "a process"
    for name in PRIORITY_CALLS:
        table[name] = [Case(bpf.ALLOW, ((0, _ALL, (own[name],)), (1, _ALL, (0,)))), Case(refuse)]
    if listening:
        table["setpgid"] = [Case(refuse, ((1, _ALL, None),))]
    if not scopes_each_command(spec, listening=listening):
        table.update({name: [Case(refuse)] for name in SIGNAL_CALLS})
        table["pidfd_send_signal"] = absent
        table["fcntl"] = [
            Case(refuse, ((1, _ALL, (_F_SETOWN,)),)),
            Case(quietly, ((1, _ALL, (_F_SETOWN_EX,)),)),
        ]
        table["ioctl"].append(Case(quietly, ((1, _ALL, (_FIOSETOWN, _SIOCSPGRP)),)))


def _add_network_rules(table: dict[str, list[Case]], refuse: int) -> None:
    """On the host's network, leaves guests TCP sockets that only the supervisor can put to use.

    `connect` is refused already.
    """
    internet, stream = (0, _ALL, abi.INTERNET), (1, _SOCKET_TYPE, (abi.SOCK_STREAM,))
    table["socket"] += [
        Case(bpf.ALLOW, ((0, _ALL, (abi.AF_UNIX,)),)),
        Case(bpf.ALLOW, ((0, _ALL, (abi.AF_NETLINK,)), (2, _ALL, (_NETLINK_ROUTE,)))),
        Case(bpf.ALLOW, (internet, stream, (2, _ALL, (0, socket.IPPROTO_TCP)))),
        Case(bpf.ERRNO | errno.EPROTONOSUPPORT, (internet, stream)),
        Case(bpf.ERRNO | errno.EACCES),
    ]
    table["socketpair"] += [
        Case(bpf.ALLOW, ((0, _ALL, (abi.AF_UNIX,)),)),
        Case(bpf.ERRNO | errno.EOPNOTSUPP),
    ]
    table["listen"] = [Case(refuse)]
    for name, index in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        table[name] = [Case(bpf.ERRNO | errno.EOPNOTSUPP, ((index, socket.MSG_FASTOPEN, None),))]
    table["setsockopt"] = [
        Case(bpf.ERRNO | errno.ENOPROTOOPT, ((1, _ALL, (level,)), (2, _ALL, options)))
        for level, options in _DETOURS.items()
    ]
