"""What `serve` and `mcp` share: they take options but no command, and stay until a signal."""

from __future__ import annotations

import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

from chimera import text
from chimera.cli.commands import run
from chimera.errors import UsageError
from chimera.policy.options import Option


def read(arguments: list[str], name: str, table: tuple[Option, ...], hint: str) -> dict[str, Any]:
    """The options by name. `hint` says what to do with a command, which stands for its `{}`."""
    given, words = run.parse(arguments, name, table)
    if words:
        raise UsageError(f"{name} takes no command; {hint.format(text.command_line(words))}")
    return given


def on_ending_signals(handler: Callable[[int, FrameType | None], object]) -> None:
    """One that is ignored, as under `nohup`, stays so."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)
