"""This machine's copies of pushed workspaces: each is fetched once, and branched by many at a time.

Each has a state directory of its own, so no command of the user's can change it. Whoever uses one
has a shared lock on that directory, and whoever fetches also locks the file `turn` in it.
"""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from chimera import events, paths
from chimera.errors import UsageError, WorkspaceError
from chimera.linux import dirfd, host
from chimera.policy.options import Policy
from chimera.remote import address, revisions
from chimera.remote.bucket import Bucket
from chimera.remote.lineage import Lineage
from chimera.workspace import bases, state
from chimera.workspace.bases.walk import walk
from chimera.workspace.store import LINEAGE, TREE, Store, WorkspaceDir
from chimera.workspace.tree import Tree
from chimera.workspace.tree.copying import copy_tree

KEPT, IDLE = 8, 3600
"""A base goes once it is not among the KEPT that were used last, and has been IDLE for seconds."""

_READY = b"ready"
"""A symlink to the workspace's id. It is made last."""
_LOCK = b"turn"
_CLOSED = b"closed"
"""The base has something that its owner cannot read, so copying it changes modes for a while."""
_NEEDED = {state.FILE: 0o400, state.DIRECTORY: 0o500}


class PushedRevision(NamedTuple):
    """One revision of a pushed workspace, which a later push does not change."""

    url: str
    """With the revision's number."""
    revision: bytes
    """Its record, by which another machine knows that it has fetched the same."""
    cwd: bytes
    """Where its first command ran."""
    policy: Policy
    """The restrictions that a sandbox from it inherits."""

    @staticmethod
    def find(url: str) -> "PushedRevision":
        """The revision that the URL names, or else the newest."""
        if not address.is_url(url):
            raise UsageError("on a cluster, from_ takes a URL; get one from the workspace's `push`")
        wanted = address.parse(url)
        with Bucket(wanted) as bucket:
            number, raw = revisions.find(bucket, wanted)
        try:
            manifest = revisions.decode(raw).workspace
        except ValueError as error:
            raise revisions.refusal(wanted, error) from None
        exact = str(wanted._replace(revision=number))
        return PushedRevision(exact, raw, manifest.cwd, manifest.policy.restrictions())

    def new_prefix(self, directory: str | None = None) -> str:
        """A unique start for the URLs of its branches: beside it, or in the directory at a URL."""
        where = base = address.parse(self.url)
        if directory is not None:
            where = address.parse(directory, any_name=True).as_directory()
        return str(where._replace(name=f"{base.name[:40]}.{os.urandom(4).hex()}.", revision=0))


def branch(node: Store, base: PushedRevision, into: WorkspaceDir) -> None:
    """Fill a new workspace, which is locked, with a copy of the base."""
    cache = node.path + b"/cluster/bases"
    # What was fetched before a reboot may not have reached the disk whole.
    key = hashlib.sha256(host.boot_id().encode() + base.revision).hexdigest()[:32]
    own = Store(cache + b"/" + key.encode())
    with _in_use(own.path):
        if not _has(own, _READY):
            with _exclusive(own):
                if not _has(own, _READY):
                    _evict(cache)
                    _fetch(own, base)
        with WorkspaceDir(own, os.readlink(own.path + b"/" + _READY).decode()) as source:
            if _has(own, _CLOSED):
                with _exclusive(own):
                    _copy(source, into, locked=True)
            else:
                _copy(source, into, locked=False)


def _has(own: Store, name: bytes) -> bool:
    return os.path.lexists(own.path + b"/" + name)


@contextmanager
def _in_use(directory: bytes) -> Iterator[None]:
    while True:
        os.makedirs(directory, 0o700, exist_ok=True)
        try:
            fd = os.open(directory, dirfd.LIST)
        except FileNotFoundError:
            continue
        try:
            fcntl.flock(fd, fcntl.LOCK_SH)
            if os.fstat(fd).st_nlink:  # Otherwise it was evicted meanwhile.
                os.utime(fd)
                yield
                return
        finally:
            os.close(fd)


@contextmanager
def _exclusive(own: Store) -> Iterator[None]:
    with open(own.path + b"/" + _LOCK, "ab", 0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _fetch(own: Store, base: PushedRevision) -> None:
    from chimera.remote.pull import pull

    with dirfd.DirCache(own.path) as top:  # A worker may have died in the middle.
        for left in (own.workspaces, own.stage):
            dirfd.remove_tree(*top.locate(left.removeprefix(own.path)))
    with pull(own, base.url) as fetched:
        if not Lineage(fetched).has(base.revision):
            fetched.discard()
            raise WorkspaceError(
                f"on this node {base.url} is another workspace than the caller found there; "
                "see that both use the same storage, and that nobody replaces it"
            )
        with Tree(fetched) as tree, closing(bases.Bases(fetched)) as records:
            if any(~each.new.mode & _NEEDED.get(each.new.kind, 0) for each in walk(tree, records)):
                open(own.path + b"/" + _CLOSED, "wb").close()
        os.symlink(fetched.id, own.path + b"/" + _READY)


def _copy(source: WorkspaceDir, copy: WorkspaceDir, *, locked: bool) -> None:
    with Tree(source, locked=locked) as original, dirfd.DirCache(TREE, copy.fd) as tree:
        copy_tree(original, paths.ROOT, tree, paths.ROOT, lambda: None)
    with dirfd.DirCache(b".", source.fd) as old, dirfd.DirCache(b".", copy.fd) as new:
        for file in filter(source.has, (bases.FILE, bases.COPIES, events.FILE, LINEAGE)):
            copy_tree(old, b"/" + file, new, b"/" + file, lambda: None)
    copy.save(source.manifest._replace(created=time.time()))


def _evict(cache: bytes) -> None:
    used = {}
    for name in os.listdir(cache):
        with suppress(FileNotFoundError):
            used[name] = os.stat(cache + b"/" + name).st_mtime
    for name in sorted(used, key=used.__getitem__)[:-KEPT]:
        if time.time() - used[name] < IDLE:
            return
        with suppress(BlockingIOError, FileNotFoundError), dirfd.DirCache(cache) as top:
            fd = os.open(cache + b"/" + name, dirfd.LIST)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(fd).st_nlink:
                    dirfd.remove_tree(fd, _READY)
                    dirfd.remove_tree(*top.locate(b"/" + name))
            finally:
                os.close(fd)
