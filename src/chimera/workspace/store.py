"""The state directory: making, finding, locking and removing workspaces.

Starting a run lists nothing here, so it takes no longer with many workspaces than with none.
"""

from __future__ import annotations

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from chimera import errors, events, text
from chimera.errors import UsageError, WorkspaceError
from chimera.linux import dirfd, host
from chimera.policy import options
from chimera.workspace import manifest, pins
from chimera.workspace.manifest import Manifest

TREE = b"tree"
WORK = b"work"
"""An engine's scratch space. It means nothing once the run has ended."""
DRAFTS = b"drafts"
"""Likewise, for what no guest may reach."""
CONTROL = b"control"
"""The socket of the sandbox that runs in it."""
UNDO = b"undo"
EARLIER = b"earlier"
"""The undo records of the applies before the last."""
CHECKPOINTS = b"checkpoints"
ROLLBACK = b"rollback"
"""A rollback that is committed, and not yet in place."""
LINEAGE = b"lineage.json"
"""The pushed revisions that it comes from."""
RESCUED = b"rescued"
"""Versions of host files that an apply or undo set aside, and could not put back."""
FORCED = b"forced"
"""An empty file: an undo record may hold the only copy of work that --force overwrote."""
STAGING, SWAPPING, CLOSING, UNDOING = PHASES = (
    b"apply.staging",
    b"apply.swapping",
    b"apply.closing",
    b"apply.undoing",
)
"""The names that the directory of an unfinished apply or undo goes through."""

_DISCARDED = b".discarded"
_UNSEEN = b".unseen"
_ELSEWHERE = "set CHIMERA_HOME to a directory of your own"


class MissingWorkspaceError(WorkspaceError):
    """No workspace has that id or name."""


def location() -> bytes:
    chosen = os.environb.get(b"CHIMERA_HOME")
    if not chosen:
        base = os.environb.get(b"XDG_STATE_HOME", b"")
        chosen = (base if base.startswith(b"/") else b"~/.local/state") + b"/chimera"
    return os.path.realpath(os.fsencode(os.path.expanduser(os.fsdecode(chosen))))


def control_address(workspace: int) -> bytes:
    """By the directory's descriptor, since a socket's address has room for only 107 bytes."""
    return b"/proc/self/fd/%d/%s" % (workspace, CONTROL)


