"""Which project and repository a workspace is about. A plain `apply` takes only those."""

from __future__ import annotations

import os

from chimera import paths
from chimera.hiding import project as projects
from chimera.linux import host
from chimera.workspace.manifest import Manifest
from chimera.workspace.review.groups import NO_PROJECT, Places


def of(manifest: Manifest) -> Places:
    project, home = manifest.project, host.home()
    if not manifest.foreign and paths.within(manifest.home, project):
        home = home if paths.within(home, project) else manifest.home  # HOME may have changed.
    if manifest.foreign:
        project = _shared_with_working_directory(project, home)
    elif paths.within(home, project):
        # Earlier releases took a repository at or above home for the project.
        project = projects.find(manifest.cwd, home)
    return around(project, home, manifest.policy.env)


def around(project: bytes, home: bytes, env: tuple[bytes, ...] = ()) -> Places:
    return Places(project, home, env, _git_folder(project, home))


def _shared_with_working_directory(claimed: bytes, home: bytes) -> bytes:
    """An archive can name any folder, so it gets no more than a run that started here would."""
    try:
        here = projects.find(os.getcwdb(), home)
    except OSError:
        return NO_PROJECT
    if paths.within(home, here):
        return NO_PROJECT
    if paths.within(claimed, here):
        return claimed
    return here if paths.within(here, claimed) else NO_PROJECT


def _git_folder(project: bytes, home: bytes) -> bytes | None:
    """That of a linked work tree or a submodule. The other work trees are other people's work."""
    for found in projects.repository(project, home):
        for folder in (paths.join(found, b".git"), found):
            if os.path.isfile(folder + b"/HEAD") and os.path.isdir(folder + b"/objects"):
                return folder
            if os.path.lexists(folder):
                break
    return None
