"""The ways to give a guest its copy-on-write view. Each fulfils `chimera.plan.Engine`."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from chimera.plan import Engine


def candidates(asked: str) -> list[str]:
    """The engines to try for a value of --engine, best first."""
    return ["kernel", "dispatch"] if asked == "auto" else [asked]


def load(name: str) -> type[Engine]:
    if name == "kernel":
        from chimera.engines.kernel.engine import KernelEngine

        return KernelEngine
    from chimera.engines.inprocess.engine import DispatchEngine

    return DispatchEngine
