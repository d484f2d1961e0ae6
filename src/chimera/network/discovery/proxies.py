"""Finds the proxies that tools' own settings name. Each run's first connection waits for this."""

from collections.abc import Iterator
from contextlib import suppress

from chimera.network import proxies
from chimera.network.discovery import formats, settings
from chimera.network.discovery.ecosystems import ECOSYSTEMS, GIT_FILES, JAVA_OPTIONS
from chimera.network.discovery.files import HostFiles

_NO_PROXY = ("", "false", "null", "none", "direct", "_none_")


def find(files: HostFiles) -> list[proxies.Proxy]:
    found = []
    for url in _urls(files):
        if url.strip().lower() not in _NO_PROXY:
            with suppress(ValueError):
                found.append(proxies.parse(url))
    return found


def _urls(files: HostFiles) -> Iterator[str]:
    for ecosystem in ECOSYSTEMS.values():
        yield from settings.values(ecosystem, files, ("proxy",), ("proxy",))["proxy"]
    for options in (files.variables.get(name, "") for name in JAVA_OPTIONS):
        if "proxy" in options.lower():
            yield from (url for _, url in formats.java(options))
    for_git = [files.settings(files.expand(path)) for path in GIT_FILES]
    for_git += [value for name, value in files.variables.items() if name.startswith("GIT_CONFIG")]
    if any(word in each.lower() for each in for_git for word in ("proxy", "include")):
        from chimera.network.discovery.git import GitSettings

        yield from GitSettings(files).proxies()
