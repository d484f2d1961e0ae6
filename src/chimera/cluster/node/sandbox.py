"""A `Sandbox` on this node for a request, in a workspace that goes when the work is done."""

import os
from contextlib import suppress
from functools import cache
from glob import escape, glob

import ray

from chimera import Sandbox
from chimera.api import Path, TemporaryWorkspace, encode_word, home
from chimera.cluster.placement import NodeRequest


class NodeSandbox:
    """The sandbox and the workspace that a request asks for, with Ray's own files hidden."""

    def __init__(self, request: NodeRequest) -> None:
        self._cwd, settings = request.cwd, request.settings
        policy = settings.policy._replace(hide=(*settings.policy.hide, *_rays_files()))
        self._temporary = TemporaryWorkspace(request.base, request.cwd)
        self.workspace = self._temporary.workspace
        self.box = Sandbox.from_settings(
            settings._replace(workspace=self.workspace.id, policy=policy)
        )

    def path(self, given: Path | None) -> bytes:
        """A relative one starts where the base's first command ran."""
        return self._cwd if given is None else os.path.join(self._cwd, encode_word(given))

    def close(self) -> None:
        try:
            self.box.close()
        finally:
            self._temporary.close()


@cache
def _rays_files() -> list[bytes]:
    """Its token would let a guest leave the sandbox. Its logs and spilled objects are others'."""
    me = ray.get_runtime_context().get_node_id()
    found = [home() + b"/.ray", os.environb.get(b"RAY_AUTH_TOKEN_PATH", b"")]
    for node in ray.nodes():  # type: ignore[no-untyped-call]
        if node["NodeID"] == me:
            session = os.fsencode(node["RayletSocketName"]).rsplit(b"/", 2)[0]
            # Ray makes this at its first spill, and only what exists can be hidden.
            with suppress(OSError):
                os.mkdir(b"%s/ray_spilled_objects_%s" % (session, me.encode()))
            found += [session + b"/logs", *glob(escape(session) + b"/ray_spilled_objects*")]
    return [os.path.abspath(path) for path in found if os.path.exists(path)]
