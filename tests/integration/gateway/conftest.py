"""One gateway with no options serves all tests that need no other."""

import shutil

import pytest

from support.gateway import Gateway, shared_host


@pytest.fixture(scope="session")
def _plain(tmp_path_factory):
    with shared_host(tmp_path_factory) as scratch:
        yield Gateway(scratch, env={"SOME_API_KEY": "dummy-key"})


@pytest.fixture
def gateway(_plain):
    """It has no workspace, and its project is empty."""
    yield _plain
    _plain.clear()
    for entry in _plain.scratch.project.iterdir():
        shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
    assert "Traceback" not in _plain.log.read_text()


@pytest.fixture
def box(gateway):
    return gateway.create()
