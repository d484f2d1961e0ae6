"""Run any command copy-on-write on the real host, then review, apply or discard what it wrote.

The names in `__all__` are the public interface. Every submodule is private.
"""

__version__ = "0.1.0"

__all__ = [
    "Applied",
    "Change",
    "ChimeraError",
    "ConflictError",
    "Sandbox",
    "SystemCall",
    "SystemCalls",
    "Workspace",
    "host_syscall",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from chimera.errors import ChimeraError, ConflictError
    from chimera.sandbox import Sandbox
    from chimera.syscalls import SystemCall, SystemCalls, host_syscall
    from chimera.workspace.api import Applied, Change, Workspace

# Loaded on first use, so that the command line pays only for what it needs.
_HOMES = {
    "Applied": "workspace.api",
    "Change": "workspace.api",
    "ChimeraError": "errors",
    "ConflictError": "errors",
    "Sandbox": "sandbox",
    "SystemCall": "syscalls",
    "SystemCalls": "syscalls",
    "Workspace": "workspace.api",
    "host_syscall": "syscalls",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'chimera' has no attribute {name!r}")
    return getattr(__import__(f"chimera.{_HOMES[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
