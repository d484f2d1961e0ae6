"""Sorts paths into groups around a workspace's project. A plain `apply` takes only the project."""

import os

from chimera import paths, text
from chimera.linux import host
from chimera.policy.visibility import project as projects
from chimera.workspace.manifest import Manifest

PROJECT = "project"
GIT = "git"
DEPENDENCIES = "dependencies"
SCRATCH = "scratch"
ELSEWHERE = "elsewhere"

NO_PROJECT = paths.ROOT
"""A run that starts in `/` has no project."""

TITLES = {
    PROJECT: "this project",
    ELSEWHERE: "elsewhere",
    GIT: "git",
    DEPENDENCIES: "dependencies and caches",
    SCRATCH: "scratch",
}

_BULKY_NAMES = frozenset(
    b"__pycache__ .cache .mypy_cache .pytest_cache .ruff_cache .hypothesis .ccache "
    b"node_modules bower_components site-packages dist-packages .venv venv .tox .nox .gradle "
    b".next .nuxt .turbo .parcel-cache .terraform".split()
)
_CACHES_IN_HOME = (
    b".npm .cargo/registry .cargo/git go/pkg .m2/repository .gradle/caches .yarn/berry/cache "
    b".local/share/pnpm/store .bun/install/cache .nv .config/go/telemetry".split()
)
_HISTORIES = tuple(b"_history -history .history histfile lesshst .viminfo .wget-hsts".split())
_SCRATCH_PLACES = frozenset((b"/tmp", b"/var/tmp", b"/run", b"/dev/shm"))


def repository(path: bytes) -> bytes | None:
    """The outermost `.git` that `path` lies within."""
    before, found, _ = (path + b"/").partition(b"/.git/")
    return before + b"/.git" if found else None


class ProjectPlaces:
    """Where the project, its repository and home are, and so what any other path is."""

    def __init__(
        self,
        project: bytes,
        home: bytes,
        env: tuple[bytes, ...] = (),
        git_directory: bytes | None = None,
    ) -> None:
        """`env` is the policy's, which can move an agent's directory.

        `git_directory` is the project's, if that lies outside it.
        """
        self.project, self.home, self.env, self.git_directory = project, home, env, git_directory
        self.holds_home = paths.within(home, project)
        self._caches = {b"/var/cache", *(paths.join(home, name) for name in _CACHES_IN_HOME)}
        self._roots = _SCRATCH_PLACES | {project, home}

    def in_project(self, path: bytes) -> bool:
        """Home's dot files and caches belong to its tools, even if the run began there."""
        if self.project == NO_PROJECT or not paths.within(path, self.project):
            return False
        if not self.holds_home:
            return True
        if paths.within(self.home, path):
            return False
        if self.project != self.home:
            return not paths.within(path, self.home)
        return not (self._is_dotted(path) or paths.enclosing(path, self._caches))

    def is_own(self, path: bytes) -> bool:
        """Whether a plain `apply` takes it: it is in the project or in its repository."""
        return self.in_project(path) or self._in_git_directory(path)

    def repository(self, path: bytes) -> bytes | None:
        """The git directory that `path` is applied with."""
        return self.git_directory if self._in_git_directory(path) else repository(path)

    def group(self, path: bytes) -> str:
        if self._is_scratch(path):
            return SCRATCH
        if self.repository(path):
            return GIT
        if self.bulky_root(path):
            return DEPENDENCIES
        return PROJECT if self.in_project(path) else ELSEWHERE

    def short(self, path: bytes) -> str:
        """As a user would type it in the project."""
        if self.in_project(path):
            return text.show(paths.relative(path, self.project) or b".")
        if paths.within(path, self.home) and self.home != paths.ROOT:
            return "~/" + text.show(paths.relative(path, self.home))
        return text.show(path)

    def bulky_root(self, path: bytes) -> bytes | None:
        """The directory of dependencies or cached files that `path` lies within.

        Only what follows the project or home counts, since either may lie in such a directory.
        """
        walked = paths.enclosing(path, self._roots) or paths.ROOT
        for name in paths.relative(path, walked).split(b"/"):
            walked = paths.join(walked, name)
            if name in _BULKY_NAMES or walked in self._caches:
                return walked
        return None

    def scratch_root(self, path: bytes) -> bytes:
        return path if self.is_history(path) else paths.enclosing(path, _SCRATCH_PLACES) or path

    def is_history(self, path: bytes) -> bool:
        return path.endswith(_HISTORIES) and self._is_dotted(path)

    def _is_dotted(self, path: bytes) -> bool:
        return paths.within(path, self.home) and paths.relative(path, self.home).startswith(b".")

    def _in_git_directory(self, path: bytes) -> bool:
        return self.git_directory is not None and paths.within(path, self.git_directory)

    def _is_scratch(self, path: bytes) -> bool:
        if self.is_own(path):
            return False
        root = paths.enclosing(path, self._roots)
        if root in _SCRATCH_PLACES and root != self.home:
            # What happens to a directory above the project or home happens to them too.
            return not (paths.within(self.project, path) or paths.within(self.home, path))
        return self.is_history(path)


def places_for(manifest: Manifest) -> ProjectPlaces:
    project, home = manifest.project, host.home()
    if not manifest.foreign and paths.within(manifest.home, project):
        home = home if paths.within(home, project) else manifest.home  # HOME may have changed.
    if manifest.foreign:
        project = _shared_with_working_directory(project, home)
    elif paths.within(home, project):
        # Earlier releases took a repository at or above home for the project.
        project = projects.find(manifest.cwd, home)
    return places_around(project, home, manifest.policy.env)


def places_around(project: bytes, home: bytes, env: tuple[bytes, ...] = ()) -> ProjectPlaces:
    return ProjectPlaces(project, home, env, _git_directory(project, home))


def _shared_with_working_directory(claimed: bytes, home: bytes) -> bytes:
    """An archive can name any directory, so it gets no more than a run that started here would."""
    try:
        here = projects.find(os.getcwdb(), home)
    except OSError:
        return NO_PROJECT
    if paths.within(home, here):
        return NO_PROJECT
    if paths.within(claimed, here):
        return claimed
    return here if paths.within(here, claimed) else NO_PROJECT


def _git_directory(project: bytes, home: bytes) -> bytes | None:
    """That of a linked work tree or a submodule. The other work trees are other people's work."""
    for found in projects.repository(project, home):
        for directory in (paths.join(found, b".git"), found):
            if os.path.isfile(directory + b"/HEAD") and os.path.isdir(directory + b"/objects"):
                return directory
            if os.path.lexists(directory):
                break
    return None
