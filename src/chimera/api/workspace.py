"""`Workspace`, which is what one sandbox wrote, and `Workspaces`, which is all of them.

The storage below knows no sandbox. Suspending one that runs in a workspace is done from here.
What a listing does not need, such as applying, git and object storage, is imported on use.
"""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from io import BufferedReader
from typing import IO, TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from chimera import text
from chimera.api.diff import AnyPath, Comparison, denied_paths
from chimera.api.reporter import Reporter
from chimera.errors import UsageError
from chimera.policy import options
from chimera.policy.options import Policy
from chimera.workspace import groups, manage, store, trash, undo_records
from chimera.workspace.manage import Pruned
from chimera.workspace.manifest import Manifest
from chimera.workspace.store import Store, WorkspaceDir
from chimera.workspace.view import reading

if TYPE_CHECKING:
    from chimera.api.apply import Applied, Reviewer
    from chimera.api.change import Change
    from chimera.api.review import Review
    from chimera.remote.path_map import PathMap
    from chimera.workspace.checkpoints import Checkpoint
    from chimera.workspace.git.listing import Commit
    from chimera.workspace.history import EventReader

_Map: TypeAlias = Mapping[Any, AnyPath] | None


class WorkspaceInfo(NamedTuple):
    """A workspace as a listing shows it. `policy` is None for one that cannot be opened."""

    id: str
    """For a workspace in object storage, its URL."""
    created: float
    size: int = 0
    name: str | None = None
    command: tuple[str, ...] = ()
    cwd: str = ""
    project: str = ""
    policy: Policy | None = None
    suspect: bool = False
    """The machine went down before it was safely on disk."""
    in_use: bool = False
    """Only `Workspaces.list` fills this in."""
    problem: str | None = None
    """Why it cannot be opened."""
    removed: float = 0
    expires: float = 0
    """With `removed`, the times of one that is in the trash."""
    revision: int = 0
    """The newest, of one in object storage."""


class PushResult(NamedTuple):
    """What a push did."""

    url: str
    """Without the revision."""
    revision: int
    is_new: bool
    """False if the newest revision was the same already."""
    sent: int
    """In bytes."""


class UndoResult(NamedTuple):
    """What an undo did."""

    restored: list[str]
    after_rollback: bool
    """The changes did not go back into the workspace, which stays as a rollback left it."""


