import os

import pytest

from chimera.linux import calls
from support.workspaces import LINES


@pytest.fixture
def project(scratch):
    """A scratch host with a few files in its project."""
    scratch.write({"notes": LINES, "a": "a\n", "dir/b": "b\n", "dir/sub/c": "c\n"})
    return scratch


@pytest.fixture
def repository(project):
    project.host("git init -q -b main . && git add -A && git commit -qm first")
    return project


@pytest.fixture
def unsynced(entered, monkeypatch):
    """For tests that apply hundreds of times, and never cut the power."""
    monkeypatch.setattr(calls, "syncfs", lambda fd: None)
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    return entered
