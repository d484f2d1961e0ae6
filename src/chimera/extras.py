"""The optional parts, and the error for one that is not installed."""

from importlib.util import find_spec

from chimera.errors import SetupError

MODULES = {
    "gateway": ("fastapi", "uvicorn", "pygments"),
    "mcp": ("mcp",),
    "s3": ("obstore",),
    "agentfs": ("agentfs_sdk",),
    "ray": ("ray", "obstore"),
}
"""What each extra of pyproject.toml brings."""


def require(extra: str) -> None:
    for module in MODULES[extra]:
        if find_spec(module) is None:
            raise SetupError(
                f"this needs the package {module}; install it with `pip install '.[{extra}]'` in "
                f"Chimera's checkout, or `pip install 'chimera-sandbox[{extra}] @ git+URL'`"
            )