class Store:
    """The state directory, which holds the workspaces, their names, the pins and the trash."""

    def __init__(self, path: bytes | None = None) -> None:
        self.path = path or location()
        self.workspaces = self.path + b"/workspaces"
        self.names = self.path + b"/names"
        self.trash = self.path + b"/trash"
        self.stage = self.path + b"/stage"
        """An empty directory on which a sandbox may mount things, in its own namespace."""

    def prepare(self) -> None:
        """Make the directory if need be, and see that it is this user's alone."""
        try:
            if not os.path.isdir(self.stage):
                os.makedirs(self.path, 0o700, exist_ok=True)
                self._check_dedicated()
                for directory in (self.workspaces, self.names, self.stage):
                    os.makedirs(directory, 0o700, exist_ok=True)
            status = os.stat(self.path)
            self._check_owner(status)
            if status.st_mode & 0o077:
                os.chmod(self.path, status.st_mode & 0o700)
        except OSError as error:
            raise self._unwritable(error) from None

    def _check_owner(self, status: os.stat_result) -> None:
        if status.st_uid != os.geteuid():
            raise WorkspaceError(
                f"the state directory {text.show(self.path)} belongs to another user; {_ELSEWHERE}"
            )

    def _check_dedicated(self) -> None:
        """The directory is about to be closed to others and hidden from guests."""
        self._check_owner(os.stat(self.path))
        if host.home() == self.path or self.path == b"/":
            raise WorkspaceError(
                f"{text.show(self.path)} cannot be the state directory, which guests never see; "
                "set CHIMERA_HOME to a directory for Chimera alone"
            )

    def _unwritable(self, error: OSError) -> WorkspaceError:
        doing = f"write to the state directory {text.show(self.path)}"
        hint = f"make it writable, or {_ELSEWHERE}"
        return WorkspaceError(errors.explain(OSError(error.errno, error.strerror), doing, hint))

    def refuse_read_only(self, directory: bytes | None = None) -> None:
        """`directory` is the part that is about to change, by default the list of workspaces."""
        directory = directory or self.workspaces
        if not os.access(directory, os.W_OK):
            number = errno.EROFS if os.statvfs(directory).f_flag & os.ST_RDONLY else errno.EACCES
            raise self._unwritable(OSError(number, os.strerror(number)))

    def create(self, first: Manifest | None = None) -> WorkspaceDir:
        """A new, locked workspace. It stays out of listings until it has a manifest."""
        self.prepare()
        workspace = None
        try:
            while workspace is None:
                workspace_id = os.urandom(4).hex()
                try:
                    os.mkdir(self.path_of(workspace_id), 0o700)
                except FileExistsError:
                    continue
                workspace = WorkspaceDir(self, workspace_id)
            workspace.lock()
            os.mkdir(TREE, 0o700, dir_fd=workspace.fd)
            if first:
                workspace.save(first)
        except BaseException as error:
            if workspace:
                workspace.discard()
                workspace.close()
            if isinstance(error, OSError):
                raise self._unwritable(error) from None
            raise
        return workspace

    @contextmanager
    def building(self) -> Iterator[WorkspaceDir]:
        """A new, locked workspace that nobody can find until its `reveal`.

        It is gone again if the block fails, and otherwise stays open for the caller. If its process
        dies before the `reveal`, the next call or `sweep` removes it.
        """
        new = self._create_unseen()
        try:
            yield new
        except BaseException:
            new.discard()
            new.close()
            raise

    def _create_unseen(self) -> WorkspaceDir:
        self.prepare()
        try:
            self._sweep_unseen()
            # No sweep may come between the directory and its lock.
            with _DirectoryLock(self.workspaces):
                workspace_id = os.urandom(4).hex()
                while os.path.lexists(self.path_of(workspace_id)):
                    workspace_id = os.urandom(4).hex()
                os.mkdir(self.path_of(workspace_id) + _UNSEEN, 0o700)
                workspace = WorkspaceDir(self, workspace_id, unseen=True)
                workspace.lock()
            try:
                os.mkdir(TREE, 0o700, dir_fd=workspace.fd)
            except OSError:
                workspace.discard()
                workspace.close()
                raise
        except OSError as error:
            raise self._unwritable(error) from None
        return workspace

    def _sweep_unseen(self) -> None:
        for name in self._listing():
            if not name.endswith(_UNSEEN):
                continue
            workspace_id = text.decode(name.removesuffix(_UNSEEN))
            try:
                with WorkspaceDir(self, workspace_id, unseen=True) as left:
                    with _DirectoryLock(self.workspaces):
                        is_orphan = left.try_lock()
                    if is_orphan:
                        left.discard()
            except (FileNotFoundError, WorkspaceError):
                continue  # It was finished or removed meanwhile.

    def path_of(self, workspace_id: str) -> bytes:
        return self.workspaces + b"/" + workspace_id.encode()

    def _listing(self) -> list[bytes]:
        try:
            return os.listdir(self.workspaces)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise WorkspaceError(
                errors.explain(error, "read the state directory", _ELSEWHERE)
            ) from None

    def ids(self) -> list[str]:
        return sorted(filter(options.is_id, map(text.decode, self._listing())))

    def holder(self, name: str) -> str | None:
        """The id of the workspace that has this name.

        A name is taken before the first manifest is written. If its taker dies in between, it is
        free again.
        """
        try:
            workspace_id = os.readlink(self.names + b"/" + name.encode()).decode()
        except OSError:
            return None
        try:
            with WorkspaceDir(self, workspace_id) as workspace:
                is_idle = not workspace.has(manifest.FILE) and workspace.try_lock()
                return None if is_idle and not workspace.has(manifest.FILE) else workspace_id
        except (FileNotFoundError, NotADirectoryError, WorkspaceError):
            return None
        except OSError:
            return workspace_id

    def open(self, reference: str) -> WorkspaceDir:
        """Find a workspace by id, name or unique prefix of its id."""
        if not isinstance(reference, str) or not reference:
            raise UsageError("a workspace is given by its id or name, and this one is empty")
        if "://" in reference:
            raise UsageError("this takes no URL; `chimera workspace pull URL` gives an id for it")
        if options.is_id(reference) and os.path.isdir(self.path_of(reference)):
            found = [reference]
        elif options.is_name(reference) and (named := self.holder(reference)):
            found = [named]
        else:
            found = [each for each in self.ids() if each.startswith(reference)]
        if len(found) > 1:
            raise WorkspaceError(f"{reference} could be {text.some(found)}; give more of the id")
        if found:
            self._check_owner(os.stat(self.path))
            with suppress(FileNotFoundError):
                return WorkspaceDir(self, found[0])
        hint = "`chimera workspace list` shows them"
        if os.path.isdir(self.trash):
            hint += ", and `chimera workspace restore` those in the trash"
        raise MissingWorkspaceError(f"there is no workspace {text.quote(reference)}; {hint}")

    def delete(self, path: bytes, workspace_id: str) -> None:
        """Remove a workspace's directory. It vanishes at once; `sweep` finishes after a crash."""
        discarded = self.path_of(workspace_id) + _DISCARDED
        try:
            os.rename(path, discarded)
        except OSError:
            discarded = path  # Even a new name can need space, and a full disk has none.
        _remove(discarded)
        pins.sweep_unless_busy(self.path, cached_too=False)

    def sweep(self) -> None:
        """Finish removals that were interrupted, and remove what killed pulls left."""
        self._sweep_unseen()
        pins.sweep_unless_busy(self.path, cached_too=True)
        for name in self._listing():
            if name.endswith(_DISCARDED):
                with suppress(FileNotFoundError):  # Another process is removing it.
                    _remove(self.workspaces + b"/" + name)


