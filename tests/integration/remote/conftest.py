"""Two machines: each is a scratch host with a state directory and a copy of one project."""

import pytest

from chimera.linux import dirfd
from support.scratch import ScratchHost

pytest.register_assert_rewrite("integration.remote.shared")
from integration.remote.shared import START  # noqa: E402


@pytest.fixture
def here(scratch):
    scratch.host(START)
    return scratch


@pytest.fixture
def there(here):
    """Its files have the same content, and other paths, inodes and times."""
    other = ScratchHost(here.root.parent / "other")
    other.host(START)
    with other.cleanup:
        yield other
    with dirfd.DirCache(bytes(other.root.parent)) as top:
        dirfd.remove_tree(*top.locate(b"/other"))


@pytest.fixture
def remote_dir(here):
    """A directory for file:// URLs."""
    return here.root / "remote_dir"
