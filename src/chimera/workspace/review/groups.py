"""Which part of the user's world a path belongs to. Pure functions of the path."""

from __future__ import annotations

from chimera import paths

PROJECT = "project"
GIT = "git"
DEPENDENCIES = "dependencies"
SCRATCH = "scratch"
ELSEWHERE = "elsewhere"

TITLES = {
    PROJECT: "this project",
    ELSEWHERE: "elsewhere",
    GIT: "git internals",
    DEPENDENCIES: "dependencies and caches",
    SCRATCH: "scratch",
}

_CACHE_NAMES = frozenset(
    b"__pycache__ .cache .mypy_cache .pytest_cache .ruff_cache .hypothesis .ccache".split()
)
_BULKY_NAMES = _CACHE_NAMES | frozenset(
    b"node_modules bower_components site-packages dist-packages .venv venv .tox .nox .gradle "
    b".next .nuxt .turbo .parcel-cache .terraform".split()
)
_CACHES_IN_HOME = (
    *(b".npm", b".cargo/registry", b".cargo/git", b"go/pkg", b".m2/repository"),
    *(b".gradle/caches", b".yarn/berry/cache", b".local/share/pnpm/store", b".bun/install/cache"),
    *(b".nv", b".config/go/telemetry"),
)
_HISTORIES = (
    b"_history",
    b"-history",
    b".history",
    b"histfile",
    b"lesshst",
    b".viminfo",
    b".wget-hsts",
)
_SCRATCH_PLACES = frozenset((b"/tmp", b"/var/tmp", b"/run", b"/dev/shm"))


def repository(path: bytes) -> bytes | None:
    """The outermost `.git` that `path` lies within."""
    before, found, _ = (path + b"/").partition(b"/.git/")
    return before + b"/.git" if found else None


class Places:
    def __init__(self, project: bytes, home: bytes, env: tuple[bytes, ...] = ()) -> None:
        """`env` is the policy's, which can move an agent's folder."""
        self.project, self.home, self.env = project, home, env
        self._caches = {b"/var/cache", *(paths.join(home, name) for name in _CACHES_IN_HOME)}
        self._roots = _SCRATCH_PLACES | {project, home}

    def in_project(self, path: bytes) -> bool:
        return paths.within(path, self.project)

    def group(self, path: bytes) -> str:
        if self._is_scratch(path):
            return SCRATCH
        if repository(path):
            return GIT
        if self.bulky_root(path):
            return DEPENDENCIES
        return PROJECT if self.in_project(path) else ELSEWHERE

    def is_disposable(self, path: bytes) -> bool:
        """Whether a plain `apply` leaves it: scratch, caches and history outside the project."""
        if self.in_project(path):
            return False
        return self._is_scratch(path) or self._root_of(path, _CACHE_NAMES) is not None

    def bulky_root(self, path: bytes) -> bytes | None:
        """The folder of dependencies or cached files that `path` lies within."""
        return self._root_of(path, _BULKY_NAMES)

    def scratch_root(self, path: bytes) -> bytes:
        return path if self._is_history(path) else paths.enclosing(path, _SCRATCH_PLACES) or path

    def _root_of(self, path: bytes, names: frozenset[bytes]) -> bytes | None:
        """Only what follows the project or home counts, since either may lie in such a folder."""
        walked = paths.enclosing(path, self._roots) or paths.ROOT
        for name in paths.relative(path, walked).split(b"/"):
            walked = paths.join(walked, name)
            if name in names or walked in self._caches:
                return walked
        return None

    def _is_history(self, path: bytes) -> bool:
        dotted = paths.within(path, self.home) and paths.relative(path, self.home).startswith(b".")
        return dotted and path.endswith(_HISTORIES)

    def _is_scratch(self, path: bytes) -> bool:
        if self.in_project(path):
            return False
        root = paths.enclosing(path, self._roots)
        if root in _SCRATCH_PLACES and root != self.home:
            # What happens to a folder above the project or home happens to them too.
            return not (paths.within(self.project, path) or paths.within(self.home, path))
        return self._is_history(path)
