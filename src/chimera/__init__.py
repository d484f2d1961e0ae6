"""Run any command copy-on-write on the real host, then review, apply or discard what it wrote.

The names in `__all__` are what most programs need. `chimera.api` has the rest of the public
interface, `chimera.errors` the errors, and `chimera.cluster` sandboxes on Ray.
"""

__version__ = "0.1.0"

__all__ = [
    "Applied",
    "AsyncProcess",
    "AsyncSandbox",
    "Change",
    "ChimeraError",
    "ConflictError",
    "Denial",
    "Pool",
    "Process",
    "Sandbox",
    "SystemCall",
    "SystemCalls",
    "Workspace",
    "host_syscall",
]

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chimera.api.apply import Applied
    from chimera.api.async_process import AsyncProcess
    from chimera.api.async_sandbox import AsyncSandbox
    from chimera.api.diff import Change
    from chimera.api.pool import Pool
    from chimera.api.process import Process
    from chimera.api.sandbox import Sandbox
    from chimera.api.workspace import Workspace
    from chimera.errors import ChimeraError, ConflictError
    from chimera.supervisor.asking import Denial
    from chimera.syscalls import SystemCall, SystemCalls, host_syscall

# Loaded on first use, so that the command line pays only for what it needs.
_HOMES = {
    "Applied": "api.apply",
    "AsyncProcess": "api.async_process",
    "AsyncSandbox": "api.async_sandbox",
    "Change": "api.diff",
    "ChimeraError": "errors",
    "ConflictError": "errors",
    "Denial": "supervisor.asking",
    "Pool": "api.pool",
    "Process": "api.process",
    "Sandbox": "api.sandbox",
    "SystemCall": "syscalls",
    "SystemCalls": "syscalls",
    "Workspace": "api.workspace",
    "host_syscall": "syscalls",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'chimera' has no attribute {name!r}")
    return getattr(__import__(f"chimera.{_HOMES[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
