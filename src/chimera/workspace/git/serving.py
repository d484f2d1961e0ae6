"""A temporary repository with the guest's branches and tags, for git on the host to fetch from."""

from collections.abc import Iterator
from contextlib import contextmanager

from chimera import text
from chimera.errors import WorkspaceError
from chimera.workspace.git import layout, listing, quarantine, worktrees
from chimera.workspace.git.command import GitRunner
from chimera.workspace.git.formats import BRANCHES, HEAD, TAGS
from chimera.workspace.groups import ProjectPlaces
from chimera.workspace.view import WorkspaceView


@contextmanager
def served(view: WorkspaceView, places: ProjectPlaces) -> Iterator[GitRunner]:
    """Its objects have been through the quarantine. It outlasts `view`."""
    guest = listing.of_project(view, places)
    if guest is None:
        raise WorkspaceError(f"the host has no git repository in {text.show(places.project)}")
    directory = worktrees.git_directories(places.project)[0]
    ref, tip = guest.head(layout.Checkout(directory, places.project))
    refs = guest.host_refs | {name: moved.tip for name, moved in guest.arriving.items()}
    shown = {name: id for name, id in refs.items() if id and name.startswith((BRANCHES, TAGS))}
    with quarantine.opened(guest) as objects:
        quarantine.fetch(objects, guest, [tip, *shown.values()])
        shown = {name: id for name, id in shown.items() if objects.kind(id)}
        quarantine.offer(objects, shown, tip.encode() if ref == HEAD and tip else b"ref: " + ref)
        yield objects.git
