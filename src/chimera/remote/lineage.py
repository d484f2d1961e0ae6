"""The revisions that a workspace descends from, and the packs that held its contents.

The first tell a push whether it would bury someone else's. The second tell it where to look for
what was sent before.
"""

from contextlib import suppress

from chimera import jsontext
from chimera.linux import dirfd, host
from chimera.remote import packs
from chimera.workspace.store import LINEAGE, WorkspaceDir

_MAX_REVISIONS = 10_000


class Lineage:
    """A workspace's file of the revisions that it was pulled from or pushed as."""

    def __init__(self, workspace: WorkspaceDir) -> None:
        """A damaged file counts as empty, which makes a push more careful and no less correct."""
        self._workspace = workspace
        self._revisions: list[str] = []
        self.packs: list[str] = []
        with suppress(FileNotFoundError, ValueError):
            match jsontext.loads(host.read(LINEAGE, workspace.fd)):
                case {"revisions": list(revisions), "packs": list(names)}:
                    self._revisions = revisions
                    self.packs = list(filter(packs.is_name, names))

    def has(self, revision: bytes) -> bool:
        return packs.digest(revision).hex() in self._revisions

    def add(self, revision: bytes, names: list[str]) -> None:
        self._revisions = [*self._revisions[-_MAX_REVISIONS:], packs.digest(revision).hex()]
        self.packs = names
        content = jsontext.dumps({"revisions": self._revisions, "packs": names})
        dirfd.replace_file(self._workspace.fd, LINEAGE, content.encode() + b"\n", sync=True)
