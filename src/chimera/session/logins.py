"""Carries an agent's renewed login from the workspace to the host: the one write that a run makes.

Renewing a token spends the old one, so the host must have the new one whatever becomes of the
workspace. It is fetched while the sandbox runs, since a sandbox may stay for days or be killed.
No workspace keeps a login from one run to the next: it would go stale, or be a stranger's.
One that the host did not get is moved to the state folder, as it may be the only one that works.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from chimera import errors, paths, text
from chimera.linux import folders
from chimera.policy import agents, logins
from chimera.workspace.tree import Tree, is_whiteout

if TYPE_CHECKING:
    from chimera.plan import Situation
    from chimera.session.live import Live
    from chimera.workspace.store import Stored

_EVERY = 1.0


class Logins:
    def __init__(self, live: Live, at: Situation, say: Callable[[str], None]) -> None:
        """Before the view is built."""
        self._live, self._say = live, say
        environ = agents.variables(at.policy)
        places = {name: agents.login_file(name, environ, at.home) for name in at.policy.agent}
        self._each = [
            _Login(name, path)
            for name, path in places.items()
            if not paths.enclosing(path, at.hidden.kinds)
        ]
        with Tree(live.workspace) as tree:
            for login in self._each:
                if tree.stat(login.path):
                    say(f"{login.name} starts from the host's login, not from the workspace's")
                login.drop(tree, live.workspace, say)
                login.show_through(tree)
                if login.target != login.path:
                    say(
                        f"{text.show(login.path)} is a symlink, so a renewed login cannot be saved "
                        "there; make it a plain file, or link its folder instead"
                    )
        self._timer = live.loop.after(_EVERY, self._look)

    def _look(self) -> None:
        self._timer = self._live.loop.after(_EVERY, self._look)
        before = [login.basis for login in self._each]
        with suppress(OSError), Tree(self._live.workspace, locked=False) as tree:
            self._carry(tree)
        # An overlay would go on showing a token that the host, or another sandbox, has spent.
        if before != [login.basis for login in self._each]:
            self._live.box.begin_refresh()()

    def _carry(self, tree: Tree) -> None:
        for login in self._each:
            if login.carry(tree):
                self._live.events.write("login", agent=login.name, path=login.path)

    def close(self) -> None:
        """No guest is left. Only now can a line be written without spoiling an agent's screen."""
        self._live.loop.cancel(self._timer)
        notes: list[str] = []
        with suppress(OSError), Tree(self._live.workspace) as tree:
            self._carry(tree)
            for login in self._each:
                try:
                    login.drop(tree, self._live.workspace, notes.append)
                except OSError as error:
                    doing = f"take {login.name}'s login out of the workspace"
                    notes.append(errors.explain(error, doing))
        for login in self._each:
            if login.was_carried:
                self._say(f"{login.name}'s new login is saved in {text.show(login.path)}")
            if login.problem:
                self._say(f"{text.show(login.path)} is left as it is, since {login.problem}")
        for note in notes:
            self._say(note)


