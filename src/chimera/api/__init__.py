"""The Python front door: `Sandbox`, `AsyncSandbox` and `Pool`."""
