"""Short ways to look at a sandbox from Python."""

import os
from subprocess import PIPE


def said(box, script, **options):
    return box.run(script, shell=True, check=True, stdout=PIPE, text=True, **options).stdout


def changes(workspace):
    return [f"{change.kind} {os.path.relpath(change.path)}" for change in workspace.diff()]
