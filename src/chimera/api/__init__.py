"""All that a front end may use beyond the names in `chimera` itself.

The command line, the gateway, the MCP server and the cluster import nothing else of Chimera's but
its errors and text helpers. `__init__.pyi` lists the names. Every submodule is private.
"""

from chimera import lazy

__all__, __getattr__, __dir__ = lazy.exports(__name__)
