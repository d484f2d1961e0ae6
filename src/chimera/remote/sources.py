"""Whatever a new workspace can start from, besides another workspace: a URL or a file."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from chimera import paths, text
from chimera.errors import UsageError
from chimera.linux import host
from chimera.remote import address, agentfs
from chimera.remote.path_map import PathMap
from chimera.workspace import view
from chimera.workspace.progress import Progress
from chimera.workspace.store import Store, WorkspaceDir

if TYPE_CHECKING:
    from chimera.remote.pull import Purpose


def fetch(
    store: Store,
    source: str,
    progress: Progress,
    say: Callable[[str], None],
    *,
    name: str | None = None,
    moves: PathMap | None = None,
    purpose: Purpose = "keep",
) -> WorkspaceDir:
    """From a URL. The new workspace is returned open and locked."""
    from chimera.remote.pull import pull

    new = pull(store, source, progress, name=name, moves=moves, purpose=purpose)
    _check_project(new, moves, say)
    return new


def import_file(
    store: Store,
    path: bytes,
    progress: Progress,
    say: Callable[[str], None],
    *,
    name: str | None = None,
    moves: PathMap | None = None,
) -> WorkspaceDir:
    """An archive or an AgentFS database, whatever it is called. Returned open and locked."""
    _check_is_file(path, "`chimera workspace pull`", "/dev/stdin reads a pipe")
    if _is_database(path):
        from chimera.remote.agentfs import reader

        new = reader.import_(store, path, name, moves or PathMap(), progress, say)
        _check_project(new, moves, say)
        return new
    if moves:
        raise UsageError("--map goes with a URL or an AgentFS database, and not with an archive")
    from chimera.workspace.archive import reader as archive

    with view.explained(f"read {text.show(path)}"), open(path, "rb") as file:
        new = store.open(archive.import_(store, file, name, progress))
    new.lock()
    _mention_wide_project(new, say)
    return new


def start_from(
    store: Store, source: str, progress: Progress, say: Callable[[str], None]
) -> WorkspaceDir:
    if address.is_url(source):
        return fetch(store, source, progress, say)
    return import_file(store, os.fsencode(source), progress, say)


def export_file(
    stored: WorkspaceDir, path: bytes, progress: Progress, say: Callable[[str], None]
) -> None:
    from chimera.remote import leaks

    _check_is_file(path, "`chimera workspace push`", "give the name of a new file")
    if path.lower().endswith(agentfs.SUFFIXES):
        from chimera.remote.agentfs import writer

        writer.export(stored, path, progress)
    else:
        from chimera.workspace.archive import writer as archive

        archive.export_file(stored, path, progress)
    with view.reading(stored, progress, exclusive=True) as it:
        found = leaks.in_workspace(it)
    progress.end()
    for warning in leaks.warnings(found):
        say(warning)


def _check_is_file(path: bytes, for_urls: str, for_streams: str) -> None:
    if address.is_url(os.fsdecode(path)):  # It is not repeated, since it may hold a key.
        raise UsageError(f"this takes a file; for a URL use {for_urls}")
    if path == b"-":
        raise UsageError(f"- stands for no stream here; {for_streams}")


def _is_database(path: bytes) -> bool:
    if not os.path.isfile(path):  # A pipe can be read only once.
        return False
    with view.explained(f"read {text.show(path)}"), open(path, "rb") as file:
        return file.read(len(agentfs.MAGIC)) == agentfs.MAGIC


def _check_project(new: WorkspaceDir, moves: PathMap | None, say: Callable[[str], None]) -> None:
    project = new.manifest.project
    if moves and moves.leads_to(project):
        new.save(new.manifest._replace(foreign=False))
    if not os.path.isdir(project):
        option = text.quote(project + b"=NEW")
        say(f"its project is not on this machine; pull or import it with --map {option} to move it")
    _mention_wide_project(new, say)


def _mention_wide_project(new: WorkspaceDir, say: Callable[[str], None]) -> None:
    """Its author chose the project."""
    project = new.manifest.project
    if paths.within(host.home(), project):
        say(f"its project is all of {text.show(project)}, so review it well before you apply it")
