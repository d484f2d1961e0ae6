"""`chimera mcp`: a sandbox for an agent outside it."""

from __future__ import annotations

import signal

from chimera import extras
from chimera.api.sandbox import Sandbox
from chimera.cli import staying
from chimera.cli.commands import run
from chimera.cli.terminal import console
from chimera.linux import host
from chimera.mcp import environment
from chimera.policy import options

# The client has the standard streams, so there is nobody to ask.
_OPTIONS = tuple(option for option in options.OPTIONS if option.name != "ask")
_USAGE = """\
usage: chimera mcp [OPTIONS]

Serve one sandbox to an MCP client, over stdin and stdout. The agent can run commands, read and
write files, see its changes, take checkpoints and roll back. It cannot apply, or change OPTIONS.
"""
_EXAMPLES = """
examples:
  claude mcp add sandbox -- chimera mcp --net none    give Claude Code a sandbox
  chimera mcp --rm --profile cell                     for code that you do not trust
  chimera mcp -w 1a2b3c4d                             go on in a workspace"""


def main(arguments: list[str]) -> int:
    hint = "to put an MCP server in a sandbox, use `chimera run {}`"
    given = staying.read(arguments, "mcp", _OPTIONS, hint)
    if "help" in given:
        print(_USAGE + run.describe(_OPTIONS) + _EXAMPLES)
        return 0
    environment.restore()
    box, cwd = Sandbox(**given), host.working_directory()
    extras.require("mcp")
    staying.on_ending_signals(signal.default_int_handler)
    try:
        # Clients start their servers at every launch, so an unused workspace is not kept.
        box._lifetime.enter(keep=False)
        console.say(f"sandbox {box.id} serves MCP on stdin and stdout")
        from chimera.mcp import server

        server.serve(server.build(box, cwd))
    finally:
        box.close()
    if kept := box._lifetime.workspace_id:
        console.say(f"workspace kept; see it with `chimera workspace diff {kept}`")
    return 0
