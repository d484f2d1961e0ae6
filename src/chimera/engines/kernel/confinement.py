"""The kernel engine's seccomp and Landlock rules. Its mounts do most of the confining."""

import errno

from chimera import text
from chimera.engines.launcher.confinement import LAUNCHER_CALLS, Confinement
from chimera.errors import SetupError
from chimera.isolation import bpf, landlock, namespaces, seccomp
from chimera.isolation.bpf import Case
from chimera.isolation.landlock import Writable
from chimera.isolation.spec import Gap, SandboxSpec
from chimera.isolation.steps import Step
from chimera.linux import host

OPENING = ("open", "openat", "openat2", "creat")
EXECUTING = ("execve", "execveat")
CONNECTING = ("connect",)
RELAYING = ("connect", "getpeername", "listen")

INTERNET_LENGTHS = (16, 28)
"""Of socket addresses. A connect with any other length may be to a socket file."""

# To relay a guest's socket, the supervisor takes a copy of it. Init shares its seccomp filters.
COPY_PROBE = Step("pidfd_getfd", -1, 0, 0, tolerate=errno.EBADF)
NO_SOCKET_COPIES = (
    "to keep guests from the host's network, the kernel engine needs pidfd_getfd, which this host "
    "refuses; use --net host or --net none, or on x86-64 --engine dispatch"
)


class KernelConfinement(Confinement):
    """Also traps what --audit, --allow-exec and the network's rules have to see."""

    def __init__(self, spec: SandboxSpec, trapped: tuple[str, ...]) -> None:
        policy, listening = spec.policy, seccomp.is_listening(spec)
        if listening and policy.audit:
            trapped += (*OPENING, *EXECUTING, *CONNECTING)
        elif listening and policy.allow_exec:
            trapped += EXECUTING
        if policy.is_relayed:
            trapped += RELAYING
        super().__init__(spec, trapped, listening=listening)

    @property
    def needs_private_sockets(self) -> bool:
        """Whether the guest's Unix sockets have to be made for it, in another network namespace.

        Abstract socket names (X11, some D-Bus) belong to the network namespace of the socket, so
        on the host's network they are the host's. A new Landlock can refuse them too, but with
        EPERM, on which clients do not go on to try the socket file.
        """
        if self.spec.policy.has_own_network:
            return False
        return self.spec.landlock < landlock.ABI_SCOPES or self.listening

    def rules(self) -> dict[str, list[Case]]:
        table = seccomp.rules(
            self.trapped, listening=self.listening, unix_sockets=self.needs_private_sockets
        )
        self._lift_allowed(table)
        if self.listening:
            to_internet = Case(bpf.ALLOW, ((2, 0xFFFFFFFF, INTERNET_LENGTHS),))
            table.setdefault("connect", [to_internet, Case(bpf.NOTIFY)])
        return table

    def denied_by_filter(self) -> set[str]:
        denied = seccomp.denied_by(self.spec.policy)
        if needed := sorted(denied & LAUNCHER_CALLS):
            raise SetupError(
                f"the kernel engine needs {text.some(needed)} to start commands, and cannot refuse "
                "that; leave it out of --deny-syscall, or on x86-64 use --engine translate"
            )
        return denied

    def _restrict(self, writable: Writable) -> list[Step]:
        self._check()
        spec, allowed = self.spec, self.spec.policy.allow_exec
        steps = [COPY_PROBE] if spec.policy.is_relayed else []
        steps += namespaces.drop_privileges(spec, no_cores=False)
        steps += landlock.restrict_writes(spec.landlock, writable)
        if allowed:
            from chimera.engines.launcher.exec_allowlist import loaders

            steps += landlock.restrict_exec(allowed, loaders(allowed))
        return steps

    def _check(self) -> None:
        policy = self.spec.policy
        if policy.audit or policy.allow_exec:
            self._require_listener("--audit" if policy.audit else "--allow-exec")
        if policy.is_relayed and self._is_listener_taken:
            raise SetupError(
                "to keep guests from the host's network, the kernel engine needs the one seccomp "
                "listener, which an outer sandbox holds; use --net host or --net none"
            )
        if policy.is_relayed and _is_ptrace_forbidden():
            raise SetupError(NO_SOCKET_COPIES)
        if policy.allow_exec and self.spec.landlock < landlock.ABI_WRITES:
            raise SetupError(
                "the kernel engine needs Landlock ABI 2 for --allow-exec; switch Landlock on in "
                "Linux 5.19 or later, or on x86-64 use --engine translate"
            )

    def gaps(self) -> list[Gap]:
        evasion = "Landlock cannot keep the dynamic loader or a memfd from evading --allow-exec"
        return [Gap(evasion), *super().gaps()] if self.spec.policy.allow_exec else super().gaps()

    def _lost_without_listener(self) -> str:
        lost = "renaming an existing directory fails with EXDEV, and refused calls are not logged"
        if self.needs_private_sockets:
            lost += "; Unix sockets are refused unless you add --net none"
        return lost


def _is_ptrace_forbidden() -> bool:
    try:
        return host.read(b"/proc/sys/kernel/yama/ptrace_scope").strip() == b"3"
    except OSError:
        return False
