"""The registry, and the order in which engines are tried."""

from types import SimpleNamespace

import pytest

from chimera.engines import selection
from chimera.engines.failures import ASK_DOCTOR, FatalSetupError
from chimera.engines.protocol import Enforcement
from chimera.engines.registry import ENGINES, EngineEntry
from chimera.errors import SetupError, UsageError
from chimera.isolation.spec import Gap
from chimera.linux import abi
from chimera.policy.options import Policy


@pytest.fixture
def select(monkeypatch):
    """Runs a selector over made-up engines, each given by name with what is wrong with it."""
    log = []

    def engine(name, short=None, fails=None, gaps=(), error=SetupError):
        class Engine:
            whiteout_format = name

            def __init__(self, loop, policy, host, lacking):
                self.lacking = lacking
                log.append(f"{name} begins without {sorted(lacking)}")

            def shortfall(self, spec):
                return short

            def start(self, spec, workspace, hooks):
                if fails:
                    self.lacking |= {name}
                    raise error(fails)
                return SimpleNamespace(
                    enforcement=Enforcement(gaps),
                    stop=lambda: log.append(f"{name} stops"),
                    close=lambda tidy: log.append(f"{name} closes, {tidy=}"),
                )

            def close(self):
                pass

        return Engine

    def run(policy=None, **engines):
        monkeypatch.setattr(selection, "load", lambda name: engine(name, **engines[name]))
        spec = SimpleNamespace(policy=policy or Policy(), host=None)
        return selection.EngineSelector(None, list(engines), spec.policy, None).start(spec, 0, 0)

    run.log = log
    return run


def test_the_next_engine_is_told_what_the_host_lacks(select):
    started = select(a={"fails": "no namespaces"}, b={}, c={})
    assert (started.engine, started.passed_over) == ("b", {"a": "no namespaces"})
    assert select.log == ["a begins without []", "b begins without ['a']"]


def test_a_failure_after_the_set_up_does_not_lead_to_a_weaker_engine(select):
    with pytest.raises(SetupError, match=r"^a file was replaced$"):
        select(a={"fails": "a file was replaced", "error": FatalSetupError}, b={})
    assert select.log == ["a begins without []"]


def test_an_engine_that_falls_short_is_the_last_resort(select):
    assert select(a={"short": "unfaithful"}, b={}).engine == "b"
    assert select(a={"short": "unfaithful"}, b={"fails": "no"}).engine == "a"
    assert select(a={"short": "unfaithful"}).passed_over == {}


def test_strict_passes_over_an_engine_that_declares_a_gap(select):
    loose = {"gaps": (Gap("only a watch holds it"),)}
    assert select(a=loose, b={}).engine == "a"
    started = select(Policy(strict=True), a=loose, b={})
    assert started.passed_over == {"a": "--strict refuses, since only a watch holds it"}
    assert select.log[-3:] == ["a stops", "a closes, tidy=True", "b begins without []"]


def test_a_reason_that_all_engines_share_is_given_once(select):
    with pytest.raises(SetupError, match=r"^same$"):
        select(a={"fails": "same"}, b={"fails": "same"})
    with pytest.raises(SetupError) as raised:
        select(a={"fails": "one" + ASK_DOCTOR}, b={"fails": "two"})
    assert str(raised.value) == "no engine can run this (a: one; b: two)" + ASK_DOCTOR


def test_gaps_that_share_a_warning_give_it_once():
    gaps = (Gap("a", "both"), Gap("b", "both"), Gap("silent"))
    assert Enforcement(gaps, ("first",)).warnings == ["first", "both"]


def test_the_candidates_on_x86_64(monkeypatch):
    monkeypatch.setattr(abi, "MACHINE", "x86_64")
    monkeypatch.setitem(ENGINES, "asked for", EngineEntry("", auto=False))
    assert selection.candidates("auto", has_handler=False) == ["kernel", "dispatch", "translate"]
    assert selection.candidates("asked for", has_handler=False) == ["asked for"]
    assert selection.candidates("auto", has_handler=True) == ["translate"]
    assert selection.candidates("dispatch", has_handler=True) == ["dispatch"]
    with pytest.raises(UsageError, match="use translate, dispatch or auto"):
        selection.candidates("kernel", has_handler=True)


def test_the_candidates_elsewhere(monkeypatch):
    monkeypatch.setattr(abi, "MACHINE", "aarch64")
    assert selection.candidates("auto", has_handler=False) == ["kernel"]
    with pytest.raises(SetupError, match="runs on x86-64 alone; use --engine kernel"):
        selection.candidates("dispatch", has_handler=False)
    with pytest.raises(SetupError, match="work on x86-64 alone"):
        selection.candidates("auto", has_handler=True)


@pytest.mark.parametrize("name", ENGINES)
def test_each_registered_engine_loads(name):
    assert selection.load(name).__name__ == f"{name.title()}Engine"
