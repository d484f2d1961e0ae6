"""Keeps a request from opening what the gateway's own sandboxes have closed."""

from __future__ import annotations

from chimera import text
from chimera.gateway.replies import HttpError
from chimera.linux import host, mounts
from chimera.policy.options import Policy
from chimera.policy.visibility import project, shown_paths
from chimera.policy.visibility.closed import Visibility


def check(base: Policy, base_cwd: bytes, policy: Policy, cwd: bytes) -> None:
    """A `cwd` sets the project, and a variable such as PYTHONPATH shows the path that it names."""
    allowed, wanted = _visibility(base, base_cwd), _visibility(policy, cwd)
    opened = [path for path in (cwd, *wanted.shown) if not allowed.shows_whole(path)]
    opened += filter(wanted.shows_whole, allowed.closed)
    if opened:
        raise HttpError(
            403,
            f"{text.show(opened[0])} is closed to this gateway's sandboxes; start the gateway "
            f"with --show {text.quote(opened[0])}",
        )


def _visibility(policy: Policy, cwd: bytes) -> Visibility:
    home = host.home()
    request = shown_paths.RunContext(project.find(cwd, home), cwd, home, host.variables())
    return shown_paths.find(policy, request, mounts.current())
