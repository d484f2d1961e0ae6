"""Write docs/reference.md from the tables of commands and options, and the gateway's routes.

    python tools/generate_reference.py

It needs Chimera installed from this checkout, with the `gateway` extra.
"""

import argparse
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fastapi import FastAPI

from chimera.cli import commands
from chimera.cli.parser import Parser, help_of, metavar
from chimera.gateway import routes
from chimera.policy import options

PAGE = Path(__file__).parent.parent / "docs/reference.md"

INTRODUCTION = """\
# Reference

This page lists every [option](#sandbox-options), [command](#commands) and
[route](#gateway-routes). It is generated from the source by
`python tools/generate_reference.py`, so edit the source, not this page."""

OPTIONS = """\
## Sandbox options

An option has one name in three places. The flag `--allow-host` is the keyword `allow_host` of
`Sandbox` in Python, and the key `allow-host` or `allow_host` in a profile. An option marked with
`...` can be repeated as a flag, and takes a list in Python and in a profile.

There are a few exceptions. In Python, `--from` is `from_`, and `ask` takes a function. A profile
cannot hold {not_in_profiles}. It has two keys of its own: `extends` names the profiles that it
builds on, and `agent` names the coding agent that it is for ({agents})."""

COMMANDS = """\
## Commands

Every command takes `-h` or `--help`, and `chimera --version` prints the version. An ID is a
workspace's id, a unique prefix of one, or its name. Options end at `--`, and at the first word of
a COMMAND, so that command's own flags are left alone."""

ROUTES = """\
## Gateway routes

`chimera gateway` serves these routes. `{id}` is a workspace's id or name, and a body with fields is
a JSON object."""


def listed(words: Iterable[str], last: str = "and") -> str:
    *first, final = [f"`{word}`" for word in words]
    return f"{', '.join(first)} {last} {final}" if first else final


def wrapped(paragraphs: str) -> str:
    fill = textwrap.TextWrapper(100, break_on_hyphens=False, break_long_words=False).fill
    return "\n\n".join(fill(" ".join(each.split())) for each in paragraphs.split("\n\n"))


def prose(words: str) -> str:
    """Help is plain text. Its flags and quoted patterns become code, as Markdown needs."""
    marked = r"`[^`]*`|(?<![\w-])(--[\w-]+|'[^']+'|\*\.\w+)"
    return re.sub(marked, lambda found: f"`{found[1]}`" if found[1] else found[0], words)


def table(*rows: Iterable[str]) -> str:
    head, *body = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))


def option_sections() -> Iterator[str]:
    barred = [option.flag[2:] for option in options.OPTIONS if not option.in_profiles]
    yield wrapped(
        OPTIONS.format(not_in_profiles=listed(barred, "or"), agents=listed(options.AGENTS, "or"))
    )
    for title, members in options.grouped_options().items():
        yield f"### {title.capitalize()}"
        yield table(("Option", "Meaning"), *map(option_row, members))


def option_row(option: options.Option) -> tuple[str, str]:
    flags = ", ".join(filter(None, (option.short, option.flag)))
    written = f"`{flags} {option.kind.metavar}".rstrip() + ("` ..." if option.kind.many else "`")
    return written, prose(option.help)


def command_sections() -> Iterator[str]:
    yield wrapped(COMMANDS)
    for path, entry in commands.walk():
        if isinstance(entry, commands.CommandEntry):
            parser, _ = commands.load(path, entry)
            yield f"### {parser.prog}"
            yield f"    {parser.synopsis()}"
            yield from description(parser)
            if rows := own_arguments(parser):
                yield table(("Argument", "Meaning"), *rows)


def description(parser: Parser) -> Iterator[str]:
    for paragraph in str(parser.description).split("\n\n"):
        if rows := re.findall(r"^  (\S+)  +(.*)", paragraph, re.MULTILINE):
            yield table(("Action", "Meaning"), *((f"`{word}`", prose(it)) for word, it in rows))
        else:
            yield wrapped(prose(paragraph))
    taken = [option.flag for option in parser.sandbox]
    others = [option.flag for option in options.OPTIONS if option.flag not in taken]
    if len(taken) > len(others):
        yield wrapped(f"It takes every sandbox option{' but ' + listed(others) if others else ''}.")
    elif taken:
        yield wrapped(f"Of the sandbox options, it takes {listed(taken)}.")


def own_arguments(parser: Parser) -> list[tuple[str, str]]:
    """All but the sandbox options, and what the introduction explains."""
    shared = {"help", "id", "ids", "command", *(option.name for option in parser.sandbox)}
    actions = dict.fromkeys((*parser.operands, *parser.flags.values()))
    return [
        (f"`{usage(action)}`", prose(help_of(action)))
        for action in actions
        if action.help and (action.dest not in shared or is_special(action))
    ]


def is_special(action: argparse.Action) -> bool:
    """An ID that can be left out, or that can be something else."""
    return action.dest == "id" and (action.nargs == "?" or "URL" in help_of(action))


def usage(action: argparse.Action) -> str:
    flags = ", ".join(action.option_strings)
    if action.nargs == 0:
        return flags
    if flags and action.nargs == "?":
        return f"{flags}[={metavar(action)}]"
    return f"{flags} {metavar(action)}".strip()


def route_sections() -> Iterator[str]:
    app = FastAPI()
    app.include_router(routes.router)
    described = app.openapi()
    rows = [
        (f"`{method.upper()} {path}`", *route_cells(call, described["components"]["schemas"]))
        for path, methods in described["paths"].items()
        for method, call in methods.items()
    ]
    yield wrapped(ROUTES)
    yield table(("Route", "What it does", "Fields"), *rows)


def route_cells(call: dict[str, Any], schemas: dict[str, Any]) -> tuple[str, str]:
    fields = []
    if query := [each["name"] for each in call.get("parameters", ()) if each["in"] == "query"]:
        fields.append(f"Query: {listed(query)}.")
    for name in re.findall(r"#/components/schemas/(\w+)", str(call.get("requestBody"))):
        fields.append(f"Body: {listed(schemas[name]['properties'])}.")
    about = f"{call['summary'].capitalize()}. {call.get('description', '')}"
    return " ".join(about.split()), " ".join(fields)


def render() -> str:
    parts = (wrapped(INTRODUCTION), *option_sections(), *command_sections(), *route_sections())
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
