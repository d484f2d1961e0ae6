"""The kinds of value that options take: how each is checked when typed, and when read back."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from chimera import paths, text
from chimera.errors import UsageError
from chimera.policy import values

ACCESS = ("ro", "rw", "cow")
"""The options that say what becomes of a write. They also take SRC:DEST."""


class PathBase(NamedTuple):
    """What `.` and `~` mean in a path."""

    cwd: bytes
    home: bytes


def _never_stored(name: str, stored: Any) -> Any:
    raise ValueError


class Kind(NamedTuple):
    """A kind of value. Both of its functions take the option's name first."""

    metavar: str
    """What help calls the value, which also guides completion. Empty for a switch."""
    parse: Callable[[str, Any, PathBase], Any]
    """From a flag's, keyword's or profile's value to the field's, or to a dict of several fields.

    Raises UsageError.
    """
    load: Callable[[str, Any], Any] = _never_stored
    """From the JSON in a manifest, which may come from elsewhere. Raises ValueError."""
    many: bool = False
    family: Literal["", "path", "paths", "size", "rules"] = ""
    """For code that treats all the options of a family alike."""
    choices: tuple[str, ...] = ()


def choice(*words: str) -> Kind:
    return Kind(
        "|".join(words),
        lambda name, value, _: values.choice(name, value, words),
        lambda _, stored: _require(stored in words, stored),
        choices=words,
    )


def size(least: int, *, is_rate: bool = False, is_memory: bool = False) -> Kind:
    """Bytes. Below `least` no program starts, so the unit has probably been forgotten."""
    return Kind(
        "SIZE",
        lambda name, value, _: values.size(name, value, least, is_rate, is_memory),
        _load_count,
        family="size",
    )


def path(metavar: str) -> Kind:
    return Kind(
        metavar,
        lambda name, value, base: values.path(name, value, *base),
        lambda _, stored: _path(stored),
        family="path",
    )


def rules(metavar: str) -> Kind:
    """Network rules, whose syntax `policy.network` knows by the option's name."""
    return Kind(
        metavar,
        lambda name, value, _: _network_rules(name, value),
        lambda name, stored: _network_rules(name, _list(stored)),
        many=True,
        family="rules",
    )


def phrase(metavar: str) -> Kind:
    """Any text that is not empty."""
    return Kind(metavar, lambda name, value, _: values.phrase(name, value), values.phrase)


def unchecked(metavar: str, *, many: bool = False) -> Kind:
    """A value that whoever uses it checks, and that no workspace stores."""
    return Kind(metavar, lambda _, value, __: value, many=many)


def _parse_paths(name: str, value: Any, base: PathBase) -> tuple[bytes, ...]:
    return tuple(values.path(name, item, *base) for item in values.several(name, value))


def _parse_allowed_paths(name: str, value: Any, base: PathBase) -> tuple[bytes, ...]:
    if found := _parse_paths(name, value, base):
        return found
    raise UsageError(
        f"{values.flag(name)} got an empty list, which would allow everything; "
        "name a path, or leave it out"
    )


def _parse_mappings(name: str, value: Any, base: PathBase) -> dict[str, Any]:
    pairs = [values.mapping(name, item, *base) for item in values.several(name, value)]
    return {
        name: tuple(source for source, dest in pairs if source == dest),
        "mapped": tuple((name, source, dest) for source, dest in pairs if source != dest),
    }


def _parse_patterns(name: str, value: Any, base: PathBase) -> dict[str, Any]:
    found = [(item, values.pattern(item, *base)) for item in values.several(name, value)]
    return {
        name: tuple(values.path(name, item, *base) for item, pattern in found if not pattern),
        "hide_patterns": tuple(pattern for _, pattern in found if pattern),
    }


def _network_rules(name: str, value: Any) -> tuple[str, ...]:
    from chimera.policy import network

    return network.rules(name, value)


def _judge_url(name: str, value: Any) -> str:
    from chimera.policy import network

    return network.judging(name, value)


def _require(condition: bool, stored: Any) -> Any:
    if not condition:
        raise ValueError
    return stored


def _list(stored: Any) -> list[Any]:
    return list(_require(isinstance(stored, list), stored))


def _bytes(stored: Any) -> bytes:
    is_word = isinstance(stored, str) and stored != "" and "\0" not in stored
    return text.encode(_require(is_word, stored))


def _path(stored: Any) -> bytes:
    _require(paths.is_normal(raw := _bytes(stored)), stored)
    return raw


def _load_paths(name: str, stored: Any) -> tuple[bytes, ...]:
    return tuple(map(_path, _list(stored)))


def _load_count(name: str, stored: Any) -> Any:
    return _require(type(stored) is int and 0 < stored < 1 << 63, stored)


def _load_amount(name: str, stored: Any) -> Any:
    return _require(type(stored) in (int, float) and 0 < stored < 1e9, stored)


def _load_syscalls(name: str, stored: Any) -> tuple[str, ...]:
    return values.syscalls(name, [text.decode(_bytes(item)) for item in _list(stored)])


def load_patterns(name: str, stored: Any) -> tuple[tuple[bytes, bytes], ...]:
    return tuple((_path(top), _bytes(rest)) for top, rest in map(_list, _list(stored)))


def load_mappings(name: str, stored: Any) -> tuple[tuple[str, bytes, bytes], ...]:
    return tuple(
        (_require(access in ACCESS, access), _path(source), _path(dest))
        for access, source, dest in map(_list, _list(stored))
    )


def agents(known: tuple[str, ...]) -> Kind:
    """A profile names one agent, and a policy can have several."""

    def parse(name: str, value: Any, _: PathBase) -> tuple[str]:
        if value not in known:
            raise UsageError(f"{name} takes {' or '.join(known)}, not {values.quote(value)}")
        return (value,)

    def load(_: str, stored: Any) -> tuple[str, ...]:
        return tuple(_require(agent in known, agent) for agent in _list(stored))

    return Kind("NAME", parse, load)


SWITCH = Kind(
    "",
    lambda name, value, _: values.switch(name, value),
    lambda _, stored: _require(stored is True, stored),
)
SECONDS = Kind(
    "SECONDS", lambda name, value, _: values.seconds(value, values.flag(name)), _load_amount
)
CPUS = Kind("CPUS", lambda name, value, _: values.processors(name, value), _load_amount)
COUNT = Kind("COUNT", lambda name, value, _: values.count(name, value), _load_count)
PATHS = Kind("PATH", _parse_paths, _load_paths, many=True, family="paths")
ALLOWED_PATHS = PATHS._replace(parse=_parse_allowed_paths)
MAPPINGS = PATHS._replace(metavar="SRC[:DEST]", parse=_parse_mappings)
PATTERNS = PATHS._replace(parse=_parse_patterns)
VARIABLES = Kind(
    "NAME[=VALUE]",
    lambda name, value, _: values.variables(name, value),
    lambda _, stored: tuple(map(_bytes, _list(stored))),
    many=True,
)
SYSCALLS = Kind(
    "NAME",
    lambda name, value, _: values.syscalls(name, values.several(name, value)),
    _load_syscalls,
    many=True,
)
JUDGE_URL = Kind("URL", lambda name, value, _: _judge_url(name, value), _judge_url)
WORKSPACE_NAME = Kind("NAME", lambda _, value, __: values.check_name(value))
RATE = size(4 << 10, is_rate=True)
