"""`chimera mcp`: a sandbox for an agent outside it."""

import argparse
import signal

import chimera
from chimera import api, extras
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console


def declare_mcp(parser: Parser) -> Handler:
    parser.details(
        "The agent can run commands, read and write files, see its changes, take checkpoints and\n"
        "roll back. It cannot apply, or change OPTIONS."
    )
    parser.sandbox_options(without=("ask",))  # The client has the standard streams.
    parser.no_command("to put an MCP server in a sandbox, use `chimera run {}`")
    return _mcp


def _mcp(args: argparse.Namespace) -> int:
    import asyncio

    api.inherit_path_variables()
    box, cwd = chimera.AsyncSandbox(**args.options), api.working_directory()
    extras.require("mcp")
    for number in api.ending_signals():
        signal.signal(number, signal.default_int_handler)
    try:
        # Clients start their servers at every launch, so an unused workspace is not kept.
        asyncio.run(box.start(keep_unused=False))
        console.say(f"sandbox {box.id} serves MCP on stdin and stdout")
        from chimera.mcp import server

        server.serve(server.build(box, cwd))
    finally:
        asyncio.run(box.close())
    if box.is_kept:
        console.say(f"workspace kept; see it with `chimera workspace diff {box.id}`")
    return 0
