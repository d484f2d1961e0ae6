"""What this host offers, and what a run will get, found by trying."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from chimera import text
from chimera.control.commands import CommandRequest
from chimera.engines.failures import ASK_DOCTOR
from chimera.engines.launcher import wire
from chimera.engines.launcher.channel import Launcher, StepError
from chimera.engines.registry import ENGINES
from chimera.errors import ChimeraError
from chimera.guard import protocol
from chimera.guard.client import GuardClient, GuardGoneError
from chimera.isolation import landlock, limits, namespaces, seccomp
from chimera.isolation.limits import cgroup, controls, enforcer, hits
from chimera.isolation.steps import Step
from chimera.linux import abi, host, mounts
from chimera.linux.loop import Loop
from chimera.policy import secrets
from chimera.policy.options import Policy, Settings
from chimera.policy.visibility import hidden_paths
from chimera.supervisor.supervisor import Supervisor
from chimera.workspace.store import Store

OK, PARTLY, NO = "ok", "partly", "no"

_SWITCHES = (
    ("kernel/apparmor_restrict_unprivileged_userns", b"1", "AppArmor restricts them"),
    ("kernel/unprivileged_userns_clone", b"0", "they are switched off"),
    ("user/max_user_namespaces", b"0", "none are allowed"),
)


class Finding(NamedTuple):
    """One line of `chimera doctor`."""

    name: str
    verdict: str
    """`ok`, `partly` or `no`."""
    detail: str


def _engines_without_x86() -> Finding:
    names = ", ".join(name for name, entry in ENGINES.items() if not entry.x86_only)
    detail = f"only {names}; the others, handlers and `chimera trace` need x86-64"
    return Finding("engines", PARTLY, detail)


def _try(steps: list[Step]) -> int | StepError:
    """Carry out steps in a throwaway process."""
    launcher = Launcher(Loop())
    try:
        request = launcher.keeper.send(wire.REQUEST_RUN, steps)
        result = launcher.keeper.wait(request)
        for fd in request.descriptors.values():
            os.close(fd)
        return result
    except StepError as error:
        return error
    finally:
        launcher.close()


def _namespaces(this: host.Host) -> Finding:
    outcome = _try(namespaces.enter(this, frozenset(), own_network=True))
    if isinstance(outcome, int):
        return Finding("namespaces", OK, "user, mount, pid, net, ipc, uts and cgroup")
    without = frozenset([namespaces.USER_NAMESPACE])
    if this.may_mount and isinstance(_try(namespaces.enter(this, without, own_network=True)), int):
        return Finding("namespaces", PARTLY, "all but user, which root can do without")
    cause = "a container's or service's seccomp profile may forbid them"
    for switch, value, meaning in _SWITCHES:
        path = f"/proc/sys/{switch}".encode()
        if os.access(path, os.R_OK) and host.read(path).strip() == value:
            cause = f"{meaning} (sysctl {switch.replace('/', '.')} is {value.decode()})"
    return Finding("namespaces", NO, f"{outcome.step}: {os.strerror(outcome.errno)}; {cause}")


def _landlock() -> Finding:
    outcome = _try([landlock.ASK_ABI])
    version = max(outcome, 0) if isinstance(outcome, int) else 0
    if version >= landlock.ABI_SOCKET_PATHS:
        return Finding("landlock", OK, f"ABI {version}: writes, signals and sockets")
    have = f"ABI {version}" if version else "absent"
    have += ", which is too old to use" if 0 < version < landlock.ABI_WRITES else ""
    gap = "a host socket below an --rw directory can be reached if it is made during the run"
    return Finding(
        "landlock", PARTLY if version else NO, f"{have}; namespaces and seccomp stand in, but {gap}"
    )


def _seccomp(this: host.Host) -> Finding:
    def attempt(*, listening: bool) -> int | StepError:
        code = seccomp.program(seccomp.rules((), listening=listening, unix_sockets=False))
        steps = seccomp.install(code, this.kernel, listening=listening)
        return _try([Step("prctl", abi.PR_SET_NO_NEW_PRIVS, 1), *steps])

    if isinstance(attempt(listening=True), int):
        return Finding("seccomp", OK, "filters, with a listener")
    outcome = attempt(listening=False)
    if isinstance(outcome, int):
        return Finding("seccomp", PARTLY, "filters, but no listener")
    return Finding("seccomp", NO, os.strerror(outcome.errno))


def _keys() -> Finding:
    if isinstance(_try([Step("pkey_alloc", 0, 0)]), int):
        return Finding("keys", OK, "protection keys guard the translator from its guests")
    return Finding("keys", NO, "without protection keys, a hostile guest can alter the translator")


_MECHANISMS = {
    enforcer.CGROUP: (OK, "a cgroup enforces {}"),
    enforcer.RLIMIT: (OK, "RLIMIT_NPROC enforces {}"),
    enforcer.WATCH: (PARTLY, "Chimera watches {}, so a guest can overshoot for a moment"),
    enforcer.AFFINITY: (PARTLY, "{} pins guests to whole processors"),
    enforcer.NOTHING: (NO, "a run with {} is refused"),
}


def _cgroup() -> tuple[Finding, set[bytes]]:
    """Makes one for a throwaway process. Also returns the controllers that it got."""
    wanted: set[bytes] = set().union(*controls.CONTROLLERS.values())
    launcher, made = Launcher(Loop()), None
    try:
        made = cgroup.SandboxCgroup(launcher.pid, wanted)
        got, source = made.controllers, "a systemd scope" if made.is_scope else "this cgroup"
    except cgroup.NoCgroupError as error:
        return Finding("cgroup", NO, f"{error}; {enforcer.CGROUP_HINT}"), set()
    finally:
        launcher.close()
        if made:
            made.close()
    detail = f"{text.show(b', '.join(sorted(got)))}, from {source}"
    if got == wanted:
        return Finding("cgroup", OK, detail), got
    missing = text.show(b", ".join(sorted(wanted - got)))
    return Finding("cgroup", PARTLY, f"{detail}; not delegated: {missing}"), got


def _limits(this: host.Host, *, has_namespaces: bool) -> Iterator[Finding]:
    finding, controllers = _cgroup()
    yield finding
    counts = limits.kernel_counts_tasks(this, frozenset([] if has_namespaces else [namespaces.ALL]))
    chosen = {
        name: enforcer.mechanism(name, controllers, kernel_counts=counts) for name in limits.NAMES
    }
    for each, (verdict, words) in _MECHANISMS.items():
        if flags := [hits.flag(name) for name in chosen if chosen[name] == each]:
            yield Finding("limits", verdict, words.format(", ".join(flags)))


def _network(*, has_namespaces: bool) -> Finding:
    closed = "this machine and the local network are closed, unless you pass --net host"
    if has_namespaces:
        return Finding("network", OK, f"the internet, over TCP and UDP; {closed}")
    return Finding("network", PARTLY, f"the internet, with no UDP but for DNS; {closed}")


def _guard() -> Finding:
    try:
        GuardClient().close()
    except GuardGoneError as error:
        return Finding("guard", OK, f"optional, and only --guard needs it: {error}")
    return Finding("guard", OK, f"listening at {text.show(protocol.address())}")


def _trial() -> Iterator[Finding]:
    warnings: list[str] = []
    with open(os.devnull, "r+b") as nothing:
        fds = dict.fromkeys(range(3), nothing.fileno())
        command = CommandRequest((b"/bin/sh", b"-c", b":"), host.working_directory(), fds)
        try:
            result = Supervisor(Settings(Policy(), rm=True), command, warnings.append, Loop()).run()
        except ChimeraError as error:
            yield Finding("run", NO, str(error).removesuffix(ASK_DOCTOR))
            return
    if status := result.command.status:
        yield Finding("run", NO, f"a trial shell ended with wait status {status}")
    else:
        yield Finding("run", OK, f"a run from this directory gets the {result.engine} engine")
    for name, why in result.passed_over.items():
        if name != result.engine:
            yield Finding(name, NO, why.removesuffix(ASK_DOCTOR))
    for warning in warnings:
        yield Finding("run", PARTLY, warning)
    for gap in result.enforcement.gaps:
        if not gap.warning:
            yield Finding("strict", NO, f"--strict refuses, since {gap.reason}")


def diagnose() -> Iterator[Finding]:
    this, store, table = host.current(), Store(), mounts.current()
    user = "root" if this.uid == 0 else f"uid {this.uid}"
    yield Finding("system", OK, f"Linux {os.uname().release} on {abi.MACHINE}, as {user}")
    try:
        store.prepare()
        store.refuse_read_only()
        kind = mounts.holding(store.path, table).kind
        free = os.statvfs(store.path)
        size = text.size(free.f_bavail * free.f_frsize)
        yield Finding("state", OK, f"{text.show(store.path)} ({text.show(kind)}, {size} free)")
    except ChimeraError as error:
        yield Finding("state", NO, str(error))
    separation = _namespaces(this)
    yield from (separation, _landlock(), _seccomp(this))
    yield _keys() if abi.MACHINE == "x86_64" else _engines_without_x86()
    yield from _limits(this, has_namespaces=separation.verdict != NO)
    yield _guard()
    hidden = hidden_paths.find(Policy(), store.path, table).credentials
    _, withheld = secrets.guest_environment(os.environb, None, ())
    yield Finding("hidden", OK, ", ".join(map(text.show, hidden)) or "no credential files found")
    yield Finding("withheld", OK, ", ".join(map(text.show, withheld)) or "no variables")
    yield _network(has_namespaces=separation.verdict != NO)
    yield from _trial()
