"""Puts the walls around an engine's view."""

from __future__ import annotations

import errno
import os
from typing import TYPE_CHECKING

from chimera import text
from chimera.errors import SetupError
from chimera.isolation import landlock, namespaces, seccomp, steps
from chimera.isolation.steps import Step
from chimera.linux import host

if TYPE_CHECKING:
    from chimera.isolation.bpf import Case
    from chimera.isolation.steps import SandboxSpec, View

OPENING = ("open", "openat", "openat2", "creat")
EXECUTING = ("execve", "execveat")
CONNECTING = ("connect",)
RELAYING = ("connect", "getpeername", "listen")
# To relay a guest's socket, the supervisor takes a copy of it. Init shares its seccomp filters.
COPY_PROBE = Step("pidfd_getfd", -1, 0, 0, tolerate=errno.EBADF)
NO_SOCKET_COPIES = (
    "to keep guests from the host's network, the kernel engine needs pidfd_getfd, which this host "
    "refuses; use --net host or --net none, or on x86-64 --engine dispatch"
)


def needs_private_sockets(situation: SandboxSpec, view: View) -> bool:
    """Whether the guest's Unix sockets have to be made for it, in another network namespace.

    Abstract socket names (X11, some D-Bus) belong to the network namespace of the socket, so on
    the host's network they are the host's. A new Landlock can refuse them too, but with EPERM, on
    which clients do not go on to try the socket file.
    """
    if situation.policy.has_own_network or view.reach:  # A runtime sees to this by itself.
        return False
    return situation.landlock < landlock.ABI_SCOPES or is_listening(situation)


def is_listening(situation: SandboxSpec) -> bool:
    return situation.lacking.isdisjoint((seccomp.LISTENER, seccomp.FILTERS))


def witnessed(situation: SandboxSpec, view: View) -> tuple[str, ...]:
    """The calls that are trapped only to be looked at. A runtime reports them by itself."""
    if view.reach or not is_listening(situation):
        return ()
    if situation.policy.audit:
        return (*OPENING, *EXECUTING, *CONNECTING)
    return EXECUTING if situation.policy.allow_exec else ()


def relayed(situation: SandboxSpec, view: View) -> tuple[str, ...]:
    """The calls that are trapped for the network's rules. A runtime brings them by itself."""
    return RELAYING if situation.policy.is_relayed and not view.reach else ()


def denied(situation: SandboxSpec, view: View, trapped: tuple[str, ...]) -> dict[str, list[Case]]:
    """The calls that the filter traps for --deny-syscall, each with its rules apart from that."""
    if not situation.policy.deny_syscall:
        return {}
    from chimera.isolation import syscall_rules

    table = seccomp.table_for(
        *(situation, trapped + witnessed(situation, view) + relayed(situation, view)),
        listening=True,
        unix_sockets=needs_private_sockets(situation, view),
        in_process=bool(view.reach),
    )
    names = syscall_rules.by_filter(situation, in_process=bool(view.reach))
    return {name: table.get(name, []) for name in names}


def _check(situation: SandboxSpec, view: View) -> None:
    policy = situation.policy
    if seccomp.LISTENER in situation.lacking and seccomp.FILTERS not in situation.lacking:
        needs = [f"--on-deny {policy.on_deny}"] * (policy.on_deny in ("ask", "kill"))
        needs += ["--audit"] * bool(policy.audit and not view.reach)
        needs += ["--allow-exec"] * bool(policy.allow_exec and not view.reach)
        if needs:
            raise SetupError(
                f"{needs[0]} needs the one seccomp listener, which an outer sandbox holds; "
                "leave the option out"
            )
        if relayed(situation, view):
            raise SetupError(
                "to keep guests from the host's network, the kernel engine needs the one seccomp "
                "listener, which an outer sandbox holds; use --net host or --net none"
            )
    if relayed(situation, view):
        try:
            is_barred = host.read(b"/proc/sys/kernel/yama/ptrace_scope").strip() == b"3"
        except OSError:
            is_barred = False
        if is_barred:
            raise SetupError(NO_SOCKET_COPIES)
    if policy.allow_exec and not view.reach and situation.landlock < landlock.ABI_WRITES:
        raise SetupError(
            "the kernel engine needs Landlock ABI 2 for --allow-exec; switch Landlock on in "
            "Linux 5.19 or later, or on x86-64 use --engine translate"
        )


