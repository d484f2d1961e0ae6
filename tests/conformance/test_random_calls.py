"""Random file system calls give the same results and errnos as they do natively."""

import os
import sys
from pathlib import Path

import pytest

from support.scratch import snapshot

PROGRAM = Path(__file__).parent / "programs/random_calls.py"
SEEDS = range(int(os.environ.get("CHIMERA_TEST_SEEDS", "12")))


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.core), *SEEDS[1:]])
def test_random_calls(in_process, seed):
    scratch = in_process
    calls = f"{sys.executable} -S {PROGRAM} {seed}"
    scratch.host(f"mkdir sandboxed; cd sandboxed; {calls} 0; cp -a . ../native")
    before = scratch.snapshot()

    expected = scratch.host(f"cd native; {calls} 400").stdout.splitlines()
    done = scratch.run(f"cd sandboxed; {calls} 400", "--show", PROGRAM)

    for got, wanted in zip(done.stdout.splitlines(), expected, strict=True):
        assert got == wanted
    after = scratch.snapshot()
    assert all(after[path] == facts for path, facts in before.items() if "sandboxed" in path)
    scratch.apply(done.id)
    trees = [snapshot(scratch.project / name, times=False) for name in ("sandboxed", "native")]
    assert trees[0] == trees[1]
