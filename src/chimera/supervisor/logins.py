"""Takes an agent's login files out of a workspace, and offers a new sign-in to the user.

Renewals never pass through a guest's file: `network.http.oauth` saves them. A file with any other
credential may be a stranger's, so it reaches the host only if the user says so. Otherwise it is
moved to the state directory, as it may be the only login that works.
"""

from __future__ import annotations

import os
import stat
import termios
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from chimera import errors, paths, text
from chimera.events import EventLog
from chimera.isolation.spec import SandboxSpec
from chimera.linux import dirfd
from chimera.linux.loop import Loop
from chimera.network.credentials import host_login
from chimera.network.credentials.host_login import HostLogin, SaveError
from chimera.policy.agents import api_keys, catalog, logins, masked_copies
from chimera.policy.visibility.hidden_paths import Hidden
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.tree import Tree

if TYPE_CHECKING:
    from chimera.network.credentials.vault import Vault

_EVERY = 1.0
# A guest may have left the terminal swallowing or concealing text. This ends an open control
# string, and resets the attributes and the character set.
_PLAIN_TEXT = b"\x1b\\\x1b[0m\x1b(B\x0f"


class AgentLogins:
    """The login files of the agents that a sandbox runs, from its start to its stop."""

    def __init__(
        self,
        loop: Loop,
        workspace: WorkspaceDir,
        spec: SandboxSpec,
        events: EventLog,
        vault: Vault | None,
        refresh_view: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        """Before the view is built, and before the copies of the host's files are put in it."""
        self._loop, self._workspace, self._events = loop, workspace, events
        self._refresh_view, self._say = refresh_view, say
        self._each = [
            HostLogin(file, workspace.store.path)
            for file in catalog.login_files(spec.policy, spec.home)
            if not _is_hidden(os.path.realpath(file.path), spec.hidden)
        ]
        if vault:
            vault.logins.extend(self._each)
        with Tree(workspace) as tree:
            for login in self._each:
                if tree.stat(login.file.path):
                    say(
                        f"{login.file.agent} starts from the host's login, not from the workspace's"
                    )
                self._take_out(tree, login, may_ask=False)
                _show_through(tree, login, spec)
        self._seen = [login.fields() for login in self._each]
        self._timer = loop.after(_EVERY, self._look)

    def _look(self) -> None:
        """An overlay would go on showing a file that the host has replaced."""
        self._timer = self._loop.after(_EVERY, self._look)
        before, self._seen = self._seen, [login.fields() for login in self._each]
        if before != self._seen:
            self._refresh_view()

    def close(self, *, may_ask: bool = False) -> None:
        """No guest is left, so none can answer. `may_ask`: the terminal is this process's."""
        self._loop.cancel(self._timer)
        for login in self._each:
            name, path = login.file.agent, text.show(login.file.path)
            if login.renewals:
                self._say(f"{name}'s renewed login is saved in {path}")
            if login.unsaved:
                why, aside = login.unsaved
                self._say(f"{path} is left as it is, since {why}")
                if aside:
                    self._say(f"{name}'s renewed login is kept in {text.show(aside)}")
            try:
                with Tree(self._workspace) as tree:
                    self._take_out(tree, login, may_ask=may_ask and _has_terminal())
            except OSError as error:
                self._say(errors.explain(error, f"take {name}'s login out of the workspace"))

    def _take_out(self, tree: Tree, login: HostLogin, *, may_ask: bool) -> None:
        for path in dict.fromkeys((login.file.path, login.target)):
            status = tree.stat(path)
            if status is None or not (path == login.file.path or stat.S_ISREG(status.st_mode)):
                continue
            directory, name = paths.split(path)
            raw = host_login.read(tree, path) if stat.S_ISREG(status.st_mode) else None
            if raw and _is_new(login, raw):
                # First of all, so that no signal loses it. A rename needs no room on the disk.
                aside = login.name_aside()
                os.rename(name, aside, src_dir_fd=tree.writable(directory))
                os.chmod(aside, 0o600)
                self._offer(login, raw, aside, may_ask=may_ask)
            else:
                dirfd.remove_tree(tree.writable(directory), name)

    def _offer(self, login: HostLogin, raw: bytes, aside: bytes, *, may_ask: bool) -> None:
        name, path, form = login.file.agent, text.show(login.file.path), login.file.form
        try:
            before = login.content()
            hosts, guests = form.parse(before or b""), form.parse(raw)
            merged = form.signed_in(hosts, guests, login.known)
        except (OSError, ValueError):
            merged = hosts = guests = {}
        is_whole = bool(merged) and form.credentials(guests) <= login.known | form.credentials(
            merged
        )
        hint = "it is as the guest wrote it, so read it before you copy any of it"
        if merged != hosts:
            content = form.spelled(merged, before or b"")
            account = login.account_of(form.tokens(merged))
            is_for_server = form.tokens(merged) == form.tokens(hosts)
            what = "a new login for an MCP server" if is_for_server else "a new sign-in"
            whose = "Chimera cannot tell whose it is"
            if account and not is_for_server:
                whose = f"the vendor issued it to {text.escape(account[:254])}"
            if may_ask:
                with suppress(OSError):
                    os.write(2, _PLAIN_TEXT)
            self._say(f"{name} has {what}; {whose}")
            if may_ask and _confirms(f"Did you sign in yourself, and shall it be saved in {path}?"):
                try:
                    login.replace(before, content)
                except SaveError as error:
                    self._say(f"{path} is left as it is, since {error}")
                else:
                    self._events.write("login", agent=name, path=login.file.path)
                    self._say(f"{name}'s new login is saved in {path}")
                    if is_whole:
                        os.unlink(aside)
                        return
            if is_whole:
                with suppress(OSError):
                    host_login.rewrite(aside, content)
                    hint = f"if you signed in yourself, move it to {path}"
        self._say(
            f"the login that {name} had in workspace {self._workspace.id} is kept in "
            f"{text.show(aside)}; {hint}"
        )


def _is_hidden(path: bytes, hidden: Hidden) -> bool:
    """The file itself is hidden behind its copy too, which does not count."""
    return path in hidden.asked or paths.enclosing(paths.parent(path), hidden.kinds) is not None


def _is_new(login: HostLogin, raw: bytes) -> bool:
    """Whether a guest's file may hold a login that the host lacks, in whatever form."""
    form, hosts = login.file.form, login.fields()
    try:
        guests = form.parse(raw)
    except ValueError:
        with suppress(OSError, ValueError):
            return len(raw) <= logins.MAX_FILE_SIZE and raw != login.content()
        return True
    if found := form.credentials(guests):
        return not all(each in login.known or logins.is_placeholder(each) for each in found)
    return any(value and name not in (*form.shape, *hosts) for name, value in guests.items())


def _show_through(tree: Tree, login: HostLogin, spec: SandboxSpec) -> None:
    """A directory that a guest made, as at a first login, hides the host's of that name."""
    directory, name = paths.split(login.file.path)
    status = tree.stat(directory)
    if not (status and stat.S_ISDIR(status.st_mode) and tree.replaced(directory)):
        return
    with suppress(ValueError, PermissionError):
        if raw := login.content():
            fd = os.open(name, dirfd.CREATE, 0o600, dir_fd=tree.writable(directory))
            with open(fd, "wb") as file:
                content = masked_copies.login(spec.policy, login.file, raw)
                file.write(api_keys.concealed(content, api_keys.stored(spec.policy, spec.home)))


def _has_terminal() -> bool:
    try:
        return os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _confirms(question: str) -> bool:
    """A guest can leave input waiting, or make the terminal send some later, but not this word."""
    try:
        modes = termios.tcgetattr(0)
        modes[0] |= termios.ICRNL
        modes[3] |= termios.ICANON | termios.ECHO | termios.ISIG
        termios.tcsetattr(0, termios.TCSAFLUSH, modes)
        os.write(2, text.encode(f"{question} Type yes to save it: "))
        return os.read(0, 4096).strip().lower() == b"yes"
    except (OSError, termios.error, KeyboardInterrupt):
        return False
