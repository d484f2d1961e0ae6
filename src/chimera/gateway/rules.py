"""Whether a policy is as strict as the gateway's. Pure functions.

A field that is not judged here must be equal, so an option added later cannot loosen anything.
"""

from __future__ import annotations

from collections.abc import Iterable

from chimera import text
from chimera.policy import hosts, options, requests
from chimera.policy.agents import catalog
from chimera.policy.options import SIZE_FIELDS, Policy

_RESTRICTIONS = ("hide", "hide_patterns", "deny_syscall", "deny_host", "deny_http")
_GRANTS = ("show", "rw", "cow", "socket", "device", "allow_syscall", "publish", "agent")
_LIMITS = ("timeout", "cpu", "pids", *SIZE_FIELDS)
_SWITCHED_ON = ("strict", "audit", "guard", "allow_exec")
_OPENINGS = ("allow_host", "allow_http")
_HIDING = ("hide", "hide_patterns", "show", "agent")
_ARRANGING = ("only", "rootfs", "tmpfs", "ro", "rw", "cow", "mapped")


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


def _is_on_the_internet(option: str, spelled: str) -> bool:
    """Only a wildcard is sure to be. An exact name or an address may open the local network."""
    if option == "allow_http":
        named = requests.request_rule(option, spelled).host.hosts
    else:
        named = hosts.rule(option, spelled).hosts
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
