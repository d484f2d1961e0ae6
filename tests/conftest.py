"""Fixtures. Tests marked `root` run as root alone, and all others as an ordinary user alone."""

import contextlib
import os
import signal
import zlib

import pytest

from chimera.linux import dirfd
from support import isolated
from support.scratch import (
    BARE,
    ENGINES,
    IN_PROCESS,
    NATIVE,
    RESTRICTED,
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


def pytest_collection_modifyitems(config, items):
    is_root = os.geteuid() == 0
    others = {item for item in items if bool(item.get_closest_marker("root")) != is_root}
    if not isolated.is_inside():
        others |= {item for item in items if item.get_closest_marker("isolated")}
    if config.option.markexpr == "core":
        others |= set(filter(_is_spared_the_vm, items))
        core = [item for item in items if item.get_closest_marker("core") and item not in others]
        share, count = map(int, os.environ.get("CHIMERA_TEST_SHARE", "1/1").split("/"))
        others |= set(core) - set(core[share - 1 :: count])
    elif not os.environ.get("CHIMERA_TEST_ALL"):
        others |= set(filter(_is_left_to_its_twin, items))
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]


def _is_spared_the_vm(item):
    """The VM is slow. Linux itself needs no checking, and `dispatch` is hardest when restricted.

    With CHIMERA_TEST_SAMPLE, a test of every engine runs on one, which its name picks.
    """
    params = item.callspec.params if hasattr(item, "callspec") else {}
    spared = [NATIVE, "dispatch", *SERVED, *([] if "translated" in params else [BARE])]
    if os.environ.get("CHIMERA_TEST_SAMPLE") and IN_PROCESS and _on_every_engine(item):
        engines = ["kernel", RESTRICTED, "kernel", RESTRICTED, "translate"]
        engines = [each for each in engines if each != "kernel" or "in_process" not in params]
        spared += set(engines) - {engines[_lot(item) % len(engines)]}
    return any(value in spared for value in params.values())


def _on_every_engine(item):
    """The test's engines, unless it has picked them itself."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    marks = item.iter_markers("parametrize")
    picked = {str(mark.args[0]) for mark in marks if "indirect" in mark.kwargs}
    fixtures = {"each_engine", "engine_or_native", "run_or_exec", "in_process"} - picked
    return [params[name] for name in fixtures if name in params]


def _lot(item):
    return zlib.crc32(item.originalname.encode())


def _is_left_to_its_twin(item):
    """Each in-process engine has two kinds of host. A test runs on one of each, picked by its name.

    The promises run on all, as does a test that picks its own, and all do under `make test-all`.
    """
    if item.path.parent.name == "security" or item.path.name == "test_hosts.py":
        return False
    spared = ("dispatch", BARE) if _lot(item) % 2 else (RESTRICTED, "translate")
    return any(engine in spared for engine in _on_every_engine(item))


def _scratch_host(tmp_path_factory, engine, kind=ScratchHost):
    if engine not in (NATIVE, "auto", *ENGINES):
        pytest.skip("this engine needs x86-64")
    directory = tmp_path_factory.mktemp("w")  # short, since a socket's path has only 107 bytes
    made = kind(directory / "fs", engine)
    with made.cleanup:
        yield made
    with dirfd.DirCache(os.fsencode(directory)) as top:
        dirfd.remove_tree(*top.locate(b"/fs"))
    with contextlib.suppress(OSError):  # Beside a mount, each directory costs an overlay.
        directory.rmdir()


@pytest.fixture
def scratch(tmp_path_factory):
    """For what does not depend on the engine."""
    yield from _scratch_host(tmp_path_factory, "auto")


@pytest.fixture(params=ENGINES)
def each_engine(request, tmp_path_factory):
    """A scratch host, once for every engine."""
    yield from _scratch_host(tmp_path_factory, request.param)


@pytest.fixture(params=[NATIVE, *ENGINES])
def engine_or_native(request, tmp_path_factory):
    """Once with no sandbox, which shows that the test is right, and once for every engine."""
    yield from _scratch_host(tmp_path_factory, request.param)


SERVED = [f"exec-{engine}" for engine in ENGINES if engine in ("kernel", RESTRICTED)]


@pytest.fixture(params=[NATIVE, *ENGINES, *SERVED])
def run_or_exec(request, tmp_path_factory):
    """As `engine_or_native`, and also through `chimera exec`, with and without namespaces."""
    kind = ServedHost if request.param in SERVED else ScratchHost
    yield from _scratch_host(tmp_path_factory, request.param.removeprefix("exec-"), kind)


@pytest.fixture(params=IN_PROCESS)
def in_process(request, tmp_path_factory):
    """For what only the engines with a runtime do."""
    yield from _scratch_host(tmp_path_factory, request.param)


@pytest.fixture(params=TRANSLATING)
def translated(request, tmp_path_factory):
    """For what only the translate engine does: behind every wall, and behind none."""
    yield from _scratch_host(tmp_path_factory, request.param)


@pytest.fixture
def kernel(tmp_path_factory):
    """For what only the kernel engine does."""
    yield from _scratch_host(tmp_path_factory, "kernel")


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


@pytest.fixture
def world(scratch):
    """A former name, which tests/docs still uses."""
    return scratch
