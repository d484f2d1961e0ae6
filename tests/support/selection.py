"""Decides which tests a pytest run has, on which engines, and with which short cuts.

The fixtures of `conftest.py` offer a test every engine on every kind of host, and `make test-all`
runs them all. Other runs keep the engines that the test's `engines` mark names, or else those that
`ENGINES_BY_PATH` names. A test that parametrizes its fixture itself keeps all that it lists.
"""

import os
from pathlib import Path

import pytest

from support import isolated
from support.scratch import BARE, ENGINES, NATIVE, RESTRICTED, SERVED

TESTS = Path(__file__).parents[1]

AUTOMATIC = ("kernel", RESTRICTED, BARE)
"""Each engine on the kind of host where Chimera picks it."""
BOTH_OVERLAYS = ("kernel", RESTRICTED)
"""For what depends on the overlay or the supervisor, but not on how system calls are caught."""

# In each table, the longest path that holds a test decides.
ENGINES_BY_PATH = {
    "": AUTOMATIC,
    "conformance/test_renames.py": BOTH_OVERLAYS,
    "security": ENGINES,
    "integration/engines": ENGINES,
    "integration/network/test_default.py": ENGINES,
    "integration/network/test_hosts.py": ENGINES,
    "integration/agents": BOTH_OVERLAYS,
    "integration/api": BOTH_OVERLAYS,
    "integration/remote": BOTH_OVERLAYS,
    "integration/workspace": BOTH_OVERLAYS,
    "stress": BOTH_OVERLAYS,
}
# With CHIMERA_TEST_SAMPLE, the VM runs each `core` test on one engine.
VM_ENGINE_BY_PATH = {
    "": RESTRICTED,
    "conformance/test_everyday.py": "kernel",
    "conformance/test_processes.py": "translate",
    "conformance/test_renames.py": "kernel",
    "integration/cli": "kernel",
    "integration/denials/test_event_log.py": "translate",
    "integration/denials/test_live_policy.py": "kernel",
    "integration/serve": "kernel",
    "integration/visibility": "kernel",
    "security/test_blanked_settings.py": "kernel",
    "security/test_closed_home.py": "kernel",
    "security/test_credentials.py": "translate",
    "security/test_host_layouts.py": "kernel",
}
# The commands that may skip Python's start. Under `make test-all` none does.
FORKED_COMMANDS_BY_PATH = {
    "": ("workspace", "run", "exec"),
    "conformance/test_processes.py": ("workspace",),
    "docs": (),
    "integration/agents/test_real_agents.py": (),
    "integration/cli": (),
    "integration/guard": (),
    "integration/http/test_sandboxed.py": (),
    "integration/limits": ("workspace",),
    "integration/network/test_protocols.py": (),
    "integration/platforms": (),
    "integration/workspace/power_cut.py": (),
    "kernel_assumptions": (),
    "security": ("workspace",),
    "stress": (),
}

_ENGINE_FIXTURES = (
    "each_engine",
    "engine_or_native",
    "run_or_exec",
    "in_process",
    "in_process_or_native",
)
_MARKS_OF_PASSES = ("core", "isolated", "long", "root")


def lacks_the_wanted_marks(config, path):
    """Whether `-m` can match nothing in this file, which then need not be imported."""
    expression = config.option.markexpr
    if " or " in expression or not path.match("test_*.py"):
        return False
    wanted = set(expression.split(" and ")) & set(_MARKS_OF_PASSES)
    return any(f"mark.{name}" not in path.read_text() for name in wanted)


def _check_that_marks_are_spelled_out(items):
    """Otherwise `lacks_the_wanted_marks` would drop the test from its pass without a word."""
    marked = {(item.path, mark.name) for item in items for mark in item.iter_markers()}
    for path, name in marked:
        if name in _MARKS_OF_PASSES and f"mark.{name}" not in path.read_text():
            raise pytest.UsageError(f"{path} must itself say pytest.mark.{name}")


def selected(config, items):
    _check_that_marks_are_spelled_out(items)
    kept = [item for item in items if _can_run(item)]
    if config.option.markexpr == "core":
        share, count = map(int, os.environ.get("CHIMERA_TEST_SHARE", "1/1").split("/"))
        return [item for item in kept if _runs_in_the_vm(item)][share - 1 :: count]
    if os.environ.get("CHIMERA_TEST_ALL"):
        return kept
    return [item for item in kept if _is_on_a_named_engine(item)]


def forked_commands(item):
    return () if os.environ.get("CHIMERA_TEST_ALL") else _look_up(FORKED_COMMANDS_BY_PATH, item)


def _can_run(item):
    """Tests marked `root` run as root alone, and all others as an ordinary user alone."""
    if item.get_closest_marker("isolated") and not isolated.is_inside():
        return False
    return bool(item.get_closest_marker("root")) == (os.geteuid() == 0)


def _is_on_a_named_engine(item):
    mark = item.get_closest_marker("engines")
    named = mark.args if mark else _look_up(ENGINES_BY_PATH, item)
    return all(
        engine == NATIVE or engine.removeprefix("exec-") in named
        for engine in _offered_engines(item).values()
    )


def _runs_in_the_vm(item):
    """The VM is slow. Linux itself needs no checking, and `dispatch` is hardest when restricted."""
    if not item.get_closest_marker("core"):
        return False
    params = _params(item)
    left_out = [NATIVE, "dispatch", *SERVED]
    if "translated" not in params:
        left_out.append(BARE)
    if any(value in left_out for value in params.values()):
        return False
    if not os.environ.get("CHIMERA_TEST_SAMPLE") or RESTRICTED not in ENGINES:
        return True
    named = _look_up(VM_ENGINE_BY_PATH, item)
    if named == "kernel" and any(name.startswith("in_process") for name in params):
        named = RESTRICTED
    return all(engine == named for engine in _offered_engines(item).values())


def _offered_engines(item):
    """By fixture, but for those that the test parametrizes itself."""
    marks = item.iter_markers("parametrize")
    own = {str(mark.args[0]) for mark in marks if "indirect" in mark.kwargs}
    params = _params(item)
    return {name: params[name] for name in _ENGINE_FIXTURES if name in params and name not in own}


def _params(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _look_up(table, item):
    parts = item.path.parts[len(TESTS.parts) :]
    paths = ("/".join(parts[:length]) for length in range(len(parts), -1, -1))
    return next(table[path] for path in paths if path in table)
