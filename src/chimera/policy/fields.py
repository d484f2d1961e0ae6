"""From the options of one command line, call or profile to a policy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from chimera import text
from chimera.errors import UsageError
from chimera.policy import values
from chimera.policy.options import (
    ACCESS,
    AGENTS,
    CALL_FIELDS,
    JUDGE_FIELDS,
    PATH_FIELDS,
    RULE_FIELDS,
    SIZE_FIELDS,
    Policy,
)


def of(given: Mapping[str, Any], cwd: bytes, home: bytes) -> dict[str, Any]:
    """The fields for those of the options that hold paths, variables, amounts, calls or hosts."""
    fields: dict[str, Any] = {}
    for name, value in given.items():
        if name in ACCESS:
            pairs = [values.mapping(name, v, cwd, home) for v in values.several(name, value)]
            fields[name] = tuple(source for source, dest in pairs if source == dest)
            moved = [(name, source, dest) for source, dest in pairs if source != dest]
            fields["mapped"] = (*fields.get("mapped", ()), *moved)
        elif name == "hide":
            found = [(v, values.pattern(v, cwd, home)) for v in values.several(name, value)]
            fields[name] = tuple(values.path(name, v, cwd, home) for v, p in found if not p)
            fields["hide_patterns"] = tuple(pattern for _, pattern in found if pattern)
        elif name in PATH_FIELDS:
            items = values.several(name, value)
            if not items and name in ("only", "allow_exec"):
                raise UsageError(
                    f"{values.flag(name)} got an empty list, which would allow everything; "
                    "name a path, or leave it out"
                )
            fields[name] = tuple(values.path(name, item, cwd, home) for item in items)
        elif name in ("rootfs", "record"):
            fields[name] = values.path(name, value, cwd, home)
        elif name == "env":
            fields[name] = values.variables(value)
        elif name in SIZE_FIELDS:
            fields[name] = values.size(name, value)
        elif name in CALL_FIELDS:
            fields[name] = values.calls(name, values.several(name, value))
        elif name == "agent":
            if value not in AGENTS:
                raise UsageError(f"agent takes {' or '.join(AGENTS)}, not {values.quote(value)}")
            fields[name] = (value,)
        elif name == "cpu":
            fields[name] = values.processors(value)
        elif name == "pids":
            fields[name] = values.processes(value)
        elif name in (*RULE_FIELDS, *JUDGE_FIELDS):
            from chimera.policy import network

            fields[name] = (network.rules if name in RULE_FIELDS else network.judging)(name, value)
    if "secret" in fields:
        network.check_agree(fields)
    check_agree(Policy(**fields))
    return fields


def check_agree(policy: Policy) -> None:
    """Options that are given together have no order, so none can outdo another."""
    for call in set(policy.deny_syscall) & set(policy.allow_syscall):
        raise UsageError(f"{call} is given to both --deny-syscall and --allow-syscall; drop one")
    plain = [(name, path, path) for name in ACCESS for path in getattr(policy, name)]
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
