"""Makes a journalled `Step` anew from its record."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from chimera.workspace.apply.steps import Step
from chimera.workspace.git import update

LOADERS: dict[str, Callable[[dict[str, Any]], Step]] = {update.Update.kind: update.load}
"""By `Step.kind`. A loader checks every value, since an undo acts on the host by them."""


def load(kind: str, record: dict[str, Any]) -> Step:
    """Raises ValueError if the record is damaged."""
    try:
        return LOADERS[kind](record)
    except (KeyError, TypeError):
        raise ValueError("a step has the wrong form") from None
