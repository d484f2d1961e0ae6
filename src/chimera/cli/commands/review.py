"""`chimera workspace review`: what there is to pick from, and applying the picks."""

import argparse
import itertools
import sys
from collections.abc import Iterator

from chimera.api import GROUP_TITLES, FileDiff, Review, ReviewItem, Workspaces
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console, pager
from chimera.errors import UsageError

_MAX_LINES = 20_000


def declare_review(parser: Parser) -> Handler:
    about = "an id, a unique prefix of one, or a name; --web needs none"
    parser.add_argument("id", metavar="ID", nargs="?", help=about)
    parser.switch("--web", "review in a browser")
    parser.add_argument("--port", metavar="N", help="the port for --web (default: a free one)")
    return _review


def _review(args: argparse.Namespace) -> int:
    if args.web:
        from chimera.cli.commands import gateway

        return gateway.review(args.id, args.port)
    if args.port is not None:
        raise UsageError("--port is for the web page; add --web")
    if args.id is None:
        raise UsageError("the ID is missing; `chimera workspace list` shows them")
    workspace = Workspaces(console.PROGRESS).find(args.id)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError(
            "review needs a terminal; elsewhere use `diff` and `apply ID PATH...`, or add --web"
        )
    from chimera.cli.terminal.picker import pick  # Some Pythons are built without curses.

    with workspace.locked_review(bundle=True) as review:
        order = list(GROUP_TITLES)
        items = sorted(
            review, key=lambda item: (item.is_outside, not item.risk, order.index(item.group))
        )
        if not items:
            console.say("no changes")
            return 0
        title = f"workspace {workspace.id}"
        if review.is_suspect:
            title += " (suspect: the machine went down)"
        picked = pick(title, items, lambda item: _details(review, item))
        if picked is None:
            console.say("nothing was applied")
        else:
            console.say_each(review.apply(picked).report())
    return 0


def _details(review: Review, item: ReviewItem) -> list[tuple[str, str]]:
    is_repository = item.is_bundle and item.group == "git"
    with review.files(item, only_risky=is_repository) as (files, _):
        names, hunks = _names(review, item), _hunks(item, files)
        parts = (hunks, names) if is_repository else (names, hunks)
        lines = list(
            itertools.islice(itertools.chain(_facts(review, item), *parts), _MAX_LINES + 1)
        )
    if len(lines) > _MAX_LINES:
        lines[-1] = ("!", "there is more; `chimera workspace diff --patch` shows all of it")
    return lines


def _facts(review: Review, item: ReviewItem) -> Iterator[tuple[str, str]]:
    if item.obstacle:
        yield "D", f"cannot be applied: {item.obstacle}"
    for change in review.changes(item):
        if change.risk:
            where = f"{change.name}: " if item.is_bundle else ""
            yield "!", f"risky: {where}{change.risk}"
    if item.is_merged:
        yield "M", "the host has edited this too, and the two will be merged"
    if item.stays:
        yield "M", item.stays
    if item.is_committed:
        yield "", "unless this is picked, the commits arrive without it"
    if item.commits:
        for name, reason in item.commits.risks.items():
            yield "!", f"risky: {name}, in a commit: {reason}"
        yield from (("M", line) for line in item.commits.switches)
        yield "title", item.commits.label
        yield from (("", line) for line in item.commits.lines)


def _names(review: Review, item: ReviewItem) -> Iterator[tuple[str, str]]:
    for change in review.changes(item):
        if change.is_file:
            detail = f"  ({change.detail})" if change.detail else ""
            yield change.kind if item.is_bundle else "title", f"{change.kind} {change.name}{detail}"


def _hunks(item: ReviewItem, files: list[FileDiff]) -> Iterator[tuple[str, str]]:
    """Git's headers would fill half of a small screen."""
    for file in files:
        if len(files) > 1 or file.path != item.path:
            yield "title", file.name
        for style, line in pager.styled(file.readable_lines()):
            if style != "title":
                yield style, line
            elif line.startswith("Binary files "):
                yield "", "binary content"
