"""Reads those of the host's settings files that no guest can write."""

import json
import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress

from chimera import paths

MAX_FILE_SIZE = 1 << 20
MAX_MATCHES = 256
_MAX_LINKS = 40
_XDG = {"XDG_CONFIG_HOME": "/.config", "XDG_DATA_HOME": "/.local/share"}


class HostFiles:
    """The host's variables, and the settings files that can be trusted."""

    def __init__(
        self, environ: Mapping[bytes, bytes], project: bytes, writable: Iterable[bytes]
    ) -> None:
        """`writable` are the host's paths that a guest's writes reach at once."""
        self.variables = {os.fsdecode(k): os.fsdecode(v) for k, v in environ.items()}
        self.home = self.variables.get("HOME") or os.path.expanduser("~")
        self.project = project
        self._writable = {os.path.realpath(each) for each in writable}
        self._is_home_in_project = paths.within(os.path.realpath(os.fsencode(self.home)), project)

    def expand(self, template: str) -> str:
        """Of a leading `~` or `$NAME`. The result is empty if that variable is not set."""
        first, slash, rest = template.partition("/")
        if first == "~":
            return self.home + slash + rest
        if not first.startswith("$"):
            return template
        value = self.variables.get(first[1:], "")
        if not value.startswith("/") and first[1:] in _XDG:
            value = self.home + _XDG[first[1:]]
        return value and value + slash + rest

    def matching(self, path: str) -> list[str]:
        """The paths that fit one with `*`. A whole directory's files spare the import of `glob`."""
        fixed, star, rest = path.partition("*")
        if not star:
            return [path] if path else []
        directory = os.path.dirname(fixed)
        if not os.path.isdir(directory):
            return []
        if fixed.endswith("/") and not rest:
            with suppress(OSError):
                return [fixed + name for name in sorted(os.listdir(directory))[:MAX_MATCHES]]
        import glob

        return sorted(glob.glob(path))[:MAX_MATCHES]

    def settings(self, path: str) -> str:
        """A file of the user's or the system's. One that is named inside the project is neither."""
        normal = paths.normal(os.fsencode(path))
        if paths.within(normal, self.project) and not self._is_home_in_project:
            return ""
        return self.read(path)

    def read(self, path: str) -> str:
        """Empty for what is relative, no regular file, too large, or within a guest's reach."""
        with suppress(OSError, ValueError):
            status = os.stat(path)
            is_fit = stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_SIZE
            if is_fit and path.startswith("/") and not self.is_writable(os.fsencode(path)):
                with open(path, "rb") as file:
                    content = file.read(status.st_size)
                decoded = content.decode(json.detect_encoding(content), "replace")
                return decoded.replace("\r\n", "\n")
        return ""

    def is_writable(self, path: bytes) -> bool:
        """Whether a guest could change it, or a directory or a symlink on the way to it."""
        if not self._writable:
            return False
        here, pending, links = paths.ROOT, path.split(b"/"), 0
        while pending:
            step = paths.normal(paths.join(here, pending.pop(0)))
            if paths.enclosing(step, self._writable) or links > _MAX_LINKS:
                return True
            try:
                target = os.readlink(step)
            except OSError:
                here = step
                continue
            pending[:0] = target.split(b"/")
            here, links = paths.ROOT if target.startswith(b"/") else here, links + 1
        return False
