"""The ways to give a guest its copy-on-write view. Each fulfils `chimera.plan.Engine`."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from chimera.plan import Engine


def choose(asked: str) -> type[Engine]:
    """`asked` is a value of --engine. `auto` has one engine to pick from."""
    from chimera.engines.kernel.engine import KernelEngine

    return {"auto": KernelEngine, "kernel": KernelEngine}[asked]
