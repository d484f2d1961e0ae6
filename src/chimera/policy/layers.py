"""Checks the options that are given together: in one command line, call or profile."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from chimera import text
from chimera.errors import UsageError
from chimera.policy import kinds, options
from chimera.policy.options import Policy, Settings


class OptionLayer(NamedTuple):
    """Such options, checked. A later layer adds to an earlier one, by `Policy.plus`."""

    policy: Policy
    settings: dict[str, Any]
    """The other fields of `Settings` that were given."""


def parse(given: Mapping[str, Any], cwd: bytes, home: bytes) -> OptionLayer:
    base = kinds.PathBase(cwd, home)
    fields: dict[str, Any] = {}
    for name, value in given.items():
        kind = options.AGENT if name == "agent" else options.BY_NAME[name].kind
        parsed = True if name == "ask" and callable(value) else kind.parse(name, value, base)
        if kind.many and isinstance(parsed, dict):
            fields |= {field: fields.get(field, ()) + items for field, items in parsed.items()}
        else:
            fields[name] = parsed
    if fields.pop("ask", False) and fields.setdefault("on_deny", "ask") != "ask":
        raise UsageError(f"--ask contradicts --on-deny {fields['on_deny']}; give one of them")
    settings = {name: fields.pop(name) for name in Settings._fields if name in fields}
    policy = Policy(**fields)
    _check_agree(policy)
    return OptionLayer(policy, settings)


def _check_agree(policy: Policy) -> None:
    """Options that are given together have no order, so none can outdo another."""
    passed = {text.decode(entry.partition(b"=")[0]) for entry in policy.env}
    for name in passed.intersection(each.partition("@")[0] for each in policy.secret):
        raise UsageError(
            f"{text.quote(name)} is given to both --env and --secret; drop --env, and set the "
            "variable in Chimera's own environment"
        )
    check_lists_agree(policy)
    if policy.pin and policy.live:
        raise UsageError("--pin holds the project still and --live follows the host; give one")
    if policy.net == "host" and policy.has_network_rule:
        raise UsageError("no network rule can hold with --net host; leave that out, or use nat")


def check_lists_agree(policy: Policy) -> None:
    """That no call and no path is given to two options that exclude each other."""
    for call in set(policy.deny_syscall) & set(policy.allow_syscall):
        raise UsageError(f"{call} is given to both --deny-syscall and --allow-syscall; drop one")
    plain = [(name, path, path) for name in kinds.ACCESS for path in getattr(policy, name)]
    seen: dict[bytes, tuple[str, bytes]] = {}
    for name, source, dest in (*plain, *policy.mapped):
        other = seen.setdefault(dest, (name, source))
        if other[0] != name:
            raise UsageError(
                f"{text.show(dest)} is given to both --{other[0]} and --{name}; drop one"
            )
        if other[1] != source:
            raise UsageError(
                f"both {text.show(other[1])} and {text.show(source)} are to be shown at "
                f"{text.show(dest)}; drop one"
            )
