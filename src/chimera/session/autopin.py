"""Pins a workspace once its guest has staged, committed or switched.

No engine can swap the layer below a running process. So the pin is taken as soon as that is seen,
and holds from the sandbox's next start. Until then the user is told if the host's checkout moves.
"""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from chimera.errors import SetupError
from chimera.workspace import store, witness

if TYPE_CHECKING:
    from chimera.supervisor.loop import Loop
    from chimera.workspace.store import Stored

_INTERVAL = 0.5
_SIGNS = (b"/logs/HEAD", b"/HEAD", b"/index")


class AutoPin:
    def __init__(self, loop: Loop, workspace: Stored, cwd: bytes, *, may_pin: bool) -> None:
        """Without `may_pin` no command will follow, so there is only the user to tell."""
        self._loop, self._workspace, self._cwd, self._may_pin = loop, workspace, cwd, may_pin
        self._git = witness.git_folder(workspace.manifest.project)
        self._judged: dict[bytes, tuple[int, int]] = {}
        self._since = time.time_ns()
        """Until then, a move of the host's checkout did no harm, or has been told of."""
        self._remarks: list[str] = []
        self._has_used_git = False
        self.is_pending = False
        loop.after(_INTERVAL, self._repeat)

    def _repeat(self) -> None:
        self.check()
        if not self._has_used_git:
            self._loop.after(_INTERVAL, self._repeat)

    def check(self) -> None:
        """Where the guest has left the repository alone, this is one system call."""
        if self._has_used_git:
            return
        now, top = time.time_ns(), self._workspace.fd
        if os.access(store.TREE + self._git, os.F_OK, dir_fd=top):
            self._has_used_git = any(self._is_new_sign(self._git + name) for name in _SIGNS)
        if not self._has_used_git:
            self._since = now
        elif self._may_pin:
            from chimera.session import pinned

            try:
                self.is_pending = pinned.take_pending(self._workspace, self._cwd)
            except SetupError as error:
                self._remarks.append(f"{error}, so this workspace still follows the host")

    def _is_new_sign(self, path: bytes) -> bool:
        try:
            status = os.lstat(store.TREE + path, dir_fd=self._workspace.fd)
        except OSError:
            return False
        version = (status.st_ino, status.st_ctime_ns)
        if self._judged.get(path) == version:
            return False
        self._judged[path] = version
        from chimera.session import pinned

        return pinned.guest_changed(self._workspace, path)

    def remarks(self) -> list[str]:
        """Call when a command has ended. Each is given once."""
        self.check()
        remarks, self._remarks = self._remarks, []
        if self._has_used_git:
            from chimera.session import pinned

            since, self._since = self._since, time.time_ns()
            if pinned.checkout_moved(self._workspace.manifest.project, since):
                remarks.append(
                    "the host's checkout moved while the guest was using git, and the guest saw "
                    "that, so check its commits; --pin keeps the project still from the start"
                )
        return remarks

    def promote(self) -> None:
        """Call when the sandbox has stopped, and its changes have their bases."""
        if self.is_pending:
            from chimera.session import pinned

            pinned.promote(self._workspace)
