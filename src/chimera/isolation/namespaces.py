"""Entering the namespaces, and giving up the privileges that came with them."""

import errno

from chimera.isolation.spec import SandboxSpec
from chimera.isolation.steps import (
    FD_A,
    FD_USERNS,
    KEEPER_GONE,
    OP_USERNS,
    TOLERATE_ANY,
    Step,
    write_file,
)
from chimera.linux import abi
from chimera.linux import host as linux_host
from chimera.linux.host import Host

USER_NAMESPACE = b"a user namespace"
ALL = b"namespaces"
PROC = b"a fresh /proc"

_ALWAYS = (
    abi.CLONE_NEWNS | abi.CLONE_NEWPID | abi.CLONE_NEWIPC | abi.CLONE_NEWUTS | abi.CLONE_NEWCGROUP
)
_ROOT_KEEPS = (
    *(abi.CAP_CHOWN, abi.CAP_DAC_OVERRIDE, abi.CAP_FOWNER, abi.CAP_FSETID, abi.CAP_SETFCAP),
    *(abi.CAP_SETUID, abi.CAP_SETGID),
)
_CAPABILITY_VERSION_3 = 0x20080522
_LAST_CAPABILITY = 63
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_RLIMIT_CORE = 4

_ADOPT_ORPHANS = Step("prctl", abi.PR_SET_CHILD_SUBREAPER, 1)
_JOIN = Step("setns", FD_USERNS, abi.CLONE_NEWUSER, subject=USER_NAMESPACE)


def enter(host: Host, lacking: frozenset[bytes], *, own_network: bool) -> list[Step]:
    """The keeper's steps. Root builds the view with its own privileges if it has them."""
    if ALL in lacking:
        return [_ADOPT_ORPHANS]
    flags = _ALWAYS | (abi.CLONE_NEWNET if own_network else 0)
    if PROC in lacking:  # With the host's /proc, other pids would mislead every program.
        flags &= ~abi.CLONE_NEWPID
    if host.uid != 0:
        steps = [
            Step("unshare", abi.CLONE_NEWUSER | flags, subject=USER_NAMESPACE),
            *write_file(b"/proc/self/setgroups", b"deny"),
            *write_file(b"/proc/self/uid_map", b"%d %d 1" % (host.uid, host.uid)),
            *write_file(b"/proc/self/gid_map", b"%d %d 1" % (host.gid, host.gid)),
        ]
    else:
        steps = []
        if USER_NAMESPACE not in lacking:
            steps.append(
                Step(
                    "clone",
                    host.uid_map,
                    host.gid_map,
                    op=OP_USERNS,
                    into=FD_USERNS,
                    subject=USER_NAMESPACE,
                )
            )
        steps += [_forgo_file_handles(host) if host.may_mount else _JOIN, Step("unshare", flags)]
    steps.append(Step("mount", 0, b"/", 0, abi.MS_REC | abi.MS_PRIVATE, 0))
    steps += [_ADOPT_ORPHANS] if PROC in lacking else []
    if own_network:
        request = b"lo".ljust(16, b"\0") + abi.words(_IFF_UP, 0, 0)
        steps += [
            Step("socket", abi.AF_INET, abi.SOCK_DGRAM, 0, into=FD_A),
            Step("ioctl", FD_A, _SIOCSIFFLAGS, request, subject=b"lo"),
        ]
    return steps


def _forgo_file_handles(host: Host) -> Step:
    """With this capability an overlay traces each copy to the host's inode.

    If the host has renamed that file meanwhile, its new name would then lead to the copy.
    """
    mask = host.capabilities & ~(1 << abi.CAP_DAC_READ_SEARCH)
    return _capset(mask, tolerate=errno.EPERM)


def _capset(mask: int, tolerate: int = 0) -> Step:
    header = abi.words(_CAPABILITY_VERSION_3, 0, size=4)
    high, low = divmod(mask, 1 << 32)
    return Step("capset", header, abi.words(low, low, 0, high, high, 0, size=4), tolerate=tolerate)


def shares_processes(spec: SandboxSpec) -> bool:
    return not spec.lacking.isdisjoint((ALL, PROC))


def shares_network(spec: SandboxSpec) -> bool:
    """Whether guests are in the host's network namespace, though the policy closes that network."""
    return spec.policy.has_own_network and ALL in spec.lacking


def proc_flags(spec: SandboxSpec) -> int:
    """A user namespace gets a fresh /proc only with the atime flags of the host's."""
    mount = spec.mounts.get(b"/proc")
    options = mount.options if mount else (b"relatime",)
    flags = abi.MS_NOSUID | abi.MS_NODEV | abi.MS_NOEXEC
    flags |= abi.MS_NODIRATIME if b"nodiratime" in options else 0
    if b"relatime" in options:
        return flags
    return flags | (abi.MS_NOATIME if b"noatime" in options else abi.MS_STRICTATIME)


def fresh_proc(spec: SandboxSpec) -> list[Step]:
    """For an engine whose guests see the host's mounts."""
    mount = Step("mount", b"proc", b"/proc", b"proc", proc_flags(spec), 0, subject=PROC)
    return [] if shares_processes(spec) else [mount]


def _no_cores(*, at_all: bool) -> list[Step]:
    """A crash would run the host's handler, which writes outside. Only a limit of 1 stops that."""
    try:
        piped = linux_host.read(b"/proc/sys/kernel/core_pattern").startswith(b"|")
    except OSError:
        piped = False
    limit = Step("prlimit64", 0, _RLIMIT_CORE, abi.words(1, 1), 0, tolerate=errno.EPERM)
    return [limit] if piped or at_all else []


def drop_privileges(spec: SandboxSpec, *, no_cores: bool) -> list[Step]:
    """Init's steps, once the view stands."""
    host = spec.host
    in_own = spec.lacking.isdisjoint((ALL, USER_NAMESPACE))
    steps = [_JOIN] if host.may_mount and in_own else []
    kept = [
        each for each in _ROOT_KEEPS if host.uid == 0 and (in_own or host.capabilities >> each & 1)
    ]
    if host.uid == 0:
        # Executing a program gives root its bounding set back, as far as no_new_privs lets it.
        tolerated = errno.EINVAL if in_own else TOLERATE_ANY
        steps += [
            Step("prctl", abi.PR_CAPBSET_DROP, capability, tolerate=tolerated)
            for capability in range(_LAST_CAPABILITY + 1)
            if capability not in kept
        ]
    return [
        *steps,
        *_no_cores(at_all=no_cores),
        _capset(sum(1 << capability for capability in kept)),
        Step("prctl", abi.PR_SET_NO_NEW_PRIVS, 1),
        # Changing credentials resets these two. The first keeps guests out of /proc/1.
        Step("prctl", abi.PR_SET_DUMPABLE, 0),
        # Without a pid namespace, init must outlive the keeper to end the guests in its place.
        Step("prctl", abi.PR_SET_PDEATHSIG, KEEPER_GONE if shares_processes(spec) else 9),
        *([_ADOPT_ORPHANS] if shares_processes(spec) else []),
    ]
