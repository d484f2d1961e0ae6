"""When a package client fails or is missing, the tools that fetch programs print one line."""

import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[1] / "tools"
SEAWEEDFS = "import pathlib, seaweedfs; seaweedfs.install(pathlib.Path('out'))"
FETCHES = {
    "npm": [TOOLS / "agents.py", "out"],
    "micromamba": ["-c", SEAWEEDFS],
    "apt-get": [TOOLS / "vm/kernel.py", "out"],
}


@pytest.mark.parametrize("is_installed", [True, False])
@pytest.mark.parametrize("client", FETCHES)
def test_a_failed_fetch_is_one_line(world, client, is_installed):
    if is_installed:
        world.write(
            {client: "#!/bin/sh\nprintf 'trying\\nerror: no route\\nsee the log\\n' >&2; exit 3"}
        )
        (world.project / client).chmod(0o755)
    env = {"PATH": str(world.project), "PYTHONPATH": str(TOOLS)}
    done = world.call([sys.executable, "-B", *FETCHES[client]], env=env, status=1)
    (line,) = done.stderr.splitlines()
    assert client in line
    assert ("no route" if is_installed else "install it") in line
