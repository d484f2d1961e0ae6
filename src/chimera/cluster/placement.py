"""What the caller works out for a sandbox: what its node is told, and what Ray is asked for."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from chimera import Sandbox
from chimera.api import Policy, PushedRevision, Settings, find_project, working_directory
from chimera.errors import SetupError, UsageError

_COUNTED = ("disk", "pids", "io_rbps", "io_wbps")
"""Limits for which Ray has no resource of its own. A node can declare `chimera_NAME`."""
_REFUSED = {
    "workspace": "push that workspace, and give its URL as from_",
    "name": "name the workspace when you pull it",
    "rm": "a node never keeps a workspace",
    "ask": "nobody is there to answer; give rules instead",
    "system_calls": "use a Sandbox in a Ray task of your own",
    "record": "the file would stay on the node",
}


class NodeRequest(NamedTuple):
    """What a node needs to make a sandbox."""

    base: PushedRevision | None
    settings: Settings
    cwd: bytes


def place(from_: str | None, options: Mapping[str, Any]) -> tuple[NodeRequest, Policy]:
    """The request for the nodes, and the policy that its sandboxes will have."""
    for name in options.keys() & _REFUSED:
        raise UsageError(f"a sandbox on a cluster takes no {name}: {_REFUSED[name]}")
    settings = Sandbox(**options).settings._replace(rm=False)
    base, inherited, cwd = None, Policy(), working_directory()
    if from_ is not None:
        base = PushedRevision.find(from_)
        settings = settings._replace(project=find_project(cwd))
        inherited, cwd = base.policy, base.cwd
    policy = inherited.plus(settings.policy)
    if policy.net is None and not policy.has_network_rule:
        # A guest could reach Ray on a node with a public address, and so leave the sandbox.
        settings = settings._replace(policy=settings.policy._replace(net="none"))
    return NodeRequest(base, settings, cwd), policy


def resources(policy: Policy, declared: Collection[str], own: Mapping[str, Any]) -> dict[str, Any]:
    """Ray's options for a sandbox. `declared` has the cluster's resources, and `own` goes first."""
    cpus = policy.cpu or 1
    asked: dict[str, Any] = {"num_cpus": math.ceil(cpus) if cpus > 1 else cpus}
    if policy.mem:
        asked["memory"] = policy.mem
    counted = {
        f"chimera_{name}": amount
        for name in _COUNTED
        if (amount := getattr(policy, name)) and f"chimera_{name}" in declared
    }
    return {**asked, **own, "resources": {**counted, **(own.get("resources") or {})}}


def declared_resources() -> dict[str, float]:
    import ray

    # Ray would otherwise start a cluster of its own, unasked.
    if not ray.is_initialized():
        raise SetupError("this process is not connected to Ray; call ray.init() first")
    return dict(ray.cluster_resources())
