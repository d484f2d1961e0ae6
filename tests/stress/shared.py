"""Sizes, and a workspace's whole life. With CHIMERA_TEST_ALL the sizes are the full ones."""

import json
import os

from support.scratch import CHIMERA

IS_FULL_SIZE = bool(os.environ.get("CHIMERA_TEST_ALL"))
PATIENCE = 3000 if IS_FULL_SIZE else 150


def workspace(scratch, *words, **options):
    return scratch.chimera("workspace", *words, timeout=PATIENCE, **options).stdout.strip()


def whole_life(scratch, script, look, inspect=lambda: None):
    """Runs `script`, and takes its changes through every command, under a low `ulimit -n`.

    `look` is a script that describes the project. It must say on the host, after the apply, what it
    said in the guest. `inspect` is called when most copies exist. Returns the lines of the diff.
    """
    scratch.prefix = [*scratch.prefix, "prlimit", "--nofile=256"]

    def on_host():
        return scratch.host(look, timeout=PATIENCE).stdout

    before = on_host()
    made = scratch.run(f"({script})\n{look}", "--name", "first", timeout=PATIENCE).stdout
    assert on_host() == before != made
    changes = workspace(scratch, "diff", "first")

    workspace(scratch, "branch", "first", "--name", "second")
    checkpoint = workspace(scratch, "checkpoint", "second")
    scratch.run("touch later", "-w", "second", timeout=PATIENCE)
    workspace(scratch, "rollback", "second", checkpoint)
    workspace(scratch, "export", "second", scratch.root / "work.tar")
    workspace(scratch, "import", scratch.root / "work.tar", "--name", "third")
    assert workspace(scratch, "diff", "third") == changes
    assert scratch.run(look, "-w", "third", timeout=PATIENCE).stdout == made

    workspace(scratch, "apply", "first", "--yes")
    assert on_host() == made
    inspect()
    workspace(scratch, "undo", "first")
    assert on_host() == before
    listed = json.loads(workspace(scratch, "diff", "first", "--json"))
    assert len(listed) == len(changes.splitlines())
    workspace(scratch, "rm", "first", "second", "third")
    assert scratch.workspaces() == []
    return changes.replace(f"{scratch.project}/", "").splitlines()


def refusal(scratch, line, before=":"):
    """The one line with which this command fails."""
    done = scratch.host(f"{before}; exec {CHIMERA} {line}", status=None)
    assert done.returncode in (1, 2, 125), (line, done)
    (said,) = done.stderr.splitlines()
    return said
