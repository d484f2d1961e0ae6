"""Whether a policy is as strict as the gateway's. Pure functions.

A field that is not judged here must be equal, so an option added later cannot loosen anything.
"""

from __future__ import annotations

from collections.abc import Iterable

from chimera.policy.model import SIZE_FIELDS, Policy

_RESTRICTIONS = ("hide", "hide_patterns", "deny_syscall", "deny_host", "deny_http")
_GRANTS = ("show", "rw", "cow", "socket", "device", "allow_syscall", "publish")
_LIMITS = ("timeout", "cpu", "pids", *SIZE_FIELDS)
_SWITCHED_ON = ("strict", "audit", "guard", "allow_exec")
_OPENINGS = ("allow_host", "allow_http")
_VIEW = ("hide", "hide_patterns", "show", "only", "rootfs", "tmpfs")
_FLAGS = {"hide_patterns": "--hide", "mapped": "SRC:DEST", "imported": "--only"}


def looser(base: Policy, wanted: Policy) -> list[str]:
    """The options in which `wanted` allows more than `base`."""
    return _flags(name for name in base._asdict() if not _holds(name, base, wanted))


def shows_more(base: Policy, wanted: Policy) -> list[str]:
    """Those of them by which a workspace may hold what `base` keeps out of sight."""
    names = (*_VIEW, "ro", "rw", "cow", "mapped") if base.rearranges else _VIEW[:3]
    return _flags(name for name in names if not _holds(name, base, wanted))


def _flags(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(_FLAGS.get(name, "--" + name.replace("_", "-")) for name in names))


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
        return theirs == "none" or not base.has_own_network
    if name in _OPENINGS:
        return not base.has_own_network or (wanted.net == "none" and theirs <= ours)
    return False


def _keeps_variables(ours: tuple[bytes, ...], theirs: tuple[bytes, ...]) -> bool:
    """It may set more, but pass none that is withheld, and change none of the gateway's."""
    before, after = ({each.partition(b"=")[0]: each for each in env} for env in (ours, theirs))
    kept = all(after.get(name) == entry for name, entry in before.items())
    return kept and all(b"=" in entry for name, entry in after.items() if name not in before)