def seal(
    situation: SandboxSpec, view: View, trapped: tuple[str, ...], outputs: list[int]
) -> list[Step]:
    """Init's last steps. Landlock and seccomp both need no_new_privs, so they follow it."""
    _check(situation, view)
    files = [path for path in view.writable if not os.path.isdir(path)]
    directories = [path for path in view.writable if path not in files]
    sockets = list(situation.policy.socket)
    filtering = []
    if seccomp.FILTERS not in situation.lacking:
        code = seccomp.assembled(
            *(situation, trapped + witnessed(situation, view) + relayed(situation, view)),
            listening=is_listening(situation),
            unix_sockets=needs_private_sockets(situation, view),
            in_process=bool(view.reach),
        )
        filtering = seccomp.install(code, situation.host.kernel, listening=is_listening(situation))
    if situation.policy.allow_exec and not view.reach:
        from chimera.engines.launcher import exec_allowlist

        filtering[:0] = exec_allowlist.restrict(situation.policy.allow_exec)
    return [
        *([COPY_PROBE] if relayed(situation, view) else []),
        # A core file would be written to the real working directory.
        *namespaces.drop_privileges(
            situation, no_cores=bool(view.reach) and not situation.landlock
        ),
        *landlock.restrict(situation.landlock, directories, files, sockets, outputs, view.reach),
        *filtering,
        Step("close_range", steps.FD_LOCK, steps.PASSED - 1, 0),
    ]


def shows_no_seccomp(step: Step, number: int) -> bool:
    """EINVAL for a listener may only mean a kernel that is too old for one."""
    refusals = (errno.ENOSYS, errno.EPERM, errno.EACCES)
    if step.subject == seccomp.LISTENER:
        return number in refusals
    return step.subject == seccomp.FILTERS and number in (*refusals, errno.EINVAL)


def can_lack(situation: SandboxSpec, step: Step, number: int) -> bool:
    """Whether another attempt could do without this step, which failed."""
    if step.subject == namespaces.USER_NAMESPACE:
        return situation.host.may_mount
    return step.subject == seccomp.LISTENER and number in (errno.EBUSY, errno.EINVAL)


def _missing(situation: SandboxSpec, view: View) -> str:
    """The walls that an in-process runtime has to stand in for."""
    names = ["Landlock"] if view.reach and not situation.landlock else []
    return " or ".join(names + ["seccomp"] * (seccomp.FILTERS in situation.lacking))


def _left_to_runtime(situation: SandboxSpec, view: View) -> list[str]:
    """The options that the kernel has no part in."""
    policy = situation.policy
    found = ["--allow-exec"] * bool(policy.allow_exec and view.reach)
    if policy.deny_syscall and view.reach:
        from chimera.isolation import syscall_rules

        if names := sorted(syscall_rules.by_runtime(situation)):
            found.append(f"--deny-syscall {text.some(names)}")
    return found


def notes(situation: SandboxSpec, view: View) -> list[str]:
    policy, found = situation.policy, []
    if policy.allow_syscall or policy.allow_exec:
        from chimera.isolation import syscall_rules

        found += syscall_rules.notes(situation, in_process=bool(view.reach))
    if (left := _left_to_runtime(situation, view)) and not _missing(situation, view):
        found.append(
            f"only the runtime enforces {' and '.join(left)}: that stops accidents, "
            "but may not stop hostile code"
        )
    if missing := _missing(situation, view):
        found.append(
            f"this host has no {missing}, so the translator stands in: that stops accidents, "
            "but may not stop hostile code"
        )
    if is_listening(situation) or seccomp.FILTERS in situation.lacking:
        return found
    lost = "refused calls are not logged"
    if not view.reach:
        lost = "renaming an existing directory fails with EXDEV, and " + lost
    elif namespaces.shares_processes(situation):
        acts = "signal or tune" if situation.landlock < landlock.ABI_SCOPES else "tune"
        lost += f", and no guest can {acts} another"
    if needs_private_sockets(situation, view):
        lost += "; Unix sockets are refused unless you add --net none"
    return [*found, f"an outer sandbox holds the one seccomp listener, so {lost}"]


def gaps(situation: SandboxSpec, view: View) -> list[str]:
    """What the kernel does not enforce of the promises and the policy, on this host."""
    found = list(view.gaps)
    found += [f"only the runtime enforces {each}" for each in _left_to_runtime(situation, view)]
    if situation.policy.audit and view.reach:
        found.append("only the runtime reports to --audit")
    if situation.policy.allow_exec and not view.reach:
        found.append("Landlock cannot keep the dynamic loader or a memfd from evading --allow-exec")
    if missing := _missing(situation, view):
        found.append(f"this host has no {missing}")
    if namespaces.shares_processes(situation):
        found.append("without a pid namespace, guests could outlive a killed sandbox")
    if situation.policy.sources("rw") and situation.landlock < landlock.ABI_SOCKET_PATHS:
        found.append("a host socket that is made below --rw during the run could be reached")
    return found
