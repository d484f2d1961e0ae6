import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def installed():
    """The folder with the real agents. CI installs them, so there they must exist."""
    folder = Path(sys.prefix, "agents/bin")
    if not (folder / "codex").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run tools/agents.py first")
    return folder
