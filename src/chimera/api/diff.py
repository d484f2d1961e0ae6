"""What a workspace changed: as a list, as a summary and as a patch.

Git, the risks and the patch format are imported on use, to keep a plain listing quick.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Literal, TypeAlias

from chimera import paths, text
from chimera.errors import UsageError, WorkspaceError
from chimera.linux import host
from chimera.policy.visibility import project
from chimera.policy.visibility.places import Places
from chimera.workspace import groups
from chimera.workspace.changes import Changes, Delta
from chimera.workspace.groups import ProjectPlaces
from chimera.workspace.state import ABSENT
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.view import WorkspaceView

if TYPE_CHECKING:
    from chimera.api.change import Change
    from chimera.workspace.git.listing import Commit
    from chimera.workspace.review.patch import Pair, PatchWriter, Version

AnyPath: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

GROUP_TITLES: Mapping[str, str] = groups.TITLES
"""A heading for each `Change.group`, in the order in which a review shows them."""

_CONTROL_TIMEOUT = 60


class FileVersion:
    """One side of a changed file or symlink. It can be read until its `with` block ends."""

    def __init__(self, version: Version) -> None:
        self._version = version
        self.path, self.size = os.fsdecode(version.path), version.state.size

    def chunks(self) -> Iterator[bytes]:
        """Its content, or a symlink's target."""
        return self._version.chunks()

    def text(self) -> str | None:
        """None if it is binary, or over 8 MiB. Bytes that are no UTF-8 become surrogates."""
        content = self._version.text()
        return None if content is None else text.decode(content)


class FileDiff:
    """The change of one file. `old` is None for a new file, and `new` for a deleted one."""

    def __init__(
        self,
        writer: PatchWriter,
        pair: Pair,
        places: ProjectPlaces,
        risks: Callable[[], Mapping[bytes, str]],
        root: bytes | None = None,
    ) -> None:
        self._writer, self._pair, self._places = writer, pair, places
        self._risks, self._root = risks, root
        self._paths = [version.path for version in pair if version]
        self.old, self.new = (FileVersion(version) if version else None for version in pair)
        self.path = os.fsdecode(self._paths[-1])

    @property
    def name(self) -> str:
        """Its path as a user would type it in the project, and safe to print."""
        return self._places.short(self._paths[-1])

    @property
    def risk(self) -> str | None:
        return self._risks().get(self._paths[-1])

    def lines(self) -> Iterator[bytes]:
        """Its part of a patch for `git apply`."""
        return self._writer.render(self._pair, self._root, binary=True)

    def readable_lines(self) -> Iterator[bytes]:
        """As `lines`, but with no binary content, and with no path that climbs out of the root."""
        root = self._root
        if root and not all(paths.within(path, root) for path in self._paths):
            root = None
        return self._writer.render(self._pair, root, binary=False)


class Patch:
    """The files of a patch in git's format, and what it leaves out."""

    def __init__(
        self,
        writer: PatchWriter,
        root: bytes,
        files: list[FileDiff],
        ignored: str,
        omitted: list[str],
    ) -> None:
        self._writer, self._root, self._omitted = writer, root, omitted
        self.files = files
        self.ignored = ignored
        """A warning about the changes that are left out since git ignores them, or empty."""

    def read(self, max_size: int | None = None) -> bytes | None:
        """All of it, for `git apply`, or None if that is more than `max_size` bytes."""
        content = bytearray()
        for file in self.files:
            for line in file.lines():
                content += line
                if max_size is not None and len(content) > max_size:
                    return None
        return bytes(content)

    @property
    def omitted(self) -> str:
        """A warning about the other changes that are left out, or empty. Read the lines first."""
        parts = list(self._omitted)
        if inexpressible := self._writer.inexpressible:
            shown = text.some(list(map(text.show, inexpressible)), 3)
            parts.append(f"{len(inexpressible):,} that a patch cannot express ({shown})")
        return f"changes left out of the patch: {'; '.join(parts)}" if parts else ""

    @property
    def directory(self) -> str:
        """What `git apply --directory` needs, or empty if the root is the top of its work tree.

        Git reads a patch's names from that top, and silently skips what it does not find.
        """
        return os.fsdecode(paths.relative(self._root, project.find(self._root, host.home())))


