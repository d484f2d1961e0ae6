"""The table of commands, from which dispatch, help, completion and the reference are all made.

The command NAME is the function `declare_NAME(parser)` in its module. That declares the command's
arguments and returns the function that runs it. A module is imported only when it is needed.
"""

import importlib
from collections.abc import Iterator
from typing import NamedTuple

from chimera.cli.parser import Handler, Parser

FAILURE, USAGE, RUN_FAILURE, INTERRUPTED, BROKEN_PIPE = 1, 2, 125, 130, 141


class CommandEntry(NamedTuple):
    """One command."""

    module: str
    summary: str
    examples: str
    failure: int = FAILURE
    """The exit status for Chimera's own errors. It differs where a guest's status is passed on."""


class CommandGroup(NamedTuple):
    """Commands that share their first words."""

    summary: str
    examples: str
    commands: dict[str, "CommandEntry | CommandGroup"]


_WORKSPACE = CommandGroup(
    "Review, apply, copy and remove what runs have written.",
    "chimera workspace list\n"
    "chimera workspace diff 1a2b3c4d --patch\n"
    "chimera workspace apply 1a2b3c4d",
    {
        "list": CommandEntry(
            "workspace",
            "List the kept workspaces.",
            "chimera workspace list\n"
            "chimera workspace list --json\n"
            "chimera workspace list s3://bucket/team",
        ),
        "diff": CommandEntry(
            "diff",
            "Show what a workspace changed.",
            "chimera workspace diff ID --stat\nchimera workspace diff ID --patch src/",
        ),
        "review": CommandEntry(
            "review",
            "Go through the changes, pick, and apply.",
            "chimera workspace review ID\nchimera workspace review ID --web",
        ),
        "apply": CommandEntry(
            "apply",
            "Take the changes in the project to the host.",
            "chimera workspace apply ID --dry-run\nchimera workspace apply ID src/ README.md",
        ),
        "undo": CommandEntry(
            "apply", "Restore what the last apply replaced.", "chimera workspace undo ID"
        ),
        "sync": CommandEntry(
            "workspace",
            "Bring the host's later work into a pinned workspace.",
            "chimera workspace sync ID",
        ),
        "checkpoint": CommandEntry(
            "workspace",
            "Save a workspace as it is, and print the checkpoint.",
            "chimera workspace checkpoint ID\nchimera workspace checkpoint ID --list",
        ),
        "rollback": CommandEntry(
            "workspace",
            "Discard what was written since a checkpoint.",
            "chimera workspace rollback ID 1",
        ),
        "branch": CommandEntry(
            "workspace",
            "Copy a workspace, and print the copy's id.",
            "chimera workspace branch ID --name second-try",
        ),
        "rm": CommandEntry(
            "workspace",
            "Remove workspaces. Unapplied work goes to the trash.",
            "chimera workspace rm ID\nchimera workspace rm ID --now",
        ),
        "restore": CommandEntry(
            "workspace",
            "Bring a workspace back from the trash, or list the trash.",
            "chimera workspace restore\nchimera workspace restore ID",
        ),
        "prune": CommandEntry(
            "workspace",
            "Remove the workspaces that are empty or fully applied.",
            "chimera workspace prune --older-than 30d",
        ),
        "export": CommandEntry(
            "remote",
            "Write a workspace to one file.",
            "chimera workspace export ID work.tar\nchimera workspace export ID agent.db",
        ),
        "import": CommandEntry(
            "remote",
            "Make a workspace from a file, and print its id.",
            "chimera workspace import work.tar\nchimera workspace import agent.db",
        ),
        "push": CommandEntry(
            "remote",
            "Send a workspace to object storage, and print its URL.",
            "chimera workspace push ID s3://bucket/team/fix-login\n"
            "chimera workspace push ID file:///mnt/shared/",
        ),
        "pull": CommandEntry(
            "remote",
            "Make a workspace from a URL, and print its id.",
            "chimera workspace pull s3://bucket/team/fix-login\n"
            "chimera workspace pull s3://bucket/team/fix-login --map /home/ann/app=.",
        ),
    },
)