class Workspace:
    """A kept workspace. Get one from `Workspace.open`, `Workspaces` or `Sandbox.workspace`.

    An apply, undo, sync, checkpoint or rollback stops a long-lived sandbox that is up in it, and
    starts that again.
    """

    def __init__(self, _store: Store, _id: str, _reporter: Reporter | None = None) -> None:
        self._store, self._id, self._reporter = _store, _id, _reporter or Reporter()

    def __repr__(self) -> str:
        return f"Workspace.open({self._id!r})"

    @staticmethod
    def open(id: str) -> Workspace:
        """By id, name or unique prefix of the id."""
        found = Workspaces().find(id)
        found.info()  # A damaged one is refused here.
        return found

    @staticmethod
    def all() -> list[Workspace]:
        """Every workspace that can be opened, oldest first."""
        return [Workspace(Store(), each.id) for each in Workspaces().list() if not each.problem]

    @staticmethod
    def restore(id: str) -> Workspace:
        """As `Workspaces.restore`."""
        return Workspaces().restore(id)

    @staticmethod
    def import_(file: AnyPath, *, name: str | None = None, map: _Map = None) -> Workspace:
        """As `Workspaces.import_`."""
        return Workspaces().import_(file, name=name, map=map)

    @staticmethod
    def pull(url: str, *, name: str | None = None, map: _Map = None) -> Workspace:
        """As `Workspaces.pull`."""
        return Workspaces().pull(url, name=name, map=map)

    def _open(self) -> WorkspaceDir:
        return self._store.open(self._id)

    @property
    def id(self) -> str:
        return self._id

    @property
    def name(self) -> str | None:
        return self.info().name

    def info(self) -> WorkspaceInfo:
        """It takes no lock, so `size` is as the last finished run left it."""
        with self._open() as workspace:
            return _info(workspace.id, workspace.manifest)

    @property
    def exists(self) -> bool:
        """False once it has been removed, also into the trash."""
        return os.path.isdir(self._store.path_of(self._id))

    @property
    def in_use(self) -> bool:
        """Whether a sandbox or another command has it locked."""
        with self._open() as workspace:
            return not workspace.try_lock()

    @property
    def is_running(self) -> bool:
        """Whether a sandbox is up in it."""
        with self._open() as workspace:
            # A sandbox that was killed has left its socket, but not its lock.
            return workspace.has(store.CONTROL) and not workspace.try_lock()

    @contextmanager
    def events(self, *kinds: str) -> Iterator[EventReader]:
        """A reader whose `more()` yields the new events: all, or those of these kinds."""
        from chimera.workspace.history import EventReader

        with self._open() as workspace, EventReader(workspace, kinds or None) as reader:
            yield reader

    @contextmanager
    def compare(self, *paths: AnyPath, as_guest: bool = False) -> Iterator[Comparison]:
        """The changes at or below `paths`, or all of them. A sandbox in it goes on running.

        `as_guest` leaves out the changes whose patch would show what the sandbox may not read.
        """
        with self._open() as workspace:
            denied = denied_paths(workspace) if as_guest else None
            with reading(workspace, self._reporter) as view:
                yield Comparison(view, paths, denied)

    def diff(self, *paths: AnyPath) -> list[Change]:
        """The changes at or below `paths`, or all of them, sorted by path."""
        with self.compare(*paths) as comparison:
            return comparison.changes()

    def patch(self, *paths: AnyPath, ignored: bool = False) -> bytes:
        """For `git apply` at the top of the project. A warning names what it leaves out.

        Without `paths` it has the project, but for `.git` and, without `ignored`, what git ignores.
        """
        with self.compare(*paths) as comparison:
            patch = comparison.patch(ignored=ignored)
            content = patch.read() or b""
        for warning in filter(None, (patch.ignored, patch.omitted)):
            self._reporter.warn(warning)
        return content

    def commits(self) -> list[Commit]:
        """Those that the sandbox made in the host's repositories, oldest first."""
        with self.compare() as comparison:
            return comparison.commits()

    def upload_pack(self, on_ready: Callable[[], object]) -> int:
        """Run `git upload-pack` for its branches on the standard streams. Returns the status."""
        from chimera.workspace.git import serving

        with ExitStack() as stack:
            with self._open() as workspace, reading(workspace, self._reporter) as view:
                places = groups.places_for(workspace.manifest)
                git = stack.enter_context(serving.served(view, places))
            on_ready()
            with git.start("upload-pack", ".", stdin=0, stdout=1, stderr=2) as process:
                return process.wait()

    def review(self, *, bundle: bool = False) -> Review:
        """The changes as items to pick from. It holds no lock, and can be kept for any time.

        With `bundle`, a directory of dependencies or of scratch files is one item.
        """
        from chimera.api.review import Review

        with self._open() as workspace, reading(workspace, self._reporter) as view:
            return Review(view, self._open, self._reporter, bundle=bundle)

    @contextmanager
    def locked_review(self, *, bundle: bool = False) -> Iterator[Review]:
        """As `review`, but an interrupted apply is finished first, and no run can start meanwhile.

        A long-lived sandbox goes on running until something is applied.
        """
        from chimera.api import apply
        from chimera.api.review import Review

        with self._open() as workspace:
            is_live = apply.has_sandbox(workspace)
            with apply.locked_for_apply(workspace, self._reporter, dry_run=is_live) as view:
                review = Review(view, lambda: nullcontext(workspace), self._reporter, bundle=bundle)
            yield review

    def apply(
        self,
        *paths: AnyPath,
        all: bool = False,
        dry_run: bool = False,
        skip_conflicts: bool = False,
        force: bool = False,
        yes: bool = False,
        branch: str | bool = False,
        reviewer: Reviewer | None = None,
    ) -> Applied:
        """Take changes to the host. The keywords mirror `chimera workspace apply`'s options.

        Without `paths` or `all` that is the project and its repository, and `left` has the rest.
        With `branch`, a name or True, the work goes on a new branch and no file is written.

        Raises ConflictError, with nothing written, if a path conflicts or cannot be written, or
        if a change is risky and `yes` is not given. A dry run reports those instead.

        A `reviewer` is asked about risky changes. Showing the result's `warnings` is then up to
        the caller.
        """
        from chimera.api import apply

        default_branch = "" if branch else None
        request = apply.request_from(
            list(map(os.fsencode, paths)),
            everything=all,
            dry_run=dry_run,
            skip_conflicts=skip_conflicts,
            force=force,
            yes=yes,
            branch=branch if isinstance(branch, str) else default_branch,
        )
        with self._open() as workspace:
            applied = apply.run(workspace, request, reviewer or apply.Reviewer(), self._reporter)
        if reviewer is None:
            for warning in applied.warnings:
                self._reporter.warn(warning)
        return applied

    def undo(self) -> UndoResult:
        """Restore what the last apply replaced, and put its changes back in the workspace."""
        from chimera.api import apply

        with self._open() as workspace:
            after_rollback = workspace.has(store.UNDO + b"/" + undo_records.DETACHED)
            restored = apply.undo(workspace, self._reporter)
        return UndoResult(list(map(os.fsdecode, restored)), after_rollback)

    def sync(self) -> list[str] | None:
        """Bring the host's later work into a pinned workspace, or raise ConflictError.

        Returns the files that were merged, or None if it is not pinned.
        """
        from chimera.workspace.sync import sequence

        with self._open() as workspace:
            if not workspace.is_pinned():
                return None
            with self._suspended(workspace, "sync"):
                merged = sequence.run(workspace, self._reporter)
        return None if merged is None else list(map(os.fsdecode, merged))

    def checkpoint(self) -> str:
        """Save the workspace as it is, and return the checkpoint's id."""
        from chimera.workspace import checkpoints

        with self._open() as workspace, self._suspended(workspace, "checkpoint"):
            return checkpoints.take(workspace, self._reporter, self._reporter.warn)

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        from chimera.workspace import checkpoints

        with self._open() as workspace:
            return checkpoints.listing(workspace)

    def rollback(self, checkpoint: str) -> None:
        """Discard what was written since a checkpoint."""
        from chimera.workspace import checkpoints

        with self._open() as workspace:
            checkpoints.check_exists(workspace, checkpoint)  # before anything is stopped
            with self._suspended(workspace, "rollback"):
                checkpoints.roll_back(workspace, checkpoint, self._reporter, self._reporter.warn)

    def _suspended(self, workspace: WorkspaceDir, reason: str) -> AbstractContextManager[None]:
        from chimera.control import suspend

        return suspend.suspended(workspace, reason, self._reporter.warn)

    def branch(self, *, name: str | None = None) -> Workspace:
        """A new workspace that starts as a copy of this one."""
        name = _checked(name)
        with self._open() as workspace, manage.branch(workspace, name, self._reporter) as copy:
            self._reporter.end()
            return Workspace(self._store, copy.id, self._reporter)

    def export(self, file: AnyPath) -> None:
        """Write the workspace to a new file: for AgentFS if it ends in `.db`, or else a tar.

        A warning names what looks like a credential.
        """
        from chimera.remote import sources

        with self._open() as workspace:
            sources.export_file(workspace, os.fsencode(file), self._reporter, self._reporter.warn)

    def write_archive(self, stream: IO[bytes]) -> None:
        """Write it as a tar for `Workspaces.read_archive`, without a look for credentials."""
        from chimera.workspace.archive import writer

        with self._open() as workspace:
            writer.export(workspace, stream, self._reporter)

    def push(self, url: str, *, force: bool = False, yes: bool = False) -> str:
        """Send the workspace to object storage. Returns the URL of this very revision.

        Raises ConflictError if the URL has a revision that this workspace does not come from and
        `force` is not given, or if files look like credentials and `yes` is not given.
        """
        from chimera.remote import push

        pushed = self._push(url, force, (lambda _: None) if yes else push.refuse)
        return f"{pushed.url}@{pushed.revision}"

    def push_confirmed(
        self, url: str, confirm: Callable[[], None], *, force: bool = False
    ) -> PushResult:
        """As `push`, but possible credentials get warnings, and `confirm` raises to stop."""
        from chimera.remote import leaks

        def ask(found: dict[bytes, str]) -> None:
            for warning in leaks.warnings(found):
                self._reporter.warn(warning)
            confirm()

        return self._push(url, force, ask)

    def _push(
        self, url: str, force: bool, confirm: Callable[[dict[bytes, str]], None]
    ) -> PushResult:
        from chimera.remote import push

        with self._open() as workspace:
            done = push.push(workspace, url, self._reporter, force=force, confirm=confirm)
        plain = str(done.address._replace(revision=0))
        return PushResult(plain, done.address.revision, done.is_new, done.sent)

    def remove(self, *, now: bool = False) -> None:
        """One that holds unapplied work goes to the trash for seven days, unless `now` is given.

        With `now` this also deletes one that is in the trash.
        """
        manage.remove_by_reference(self._store, self._id, now=now)


