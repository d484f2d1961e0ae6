"""Commands as AgentFS's tool calls, and its tool calls as commands."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from chimera import events

TOOL = "run"


class ToolCall(NamedTuple):
    """A row of `tool_calls`."""

    name: str
    parameters: str | None
    result: str | None
    error: str | None
    status: str
    started_at: int
    completed_at: int | None
    duration_ms: int | None


def of_events(log: Iterable[dict[str, Any]]) -> Iterator[ToolCall]:
    """From `start` and `exit` events.

    Those do not say which exit is whose. So commands that ran at once get an outcome only if it
    was the same for all, and otherwise stay pending, as one does whose sandbox was killed.
    """
    starts: list[dict[str, Any]] = []
    exits: list[dict[str, Any]] = []
    for event in log:
        if not 0 <= event["time"] < 1 << 40:
            continue
        if event["kind"] == "start":
            starts.append(event)
        elif event["kind"] == "exit" and starts:
            exits.append(event)
            ends_sandbox = "pid" not in event
            if ends_sandbox and len(exits) == 1:
                yield from (_call(start, None) for start in starts[:-1])
                del starts[:-1]
            if ends_sandbox or len(exits) == len(starts):
                alike = all(each.get("status") == event.get("status") for each in exits)
                end = event if alike and len(exits) == len(starts) else None
                yield from (_call(start, end) for start in starts)
                starts, exits = [], []
    yield from (_call(start, None) for start in starts)


def _call(start: dict[str, Any], end: dict[str, Any] | None) -> ToolCall:
    parameters = json.dumps({name: start.get(name) for name in ("command", "cwd", "engine")})
    call = ToolCall(TOOL, parameters, None, None, "pending", int(start["time"]), None, None)
    if end is None:
        return call
    took = round((end["time"] - start["time"]) * 1000)
    call = call._replace(completed_at=int(end["time"]), duration_ms=max(took, 0))
    status = end.get("status")
    if status == 0:
        return call._replace(status="success", result=json.dumps({"status": 0}))
    why = "timed out" if end.get("timeout") else f"exit status {json.dumps(status)}"
    return call._replace(status="error", error=why)


def as_events(name: str, parameters: str, failed: bool, start: int, end: int | None) -> bytes:
    """Lines of the events log, for a call that some other program recorded."""
    command = [word[: events.LONGEST_COMMAND] for word in (name, parameters) if word]
    lines = [{"time": start, "kind": "start", "command": command, "engine": "agentfs"}]
    if end is not None:
        lines.append({"time": end, "kind": "exit", "status": int(failed), "timeout": False})
    return "".join(json.dumps(line) + "\n" for line in lines).encode()
