"""`PolicyCeiling`: lets a server take options from clients that may only tighten its own.

A field that is not judged here must be equal, so an option added later cannot loosen anything.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from chimera import text
from chimera.api.settings import find_project, parse_options
from chimera.linux import host, mounts
from chimera.policy import hosts, options, requests
from chimera.policy.agents import catalog
from chimera.policy.options import SIZE_FIELDS, Policy, Settings
from chimera.policy.visibility import shown_paths
from chimera.policy.visibility.closed import Visibility
from chimera.supervisor import grants

_RESTRICTIONS = ("hide", "hide_patterns", "deny_syscall", "deny_host", "deny_http")
_GRANTS = ("show", "rw", "cow", "socket", "device", "allow_syscall", "publish", "agent")
_LIMITS = ("timeout", "cpu", "pids", *SIZE_FIELDS)
_SWITCHED_ON = ("strict", "audit", "guard", "allow_exec")
_OPENINGS = ("allow_host", "allow_http")
_HIDING = ("hide", "hide_patterns", "show", "agent")
_ARRANGING = ("only", "rootfs", "tmpfs", "ro", "rw", "cow", "mapped")


class PolicyCeiling:
    """The most that a server's sandboxes may have: these settings, for a sandbox in `cwd`.

    The paths are resolved at once, so a symlink that changes later widens nothing.
    """

    def __init__(self, settings: Settings, cwd: bytes) -> None:
        self.settings = settings._replace(policy=grants.resolve_paths(settings.policy))
        self.cwd = cwd

    def with_options(self, options: Mapping[str, Any], cwd: bytes) -> Settings:
        """Its settings plus a client's options. Judge them by `looser` and `exposed_paths`."""
        base, asked = self.settings, parse_options(options, cwd=cwd)
        # Resolving again shows if a path that the ceiling grants has come to lead elsewhere.
        policy = grants.resolve_paths(base.policy.plus(asked.policy))
        return base._replace(policy=policy, name=asked.name, rm=base.rm or asked.rm)

    def looser(self, policy: Policy) -> list[str]:
        """The flags in which `policy` allows more."""
        return looser(self.settings.policy, policy)

    def shows_more(self, policy: Policy) -> list[str]:
        """Those of them by which a workspace may hold what the ceiling keeps out of sight."""
        return shows_more(self.settings.policy, policy)

    def exposed_paths(self, policy: Policy, cwd: bytes) -> list[bytes]:
        """The closed paths that a sandbox with this policy would see if it started in `cwd`.

        `cwd` sets the project, and a variable such as PYTHONPATH shows the path that it names.
        """
        allowed, wanted = _visibility(self.settings.policy, self.cwd), _visibility(policy, cwd)
        found = [path for path in (cwd, *wanted.shown) if not allowed.shows_whole(path)]
        return [*found, *filter(wanted.shows_whole, allowed.closed)]


def _visibility(policy: Policy, cwd: bytes) -> Visibility:
    context = shown_paths.RunContext(find_project(cwd), cwd, host.home(), host.variables())
    return shown_paths.find(policy, context, mounts.current())


def looser(base: Policy, wanted: Policy) -> list[str]:
    """The options in which `wanted` allows more than `base`."""
    flags = _flags(name for name in base._asdict() if not _holds(name, base, wanted))
    return flags + [f"--env {text.show(name)}" for name in _steered(base.env, wanted.env)]


def shows_more(base: Policy, wanted: Policy) -> list[str]:
    """Those of them by which a workspace may hold what `base` keeps out of sight."""
    names = (*_HIDING, *_ARRANGING) if base.rearranges else _HIDING
    return _flags(name for name in names if not _holds(name, base, wanted))


def _flags(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(options.flag_of, names)))


def _holds(name: str, base: Policy, wanted: Policy) -> bool:
    ours, theirs = getattr(base, name), getattr(wanted, name)
    if isinstance(ours, tuple):
        ours, theirs = set(ours), set(theirs)
    if name == "env":
        return _keeps_variables(base.env, wanted.env)
    if ours == theirs:
        return True
    # Beside --only or --tmpfs, --ro shows what would be absent.
    if name in _RESTRICTIONS or (name in ("ro", "tmpfs") and not base.rearranges):
        return bool(theirs >= ours)
    if name in _GRANTS:
        return bool(theirs <= ours)
    if name in _LIMITS:
        return ours is None or (theirs is not None and theirs <= ours)
    if name in _SWITCHED_ON or (name == "only" and not base.rearranges):
        return not ours
    if name == "on_deny":
        return theirs == "kill" or {ours, theirs} == {None, "refuse"}
    if name == "net":
        is_same = {ours, theirs} == {None, "nat"} and not _narrows(base)
        return is_same or theirs == "none" or not base.has_own_network
    if name in _OPENINGS:
        if not base.has_own_network or (wanted.net == "none" and theirs <= ours):
            return True
        is_open = base.net != "none" and not _narrows(base)
        return is_open and all(_is_on_the_internet(name, each) for each in theirs)
    return False


def _narrows(policy: Policy) -> bool:
    return bool(policy.allow_host or policy.allow_http or policy.asks_about_hosts)


def _is_on_the_internet(option: str, rule: str) -> bool:
    """Only a wildcard is sure to be. An exact name or an address may open the local network."""
    if option == "allow_http":
        named = requests.request_rule(option, rule).host.hosts
    else:
        named = hosts.rule(option, rule).hosts
    return isinstance(named, str) and named.startswith("*")


def _steered(ours: tuple[bytes, ...], theirs: tuple[bytes, ...]) -> list[bytes]:
    """Even a gateway with no agent refuses these, since a workspace can be resumed with one."""
    names = {entry.partition(b"=")[0] for entry in theirs if entry not in ours}
    return sorted(names & catalog.STEERING)


def _keeps_variables(ours: tuple[bytes, ...], theirs: tuple[bytes, ...]) -> bool:
    """It may set more, but pass none that is withheld, and change none of the gateway's."""
    before, after = ({each.partition(b"=")[0]: each for each in env} for env in (ours, theirs))
    kept = all(after.get(name) == entry for name, entry in before.items())
    return kept and all(b"=" in entry for name, entry in after.items() if name not in before)
