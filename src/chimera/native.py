"""Finds the native programs, which the build puts in the package's `libexec` directory."""

import os
import sys

from chimera.errors import SetupError


def program(name: str) -> str:
    # An editable install leaves the Python in the checkout, and only the rest in site-packages.
    installed = [f"{entry}/chimera" for entry in sys.path if entry.endswith("-packages")]
    for package in (os.path.dirname(__file__), *installed):
        path = f"{package}/libexec/{name}"
        if os.path.exists(path):
            return path
    raise SetupError(f"{name} is missing from this installation; reinstall chimera-sandbox")
