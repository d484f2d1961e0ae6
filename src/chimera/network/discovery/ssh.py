"""The host and port to which ssh connects for a name, by ssh_config(5)."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from chimera.network.discovery import registries
from chimera.network.discovery.files import HostFiles
from chimera.policy.hosts import Target, bracketed

_MAX_DEPTH, _MAX_JUMPS = 4, 4
_LINE = re.compile(r"(?im)^[ \t]*(host|match|hostname|port|proxyjump|include)[ \t=]+(.*)")


class SshConfig:
    """The user's and the system's ssh configuration."""

    def __init__(self, files: HostFiles) -> None:
        self._files = files
        self._lines: dict[str, list[tuple[str, list[str]]]] = {}

    def target(self, alias: str, port: int | None, jumps: int = 0) -> Target | None:
        """With ProxyJump, that of the first jump. Raises ValueError for one that is malformed."""
        options: dict[str, str] = {}
        for path in (self._files.expand("~/.ssh/config"), "/etc/ssh/ssh_config"):
            for keyword, value in self._options(path, os.path.dirname(path), alias, 0):
                options.setdefault(keyword, value)
        jump = options.get("proxyjump", "none").split(",")[0]
        if jump != "none" and jumps < _MAX_JUMPS:
            parts = urlsplit("ssh://" + jump.removeprefix("ssh://"))
            return self.target(parts.hostname or "", parts.port, jumps + 1)
        host = options.get("hostname", "%h").replace("%h", alias)
        return registries.target_of(f"ssh://{bracketed(host)}:{port or options.get('port', 22)}")

    def _options(
        self, path: str, directory: str, alias: str, depth: int
    ) -> Iterator[tuple[str, str]]:
        applies = True
        for keyword, words in self._read(path):
            if keyword == "host":
                applies = _matches(alias, words)
            elif keyword == "match":  # Its other conditions need a program, or more than is known.
                is_by_name = len(words) == 2 and words[0].lower() in ("host", "originalhost")
                applies = words == ["all"] or (is_by_name and _matches(alias, words[1].split(",")))
            elif applies and keyword != "include":
                yield keyword, words[0]
            elif applies and depth < _MAX_DEPTH:
                for word in words:
                    pattern = os.path.join(directory, self._files.expand(word))
                    for each in self._files.matching(pattern):
                        yield from self._options(each, directory, alias, depth + 1)

    def _read(self, path: str) -> list[tuple[str, list[str]]]:
        if path not in self._lines:
            self._lines[path] = []
            for keyword, rest in _LINE.findall(self._files.settings(path)):
                with suppress(ValueError):
                    if words := shlex.split(rest, comments=True):
                        self._lines[path].append((keyword.lower(), words))
        return self._lines[path]


def _matches(alias: str, patterns: list[str]) -> bool:
    found = [each for each in patterns if fnmatchcase(alias, each.lower().removeprefix("!"))]
    return bool(found) and not any(each.startswith("!") for each in found)
