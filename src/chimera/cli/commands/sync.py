"""`chimera workspace sync`."""

from __future__ import annotations

import argparse

from chimera import text
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console
from chimera.errors import ConflictError
from chimera.workspace.store import Store


def sync(parser: Parser) -> Handler:
    parser.workspace()

    def run(given: argparse.Namespace) -> int:
        from chimera.workspace.sync import sequence

        with Store().open(given.id) as stored:
            try:
                merged = sequence.run(stored, console.PROGRESS, console.say)
            except ConflictError as error:
                console.say(str(error))
                return 1
            if merged is None:
                console.say(f"workspace {stored.id} is not pinned, so it follows the host already")
                return 0
            listed = f"; merged {text.some(list(map(text.show, merged)))}" if merged else ""
            console.say(f"workspace {stored.id} has the host's work up to now{listed}")
        return 0

    return run
