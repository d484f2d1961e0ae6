"""The fixtures that give a test its scratch host. `support.selection` says which engines run."""

import contextlib
import gc
import os
import signal

import pytest

from chimera.linux import dirfd
from support import isolated, selection
from support.scratch import (
    ENGINES,
    IN_PROCESS,
    NATIVE,
    SERVED,
    TRANSLATING,
    ScratchHost,
    ServedHost,
)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """`nohup`, `&` and CI runners ignore some signals, and every program would inherit that."""
    names = ("HUP", "INT", "QUIT", "TERM", "TSTP", "TTIN", "TTOU")
    for number in (signal.Signals[f"SIG{name}"] for name in names):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # A handler becomes the default at exec.
    os.umask(0o022)
    if os.geteuid() and (isolated.is_inside() or isolated.is_wanted(config)):
        isolated.enter(config)


def pytest_ignore_collect(collection_path, config):
    return selection.lacks_the_wanted_marks(config, collection_path) or None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collection makes lives to the end, so looking for garbage in it only costs time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    kept = selection.selected(config, items)
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def _scratch_host(request, engine, kind=ScratchHost):
    if engine not in (NATIVE, "auto", *ENGINES):
        pytest.skip("this engine needs x86-64")
    # The name is short, since a socket's path has only 107 bytes.
    directory = request.getfixturevalue("tmp_path_factory").mktemp("w")
    made = kind(directory / "fs", engine, selection.forked_commands(request.node))
    with made.cleanup:
        yield made
    with dirfd.DirCache(os.fsencode(directory)) as top:
        dirfd.remove_tree(*top.locate(b"/fs"))
    with contextlib.suppress(OSError):  # Beside a mount, each directory costs an overlay.
        directory.rmdir()


@pytest.fixture
def scratch(request):
    """For what does not depend on the engine."""
    yield from _scratch_host(request, "auto")


@pytest.fixture(params=ENGINES)
def each_engine(request):
    """A scratch host, once for every engine."""
    yield from _scratch_host(request, request.param)


@pytest.fixture(params=[NATIVE, *ENGINES])
def engine_or_native(request):
    """Once with no sandbox, which shows that the test is right, and once for every engine."""
    yield from _scratch_host(request, request.param)


@pytest.fixture(params=[NATIVE, *ENGINES, *SERVED])
def run_or_exec(request):
    """As `engine_or_native`, and also through `chimera exec`, with and without namespaces."""
    kind = ServedHost if request.param in SERVED else ScratchHost
    yield from _scratch_host(request, request.param.removeprefix("exec-"), kind)


@pytest.fixture(params=IN_PROCESS)
def in_process(request):
    """For what only the engines with a runtime do."""
    yield from _scratch_host(request, request.param)


@pytest.fixture(params=[NATIVE, *IN_PROCESS])
def in_process_or_native(request):
    """For what is hard only for the engines with a runtime."""
    yield from _scratch_host(request, request.param)


@pytest.fixture(params=TRANSLATING)
def translated(request):
    """For what only the translate engine does: with all isolation, and with none."""
    yield from _scratch_host(request, request.param)


@pytest.fixture
def kernel(request):
    """For what only the kernel engine does."""
    yield from _scratch_host(request, "kernel")


@pytest.fixture
def entered(scratch, monkeypatch):
    """A scratch host that this process lives in, for the Python interface."""
    monkeypatch.chdir(scratch.project)
    for name in [name for name in os.environ if name not in scratch.env]:
        if not name.startswith("PYTEST_"):
            monkeypatch.delenv(name)
    for name, value in scratch.env.items():
        monkeypatch.setenv(name, value)
    return scratch
