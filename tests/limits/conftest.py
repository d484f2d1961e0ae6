import json
import subprocess
from pathlib import Path

import pytest

from support.world import need


@pytest.fixture(scope="session")
def hog(tmp_path_factory):
    built = tmp_path_factory.mktemp("programs") / "hog"
    source = Path(__file__).with_name("programs") / "hog.c"
    subprocess.run([need("cc"), "-o", built, source], check=True)
    return built


@pytest.fixture
def hits():
    """Gives the `limit` events of a world's one workspace."""

    def read(world):
        (log,) = world.state.glob("workspaces/*/events.jsonl")
        events = map(json.loads, log.read_text().splitlines())
        return [event for event in events if event["kind"] == "limit"]

    return read


@pytest.fixture
def serve():
    """Starts a warm sandbox in a world, and gives a function that runs a script there."""

    def start(world, *flags):
        words = ["serve" if word == "run" else word for word in world.launcher(*flags)]
        server = world.spawn(words)
        name = server.stdout.readline().strip()
        assert name, server.stderr.read()

        def execute(script, **options):
            return world.chimera("exec", name, "sh", "-c", script, **options)

        execute.server, execute.id = server, name
        return execute

    return start
