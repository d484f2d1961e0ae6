"""Sizes, and a workspace's whole life. With CHIMERA_TEST_ALL the sizes are the full ones."""

import json
import os

from support.world import CHIMERA

IS_FULL_SIZE = bool(os.environ.get("CHIMERA_TEST_ALL"))
PATIENCE = 3000 if IS_FULL_SIZE else 150


def workspace(world, *words, **options):
    return world.chimera("workspace", *words, timeout=PATIENCE, **options).stdout.strip()


def whole_life(world, script, look, inspect=lambda: None):
    """Runs `script`, and takes its changes through every command, under a low `ulimit -n`.

    `look` is a script that describes the project. It must say on the host, after the apply, what it
    said in the guest. `inspect` is called when most copies exist. Returns the lines of the diff.
    """
    world.prefix = [*world.prefix, "prlimit", "--nofile=256"]

    def on_host():
        return world.host(look, timeout=PATIENCE).stdout

    before = on_host()
    made = world.run(f"({script})\n{look}", "--name", "first", timeout=PATIENCE).stdout
    assert on_host() == before != made
    changes = workspace(world, "diff", "first")

    workspace(world, "branch", "first", "--name", "second")
    checkpoint = workspace(world, "checkpoint", "second")
    world.run("touch later", "-w", "second", timeout=PATIENCE)
    workspace(world, "rollback", "second", checkpoint)
    workspace(world, "export", "second", world.root / "work.tar")
    workspace(world, "import", world.root / "work.tar", "--name", "third")
    assert workspace(world, "diff", "third") == changes
    assert world.run(look, "-w", "third", timeout=PATIENCE).stdout == made

    workspace(world, "apply", "first", "--yes")
    assert on_host() == made
    inspect()
    workspace(world, "undo", "first")
    assert on_host() == before
    listed = json.loads(workspace(world, "diff", "first", "--json"))
    assert len(listed) == len(changes.splitlines())
    workspace(world, "rm", "first", "second", "third")
    assert world.workspaces() == []
    return changes.replace(f"{world.project}/", "").splitlines()


def refusal(world, line, before=":"):
    """The one line with which this command fails."""
    done = world.host(f"{before}; exec {CHIMERA} {line}", status=None)
    assert done.returncode in (1, 2, 125), (line, done)
    (said,) = done.stderr.splitlines()
    return said
