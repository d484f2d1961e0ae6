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

from stress import leftovers
from support.scratch import need, program, snapshot

SECONDS = float(os.environ.get("CHIMERA_SOAK_SECONDS", 5))
LANES = 3


def _start_lane(scratch, order):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    argv = [sys.executable, Path(__file__).with_name("soak_worker.py")]
    worker = scratch.spawn(argv, env=env, cwd="/", text=False, stderr=subprocess.STDOUT)
    worker.stdin.write(order)
    worker.stdin.close()
    return worker


@pytest.mark.long
@pytest.mark.timeout(SECONDS + 400)
def test_soak(each_engine, capsys):
    scratch = each_engine
    seed = os.environ.get("CHIMERA_SOAK_SEED") or str(random.randrange(1 << 32))
    print(f"CHIMERA_SOAK_SEED={seed}")
    need("make")
    for name in ("storm", "shuffle"):
        program(scratch, f"stress/programs/{name}.c")
    scratch.host("""
        cd; mkdir -p projects restless/here/inner canary/{kept,doomed,movable}/inner
        for folder in canary/*; do echo $folder | tee $folder/file > $folder/inner/file; done
    """)
    restless = [scratch.home / "restless/here", scratch.home / "restless/there"]
    changing = [scratch.state, scratch.home / "projects", scratch.home / "restless"]
    before = snapshot(scratch.root, skip=changing)

    began = time.monotonic()
    orders = [pickle.dumps((scratch, n, seed, began + SECONDS)) for n in range(LANES)]
    workers = [_start_lane(scratch, order) for order in orders]
    while any(worker.poll() is None for worker in workers):
        restless[0].rename(restless[1])
        restless.reverse()
        time.sleep(0.02)

    counts = collections.Counter()
    said = [worker.stdout.read().decode(errors="replace") for worker in workers]
    assert not any(worker.returncode for worker in workers), "\n".join(said)
    for each in said:
        counts.update(json.loads(each))
    with capsys.disabled():
        told = ", ".join(f"{count} {what}" for what, count in sorted(counts.items()))
        took = time.monotonic() - began
        print(f"\nsoak of {scratch.engine}, seed {seed}, {took:.0f} s: {told}", file=sys.stderr)
    assert snapshot(scratch.root, skip=changing) == before
    assert leftovers.references(scratch.root) == []
    assert json.loads(scratch.chimera("ps", "--json").stdout) == []
    for each in scratch.workspaces():  # `prune` spares one that could still be being made.
        os.utime(scratch.state / "workspaces" / each, (0, 0))
    scratch.chimera("workspace", "prune")
    assert scratch.workspaces() == []
