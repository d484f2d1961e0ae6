import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def installed():
    """The directory with the real agents. CI installs them, so there they must exist."""
    directory = Path(sys.prefix, "agents/bin")
    if not (directory / "codex").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run tools/agents.py first")
    return directory