class Workspaces:
    """All of the user's workspaces: those that are kept, in the trash, or in object storage.

    A `reference` is an id, a unique prefix of one, or a name. The `reporter` gets the warnings and
    the progress, also those of each `Workspace` that comes from here.
    """

    TRASH_DAYS = trash.DAYS

    def __init__(self, reporter: Reporter | None = None) -> None:
        self._store, self._reporter = Store(), reporter or Reporter()

    def _workspace(self, workspace: WorkspaceDir) -> Workspace:
        with workspace:
            self._reporter.end()
            return Workspace(self._store, workspace.id, self._reporter)

    def find(self, reference: str) -> Workspace:
        """Unlike `Workspace.open`, this also finds one that is damaged."""
        return self._workspace(self._store.open(reference))

    def ids(self) -> builtins.list[str]:
        """Without opening or locking any."""
        return self._store.ids()

    def list(self) -> builtins.list[WorkspaceInfo]:
        """Oldest first, with those that cannot be opened."""
        return [
            _info(row.id, row.manifest, row.created)._replace(
                size=row.size, in_use=row.in_use, problem=row.problem
            )
            for row in manage.rows(self._store)
        ]

    def remove(self, reference: str, *, now: bool = False) -> str | None:
        """As `Workspace.remove`. Returns the id if it went to the trash."""
        return manage.remove_by_reference(self._store, reference, now=now)

    def prune(
        self,
        *,
        all: bool = False,
        older_than: str | None = None,
        now: bool = False,
        dry_run: bool = False,
    ) -> builtins.list[Pruned]:
        """Remove those that hold no change. The keywords mirror `chimera workspace prune`'s."""
        age = None if older_than is None else _age(older_than)
        return list(
            manage.prune(self._store, everything=all, older_than=age, dry_run=dry_run, now=now)
        )

    def trash(self, reference: str | None = None) -> builtins.list[WorkspaceInfo]:
        """Those that can be restored, or those of them that match, in the order of removal."""
        if reference is None:
            trash.expire(self._store)
            entries = trash.entries(self._store)
        else:
            entries = trash.find(self._store, reference)
        return [
            _info(entry.id, entry.manifest(), entry.removed)._replace(
                removed=entry.removed, expires=entry.expires
            )
            for entry in entries
        ]

    def restore(self, reference: str) -> Workspace:
        """Bring one back from the trash. Of several that had one name, that is the last removed."""
        entry = trash.latest(self._store, reference)
        if warning := trash.restore(self._store, entry):
            self._reporter.warn(warning)
        return Workspace(self._store, entry.id, self._reporter)

    def empty_trash(self, *, dry_run: bool = False) -> builtins.list[Pruned]:
        return list(manage.empty_trash(self._store, dry_run=dry_run))

    def import_(self, file: AnyPath, *, name: str | None = None, map: _Map = None) -> Workspace:
        """A new workspace from an archive or an AgentFS database, with restrictions but no grants.

        `map` is as for `pull`, and only for a database.
        """
        from chimera.remote import sources

        reporter, name, moves = self._reporter, _checked(name), _path_map(map)
        return self._workspace(
            sources.import_file(
                self._store, os.fsencode(file), reporter, reporter.warn, name=name, moves=moves
            )
        )

    def read_archive(self, stream: BufferedReader, *, name: str | None = None) -> Workspace:
        """As `import_`, from an open archive."""
        from chimera.workspace.archive import reader

        made = reader.import_(self._store, stream, _checked(name), self._reporter)
        return Workspace(self._store, made, self._reporter)

    def pull(self, url: str, *, name: str | None = None, map: _Map = None) -> Workspace:
        """A new workspace from what `push` sent. It keeps its restrictions, not its grants.

        What it has at or below each key of `map` goes to that key's value.
        """
        return self._workspace(self._fetch(url, _checked(name), map, "keep"))

    @contextmanager
    def compare_pushed(
        self, url: str, *paths: AnyPath, map: _Map = None, content: bool = True
    ) -> Iterator[Comparison]:
        """As `Workspace.compare`, keeping nothing. Without `content`, it is not for a patch."""
        with self._fetch(url, None, map, "read" if content else "list") as workspace:
            try:
                with reading(workspace, self._reporter) as view:
                    yield Comparison(view, paths)
            finally:
                workspace.discard()

    def _fetch(
        self, url: str, name: str | None, map: _Map, purpose: Literal["keep", "read", "list"]
    ) -> WorkspaceDir:
        from chimera.remote import sources

        reporter, moves = self._reporter, _path_map(map)
        return sources.fetch(
            self._store, url, reporter, reporter.warn, name=name, moves=moves, purpose=purpose
        )

    def list_pushed(self, url: str) -> builtins.list[WorkspaceInfo]:
        """Those in the directory at `url`, and the one at `url` itself. `created` is the push."""
        from chimera.remote import revisions

        return [
            _info(str(row.address._replace(revision=0)), row.workspace)._replace(
                created=row.pushed,
                name=row.address.name,
                problem=row.problem,
                revision=row.address.revision,
            )
            for row in revisions.rows(url)
        ]


