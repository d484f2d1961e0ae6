"""What the caller works out for a sandbox: what its node is told, and what Ray is asked for."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from chimera.api.sandbox import Sandbox
from chimera.errors import SetupError, UsageError
from chimera.linux import host
from chimera.policy.options import Policy, Settings
from chimera.policy.visibility import project
from chimera.remote import address, revisions
from chimera.remote.bucket import Bucket
from chimera.workspace.manifest import Manifest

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


class PushedRevision(NamedTuple):
    url: str
    """With its revision, so that a later push changes nothing."""
    revision: bytes


class NodeRequest(NamedTuple):
    base: PushedRevision | None
    settings: Settings
    cwd: bytes


def place(from_: str | None, options: Mapping[str, Any]) -> tuple[NodeRequest, Policy]:
    """The order, and the policy that its sandboxes will have."""
    for name in options.keys() & _REFUSED:
        raise UsageError(f"a sandbox on a cluster takes no {name}: {_REFUSED[name]}")
    settings = Sandbox(**options)._lifetime.settings._replace(rm=False)
    base, stored, cwd = None, Policy(), host.working_directory()
    if from_ is not None:
        base, described = _find(from_)
        settings = settings._replace(project=project.find(cwd, host.home()))
        stored, cwd = described.policy.restrictions(), described.cwd
    both = stored.plus(settings.policy)
    if both.net is None and not both.has_network_rule:
        # A guest could reach Ray on a node with a public address, and so leave the sandbox.
        settings = settings._replace(policy=settings.policy._replace(net="none"))
    return NodeRequest(base, settings, cwd), both


def _find(url: str) -> tuple[PushedRevision, Manifest]:
    if not address.is_url(url):
        raise UsageError("on a cluster, from_ takes a URL; get one from the workspace's `push`")
    wanted = address.parse(url)
    with Bucket(wanted) as bucket:
        number, raw = revisions.find(bucket, wanted)
    try:
        described = revisions.decode(raw).workspace
    except ValueError as flaw:
        raise revisions.refusal(wanted, flaw) from None
    return PushedRevision(str(wanted._replace(revision=number)), raw), described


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
