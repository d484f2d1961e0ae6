"""What every engine on the host's kernel puts around its guests, and leaves to each to fill in."""

import os
from abc import ABC, abstractmethod

from chimera import text
from chimera.errors import SetupError
from chimera.isolation import landlock, seccomp
from chimera.isolation.bpf import Case
from chimera.isolation.landlock import Writable
from chimera.isolation.spec import Gap, SandboxSpec
from chimera.isolation.steps import FD_LOCK, PASSED, Step
from chimera.linux import abi

# What init and its children call between the filter and a command's first instruction. seccomp
# cannot tell them from the guest.
LAUNCHER_CALLS = frozenset(
    """
    brk chdir clone close close_range dup3 execve execveat fcntl fstat getpid ioctl kill lseek mmap
    munmap newfstatat poll ppoll read recvmsg rt_sigaction rt_sigprocmask rt_sigtimedwait sendmsg
    set_robust_list setpgid setsid signalfd4 umask wait4
    """.split()
)

_programs: dict[tuple[object, ...], bytes] = {}


class Confinement(ABC):
    """One sandbox's seccomp filter and Landlock rules, and what they leave unenforced."""

    def __init__(self, spec: SandboxSpec, trapped: tuple[str, ...], *, listening: bool) -> None:
        """`trapped` has the calls that the engine wants to hear of, if there is a listener."""
        self.spec, self.trapped, self.listening = spec, trapped, listening

    @abstractmethod
    def rules(self) -> dict[str, list[Case]]:
        """The filter's rules, with --allow-syscall but without --deny-syscall."""

    @abstractmethod
    def denied_by_filter(self) -> set[str]:
        """The calls of --deny-syscall that the filter refuses. Raises SetupError."""

    @abstractmethod
    def _restrict(self, writable: Writable) -> list[Step]:
        """Drops init's privileges, and applies Landlock. Raises SetupError."""

    def obstacle(self, name: str) -> str | None:
        """Why a default refusal of this call must stay, if it must."""
        return seccomp.obstacle(name)

    def can_allow(self, name: str, args: tuple[int, ...]) -> bool:
        """A path that is hidden during the run would stay open in a guest's mount namespace."""
        if name in seccomp.UNSHARING and args[0] & abi.CLONE_NEWNS:
            return False
        return self.obstacle(name) is None

    def _lift_allowed(self, table: dict[str, list[Case]]) -> None:
        """Takes out the refusals that --allow-syscall names. --deny-syscall goes before it."""
        policy = self.spec.policy
        for name in sorted(set(policy.allow_syscall).difference(policy.deny_syscall)):
            if name not in table or name in self.trapped or name == "fallocate":
                continue
            if why := self.obstacle(name):
                raise SetupError(f"--allow-syscall {name} is refused, since {why}; leave it out")
            seccomp.lift(table, name)

    def denied_rules(self) -> dict[str, list[Case]]:
        """The calls that the filter traps for --deny-syscall, each with its other rules."""
        if not self.spec.policy.deny_syscall:
            return {}
        table = self.rules()
        return {name: table.get(name, []) for name in self.denied_by_filter()}

    def program(self) -> bytes:
        spec, policy = self.spec, self.spec.policy
        if policy.deny_syscall or policy.allow_syscall:
            table = self.rules()
            seccomp.deny(table, self.denied_by_filter(), seccomp.refusal(self.listening))
            return seccomp.program(table)
        # All else that `rules` may depend on.
        key: tuple[object, ...] = (type(self), self.trapped, self.listening, spec.landlock)
        key += (
            spec.lacking,
            spec.host.uid,
            spec.is_warm,
            policy.has_own_network,
            policy.is_relayed,
        )
        if key not in _programs:
            _programs[key] = seccomp.program(self.rules())
        return _programs[key]

    def steps(self, paths: list[bytes], fds: list[int]) -> list[Step]:
        """Init's last steps, after which guests can write only to these."""
        spec, policy = self.spec, self.spec.policy
        if policy.on_deny in ("ask", "kill"):
            self._require_listener(f"--on-deny {policy.on_deny}")
        steps = self._restrict(Writable(paths, policy.socket, fds))
        if seccomp.FILTERS not in spec.lacking:  # Like Landlock, this needs no_new_privs.
            steps += seccomp.install(self.program(), spec.host.kernel, listening=self.listening)
        return [*steps, Step("close_range", FD_LOCK, PASSED - 1, 0)]

    @property
    def _is_listener_taken(self) -> bool:
        return not self.listening and seccomp.FILTERS not in self.spec.lacking

    def _require_listener(self, option: str) -> None:
        if self._is_listener_taken:
            raise SetupError(
                f"{option} needs the one seccomp listener, which an outer sandbox holds; "
                "leave the option out"
            )

    def gaps(self) -> list[Gap]:
        spec = self.spec
        if spec.policy.sources("rw") and spec.landlock < landlock.ABI_SOCKET_PATHS:
            return [Gap("a host socket that is made below --rw during the run could be reached")]
        return []

    def differences(self) -> list[str]:
        policy, found = self.spec.policy, []
        if both := sorted(set(policy.allow_syscall).intersection(policy.deny_syscall)):
            found.append(f"--deny-syscall goes before --allow-syscall for {text.some(both)}")
        for path in policy.allow_exec:
            if os.access(path, os.W_OK):
                found.append(
                    f"the guest can write to {text.show(path)}, and run what it puts there"
                )
        if self._is_listener_taken:
            lost = self._lost_without_listener()
            found.append(f"an outer sandbox holds the one seccomp listener, so {lost}")
        return found

    @abstractmethod
    def _lost_without_listener(self) -> str: ...