class _Login:
    def __init__(self, name: str, path: bytes) -> None:
        self.name, self.path, self._form = name, path, logins.FORMS[name]
        self.target = os.path.realpath(path)
        """Where a guest's write lands if the host's file is a symlink."""
        self.was_carried = False
        self.problem = ""
        self._dealt_with: bytes | None = None
        self._guest_has_own = False
        self._ours = self.basis = self._hosts_tokens()
        """The host's tokens: at the start or as written here, and when the guest last saw them."""

    def _hosts_tokens(self) -> tuple[object, ...] | None:
        with suppress(OSError, ValueError), folders.Folders(paths.ROOT) as host:
            return self._form.tokens_in(self._form.parse(_read(host, self.path) or b""))
        return None

    def drop(self, tree: Tree, workspace: Stored, say: Callable[[str], None]) -> None:
        for path in dict.fromkeys((self.path, self.target)):
            status = tree.stat(path)
            if status is None or not (path == self.path or stat.S_ISREG(status.st_mode)):
                continue
            folder, name = paths.split(path)
            if not self._is_unsaved(tree, path):
                folders.remove_tree(tree.writable(folder), name)
                continue
            # A rename needs no room, and a full disk may be why it is unsaved.
            aside = b"%s/unsaved-%s-%s%s" % (
                *(workspace.store.path, self.name.encode(), os.urandom(4).hex().encode()),
                os.path.splitext(self.path)[1],
            )
            os.rename(name, aside, src_dir_fd=tree.writable(folder))
            os.chmod(aside, 0o600)
            say(
                f"the login that {self.name} had in workspace {workspace.id} is kept in "
                f"{text.show(aside)}; if yours has stopped working, read that and copy it over"
            )

    def _is_unsaved(self, tree: Tree, path: bytes) -> bool:
        """Whether the guest's file may hold a login that the host lacks, in whatever form."""
        try:
            raw = _read(tree, path) or b""
        except ValueError:
            return False
        if raw == self._dealt_with or raw.strip() in (b"", b"{}") or len(raw) > logins.LARGEST:
            return False
        with suppress(OSError, ValueError), folders.Folders(paths.ROOT) as host:
            before = _read(host, self.target) or b""
            if raw == before:
                return False
            hosts = self._form.parse(before)
            return self._form.merged(hosts, self._form.parse(raw)) != hosts
        return True

    def show_through(self, tree: Tree) -> None:
        """A folder that a guest made, as at a first login, hides the host's of that name."""
        folder, name = paths.split(self.path)
        status = tree.stat(folder)
        if not (status and stat.S_ISDIR(status.st_mode) and tree.replaced(folder)):
            return
        with suppress(ValueError, PermissionError), folders.Folders(paths.ROOT) as host:
            if raw := _read(host, self.path):
                fd = os.open(name, folders.CREATE, 0o600, dir_fd=tree.writable(folder))
                with open(fd, "wb") as file:
                    file.write(raw)
                self._dealt_with, self._guest_has_own = raw, True

    def carry(self, tree: Tree) -> bool:
        """Whether the host's file was written."""
        try:
            if not self._guest_has_own:
                self.basis = self._hosts_tokens()
            raw = _read(tree, self.path)
            self._guest_has_own = raw is not None
            if raw is None:
                self.problem = ""
            if raw is None or raw == self._dealt_with:
                return False
            self.problem, is_written = "", self._take(self._form.parse(raw))
        except ValueError as error:
            self.problem = f"in the sandbox {error}"
        except _HostError as error:
            self.problem = str(error)
        except OSError as error:
            self.problem = f"the new login could not be saved: {error.strerror}"
        else:
            self._dealt_with = raw
            return is_written
        self._dealt_with = None
        return False

    def _take(self, guests: logins.Fields) -> bool:
        form = self._form
        with folders.Folders(paths.ROOT) as host:
            try:
                before = _read(host, self.path)
                hosts = form.parse(before or b"")
            except ValueError as error:
                raise _HostError(f"on the host {error}; sign in there") from None
            merged, tokens = form.merged(hosts, guests), form.tokens_in(hosts)
            if merged == hosts:
                return False
            is_stale = tokens != self._ours and not form.is_later(guests, hosts)
            if tokens != self.basis or is_stale:
                raise _HostError("it has changed on the host meanwhile")
            content = form.spelled(merged, before or b"")
            if len(content) > logins.LARGEST:
                raise ValueError("it has grown too large")
            _replace(host, self.path, before, content)
        self._ours = self.basis = form.tokens_in(merged)
        self.was_carried = True
        return True


class _HostError(Exception):
    """The host's file must not be replaced."""


def _read(side: folders.Folders, path: bytes) -> bytes | None:
    """None if nothing is there. Raises ValueError for what is no plain file."""
    status = side.stat(path)
    if status is None:
        return None
    if is_whiteout(status):
        raise ValueError("it was deleted; sign out on the host")
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is no plain file")
    with open(side.open(path), "rb") as file:
        return file.read(logins.LARGEST + 1) or b""


def _replace(host: folders.Folders, path: bytes, before: bytes | None, content: bytes) -> None:
    """The draft has no name until it is whole, where the file system allows that."""
    if host.stat(paths.parent(path)) is None:
        above, name = host.locate(paths.parent(path))
        os.mkdir(name, 0o700, dir_fd=above)
        _give_to_owner(host.at(paths.parent(path)), above)
    folder, name = host.locate(path)
    draft = b".chimera-" + os.urandom(8).hex().encode()
    try:
        fd = os.open(b".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=folder)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        fd = os.open(draft, folders.CREATE, 0o600, dir_fd=folder)
    try:
        os.fchmod(fd, 0o600)
        _give_to_owner(fd, folder)
        folders.write_all(fd, content)
        os.fsync(fd)
        if _read(host, path) != before:
            raise _HostError("it has changed on the host meanwhile")
        if not os.fstat(fd).st_nlink:
            os.link(b"/proc/self/fd/%d" % fd, draft, dst_dir_fd=folder)
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        os.close(fd)
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
    folders.sync_folder(folder)


def _give_to_owner(fd: int, folder: int) -> None:
    """Root may be at work in another's home."""
    if os.geteuid() == 0:
        status = os.fstat(folder)
        os.chown(b"/proc/self/fd/%d" % fd, status.st_uid, status.st_gid)
