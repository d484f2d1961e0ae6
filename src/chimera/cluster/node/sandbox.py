"""A `Sandbox` on this node for an order, in a workspace that goes when the work is done."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from functools import cache
from glob import escape, glob
from typing import Self

import ray

from chimera.api import arguments
from chimera.api.handle import SandboxHandle
from chimera.api.sandbox import Sandbox
from chimera.api.workspace import Workspace
from chimera.cluster.node import bases
from chimera.cluster.node.leases import WorkspaceLease
from chimera.cluster.placement import NodeRequest
from chimera.linux import host
from chimera.policy.options import Policy
from chimera.policy.visibility import project
from chimera.workspace import view
from chimera.workspace.manifest import SERVE, Manifest
from chimera.workspace.store import Store


class NodeSandbox:
    def __init__(self, order: NodeRequest) -> None:
        self.store, self._cwd = Store(), order.cwd
        with view.explained("make a workspace on the node"):
            self._lease = WorkspaceLease(self.store)
            new = self._lease.workspace
            try:
                if order.base:
                    bases.branch(self.store, order.base, new)
                else:
                    place = (order.cwd, project.find(order.cwd, host.home()), host.home())
                    new.save(Manifest(time.time(), *place, SERVE, Policy()))
            except BaseException:
                self._lease.close()
                raise
        self._lease.hand_over()
        self.workspace = Workspace(self.store, new.id)
        policy = order.settings.policy
        hide = (*policy.hide, *_rays_own())
        settings = order.settings._replace(workspace=new.id, policy=policy._replace(hide=hide))
        self.box = Sandbox.__new__(Sandbox)  # Its options were checked by the caller.
        self.box._lifetime = SandboxHandle(settings, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def path(self, given: arguments.Path | None) -> bytes:
        """A relative one starts where the base's first command ran."""
        return self._cwd if given is None else os.path.join(self._cwd, arguments.word(given))

    def close(self) -> None:
        try:
            self.box.close()
        finally:
            with view.explained("remove a workspace from the node"):
                self._lease.close()


@cache
def _rays_own() -> list[bytes]:
    """Its token would let a guest leave the sandbox. Its logs and spilled objects are others'."""
    me = ray.get_runtime_context().get_node_id()
    found = [host.home() + b"/.ray", os.environb.get(b"RAY_AUTH_TOKEN_PATH", b"")]
    for node in ray.nodes():  # type: ignore[no-untyped-call]
        if node["NodeID"] == me:
            session = os.fsencode(node["RayletSocketName"]).rsplit(b"/", 2)[0]
            # Ray makes this at its first spill, and only what exists can be hidden.
            with suppress(OSError):
                os.mkdir(b"%s/ray_spilled_objects_%s" % (session, me.encode()))
            found += [session + b"/logs", *glob(escape(session) + b"/ray_spilled_objects*")]
    return [os.path.abspath(path) for path in found if os.path.exists(path)]
