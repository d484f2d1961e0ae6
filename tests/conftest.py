"""Fixtures. Tests marked `root` run as root alone, and all others as an ordinary user alone."""

import os

import pytest

from chimera.linux import folders
from support.world import ENGINES, World


def pytest_collection_modifyitems(config, items):
    is_root = os.geteuid() == 0
    others = [item for item in items if bool(item.get_closest_marker("root")) != is_root]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


def _world(tmp_path, engine):
    yield World(tmp_path / "world", engine)
    with folders.Folders(os.fsencode(tmp_path)) as top:
        folders.remove_tree(*top.locate(b"/world"))


@pytest.fixture
def world(tmp_path):
    """For what does not depend on the engine."""
    yield from _world(tmp_path, "auto")


@pytest.fixture(params=ENGINES)
def each_engine(request, tmp_path):
    """A world, once for every engine."""
    yield from _world(tmp_path, request.param)


@pytest.fixture
def inhabited(world, monkeypatch):
    """A world that this process lives in, for the Python interface."""
    monkeypatch.chdir(world.project)
    for name in [name for name in os.environ if name not in world.env]:
        if not name.startswith("PYTEST_"):
            monkeypatch.delenv(name)
    for name, value in world.env.items():
        monkeypatch.setenv(name, value)
    return world