def _remove(path: bytes) -> None:
    above, name = os.path.split(path)
    with dirfd.DirCache(above) as top:
        dirfd.remove_tree(top.at(b"/"), name, hurry=True)


class _DirectoryLock:
    """Lets one process at a time check a directory's entries and then change them."""

    def __init__(self, directory: bytes) -> None:
        self._fd = os.open(directory, dirfd.LIST)

    def __enter__(self) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_UN)
        os.close(self._fd)


class WorkspaceDir:
    """One workspace's directory, held open. Whoever changes it holds its lock."""

    def __init__(
        self, store: Store, workspace_id: str, part: bytes = b"", *, unseen: bool = False
    ) -> None:
        """`part` is a directory in it that is laid out like a workspace."""
        self.store = store
        self.id = workspace_id
        self._suffix = _UNSEEN if unseen else b""
        self.path = store.path_of(workspace_id) + self._suffix + (part and b"/" + part)
        self.fd = os.open(self.path, dirfd.LIST)
        self.keeps_socket = False
        self._manifest: Manifest | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        # A fork of this process may still have the descriptor, and must not keep the lock.
        fcntl.flock(self.fd, fcntl.LOCK_UN)
        os.close(self.fd)

    def try_lock(self, timeout: float = 0) -> bool:
        """Take the lock, and keep it until `close`. False if another has it all that time."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.01)
        if not os.path.isdir(self.path):
            raise WorkspaceError(f"workspace {self.id} has just been removed")
        self._manifest = None
        return True

    def lock(self, *, to_read: bool = False) -> None:
        """Waits a moment, since a listing or a sandbox that is being killed lets go soon."""
        if not self.try_lock(timeout=1):
            raise WorkspaceError(
                f"workspace {self.id} is in use; wait until the command that uses it has ended"
                + (f", or end it with `chimera stop {self.id}`" if self.has(CONTROL) else "")
            )
        if not to_read and not self.is_writable():
            self.store.refuse_read_only(self.path)

    def keep_socket(self) -> None:
        """For a sandbox that stops in order to start again, and still listens meanwhile."""
        self.keeps_socket = True

    @contextmanager
    def borrowed(self, lock: int) -> Iterator[None]:
        """Hold the lock by a descriptor that a suspended sandbox has lent, and then close that."""
        own, self.fd, self.keeps_socket = self.fd, lock, True
        try:
            self.lock()
            yield
        finally:
            self.fd, self.keeps_socket = own, False
            os.close(lock)

    def is_writable(self) -> bool:
        return os.access(b".", os.W_OK, dir_fd=self.fd)

    def has(self, name: bytes) -> bool:
        return os.access(name, os.F_OK, dir_fd=self.fd, follow_symlinks=False)

    def rename(self, old: bytes, new: bytes) -> None:
        os.rename(old, new, src_dir_fd=self.fd, dst_dir_fd=self.fd)

    def log(self, kind: str, **fields: object) -> None:
        """Add one event. What it tells of is done, so a log that cannot be opened is no error."""
        try:
            log = events.EventLog(self.fd)
        except OSError:
            return
        log.write(kind, **fields)
        log.close()

    def is_pinned(self) -> bool:
        return self.has(pins.FILE) or self.has(pins.PENDING)

    def needs_recovery(self) -> bool:
        """Whether a run, a rollback or the machine was cut short. `view.locked` recovers."""
        if self.has(ROLLBACK):
            return True
        return bool(self.manifest.began) or self.manifest.boot not in ("", host.boot_id())

    def unfinished(self) -> bytes | None:
        return next((phase for phase in PHASES if self.has(phase)), None)

    def refuse_unfinished(self) -> None:
        if self.unfinished():
            raise WorkspaceError(
                f"an apply or undo of workspace {self.id} was interrupted; first run "
                f"`chimera workspace apply {self.id}` or `chimera workspace undo {self.id}`"
            )

    @property
    def manifest(self) -> Manifest:
        if self._manifest is None:
            self._manifest = self._load()
        return self._manifest

    def _load(self) -> Manifest:
        try:
            return manifest.decode(host.read(manifest.FILE, self.fd))
        except manifest.NewerFormatError as error:
            raise WorkspaceError(
                f"workspace {self.id} uses {error}, which is newer than this Chimera; "
                "upgrade chimera-sandbox to open it"
            ) from None
        except (OSError, ValueError) as error:
            flaw = error.strerror if isinstance(error, OSError) else str(error)
            raise self.damaged("manifest", flaw or "") from None

    def damaged(self, part: str, flaw: str) -> WorkspaceError:
        return WorkspaceError(
            f"the {part} of workspace {self.id} is damaged ({text.escape(flaw)}); its files are "
            f"in {text.show(self.path)}/tree, and `chimera workspace rm {self.id}` discards them"
        )

    def save(self, new: Manifest, *, sync: bool = False) -> None:
        if new.name and self.store.holder(new.name) != self.id:
            self._claim(new.name)
        dirfd.replace_file(self.fd, manifest.FILE, new.encode(), sync=sync)
        if self._manifest and self._manifest.name != new.name:
            self._release(self._manifest.name)
        self._manifest = new

    def reveal(self, name: str | None) -> None:
        """Make one from `Store.building`, which has its manifest by now, an ordinary workspace."""
        os.rename(self.path, self.store.path_of(self.id))
        self.path, self._suffix = self.store.path_of(self.id), b""
        if name:
            self.save(self.manifest._replace(name=name))

    def _claim(self, name: str) -> None:
        link = self.store.names + b"/" + name.encode()
        try:
            with _DirectoryLock(self.store.names):
                if os.path.islink(link) and not self.store.holder(name):
                    os.unlink(link)
                os.symlink(self.id, link)
        except FileExistsError:
            raise WorkspaceError(
                f"the name {name} is taken by workspace {self.store.holder(name)}; "
                f"resume it with `-w {name}`, or choose another name"
            ) from None

    def _release(self, name: str | None) -> None:
        if name and self.store.holder(name) == self.id:
            os.unlink(self.store.names + b"/" + name.encode())

    def release_name(self) -> None:
        """Once its directory has moved away, which has made the name free already."""
        if name := self._manifest and self._manifest.name:
            # If this fails, whoever takes the name next replaces the link.
            with suppress(OSError), _DirectoryLock(self.store.names):
                if not self.store.holder(name):
                    os.unlink(self.store.names + b"/" + name.encode())

    def reclaim_name(self) -> bool:
        """Take the name in its manifest, or drop that from there if another has it by now."""
        self.lock()
        name = self.manifest.name
        try:
            if name and self.store.holder(name) != self.id:
                self._claim(name)
        except WorkspaceError:
            self.save(self.manifest._replace(name=None))
            return False
        return True

    def discard(self) -> None:
        """Remove the workspace. It vanishes at once, so nobody can open half of it."""
        self._release(self._manifest.name if self._manifest else None)
        if self._suffix:
            _remove(self.path)
        else:
            self.store.delete(self.path, self.id)
