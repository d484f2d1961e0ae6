"""The engines, in the order in which `auto` tries them.

The option table takes its names from here, so this module imports nothing of Chimera's.
"""

from typing import NamedTuple


class EngineEntry(NamedTuple):
    """What has to be known of an engine before it is loaded."""

    location: str
    """Its class, as `module:name` below `chimera.engines`."""
    x86_only: bool = False
    auto: bool = True
    """Whether `auto` tries it."""
    handlers: bool = False
    """Whether it can bring a guest's system calls to a handler."""
    evadable: bool = False
    """A guest could make its calls behind a handler's back, so `auto` does not try it for one."""


ENGINES = {
    "kernel": EngineEntry("kernel.engine:KernelEngine"),
    "dispatch": EngineEntry(
        "inprocess.engine:DispatchEngine", x86_only=True, handlers=True, evadable=True
    ),
    "translate": EngineEntry("inprocess.engine:TranslateEngine", x86_only=True, handlers=True),
}
