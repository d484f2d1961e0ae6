"""Loads a package's public names on first use, so that a program pays only for what it needs.

The names are listed once, in the package's `__init__.pyi`, where type checkers see them too. Each
has a line of the form `from MODULE import NAME as NAME`.
"""

import importlib
import sys
from collections.abc import Callable


def exports(
    package: str, check: Callable[[], None] = lambda: None
) -> tuple[list[str], Callable[[str], object], Callable[[], list[str]]]:
    """The package's `__all__`, `__getattr__` and `__dir__`. `check` runs before a name loads."""
    namespace, modules = vars(sys.modules[package]), {}
    with open(namespace["__path__"][0] + "/__init__.pyi", encoding="utf-8") as stub:
        for line in stub:
            match line.split():
                case ["from", module, "import", name, "as", _]:
                    modules[name] = module

    def load(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        check()
        namespace[name] = getattr(importlib.import_module(modules[name]), name)
        return namespace[name]

    names = sorted(modules)
    return names, load, lambda: [*names, *namespace.keys() & {"__version__"}]
