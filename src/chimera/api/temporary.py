"""`TemporaryWorkspace`: one that does not outlive this process, however that ends."""

import time
from typing import Self

from chimera.api.settings import find_project
from chimera.api.workspace import Workspace
from chimera.linux import host
from chimera.policy.options import Policy
from chimera.remote import cache
from chimera.remote.cache import PushedRevision
from chimera.workspace import view
from chimera.workspace.leases import WorkspaceLease
from chimera.workspace.manifest import SERVE, Manifest
from chimera.workspace.store import Store


class TemporaryWorkspace:
    """A branch of `base`, or else an empty workspace for the project around `cwd`.

    Unlike that of a sandbox with `rm=True`, it can be read and pushed after a run. A base is
    fetched once for all processes on this machine.
    """

    def __init__(self, base: PushedRevision | None, cwd: bytes) -> None:
        store = Store()
        with view.explained("make a workspace on the node"):
            self._lease = WorkspaceLease(store)
            new = self._lease.workspace
            try:
                if base:
                    cache.branch(store, base, new)
                else:
                    new.save(
                        Manifest(time.time(), cwd, find_project(cwd), host.home(), SERVE, Policy())
                    )
            except BaseException:
                self._lease.close()
                raise
        self._lease.unlock()
        self.workspace = Workspace(store, new.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Discard it, with no stay in the trash. End its sandbox first."""
        with view.explained("remove a workspace from the node"):
            self._lease.close()
