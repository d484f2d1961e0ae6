"""The ways to give a guest its copy-on-write view."""

from __future__ import annotations

from typing import TYPE_CHECKING

from chimera.errors import SetupError, UsageError
from chimera.linux import abi

if TYPE_CHECKING:
    from chimera.isolation.steps import Engine


def candidates(asked: str, *, handled: bool) -> list[str]:
    """The engines to try for a value of --engine, best first."""
    if abi.MACHINE != "x86_64":
        if handled:
            raise SetupError("handlers and `chimera trace` work on x86-64 alone")
        if asked not in ("auto", "kernel"):
            raise SetupError(f"the {asked} engine runs on x86-64 alone; use --engine kernel")
        return ["kernel"]
    if handled and asked == "kernel":
        raise UsageError(
            "the kernel engine does not catch system calls; use translate, dispatch or auto"
        )
    if asked != "auto":
        return [asked]
    # Under dispatch, a guest could make its calls behind a handler's back.
    return ["translate"] if handled else ["kernel", "dispatch", "translate"]


def load(name: str) -> type[Engine]:
    if name == "kernel":
        from chimera.engines.kernel.engine import KernelEngine

        return KernelEngine
    from chimera.engines.inprocess.engine import DispatchEngine, TranslateEngine

    return DispatchEngine if name == "dispatch" else TranslateEngine
