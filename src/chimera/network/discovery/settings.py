"""Looks up the keys of `ecosystems` in the host's variables and files."""

import re
from collections.abc import Iterator
from contextlib import suppress

from chimera.network.discovery.ecosystems import Ecosystem, SettingKeys
from chimera.network.discovery.files import HostFiles


def values(
    ecosystem: Ecosystem, files: HostFiles, roles: tuple[str, ...], clues: tuple[str, ...]
) -> dict[str, list[str]]:
    """By `roles`, which are fields of `SettingKeys`. A key counts for the first one that it fits.

    Only what holds one of the `clues` is parsed, since a parser's import takes milliseconds.
    """
    found: dict[str, list[str]] = {role: [] for role in roles}
    for keys, key, value in _settings(ecosystem, files, roles, clues):
        for role in roles if _has(key + value, clues) else ():
            if re.fullmatch(getattr(keys, role), key.replace("_", "-"), re.IGNORECASE):
                found[role].append(_expanded(value, files))
                break
    return found


def _has(content: str, clues: tuple[str, ...]) -> bool:
    return any(map(content.lower().__contains__, clues))


def _settings(
    ecosystem: Ecosystem, files: HostFiles, roles: tuple[str, ...], clues: tuple[str, ...]
) -> Iterator[tuple[SettingKeys, str, str]]:
    def has_role(keys: SettingKeys) -> bool:
        return any(getattr(keys, role) for role in roles)

    if has_role(ecosystem.variables):
        yield from ((ecosystem.variables, *pair) for pair in files.variables.items())
    for source in ecosystem.sources:
        for pattern in map(files.expand, source.paths.split() if has_role(source.keys) else ()):
            for content in map(files.settings, files.matching(pattern)):
                if _has(_without_comments(content), clues):
                    with suppress(ValueError, RecursionError):
                        yield from ((source.keys, *p) for p in source.parse(content) if p[0])


def _without_comments(content: str) -> str:
    """Roughly. The files that come with a tool show each of its settings in a comment."""
    first, *rest = content.split("<!--")
    lines = "".join((first, *(each.partition("-->")[2] for each in rest))).splitlines()
    return "".join(line for line in lines if not line.lstrip().startswith(("#", ";", "//")))


def _expanded(value: str, files: HostFiles) -> str:
    if "${" not in value:
        return value
    variable = r"\$\{(?:env\.)?(\w+)(?::?-([^}]*))?\??\}"
    return re.sub(variable, lambda found: files.variables.get(found[1]) or found[2] or "", value)
