"""`chimera workspace push`, `pull`, `export` and `import`."""

import argparse

from chimera import text
from chimera.api import Workspaces
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console
from chimera.errors import ConflictError, UsageError

_URL = "s3://BUCKET/DIRECTORY/NAME, or the like with gs://, az:// or file://"


def add_map_option(parser: Parser) -> None:
    about = "put what it has at or below the path OLD at NEW"
    parser.add_argument("--map", metavar="OLD=NEW", action="append", default=[], help=about)


def path_map(args: argparse.Namespace) -> dict[str, str]:
    moves: dict[str, str] = {}
    for word in args.map:
        # Where a path has an = of its own, NEW is absolute.
        old, found, new = word.partition("=/" if word.count("=") > 1 else "=")
        if not found:
            raise UsageError(f"--map takes OLD=NEW, not {text.quote(word)}")
        new = found[1:] + new
        if moves.setdefault(old, new) != new:
            raise UsageError(f"--map gives {text.show(old)} two places; drop one")
    return moves


def declare_push(parser: Parser) -> Handler:
    parser.workspace()
    parser.add_argument("url", metavar="URL", help=f"{_URL}; after a last /, its own name or id")
    parser.switch("--force", "go on top of a revision that this workspace does not come from")
    parser.switch("--yes", "send what looks like credentials, without asking")
    return _push


def _push(args: argparse.Namespace) -> int:
    def confirm() -> None:
        if not (args.yes or (console.can_ask() and console.ask("Send them all the same?"))):
            raise ConflictError(
                "nothing was pushed, since whoever can read the URL could read those; "
                "remove them from the workspace, or add --yes"
            )

    workspace = Workspaces(console.PROGRESS).find(args.id)
    pushed = workspace.push_confirmed(args.url, confirm, force=args.force)
    if pushed.is_new:
        console.say(f"pushed revision {pushed.revision}; sent {text.size(pushed.sent)}")
    else:
        console.say(f"revision {pushed.revision} is up to date")
    print(pushed.url)
    return 0


def declare_pull(parser: Parser) -> Handler:
    parser.add_argument("url", metavar="URL", help=f"{_URL}; URL@2 is its second revision")
    parser.add_argument("--name", help="a name for the new workspace")
    add_map_option(parser)
    return _pull


def _pull(args: argparse.Namespace) -> int:
    print(Workspaces(console.PROGRESS).pull(args.url, name=args.name, map=path_map(args)).id)
    return 0


def declare_export(parser: Parser) -> Handler:
    parser.workspace()
    parser.add_argument(
        "file", metavar="FILE", help="to be made: FILE.tar[.gz|.bz2|.xz], or FILE.db for AgentFS"
    )
    return _export


def _export(args: argparse.Namespace) -> int:
    Workspaces(console.PROGRESS).find(args.id).export(args.file)
    console.say(f"wrote {text.show(args.file)}")
    return 0


def declare_import(parser: Parser) -> Handler:
    parser.add_argument(
        "file", metavar="FILE", help="an archive, which may be compressed, or an AgentFS database"
    )
    parser.add_argument("--name", help="a name for the new workspace")
    add_map_option(parser)
    return _import


def _import(args: argparse.Namespace) -> int:
    print(Workspaces(console.PROGRESS).import_(args.file, name=args.name, map=path_map(args)).id)
    return 0
