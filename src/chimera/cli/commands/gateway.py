"""`chimera gateway`, and `chimera workspace review --web`."""

from __future__ import annotations

import gc
import os
import threading
import webbrowser
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlencode

from chimera import extras, text
from chimera.cli.commands import run
from chimera.cli.terminal import console
from chimera.errors import UsageError
from chimera.gateway import listening, tokens
from chimera.linux import host
from chimera.policy import options, values
from chimera.policy.options import Option
from chimera.supervisor import grants
from chimera.workspace.store import Store

_MAX_SANDBOXES, _IDLE = 64, "30m"
_OF_ONE_SANDBOX = ("workspace", "from_", "name", "ask", "record")
OPTIONS = (
    Option("port", "N", "listen on this port of loopback (default: a free one)"),
    Option("unix", "PATH", "listen on a Unix socket instead"),
    Option("max_sandboxes", "COUNT", f"run at most this many at once (default {_MAX_SANDBOXES})"),
    Option("idle", "TIME", f"end a sandbox that is not used for this long (default {_IDLE})"),
    *(option for option in options.OPTIONS if option.name not in _OF_ONE_SANDBOX),
)
_USAGE = """\
usage: chimera gateway [--port N | --unix PATH] [OPTIONS]

Serve sandboxes over HTTP, with a page to review them, and print the address. Each request needs
the token: CHIMERA_TOKEN, or one that is made and printed. OPTIONS are the policy of every sandbox,
which a request can only tighten. It ends at Ctrl-C or SIGTERM.
"""
_EXAMPLES = """
examples:
  chimera gateway --port 8700 --net none --mem 2G
  chimera gateway --unix ~/gateway.sock --rm --idle 5m
  api() { curl -sH @- -d "$2" "localhost:8700/api/$1" <<<"Authorization: Bearer $CHIMERA_TOKEN"; }
  api sandboxes '{"name": "box"}'; api sandboxes/box/exec '{"command": "ls"}'"""


def _number(flag: str, given: str, least: int, most: int) -> int:
    word = given.strip()
    if not (word.isascii() and word.isdigit() and len(word) < 9 and least <= int(word) <= most):
        raise UsageError(f"{flag} takes a number from {least} to {most}, not {values.quote(given)}")
    return int(word)


def main(arguments: list[str]) -> int:
    secret = tokens.withdraw()
    given, words = run.parse(arguments, "gateway", OPTIONS)
    if "help" in given:
        print(_USAGE + run.describe(OPTIONS) + _EXAMPLES)
        return 0
    if words:
        raise UsageError(f"gateway takes only options, not {text.quote(words[0])}")
    if "port" in given and "unix" in given:
        raise UsageError("give either --port or --unix")
    if given.get("unix") == "":
        raise UsageError("--unix got an empty path; is a shell variable unset?")
    port = _number("--port", given.get("port", "0"), 0, 65535)
    most = _number("--max-sandboxes", given.get("max_sandboxes", f"{_MAX_SANDBOXES}"), 1, 10_000)
    idle = options.seconds(given.get("idle", _IDLE), "--idle")
    known, cwd = tokens.checked(secret), host.working_directory()
    settings = options.parse(given, cwd, host.home())
    if settings.policy.on_deny == "ask":
        raise UsageError("a gateway has nobody to ask; use --on-deny refuse or kill")
    settings = settings._replace(policy=grants.resolve_paths(settings.policy))
    extras.require("gateway")
    from chimera.gateway import fleet, server

    with ExitStack() as stack:
        if "unix" in given:
            path = os.path.abspath(os.fsencode(given["unix"]))
            sockets = stack.enter_context(listening.on_path(path))
            address, page = text.show(path), None
        else:
            sockets = stack.enter_context(listening.on_loopback(port))
            address = page = f"http://127.0.0.1:{sockets[0].getsockname()[1]}"

        def ready() -> None:
            _announce(stack, known, page, {})
            print(address, flush=True)

        server.serve(fleet.FleetConfig(settings, cwd, most, idle), known, sockets, ready)
    return 0


def review(reference: str | None, port: str | None) -> int:
    gc.enable()
    tokens.withdraw()
    number, place = _number("--port", port or "0", 0, 65535), {}
    if reference is not None:
        with Store().open(reference) as stored:
            stored.manifest  # noqa: B018  # A damaged one is refused here.
            place["workspace"] = stored.id
    extras.require("gateway")
    from chimera.gateway import fleet, server

    with ExitStack() as stack:
        sockets, known = stack.enter_context(listening.on_loopback(number)), tokens.Tokens()
        page = f"http://127.0.0.1:{sockets[0].getsockname()[1]}"

        def ready() -> None:
            _announce(stack, known, page, place)
            console.say("Ctrl-C ends the review")
            _open_browser(stack, f"{page}/#{urlencode({**place, 'token': known.made})}")

        terms = fleet.FleetConfig(None, b"/", _MAX_SANDBOXES, options.seconds(_IDLE))
        server.serve(terms, known, sockets, ready)
    return 0


def _announce(
    stack: ExitStack, known: tokens.Tokens, page: str | None, place: dict[str, str]
) -> None:
    if known.given is None and tokens.is_private(2):
        console.say(f"the token is {known.made}")
        place = {**place, "token": known.made}
    elif known.given is None:
        file = stack.enter_context(tokens.private_file("token", known.made + "\n"))
        console.say(f"guests could read this log, so the token is in {text.quote(file)}")
    if page:
        console.say(f"the page is {page}/" + f"#{urlencode(place)}" * bool(place))


def _open_browser(stack: ExitStack, address: str) -> None:
    """Through a file, since a guest without a pid namespace can read a browser's command line."""
    if not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        return
    leap = f'<!doctype html><meta http-equiv="refresh" content="0;url={address}">\n'
    file = Path(os.fsdecode(stack.enter_context(tokens.private_file("html", leap))))
    threading.Thread(target=webbrowser.open, args=(file.as_uri(),), daemon=True).start()
