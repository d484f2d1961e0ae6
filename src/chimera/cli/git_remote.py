"""`git-remote-chimera`, through which `git fetch chimera::ID` works: see gitremote-helpers(7)."""

import os
import sys

from chimera import text
from chimera.api import Workspaces
from chimera.errors import ChimeraError, UsageError


def main() -> None:
    try:
        sys.exit(_answer_git(sys.argv[1:]))
    except ChimeraError as error:
        text.say(str(error))
        sys.exit(1)
    except (KeyboardInterrupt, BrokenPipeError):
        sys.exit(1)


def _answer_git(arguments: list[str]) -> int:
    if len(arguments) != 2:
        raise UsageError("git runs this program; use `git fetch chimera::ID`")
    # What follows the last command is for upload-pack, so nothing may be read ahead.
    with open(0, "rb", buffering=0, closefd=False) as commands:
        while line := commands.readline().strip():
            if line == b"capabilities":
                os.write(1, b"connect\n\n")
            elif line == b"connect git-upload-pack":
                workspace = Workspaces().find(arguments[1].removeprefix("chimera://"))
                return workspace.upload_pack(lambda: os.write(1, b"\n"))
            else:
                raise UsageError("git can only fetch from a workspace")
    return 0
