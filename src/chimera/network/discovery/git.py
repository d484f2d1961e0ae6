"""Where git connects: the project's remotes, and the mirrors and proxies of the user's settings."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TypeAlias
from urllib.parse import urlsplit

from chimera.network.discovery import registries, ssh
from chimera.network.discovery.ecosystems import GIT_FILES
from chimera.network.discovery.files import HostFiles
from chimera.policy.hosts import Target
from chimera.policy.visibility import project
from chimera.workspace.git import gitconfig

Settings: TypeAlias = list[tuple[str, str]]

MAX_REMOTES = 1024
_MAX_INCLUDES = 64


class GitSettings:
    """The user's and the project's git configuration."""

    def __init__(self, files: HostFiles) -> None:
        self._files = files
        self._includes = 0
        self._users = [each for path in GIT_FILES for each in self._read(files.expand(path))]
        for name, key in files.variables.items():
            if name.startswith("GIT_CONFIG_KEY_"):
                value = files.variables.get(name.replace("KEY", "VALUE"), "")
                start, dot, word = key.rpartition(".")
                self._users.append((start + dot + word.lower(), value))

    @cached_property
    def _directory(self) -> str:
        """The project's git directory. Empty if a guest could put another in its place."""
        if self._files.is_writable(self._files.project + b"/.git"):
            return ""
        return os.fsdecode(project.common_directory(self._files.project) or b"")

    def _read(self, path: str) -> Iterator[tuple[str, str]]:
        for key, value in _parsed(self._files.settings(path)):
            yield key, value
            if self._is_included(key) and self._includes < _MAX_INCLUDES:
                self._includes += 1
                yield from self._read(os.path.join(os.path.dirname(path), self._in_home(value)))

    def _in_home(self, path: str) -> str:
        return self._files.expand(path) if path.startswith("~/") else path

    def _is_included(self, key: str) -> bool:
        if not key.startswith("includeif.gitdir"):
            return key == "include.path" or key.startswith("includeif.hasconfig:")
        pattern = self._in_home(key.partition(":")[2].removesuffix(".path"))
        pattern = pattern if pattern.startswith("/") else "*/" + pattern
        pattern = pattern + "*" if pattern.endswith("/") else pattern
        return fnmatchcase(self._directory.lower(), pattern.lower())

    def proxies(self) -> list[str]:
        return _values(self._users, r"https?\.(.*\.)?proxy")

    def remotes(self) -> set[Target]:
        """The repository's includes are left out: they can be files that the project tracks."""
        own = _parsed(self._files.read(self._directory + "/config")) if self._directory else []
        settings = self._users + own
        fetching, pushing = _rewrites(settings, "insteadof"), _rewrites(settings, "pushinsteadof")
        urls = [*_rewrites(self._users, "insteadof").values()]
        for url in _values(own, r"(remote\..*\.(push)?|submodule\..*\.)url")[:MAX_REMOTES]:
            urls += [_rewritten(url, fetching), _rewritten(url, fetching | pushing)]
        config = ssh.SshConfig(self._files)
        return {target for url in set(urls) if (target := _target(url, config))}


def _parsed(content: str) -> Settings:
    with suppress(ValueError):
        return [(key, value.decode()) for key, value in gitconfig.parse(content.encode())]
    return []


def _values(settings: Settings, pattern: str) -> list[str]:
    return [value for key, value in settings if re.fullmatch(pattern, key)]


def _rewrites(settings: Settings, word: str) -> dict[str, str]:
    """What each start of a URL is replaced with."""
    return {
        value: key.removeprefix("url.").removesuffix("." + word)
        for key, value in settings
        if key.startswith("url.") and key.endswith("." + word)
    }


def _rewritten(url: str, rewrites: dict[str, str]) -> str:
    start = max((each for each in rewrites if url.startswith(each)), key=len, default=None)
    return url if start is None else rewrites[start] + url[len(start) :]


def _target(url: str, config: ssh.SshConfig) -> Target | None:
    """See "GIT URLS" in git-clone(1). A path and a remote helper's address give None."""
    scheme, has_scheme, rest = url.partition("://")
    if has_scheme and scheme not in ("ssh", "git+ssh", "ssh+git"):
        return registries.target_of(url)
    if not has_scheme:
        found = re.match(r"(?:[^/@:\[]+@)?(?:\[([^\]/]+)\]|([^/:]+)):(?!:)", url)
        if not found:
            return None
        rest = found[1] or found[2]
        rest = f"[{rest}]" if rest.count(":") > 1 else rest
    with suppress(ValueError):
        parts = urlsplit("ssh://" + rest)
        return config.target(parts.hostname or "", parts.port)
    return None
