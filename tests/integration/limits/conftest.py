import json
import subprocess
from pathlib import Path

import pytest

from support.scratch import need


@pytest.fixture(scope="session")
def hog(tmp_path_factory):
    built = tmp_path_factory.mktemp("programs") / "hog"
    source = Path(__file__).with_name("programs") / "hog.c"
    subprocess.run([need("cc"), "-o", built, source], check=True)
    return built


@pytest.fixture
def hits():
    """Gives the `limit` events of a scratch host's one workspace."""

    def read(scratch):
        (log,) = scratch.state.glob("workspaces/*/events.jsonl")
        events = map(json.loads, log.read_text().splitlines())
        return [event for event in events if event["kind"] == "limit"]

    return read


@pytest.fixture
def serve():
    """Starts a warm sandbox in a scratch host, and gives a function that runs a script there."""

    def start(scratch, *flags):
        words = ["serve" if word == "run" else word for word in scratch.launcher(*flags)]
        server = scratch.spawn(words)
        name = server.stdout.readline().strip()
        assert name, server.stderr.read()

        def execute(script, **options):
            return scratch.chimera("exec", name, "sh", "-c", script, **options)

        execute.server, execute.id = server, name
        return execute

    return start
