"""Run any command copy-on-write on the real host, then review, apply or discard what it wrote.

The names in `__init__.pyi` are what most programs need. `chimera.api` has the rest of the
public interface, `chimera.errors` the errors, and `chimera.cluster` sandboxes on Ray.
"""

from chimera import lazy

__version__ = "0.1.0"
__all__, __getattr__, __dir__ = lazy.exports(__name__)
