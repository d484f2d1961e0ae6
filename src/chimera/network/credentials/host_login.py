"""One login file of an agent's on the host, and what Chimera has seen of its tokens."""

import errno
import json
import os
import stat
import time
from contextlib import suppress

from chimera import paths
from chimera.linux import dirfd
from chimera.policy.agents import logins
from chimera.policy.agents.logins import Fields, Grant, KeyPath, LoginFile

_CHANGED = "it has changed on the host meanwhile"
_MAX_ISSUED = 256


class SaveError(Exception):
    """The host's file was not replaced. The text says why."""


class HostLogin:
    """A login file that the network's thread renews. Until that ends, the supervisor only reads."""

    def __init__(self, file: LoginFile, state: bytes) -> None:
        self.file, self._form = file, file.form
        self.target = os.path.realpath(file.path)
        """Where the host's file is, if `file.path` is a symlink."""
        self._state = state
        self.known: set[str] = set()
        """Every lasting credential that the host has had, and their placeholders."""
        self.renewals = 0
        """How many were saved."""
        self.unsaved: tuple[str, bytes] | None = None
        """Why a renewal was not saved, and the file that has it instead."""
        self._instead: tuple[bytes | None, bytes] | None = None
        """The host's content at that time, and what it should have become."""
        self._places: dict[str, KeyPath] = {}
        self._accounts: dict[str, str] = {}
        grants = self._form.grants(self.fields()).values()
        self.given = {each.access for each in grants}
        """The access tokens that guests have had."""
        self.endpoints = {*file.vendors, *(one for each in grants for one in file.endpoints(each))}

    def content(self) -> bytes | None:
        """Raises OSError and ValueError."""
        with dirfd.DirCache(paths.ROOT) as host:
            return read(host, self.target)

    def fields(self) -> Fields:
        """The latest, and empty if they cannot be read."""
        try:
            raw = self.content()
            if self._instead and self._instead[0] == raw:
                raw = self._instead[1]
            fields = self._form.parse(raw or b"")
        except (OSError, ValueError):
            return {}
        self.known |= self._form.credentials(fields)
        for place, grant in self._form.grants(fields).items():
            placeholder = self.file.placeholder(place)
            self.known.add(placeholder)
            self._places |= dict.fromkeys(filter(None, (placeholder, grant.refresh)), place)
        return fields

    def grant_for(self, token: str) -> Grant | None:
        """The host's present one, given its placeholder or a refresh token that it has had."""
        grants = self._form.grants(self.fields())
        grant = grants.get(self._places[token]) if token in self._places else None
        return grant if grant and grant.refresh else None

    def renew(self, spent: Grant, answer: Fields) -> None:
        """Saves what the vendor gave for the host's token, or else sets that aside."""
        form, before = self._form, None
        with suppress(OSError, ValueError):
            before = self.content()
        fields = self.fields()
        grant = form.grants(fields).get(spent.place)
        self.known.add(str(answer.get("refresh_token")))
        self.given.add(answer["access_token"])
        if grant is None or grant.refresh != spent.refresh:
            spent.renew(answer, time.time())
            self._set_aside(_CHANGED, json.dumps(spent.fields, indent=2).encode())
            return
        form.renew(fields, grant, answer, time.time())
        content = form.spelled(fields, before or b"")
        try:
            self.replace(before, content)
        except SaveError as error:
            self._instead = before, content
            self._set_aside(str(error), content)
        else:
            self.renewals += 1

    def _set_aside(self, why: str, content: bytes) -> None:
        path = self.unsaved[1] if self.unsaved and self.unsaved[1] else self.name_aside()
        try:
            rewrite(path, content)
        except OSError:
            path = b""
        self.unsaved = why, path

    def name_aside(self) -> bytes:
        name = f"unsaved-{self.file.agent}-{os.urandom(4).hex()}".encode()
        return paths.join(self._state, name + os.path.splitext(self.file.path)[1])

    def replace(self, before: bytes | None, content: bytes) -> None:
        """Raises SaveError, also if the host's file no longer holds `before`."""
        if len(content) > logins.MAX_FILE_SIZE:
            raise SaveError("the new login is too large")
        try:
            with dirfd.DirCache(paths.ROOT) as host:
                _replace(host, self.target, before, content)
        except ValueError as error:
            raise SaveError(f"on the host {error}") from None
        except OSError as error:
            raise SaveError(f"the new login could not be saved: {error.strerror}") from None

    def note_issued(self, tokens: list[str], account: str) -> None:
        """The vendor gave these for something other than the host's login."""
        self._accounts |= dict.fromkeys(tokens, account)
        for oldest in list(self._accounts)[:-_MAX_ISSUED]:
            del self._accounts[oldest]

    def account_of(self, tokens: set[str]) -> str:
        """Whose these are by the vendor's word. Empty unless that is the same for all."""
        found = {self._accounts.get(each, "") for each in tokens}
        return found.pop() if len(found) == 1 else ""


def read(side: dirfd.DirCache, path: bytes) -> bytes | None:
    """None if nothing is there. Raises ValueError for what is no plain file."""
    status = side.stat(path)
    if status is None:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is no plain file")
    with open(side.open(path), "rb") as file:
        return file.read(logins.MAX_FILE_SIZE + 1) or b""


def rewrite(path: bytes, content: bytes) -> None:
    with dirfd.DirCache(paths.ROOT) as host:
        _replace(host, path, read(host, path), content)


def _replace(host: dirfd.DirCache, path: bytes, before: bytes | None, content: bytes) -> None:
    """The draft has no name until it is whole, where the file system allows that."""
    for missing in sorted(each for each in paths.above([path]) if not os.path.lexists(each)):
        above, name = host.locate(missing)
        os.mkdir(name, 0o700, dir_fd=above)
        _give_to_owner(host.at(missing), above)
    directory, name = host.locate(path)
    draft = b".chimera-" + os.urandom(8).hex().encode()
    try:
        fd = os.open(b".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=directory)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        fd = os.open(draft, dirfd.CREATE, 0o600, dir_fd=directory)
    try:
        os.fchmod(fd, 0o600)
        _give_to_owner(fd, directory)
        dirfd.write_all(fd, content)
        os.fsync(fd)
        if read(host, path) != before:
            raise SaveError(_CHANGED)
        if not os.fstat(fd).st_nlink:
            os.link(b"/proc/self/fd/%d" % fd, draft, dst_dir_fd=directory)
        os.rename(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
    finally:
        os.close(fd)
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=directory)
    dirfd.sync_directory(directory)


def _give_to_owner(fd: int, directory: int) -> None:
    """Root may be at work in another's home."""
    if os.geteuid() == 0:
        status = os.fstat(directory)
        os.chown(b"/proc/self/fd/%d" % fd, status.st_uid, status.st_gid)
