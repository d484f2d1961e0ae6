"""`chimera gateway`, and `chimera workspace review --web`."""

import argparse
import gc
import os
import threading
import webbrowser
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlencode

from chimera import api, extras, text
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console
from chimera.errors import UsageError
from chimera.gateway import listening, tokens

_MAX_SANDBOXES, _IDLE = 64, "30m"


def declare_gateway(parser: Parser) -> Handler:
    parser.details(
        "It prints its address, and ends at Ctrl-C or SIGTERM. Each request needs the token:\n"
        "CHIMERA_TOKEN, or one that is made and printed. OPTIONS are the policy of every sandbox,\n"
        "which a request can only tighten."
    )
    parser.add_argument(
        "--port", metavar="N", help="listen on this port of loopback (default: a free one)"
    )
    parser.add_argument("--unix", metavar="PATH", help="listen on a Unix socket instead")
    parser.add_argument(
        "--max-sandboxes",
        metavar="COUNT",
        default=str(_MAX_SANDBOXES),
        help=f"run at most this many at once (default {_MAX_SANDBOXES})",
    )
    parser.add_argument(
        "--idle",
        metavar="TIME",
        default=_IDLE,
        help=f"end a sandbox that is not used for this long (default {_IDLE})",
    )
    parser.sandbox_options(without=("workspace", "from_", "name", "ask", "record"))
    parser.no_command("it takes only options")
    return _gateway


def _number(flag: str, given: str, low: int, high: int) -> int:
    word = given.strip()
    if not (word.isascii() and word.isdigit() and len(word) < 9 and low <= int(word) <= high):
        raise UsageError(
            f"{flag} takes a number from {low} to {high}, not {text.quote(given[:80])}"
        )
    return int(word)


def _gateway(args: argparse.Namespace) -> int:
    secret = tokens.withdraw()
    if args.port is not None and args.unix is not None:
        raise UsageError("give either --port or --unix")
    if args.unix == "":
        raise UsageError("--unix got an empty path; is a shell variable unset?")
    port = 0 if args.port is None else _number("--port", args.port, 0, 65535)
    max_sandboxes = _number("--max-sandboxes", args.max_sandboxes, 1, 10_000)
    idle = api.parse_seconds(args.idle, "--idle")
    accepted, cwd = tokens.checked(secret), api.working_directory()
    settings = api.parse_options(args.options)
    if settings.policy.on_deny == "ask":
        raise UsageError("a gateway has nobody to ask; use --on-deny refuse or kill")
    ceiling = api.PolicyCeiling(settings, cwd)
    extras.require("gateway")
    from chimera.gateway import fleet, server

    with ExitStack() as stack:
        if args.unix is not None:
            path = os.path.abspath(os.fsencode(args.unix))
            sockets = stack.enter_context(listening.on_path(path))
            address, page = text.show(path), None
        else:
            sockets = stack.enter_context(listening.on_loopback(port))
            address = page = f"http://127.0.0.1:{sockets[0].getsockname()[1]}"

        def ready() -> None:
            _announce(stack, accepted, page, {})
            print(address, flush=True)

        server.serve(fleet.FleetConfig(ceiling, max_sandboxes, idle), accepted, sockets, ready)
    return 0


def review(reference: str | None, port: str | None) -> int:
    gc.enable()
    tokens.withdraw()
    number, fragment = _number("--port", port or "0", 0, 65535), {}
    if reference is not None:
        fragment["workspace"] = api.Workspace.open(reference).id
    extras.require("gateway")
    from chimera.gateway import fleet, server

    with ExitStack() as stack:
        sockets, accepted = stack.enter_context(listening.on_loopback(number)), tokens.Tokens()
        page = f"http://127.0.0.1:{sockets[0].getsockname()[1]}"

        def ready() -> None:
            _announce(stack, accepted, page, fragment)
            console.say("Ctrl-C ends the review")
            _open_browser(stack, f"{page}/#{urlencode({**fragment, 'token': accepted.made})}")

        config = fleet.FleetConfig(None, _MAX_SANDBOXES, api.parse_seconds(_IDLE))
        server.serve(config, accepted, sockets, ready)
    return 0


def _announce(
    stack: ExitStack, accepted: tokens.Tokens, page: str | None, fragment: dict[str, str]
) -> None:
    if accepted.given is None and tokens.is_private(2):
        console.say(f"the token is {accepted.made}")
        fragment = {**fragment, "token": accepted.made}
    elif accepted.given is None:
        file = stack.enter_context(tokens.private_file("token", accepted.made + "\n"))
        console.say(f"guests could read this log, so the token is in {text.quote(file)}")
    if page:
        console.say(
            f"the page is {page}/#{urlencode(fragment)}" if fragment else f"the page is {page}/"
        )


def _open_browser(stack: ExitStack, address: str) -> None:
    """Through a file, since a guest without a pid namespace can read a browser's command line."""
    if not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        return
    redirect = f'<!doctype html><meta http-equiv="refresh" content="0;url={address}">\n'
    file = Path(os.fsdecode(stack.enter_context(tokens.private_file("html", redirect))))
    threading.Thread(target=webbrowser.open, args=(file.as_uri(),), daemon=True).start()