def _info(workspace_id: str, manifest: Manifest | None, created: float = 0) -> WorkspaceInfo:
    if manifest is None:
        return WorkspaceInfo(workspace_id, created)
    return WorkspaceInfo(
        workspace_id,
        manifest.created,
        manifest.size,
        manifest.name,
        tuple(map(os.fsdecode, manifest.command)),
        os.fsdecode(manifest.cwd),
        os.fsdecode(manifest.project),
        manifest.policy,
        manifest.suspect,
    )


def _checked(name: str | None) -> str | None:
    return None if name is None else options.check_name(name)


def _path_map(given: _Map) -> PathMap:
    from chimera.remote.path_map import PathMap

    if not isinstance(given, Mapping | None):
        raise UsageError("map takes a dict of old paths and new ones")
    return PathMap((os.fsencode(old), os.fsencode(new)) for old, new in (given or {}).items())


def _age(word: str) -> float:
    """A bare number would be seconds, and so discard all the work of someone who means days."""
    if isinstance(word, str) and word.rstrip().lower().endswith(("s", "m", "h", "d")):
        with suppress(UsageError):
            return options.seconds(word)
    raise UsageError(
        "--older-than takes a positive time with a unit, such as 30d, 12h or 90m (minutes), "
        f"not {text.quote(str(word))}"
    )
