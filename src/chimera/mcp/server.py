"""Offers the tools through the official SDK, until the client or a signal ends that."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

import chimera
from chimera import AsyncSandbox, errors, text
from chimera.api import ending_signals
from chimera.mcp.tools import Tools

_INSTRUCTIONS = """\
These tools work in a sandbox on the user's Linux machine, starting in {cwd}. It has the user's \
files and programs, and keeps what you write in workspace {id} and off the host. Only the user can \
apply that, after reviewing it. They have fixed what the sandbox may read and reach, so tell them \
if a refusal is in your way. Credentials are hidden. Take a checkpoint before a risky step."""

_READS = ToolAnnotations(read_only_hint=True, open_world_hint=False)
_WRITES = ToolAnnotations(read_only_hint=False, open_world_hint=False)


class _StrictServer(MCPServer):
    """Refuses an argument that a tool does not have."""

    async def call_tool(self, name: str, arguments: dict[str, Any], *more: Any, **rest: Any) -> Any:
        """The SDK drops an unknown argument, so a command with `workdir` would run elsewhere."""
        for tool in await self.list_tools():
            known = list(tool.input_schema.get("properties", ()))
            if tool.name == name and (unknown := sorted(arguments.keys() - known)):
                raise ToolError(
                    f"{name} has no argument {text.quote(unknown[0][:80])}; "
                    f"it takes {', '.join(known) or 'none'}"
                )
        return await super().call_tool(name, arguments, *more, **rest)


def build(box: AsyncSandbox, cwd: bytes) -> MCPServer:
    about = _INSTRUCTIONS.format(cwd=text.show(cwd), id=box.id)
    server = _StrictServer(
        "chimera", instructions=about, version=chimera.__version__, log_level="WARNING"
    )
    tools = Tools(box, cwd)
    offered: list[tuple[Callable[..., Awaitable[Any]], ToolAnnotations]] = [
        (tools.run, ToolAnnotations(read_only_hint=False, open_world_hint=True)),
        *[(each, _READS) for each in (tools.read_file, tools.list_folder, tools.diff)],
        *[(each, _WRITES) for each in (tools.write_file, tools.checkpoint, tools.rollback)],
    ]
    for tool, hints in offered:
        server.add_tool(_explaining(tool), description=inspect.getdoc(tool), annotations=hints)
    return server


def _explaining(tool: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """The SDK tells the client the message of a ToolError alone."""

    @functools.wraps(tool)
    async def call(**given: Any) -> Any:
        try:
            return await tool(**given)
        except errors.ChimeraError as error:
            raise ToolError(text.escape(str(error))) from None
        except OSError as error:
            raise ToolError(errors.explain(error, "go on")) from None

    return call


def serve(server: MCPServer) -> None:
    """The process must end with `os._exit`, since the SDK's thread may still wait for input."""
    loop = asyncio.new_event_loop()
    serving = loop.create_task(server.run_stdio_async())
    serving.add_done_callback(lambda _: loop.stop())
    for number in ending_signals():
        loop.add_signal_handler(number, loop.stop)
    _left_running.append(serving)
    loop.run_forever()
    try:
        if serving.done():
            serving.result()
    except* ConnectionError:
        pass  # The client went without a word.


# Were a task collected, its clean-up would run outside the loop.
_left_running: list[asyncio.Task[None]] = []
