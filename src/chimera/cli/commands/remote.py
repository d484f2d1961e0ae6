"""`chimera workspace push`, `pull`, `export` and `import`, and URLs in `list` and `diff`."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from chimera import text
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console
from chimera.cli.terminal.pager import Pager
from chimera.errors import ConflictError, UsageError
from chimera.policy import options
from chimera.workspace.store import Store, WorkspaceDir

if TYPE_CHECKING:
    from chimera.remote.path_map import PathMap
    from chimera.remote.pull import Purpose
    from chimera.remote.revisions import RevisionRow

_URL = "s3://BUCKET/FOLDER/NAME, or the like with gs://, az:// or file://"


def declare_map(parser: Parser) -> None:
    parser.add_argument(
        "--map",
        metavar="OLD=NEW",
        action="append",
        default=[],
        help="put what it has at or below the path OLD at NEW",
    )


def _moves(given: argparse.Namespace) -> PathMap:
    from chimera.remote.path_map import PathMap

    pairs = []
    for word in map(os.fsencode, given.map):
        # Where a path has an = of its own, NEW is absolute.
        old, found, new = word.partition(b"=/" if word.count(b"=") > 1 else b"=")
        if not found:
            raise UsageError(f"--map takes OLD=NEW, not {text.quote(word)}")
        pairs.append((old, found[1:] + new))
    return PathMap(pairs)


def _name(given: argparse.Namespace) -> str | None:
    return None if given.name is None else options.check_name(given.name)


def push(parser: Parser) -> Handler:
    parser.workspace()
    parser.add_argument("url", metavar="URL", help=f"{_URL}; after a last /, its own name or id")
    parser.switch("--force", "go on top of a revision that this workspace does not come from")
    parser.switch("--yes", "send what looks like credentials, without asking")

    def run(given: argparse.Namespace) -> int:
        from chimera.remote import leaks
        from chimera.remote.push import push

        def confirm(found: dict[bytes, str]) -> None:
            for warning in leaks.warnings(found):
                console.say(warning)
            if not (given.yes or _agrees()):
                raise ConflictError(
                    "nothing was pushed, since whoever can read the URL could read those; "
                    "remove them from the workspace, or add --yes"
                )

        with Store().open(given.id) as stored:
            done = push(stored, given.url, console.PROGRESS, force=given.force, confirm=confirm)
        if done.is_new:
            console.say(f"pushed revision {done.address.revision}; sent {text.size(done.sent)}")
        else:
            console.say(f"revision {done.address.revision} is up to date")
        print(done.address._replace(revision=0))
        return 0

    return run


def _agrees() -> bool:
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    import termios

    termios.tcflush(0, termios.TCIFLUSH)  # A guest may have left an answer waiting.
    print("Send them all the same? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")


def pull(parser: Parser) -> Handler:
    parser.add_argument("url", metavar="URL", help=f"{_URL}; URL@2 is its second revision")
    parser.add_argument("--name", help="a name for the new workspace")
    declare_map(parser)

    def run(given: argparse.Namespace) -> int:
        with _pulled(given.url, _name(given), _moves(given)) as new:
            print(new.id)
        return 0

    return run


def _pulled(url: str, name: str | None, moves: PathMap, purpose: Purpose = "keep") -> WorkspaceDir:
    from chimera.remote import sources

    new = sources.fetch(
        Store(), url, console.PROGRESS, console.say, name=name, moves=moves, purpose=purpose
    )
    console.PROGRESS.end()
    return new


@contextmanager
def borrowed(given: argparse.Namespace) -> Iterator[WorkspaceDir]:
    """The workspace at the URL `given.id`, for as long as it is looked at."""
    with _pulled(given.id, None, _moves(given), "read" if given.patch else "list") as stored:
        try:
            yield stored
        finally:
            stored.discard()


def export(parser: Parser) -> Handler:
    parser.workspace()
    parser.add_argument(
        "file", metavar="FILE", help="to be made: FILE.tar[.gz|.bz2|.xz], or FILE.db for AgentFS"
    )

    def run(given: argparse.Namespace) -> int:
        from chimera.remote import sources

        with Store().open(given.id) as stored:
            sources.export_file(stored, os.fsencode(given.file), console.PROGRESS, console.say)
        console.say(f"wrote {text.show(given.file)}")
        return 0

    return run


def import_(parser: Parser) -> Handler:
    parser.add_argument(
        "file", metavar="FILE", help="an archive, which may be compressed, or an AgentFS database"
    )
    parser.add_argument("--name", help="a name for the new workspace")
    declare_map(parser)

    def run(given: argparse.Namespace) -> int:
        from chimera.remote import sources

        file, name, moves = os.fsencode(given.file), _name(given), _moves(given)
        with sources.import_file(
            Store(), file, console.PROGRESS, console.say, name=name, moves=moves
        ) as new:
            console.PROGRESS.end()
            print(new.id)
        return 0

    return run


def listing(url: str, *, as_json: bool) -> int:
    from chimera.remote import revisions

    rows = revisions.rows(url)
    with Pager(paged=False) as screen:
        if as_json:
            screen.json(map(_as_json, rows))
            return 0
        urls = [str(row.address._replace(revision=0)) for row in rows]
        width = max(map(len, ["URL", *urls]))
        screen.line(f"{'URL':{width}}  {'REV':>3}  {'AGE':>4}  {'SIZE':>5}  COMMAND", "title")
        for spelled, (address, pushed, described, _) in zip(urls, rows, strict=True):
            age, size = text.age(time.time() - pushed) if pushed else "", ""
            about = "[cannot be opened; `chimera workspace diff` says why]"
            if described:
                size, about = text.size(described.size), text.command_line(described.command)
                about = about if len(about) <= 100 else about[:97] + "..."
            screen.line(f"{spelled:{width}}  {address.revision:3}  {age:>4}  {size:>5}  {about}")
    return 0


def _as_json(row: RevisionRow) -> dict[str, object]:
    described = row.workspace
    return {
        "url": str(row.address._replace(revision=0)),
        "name": row.address.name,
        "revision": row.address.revision,
        "pushed": row.pushed,
        "size": described and described.size,
        "command": described and list(map(text.decode, described.command)),
        "project": described and text.decode(described.project),
        "problem": row.problem,
    }
