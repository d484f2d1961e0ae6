"""`git-remote-chimera`, through which `git fetch chimera::ID` works: see gitremote-helpers(7)."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack

from chimera import text
from chimera.errors import ChimeraError, UsageError
from chimera.workspace import groups
from chimera.workspace import view as opening
from chimera.workspace.git import serving
from chimera.workspace.store import Store


def main() -> None:
    try:
        sys.exit(_converse(sys.argv[1:]))
    except ChimeraError as error:
        text.say(str(error))
        sys.exit(1)
    except (KeyboardInterrupt, BrokenPipeError):
        sys.exit(1)


def _converse(arguments: list[str]) -> int:
    if len(arguments) != 2:
        raise UsageError("git runs this program; use `git fetch chimera::ID`")
    # What follows the last command is for upload-pack, so nothing may be read ahead.
    with open(0, "rb", buffering=0, closefd=False) as commands:
        while line := commands.readline().strip():
            if line == b"capabilities":
                os.write(1, b"connect\n\n")
            elif line == b"connect git-upload-pack":
                return _serve(arguments[1].removeprefix("chimera://"))
            else:
                raise UsageError("git can only fetch from a workspace")
    return 0


def _serve(reference: str) -> int:
    with ExitStack() as stack:
        with Store().open(reference) as stored, opening.reading(stored) as opened:
            git = stack.enter_context(serving.served(opened, groups.places_for(stored.manifest)))
        os.write(1, b"\n")
        with git.start("upload-pack", ".", stdin=0, stdout=1, stderr=2) as process:
            return process.wait()