class Comparison:
    """A workspace held against the host, for the length of a `with workspace.compare()` block."""

    def __init__(
        self,
        view: WorkspaceView,
        wanted: Iterable[AnyPath],
        denied: frozenset[bytes] | None = None,
    ) -> None:
        self._view, self._places = view, groups.places_for(view.workspace.manifest)
        self._named = list(map(view.place, wanted))
        self._deltas = view.changes.within(self._named)
        view.progress.end()
        if denied is not None:
            self._deltas = visible_to_guest(view.changes, denied, self._deltas)
        self._warnings: list[str] = []

    @property
    def count(self) -> int:
        return len(self._deltas)

    def name_status(self) -> Iterator[tuple[str, str]]:
        """The kind and path of each change. It is faster than `changes`, as nothing is judged."""
        return ((delta.kind, os.fsdecode(delta.path)) for delta in self._deltas)

    def changes(self, limit: int | None = None) -> list[Change]:
        """Sorted by path. With a `limit`, the project's own come first."""
        from chimera.api.change import as_changes

        if limit is None:
            return as_changes(self._deltas, self._places, self._risks)
        first = self._by_group(self._deltas)[:limit]
        return as_changes(first, self._places, self._judge(first))

    def commits(self) -> list[Commit]:
        """Those that the sandbox made in the host's repositories, oldest first."""
        from chimera.workspace.git import listing

        return listing.commits(self._view, self._places)

    def stat(self) -> list[tuple[str, str]]:
        """A summary by group. Each line follows its style: a kind, `title`, `!` or nothing."""
        from chimera.workspace.git import listing
        from chimera.workspace.review import commits, summary

        view, places, deltas = self._view, self._places, self._deltas
        if delivered := listing.delivered(view, places):
            deltas = [delta for delta in deltas if delta.path not in delivered]
            self._warnings.append(
                "this leaves out what an earlier apply brought to the host as commits"
            )
        has_git = any(places.repository(delta.path) for delta in deltas)
        activities = commits.listed(view, places) if has_git else []
        return list(summary.stat(view.changes, deltas, places, self._risks, activities))

    def patch(
        self,
        root: AnyPath | None = None,
        *,
        ignored: bool = False,
        outside: bool | None = None,
        git: Literal["none", "risky", "all"] | None = None,
        limit: int | None = None,
    ) -> Patch:
        """A patch whose names are relative to `root`, by default the project.

        `ignored` adds what git ignores, `outside` what lies outside the root, and `git` what lies
        in a `.git`. Each is added by itself where the comparison's paths name it. `limit` is as
        for `changes`.
        """
        from chimera.workspace.review import gitignore
        from chimera.workspace.review.patch import PatchWriter

        if git not in (None, "none", "risky", "all"):
            raise UsageError(f'git takes "none", "risky" or "all", not {git!r}')
        changes, deltas, top = self._view.changes, self._deltas, self._root(root)
        outside = bool(self._named) if outside is None else outside
        git = git or ("all" if self._named else "none")
        warning = ""
        if not ignored:
            deltas, warning = gitignore.left_out(changes, self._places, deltas, self._named)
        if limit is not None:
            deltas = self._by_group(deltas)[:limit]
        risks = self._risks if git == "risky" else {}
        taken, beyond, internal = [], 0, 0
        for delta in deltas:
            if git != "all" and groups.repository(delta.path) and delta.path not in risks:
                internal += 1
            elif outside or paths.within(delta.path, top):
                taken.append(delta)
            else:
                beyond += 1
        writer = PatchWriter(changes)
        files = [
            FileDiff(writer, pair, self._places, lambda: self._risks, top)
            for pair in writer.pairs(taken)
            # A deleted directory can hold a repository.
            if git != "none" or not any(groups.repository(each.path) for each in pair if each)
        ]
        where = "the project" if root is None else "this directory"
        counts = {f"outside {where}": beyond, "inside .git": internal}
        omitted = [f"{count:,} {what}" for what, count in counts.items() if count]
        return Patch(writer, top, files, warning, omitted)

    def warnings(self) -> list[str]:
        """What a reader of this comparison should know."""
        found, workspace = list(self._warnings), self._view.workspace
        if not self._view.changes.within(self._named):
            found += [
                f"there is no {text.show(path)} on the host, and no change there"
                for path in self._named
                if not os.path.lexists(path)
            ]
        if workspace.manifest.suspect:
            found.append("the machine went down before this workspace was safely on disk")
        if workspace.unfinished():
            found.append("an apply or undo is unfinished, so some of this may be on the host")
        return found

    def _root(self, given: AnyPath | None) -> bytes:
        if given is None:
            return self._view.workspace.manifest.project
        root = os.fsencode(given)
        return paths.normal(
            root if root.startswith(b"/") else host.working_directory() + b"/" + root
        )

    def _by_group(self, deltas: list[Delta]) -> list[Delta]:
        order = list(groups.TITLES)
        return sorted(deltas, key=lambda delta: order.index(self._places.group(delta.path)))

    @cached_property
    def _risks(self) -> dict[bytes, str]:
        return self._judge(self._deltas)

    def _judge(self, deltas: list[Delta]) -> dict[bytes, str]:
        from chimera.workspace.review.risks import Risks

        return Risks(self._view.changes, self._places).of(deltas)


def denied_paths(workspace: WorkspaceDir) -> frozenset[bytes]:
    """The host paths that `chimera policy deny` names, also where a denial has lapsed."""
    from chimera.control.client import ControlClient, GoneError, NotRunningError

    try:
        with ControlClient(workspace, _CONTROL_TIMEOUT) as client:
            reply = client.request(b"policy")
    except (NotRunningError, GoneError):
        return frozenset()  # Live denials end with their sandbox.
    except TimeoutError:
        raise WorkspaceError(
            f"sandbox {workspace.id} does not say what it denies, as it is suspended or "
            "restarting; try again when it runs"
        ) from None
    named = {*reply.get(b"denied", ()), *reply.get(b"covered", ())}
    if workspace.manifest.policy.rearranges:
        named.update(filter(None, map(Places(workspace.manifest.policy).to_host, list(named))))
    return frozenset((*named, *map(os.path.realpath, named)))


def visible_to_guest(
    changes: Changes, denied: frozenset[bytes], deltas: Iterable[Delta]
) -> list[Delta]:
    """Those that are neither hidden nor `denied`, since a patch has the host's side of each file.

    From here on, `changes` does not read such a path for a deleted directory either.
    """
    changes.hidden |= denied
    shows = changes.tree.visibility.shows
    return [
        delta
        for delta in deltas
        if not paths.enclosing(delta.path, changes.hidden)
        if delta.base.kind == ABSENT or shows(delta.path)
    ]
