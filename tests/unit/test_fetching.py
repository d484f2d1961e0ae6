"""When a package client fails or is missing, the tools that fetch programs print one line."""

import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"
SEAWEEDFS = "import pathlib, seaweedfs; seaweedfs.install(pathlib.Path('out'))"
FETCHES = {
    "npm": [TOOLS / "agents.py", "out"],
    "micromamba": ["-c", SEAWEEDFS],
    "apt-get": [TOOLS / "vm/kernel.py", "out"],
}


@pytest.mark.parametrize("is_installed", [True, False])
@pytest.mark.parametrize("client", FETCHES)
def test_a_failed_fetch_is_one_line(scratch, client, is_installed):
    if is_installed:
        scratch.write(
            {client: "#!/bin/sh\nprintf 'trying\\nerror: no route\\nsee the log\\n' >&2; exit 3"}
        )
        (scratch.project / client).chmod(0o755)
    env = {"PATH": str(scratch.project), "PYTHONPATH": str(TOOLS)}
    done = scratch.call([sys.executable, "-B", *FETCHES[client]], env=env, status=1)
    (line,) = done.stderr.splitlines()
    assert client in line
    assert ("no route" if is_installed else "install it") in line
