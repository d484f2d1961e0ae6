"""The handlers in examples/."""

import sys
from pathlib import Path

import pytest

from support import filters
from support.scratch import NO_WALLS, TRANSLATING

pytestmark = pytest.mark.skipif(not TRANSLATING, reason="handlers need x86-64")
EXAMPLES = Path(__file__).parents[4] / "examples"


@pytest.fixture(params=["walled", "bare"])
def example(request, scratch):
    """Runs an example on this host, and on one with no kernel features."""

    def example(name, *argv, **options):
        prefix = filters.no_features() if request.param == "bare" else []
        done = scratch.call([*prefix, sys.executable, EXAMPLES / name, *argv], **options)
        assert (NO_WALLS in done.stderr) == bool(prefix)
        return done

    return example


def test_the_tracer_example(example, scratch):
    scratch.write({"here": "text"})
    done = example("tracer.py", "sh", "-c", "cat here absent", status=1)
    assert done.stdout == "text"
    assert " opens 'here': descriptor 3\n" in done.stderr
    assert " opens 'absent': No such file or directory\n" in done.stderr


def test_the_allowlist_example(example, scratch):
    scratch.write({"private": "text"})
    assert example("allowlist.py", "tr", "a-z", "A-Z", input="hello").stdout == "HELLO"
    for argv, status in [
        (["cat", "private", f"/usr/..{scratch.project}/private"], 1),
        (["bash", "-c", "echo >/usr/new"], 1),
        (["env", "true"], 126),
    ]:
        done = example("allowlist.py", *argv, status=status)
        assert (done.stdout, "Operation not permitted" in done.stderr) == ("", True)


def test_the_virtual_file_example(example):
    done = example("virtual_file.py", "sh", "-c", "cat /greeting; cat </greeting")
    assert done.stdout == "Hello from Python, visitor 1\nHello from Python, visitor 2\n"
