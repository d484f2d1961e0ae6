"""Sandboxes on a Ray cluster. Ray schedules and retries; docs/automation.md has the rest.

The names in `__all__` are the public interface. Every submodule is private.
"""

from typing import TYPE_CHECKING

__all__ = ["Job", "LostError", "RemoteSandbox", "Result", "map"]

if TYPE_CHECKING:
    from chimera.cluster.jobs import Job, LostError, Result
    from chimera.cluster.mapping import map
    from chimera.cluster.sandbox import RemoteSandbox

# Loaded on first use, so that a missing Ray gets an error that says how to install it.
_HOMES = {
    "Job": "jobs",
    "LostError": "jobs",
    "RemoteSandbox": "sandbox",
    "Result": "jobs",
    "map": "mapping",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'chimera.cluster' has no attribute {name!r}")
    from chimera import extras

    extras.require("ray")
    return getattr(__import__(f"chimera.cluster.{_HOMES[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
