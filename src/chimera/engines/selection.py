"""Picks the engine for a sandbox. Set-up is its own probe: the first one that starts is taken."""

from importlib import import_module
from typing import NamedTuple

from chimera.engines.failures import ASK_DOCTOR, FatalSetupError
from chimera.engines.protocol import Engine, EngineHooks, Instance
from chimera.engines.registry import ENGINES
from chimera.errors import SetupError, UsageError
from chimera.isolation.spec import SandboxSpec
from chimera.linux import abi
from chimera.linux.host import Host
from chimera.linux.loop import Loop
from chimera.policy.options import Policy
from chimera.workspace.store import WorkspaceDir


def candidates(asked: str, *, has_handler: bool) -> list[str]:
    """The engines to try for a value of --engine, best first."""
    here = [name for name in ENGINES if abi.MACHINE == "x86_64" or not ENGINES[name].x86_only]
    able = [name for name in here if ENGINES[name].handlers or not has_handler]
    if not able:
        raise SetupError("handlers and `chimera trace` work on x86-64 alone")
    if asked == "auto":
        tried = [name for name in able if ENGINES[name].auto]
        return [name for name in tried if not (has_handler and ENGINES[name].evadable)]
    if asked not in here:
        raise SetupError(f"the {asked} engine runs on x86-64 alone; use --engine {here[0]}")
    if asked not in able:
        others = ", ".join(sorted(able, key=lambda name: ENGINES[name].evadable))
        raise UsageError(f"the {asked} engine does not catch system calls; use {others} or auto")
    return [asked]


def load(name: str) -> type[Engine]:
    module, _, attribute = ENGINES[name].location.partition(":")
    engine: type[Engine] = getattr(import_module(f"chimera.engines.{module}"), attribute)
    return engine


class Started(NamedTuple):
    """A sandbox that is up, and how its engine came to be chosen."""

    engine: str
    instance: Instance
    passed_over: dict[str, str]
    """The engines that were tried first, each with the reason."""


class EngineSelector:
    """Tries engines in turn. The first begins its work at once, while the spec is being made."""

    def __init__(self, loop: Loop, names: list[str], policy: Policy, host: Host) -> None:
        self._loop, self._names = loop, names
        self._engine = load(names[0])(loop, policy, host, frozenset())
        self.whiteout_format = self._engine.whiteout_format
        """That of the first engine, which is the best guess for a new workspace."""

    def start(self, spec: SandboxSpec, workspace: WorkspaceDir, hooks: EngineHooks) -> Started:
        """An engine that would run but falls short is tried again when all others have failed."""
        passed_over: dict[str, str] = {}
        last_resorts = []
        for index, name in enumerate(self._names):
            if index:
                self._switch_to(name, spec)
            if len(self._names) > 1 and (why := self._engine.shortfall(spec)):
                passed_over[name] = why
                last_resorts.append(name)
                continue
            try:
                return Started(name, self._start(spec, workspace, hooks), passed_over)
            except FatalSetupError:
                raise
            except SetupError as error:
                passed_over[name] = str(error)
        for name in last_resorts:
            self._switch_to(name, spec)
            try:
                return Started(name, self._start(spec, workspace, hooks), passed_over)
            except SetupError as error:
                passed_over[name] = str(error)
        raise _none_can_run(passed_over)

    def _switch_to(self, name: str, spec: SandboxSpec) -> None:
        self._engine.close()
        self._engine = load(name)(self._loop, spec.policy, spec.host, self._engine.lacking)

    def _start(self, spec: SandboxSpec, workspace: WorkspaceDir, hooks: EngineHooks) -> Instance:
        instance = self._engine.start(spec, workspace, hooks)
        if spec.policy.strict and (gaps := instance.enforcement.gaps):
            instance.stop()
            instance.close(tidy=True)
            reasons = dict.fromkeys(gap.reason for gap in gaps)
            raise SetupError(f"--strict refuses, since {'; '.join(reasons)}")
        return instance

    def close(self) -> None:
        """An instance that has been started is not touched."""
        self._engine.close()


def _none_can_run(reasons: dict[str, str]) -> SetupError:
    if len(distinct := set(reasons.values())) == 1:
        return SetupError(distinct.pop())
    each = "; ".join(f"{name}: {why.removesuffix(ASK_DOCTOR)}" for name, why in reasons.items())
    return SetupError(f"no engine can run this ({each}){ASK_DOCTOR}")
