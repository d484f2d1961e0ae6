"""Two machines: each is a world with a state folder and a copy of one project."""

import pytest

from chimera.linux import folders
from support.world import World

pytest.register_assert_rewrite("remote.shared")
from remote.shared import START  # noqa: E402


@pytest.fixture
def here(world):
    world.host(START)
    return world


@pytest.fixture
def there(here):
    """Its files have the same content, and other paths, inodes and times."""
    other = World(here.root.parent / "other")
    other.host(START)
    with other.cleanup:
        yield other
    with folders.Folders(bytes(other.root.parent)) as top:
        folders.remove_tree(*top.locate(b"/other"))


@pytest.fixture
def shelf(here):
    """A folder for file:// URLs."""
    return here.root / "shelf"
