"""Builds, signal storms and racing renames in several sandboxes, whose supervisors get killed.

CHIMERA_SOAK_SECONDS is how long it lasts for each engine. CHIMERA_SOAK_SEED repeats the choices
of an earlier soak, though not its timing.
"""

import collections
import json
import os
import pickle
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

from soak import leavings
from support.world import need, program, snapshot

SECONDS = float(os.environ.get("CHIMERA_SOAK_SECONDS", 5))
LANES = 3


def _start_lane(world, order):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    argv = [sys.executable, Path(__file__).with_name("lane.py")]
    lane = world.spawn(argv, env=env, cwd="/", text=False, stderr=subprocess.STDOUT)
    lane.stdin.write(order)
    lane.stdin.close()
    return lane


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 400)
def test_soak(each_engine, capsys):
    world = each_engine
    seed = os.environ.get("CHIMERA_SOAK_SEED") or str(random.randrange(1 << 32))
    print(f"CHIMERA_SOAK_SEED={seed}")
    need("make")
    for name in ("storm", "shuffle"):
        program(world, f"soak/programs/{name}.c")
    world.host("""
        cd; mkdir -p projects restless/here/inner canary/{kept,doomed,movable}/inner
        for folder in canary/*; do echo $folder | tee $folder/file > $folder/inner/file; done
    """)
    restless = [world.home / "restless/here", world.home / "restless/there"]
    changing = [world.state, world.home / "projects", world.home / "restless"]
    before = snapshot(world.root, skip=changing)

    began = time.monotonic()
    orders = [pickle.dumps((world, n, seed, began + SECONDS)) for n in range(LANES)]
    lanes = [_start_lane(world, order) for order in orders]
    while any(lane.poll() is None for lane in lanes):
        restless[0].rename(restless[1])
        restless.reverse()
        time.sleep(0.02)

    counts = collections.Counter()
    said = [lane.stdout.read().decode(errors="replace") for lane in lanes]
    assert not any(lane.returncode for lane in lanes), "\n".join(said)
    for each in said:
        counts.update(json.loads(each))
    with capsys.disabled():
        told = ", ".join(f"{count} {what}" for what, count in sorted(counts.items()))
        took = time.monotonic() - began
        print(f"\nsoak of {world.engine}, seed {seed}, {took:.0f} s: {told}", file=sys.stderr)
    assert snapshot(world.root, skip=changing) == before
    assert leavings.references(world.root) == []
    assert json.loads(world.chimera("ps", "--json").stdout) == []
    for each in world.workspaces():  # `prune` spares one that could still be being made.
        os.utime(world.state / "workspaces" / each, (0, 0))
    world.chimera("workspace", "prune")
    assert world.workspaces() == []
