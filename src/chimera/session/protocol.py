"""The names of `workspace.protocol` that a sandbox's commands need."""

from chimera.workspace.protocol import LAST_SIGNAL, Message

__all__ = ["LAST_SIGNAL", "Message"]
