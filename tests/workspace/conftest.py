import os

import pytest

from chimera.linux import calls
from workspace.shared import LINES


@pytest.fixture
def project(world):
    """A world with a few files in its project."""
    world.write({"notes": LINES, "a": "a\n", "dir/b": "b\n", "dir/sub/c": "c\n"})
    return world


@pytest.fixture
def repository(project):
    project.host("git init -q -b main . && git add -A && git commit -qm first")
    return project


@pytest.fixture
def unsynced(inhabited, monkeypatch):
    """For tests that apply hundreds of times, and never cut the power."""
    monkeypatch.setattr(calls, "syncfs", lambda fd: None)
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    return inhabited
