"""Sandboxes on a Ray cluster. Ray schedules and retries; docs/automation.md has the rest.

The names in `__init__.pyi` are the public interface. Every submodule is private.
"""

from chimera import extras, lazy

# A missing Ray gets an error that says how to install it.
__all__, __getattr__, __dir__ = lazy.exports(__name__, lambda: extras.require("ray"))