ROOT = CommandGroup(
    "Run any command on this machine, and keep what it writes in a workspace.",
    "chimera run bash                  a shell in which nothing touches your files\n"
    "chimera workspace diff ID         what it changed\n"
    "chimera workspace apply ID        take those changes to the host",
    {
        "run": CommandEntry(
            "run",
            "Run a command, or your shell, with every write kept in a workspace.",
            "chimera run claude                  an agent, with the profile of that name\n"
            "chimera run npm install             try it, then `chimera workspace diff ID`\n"
            "chimera run --rm --net none make    no network, and nothing kept\n"
            "chimera run -w 1a2b3c4d bash        go on in a workspace",
            RUN_FAILURE,
        ),
        "serve": CommandEntry(
            "serve",
            "Start a sandbox that stays, and print its id when it is ready.",
            'id=$(chimera serve -d --mem 2G)\nchimera exec "$id" make test\nchimera stop "$id"',
            RUN_FAILURE,
        ),
        "exec": CommandEntry(
            "exec",
            "Run a command, or your shell, in a running sandbox.",
            "chimera exec 1a2b3c4d make test\nchimera exec --timeout 60 -C src 1a2b3c4d pytest",
            RUN_FAILURE,
        ),
        "trace": CommandEntry(
            "trace",
            "Run a command as `run` does, and print its system calls.",
            "chimera trace --rm -e %file make         every path that a build uses\n"
            "chimera trace --rm -e '!read,write' ls   all but these two\n"
            "chimera trace -c -o calls.txt npm test   which calls, and how often",
            RUN_FAILURE,
        ),
        "workspace": _WORKSPACE,
        "doctor": CommandEntry(
            "doctor",
            "Say what this host offers and what a run will get.",
            "chimera doctor\nchimera doctor --json",
        ),
        "gateway": CommandEntry(
            "gateway",
            "Serve sandboxes over HTTP, with a page to review them.",
            "chimera gateway --port 8700 --net none --mem 2G\n"
            "chimera gateway --unix ~/gateway.sock --rm --idle 5m\n"
            'api() { curl -sH @- -d "$2" "localhost:8700/api/$1" '
            '<<<"Authorization: Bearer $CHIMERA_TOKEN"; }\n'
            """api sandboxes '{"name": "box"}'; api sandboxes/box/exec '{"command": "ls"}'""",
        ),
        "mcp": CommandEntry(
            "mcp",
            "Serve one sandbox to an MCP client, over stdin and stdout.",
            "claude mcp add sandbox -- chimera mcp --net none    give Claude Code a sandbox\n"
            "chimera mcp --rm --profile cell                     for code that you do not trust\n"
            "chimera mcp -w 1a2b3c4d                             go on in a workspace",
        ),
        "guard": CommandEntry(
            "guard",
            "Run or query the optional eBPF daemon behind `run --guard`.",
            "sudo chimera guard serve\n"
            "chimera guard status --json\n"
            "sudo chimera guard watch /system.slice/cron.service",
        ),
        "completion": CommandEntry(
            "completion",
            "Print a shell's script for completing commands, options and workspaces.",
            'eval "$(chimera completion bash)"    in ~/.bashrc\n'
            'eval "$(chimera completion zsh)"     in ~/.zshrc, after compinit\n'
            "chimera completion fish > ~/.config/fish/completions/chimera.fish",
        ),
        "ps": CommandEntry(
            "ps", "List the sandboxes that are running.", "chimera ps\nchimera ps --json"
        ),
        "stop": CommandEntry(
            "ps",
            "End sandboxes. Each workspace is kept, unless it has --rm.",
            "chimera stop 1a2b3c4d\nchimera stop build tests",
        ),
        "events": CommandEntry(
            "events",
            "Show a workspace's events: commands, denials, and what --audit has logged.",
            "chimera events ID --kind denied\nchimera events ID -f --kind exec,connect --json",
        ),
        "policy": CommandEntry(
            "policy",
            "Show a sandbox's policy, or change it for paths and hosts until it ends.",
            "chimera policy deny ID --path ~/notes\n"
            "chimera policy allow ID --host pypi.org\n"
            "chimera policy show ID --json",
        ),
    },
)

CommandPath = tuple[str, ...]


def find(words: list[str]) -> tuple[CommandPath, CommandEntry | CommandGroup]:
    """The command or group that the first words name, and those words."""
    path: CommandPath = ()
    found: CommandEntry | CommandGroup = ROOT
    for word in words:
        if not isinstance(found, CommandGroup) or word not in found.commands:
            break
        path, found = (*path, word), found.commands[word]
    return path, found


def walk(path: CommandPath = ()) -> Iterator[tuple[CommandPath, CommandEntry | CommandGroup]]:
    """Every group and command, each group before its members."""
    _, found = find(list(path))
    yield path, found
    if isinstance(found, CommandGroup):
        for name in found.commands:
            yield from walk((*path, name))


def load(path: CommandPath, entry: CommandEntry) -> tuple[Parser, Handler]:
    """Import a command and have it declare its arguments."""
    parser = Parser(" ".join(("chimera", *path)), entry.summary, entry.examples)
    module = importlib.import_module(f"{__name__}.{entry.module}")
    handler: Handler = getattr(module, f"declare_{path[-1]}")(parser)
    return parser, handler
