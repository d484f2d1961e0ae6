"""The uncommitted edits that a guest found in a work tree. Its commits may include them."""

from contextlib import suppress

from chimera import paths
from chimera.workspace import pins, state
from chimera.workspace.git import formats, listing
from chimera.workspace.git.command import GitError
from chimera.workspace.git.formats import EXECUTABLE, REGULAR, GitEntry
from chimera.workspace.git.guest import GuestRepository
from chimera.workspace.git.layout import Checkout
from chimera.workspace.git.objects import MAX_READ, Objects
from chimera.workspace.git.replay import Seen
from chimera.workspace.state import FILE


def seen_on(guest: GuestRepository, objects: Objects, base: str | None) -> Seen | None:
    """For commits that start from `base`. None unless the guest began there."""
    used = filter(guest.has_used, guest.repository.checkouts)
    checkout = next((each for each in used if _start(guest, each) == base), None)
    if checkout is None:
        return None

    def seen(name: bytes, committed: GitEntry | None, hosts: GitEntry | None) -> GitEntry | None:
        if committed != objects.entry(objects.tree_of(base), name):
            return None  # An earlier commit of the guest's has changed it.
        return _found(guest, objects, paths.join(checkout.top, name), hosts)

    return seen


def _start(guest: GuestRepository, checkout: Checkout) -> str | None:
    has_moved = guest.logged(formats.HEAD, checkout.directory)
    return guest.first_commit(checkout) if has_moved else guest.head(checkout)[1]


def _found(
    guest: GuestRepository, objects: Objects, path: bytes, hosts: GitEntry | None
) -> GitEntry | None:
    changes = guest.changes
    if changes.tree.replaced(path):
        base = changes.bases.of(path)
        content = changes.bases.content(path, base) if base.kind == FILE else None
    elif guest.pin and guest.pin.holds(path):
        with pins.PinnedHost(guest.pin) as lower:
            base, content = state.of(lower.stat(path)), formats.read(lower, path)
    else:
        return None
    if base.kind != FILE:
        return None
    if content is not None:
        return GitEntry(listing.mode_of(base), objects.write(b"blob", content))
    # A large, binary or deleted file has only a digest.
    if hosts and hosts.mode in (REGULAR, EXECUTABLE) and base.digest and base.size <= MAX_READ:
        with suppress(GitError):
            if state.hash_content(path, objects.read(hosts.id, b"blob")) == base.digest:
                return GitEntry(listing.mode_of(base), hosts.id)
    return None
