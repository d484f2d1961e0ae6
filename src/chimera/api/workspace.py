"""`Workspace`: the Python front door to what a sandbox wrote."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from chimera import text
from chimera.api import apply
from chimera.errors import UsageError
from chimera.policy import options
from chimera.text import say
from chimera.workspace import checkpoints, manage, trash, view
from chimera.workspace.apply import proposal as commands
from chimera.workspace.changes import Delta
from chimera.workspace.git.listing import Commit
from chimera.workspace.groups import ProjectPlaces
from chimera.workspace.progress import SILENT
from chimera.workspace.review.risks import Risks
from chimera.workspace.store import Store, WorkspaceDir

if TYPE_CHECKING:
    from chimera.remote.path_map import PathMap

_Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]


@dataclass(frozen=True, slots=True)
class Change:
    kind: str
    """`A`, `M` or `D`. A deleted directory is one change."""
    path: str
    group: str
    """`project`, `git`, `dependencies`, `scratch` or `elsewhere`."""
    risk: str | None
    """Why `apply` needs a yes for it, if it does."""

    def __str__(self) -> str:
        return f"{self.kind} {text.show(self.path)}"


@dataclass(frozen=True, slots=True)
class Applied:
    """What an apply did, or with `dry_run` would do."""

    changes: list[Change]
    left: list[Change]
    """All that stays in the workspace: outside the project, not asked for, hidden, or skipped."""
    conflicts: dict[str, str]
    """The paths that stood in the way, each with its reason."""
    merged: list[str]
    commits: list[Commit] = field(default_factory=list)
    """Those that arrive, oldest first."""


def describe(
    deltas: Iterable[Delta], places: ProjectPlaces, risks: dict[bytes, str]
) -> list[Change]:
    return [
        Change(delta.kind, os.fsdecode(delta.path), places.group(delta.path), risks.get(delta.path))
        for delta in deltas
    ]


def outcome(it: view.WorkspaceView, proposal: commands.Proposal) -> tuple[Applied, list[str]]:
    """With the warnings about what is left."""
    places, left = proposal.places, proposal.staying
    applied = Applied(
        describe(proposal.plan.taken, places, proposal.risks),
        describe(left, places, Risks(it.changes, places).of(left) if left else {}),
        {os.fsdecode(path): reason for path, reason in proposal.obstacles.items()},
        list(map(os.fsdecode, proposal.plan.merged)),
        proposal.commits,
    )
    return applied, commands.warnings(it, proposal)


def _moves(given: Mapping[Any, _Path] | None) -> PathMap:
    from chimera.remote.path_map import PathMap

    if not isinstance(given, Mapping | None):
        raise UsageError("map takes a dict of old paths and new ones")
    return PathMap((os.fsencode(old), os.fsencode(new)) for old, new in (given or {}).items())


class Workspace:
    """A kept workspace. Get one from `Workspace.open` or `Sandbox.workspace`."""

    def __init__(self, _store: Store, _id: str) -> None:
        self._store, self._id = _store, _id

    def __repr__(self) -> str:
        return f"Workspace.open({self._id!r})"

    @staticmethod
    def open(id: str) -> Workspace:
        """By id, name or unique prefix of the id."""
        with Store().open(id) as stored:
            stored.manifest  # noqa: B018  # A damaged one is refused here.
            return Workspace(stored.store, stored.id)

    @staticmethod
    def restore(id: str) -> Workspace:
        """Bring one back from the trash. Of several that had one name, that is the last removed."""
        store = Store()
        entry = trash.latest(store, id)
        if note := trash.restore(store, entry):
            say(note)
        return Workspace(store, entry.id)

    @staticmethod
    def all() -> list[Workspace]:
        """Every workspace that can be opened, oldest first."""
        store = Store()
        return [Workspace(store, row.id) for row in manage.rows(store) if row.manifest]

    @staticmethod
    def import_(
        file: _Path, *, name: str | None = None, map: Mapping[Any, _Path] | None = None
    ) -> Workspace:
        """A new workspace from an archive or an AgentFS database, with restrictions but no grants.

        `map` is as for `pull`, and only for a database.
        """
        from chimera.remote import sources

        checked = None if name is None else options.check_name(name)
        with sources.import_file(
            Store(), os.fsencode(file), SILENT, say, name=checked, moves=_moves(map)
        ) as new:
            return Workspace(new.store, new.id)

    @staticmethod
    def pull(
        url: str, *, name: str | None = None, map: Mapping[Any, _Path] | None = None
    ) -> Workspace:
        """A new workspace from what `push` sent. It keeps its restrictions, not its grants.

        What it has at or below each key of `map` goes to that key's value.
        """
        from chimera.remote import sources

        checked = None if name is None else options.check_name(name)
        with sources.fetch(Store(), url, SILENT, say, name=checked, moves=_moves(map)) as new:
            return Workspace(new.store, new.id)

    @property
    def id(self) -> str:
        return self._id

    @property
    def name(self) -> str | None:
        with self._stored() as stored:
            return stored.manifest.name

    def _stored(self) -> WorkspaceDir:
        return self._store.open(self._id)

    def diff(self, *paths: _Path) -> list[Change]:
        """The changes at or below `paths`, or all of them, sorted by path."""
        with self._stored() as stored, view.reading(stored) as it:
            deltas, places = it.changes.within(list(map(it.place, paths))), commands.places_of(it)
            return describe(deltas, places, Risks(it.changes, places).of(deltas))

    def apply(
        self,
        *paths: _Path,
        all: bool = False,
        dry_run: bool = False,
        skip_conflicts: bool = False,
        force: bool = False,
        yes: bool = False,
        branch: str | bool = False,
    ) -> Applied:
        """Take changes to the host. The keywords mirror `chimera workspace apply`'s options.

        Without `paths` or `all` that is the project and its repository, and `left` has the rest.
        With `branch`, a name or True, the work goes on a new branch and no file is written.

        Raises ConflictError, with nothing written, if a path conflicts or cannot be written, or
        if a change is risky and `yes` is not given. A dry run reports those instead.

        A sandbox that is up in the workspace is stopped and restarted, except for a dry run.
        """
        asked = apply.request(
            list(map(os.fsencode, paths)),
            everything=all,
            dry_run=dry_run,
            skip_conflicts=skip_conflicts,
            force=force,
            yes=yes,
            branch=branch if isinstance(branch, str) else "" if branch else None,
        )
        reviewer = apply.Unattended(
            "skip_conflicts=True applies the rest", "review them, then pass yes=True"
        )
        with self._stored() as stored:
            applied, warnings = apply.run(stored, asked, reviewer, outcome, SILENT, say)
        for warning in warnings:
            say(warning)
        return applied

    def undo(self) -> None:
        """Restore what the last apply replaced, and put its changes back in the workspace."""
        with self._stored() as stored:
            commands.undo(stored, SILENT, say)

    def sync(self) -> None:
        """Bring the host's later work into a pinned workspace, or raise ConflictError.

        A sandbox that is up in it is stopped and restarted.
        """
        from chimera.workspace.sync import sequence as syncing

        with self._stored() as stored:
            syncing.run(stored, SILENT, say)

    def checkpoint(self) -> str:
        """Save the workspace as it is. A sandbox that is up in it is stopped and restarted."""
        with self._stored() as stored:
            return checkpoints.take(stored, SILENT, say)

    def rollback(self, checkpoint: str) -> None:
        """Discard what was written since a checkpoint. A sandbox restarts, as for `checkpoint`."""
        with self._stored() as stored:
            checkpoints.roll_back(stored, checkpoint, SILENT, say)

    def branch(self, *, name: str | None = None) -> Workspace:
        from chimera.workspace.manage import branch

        checked = None if name is None else options.check_name(name)
        with self._stored() as stored, branch(stored, checked, SILENT) as copy:
            return Workspace(self._store, copy.id)

    def export(self, file: _Path) -> None:
        """Write the workspace to a new file: for AgentFS if it ends in `.db`, or else a tar.

        What looks like a credential is named on standard error.
        """
        from chimera.remote import sources

        with self._stored() as stored:
            sources.export_file(stored, os.fsencode(file), SILENT, say)

    def push(self, url: str, *, force: bool = False, yes: bool = False) -> str:
        """Send the workspace to object storage. Returns the URL of this very revision.

        Raises ConflictError if the URL has a revision that this workspace does not come from and
        `force` is not given, or if files look like credentials and `yes` is not given.
        """
        from chimera.remote import push

        confirm = (lambda _: None) if yes else push.refuse
        with self._stored() as stored:
            return str(push.push(stored, url, force=force, confirm=confirm).address)

    def remove(self, *, now: bool = False) -> None:
        """One that holds unapplied work goes to the trash for seven days, unless `now` is given.

        With `now` this also deletes one that is in the trash.
        """
        manage.remove_by_reference(self._store, self._id, now=now)
