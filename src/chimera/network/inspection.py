"""Which hosts the HTTP layer is for. That layer is loaded only once it is needed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from chimera.errors import UsageError
from chimera.network.credentials.vault import Vault
from chimera.network.discovery.destinations import Destinations
from chimera.network.enforcer import Enforcer
from chimera.network.http.backend import HttpBackend
from chimera.policy.hosts import HostRule, Target
from chimera.policy.options import Policy

if TYPE_CHECKING:
    from chimera.network.http.inspector import Inspector
    from chimera.network.http.judge import JudgeSettings
    from chimera.policy.requests import RequestRule


class Inspection:
    """Says which hosts are inspected, and loads the HTTP layer for the first of them."""

    def __init__(
        self,
        policy: Policy,
        vault: Vault,
        environ: Mapping[bytes, bytes],
        destinations: Destinations,
        enforcer: Enforcer,
        backend: HttpBackend,
    ) -> None:
        self._destinations, self._enforcer, self._backend = destinations, enforcer, backend
        self._policy, self._vault, self._environ = policy, vault, environ
        self._allow = _parse_rules("allow_http", policy.allow_http)
        self._deny = _parse_rules("deny_http", policy.deny_http)
        self.has_judge = policy.judge is not None
        self._inspector: Inspector | None = None
        self._limits_registries = enforcer.rules.may_download
        self._decrypts_any = bool(
            self._allow or self._deny or policy.secret or self.has_judge or policy.agent
        )
        if policy.record and not self._decrypts_any:
            raise UsageError(
                "--record keeps the requests that are inspected, and none would be; name the "
                "hosts, as in --allow-http '* example.com/*'"
            )

    def is_ruled(self, target: Target) -> bool:
        return self._is_narrowed(target) or any(rule.host.covers(target) for rule in self._deny)

    def only_denies(self, target: Target) -> bool:
        return not self.has_judge and not self._is_narrowed(target)

    def _is_narrowed(self, target: Target) -> bool:
        """Whether only some requests are allowed there."""
        if any(rule.host.covers(target) for rule in self._allow):
            return True
        return self._limits_registries and self._download_queries(target) is not None

    def _download_queries(self, target: Target) -> list[str] | None:
        """By the rules in force at the time of the call."""
        return self._enforcer.rules.download_queries(target)

    def decrypts(self, target: Target) -> bool:
        has_secret = any(rule.host.covers(target) for rule, _, _ in self._vault.secrets)
        has_secret = has_secret or self._vault.has_token_endpoint(target)
        return has_secret or self.has_judge or self.is_ruled(target)

    def trust(self) -> tuple[dict[bytes, bytes], dict[bytes, bytes]]:
        """See `Inspector.trust`."""
        return self.inspector().trust() if self._decrypts_any else ({}, {})

    def inspector(self) -> Inspector:
        if self._inspector is None:
            from chimera.network.http.inspector import Inspector

            environ = self._environ
            if self._decrypts_any:
                environ = {**self._destinations.ca_variables(), **environ}
            self._inspector = Inspector(
                allow=self._allow,
                deny=self._deny,
                secrets=self._vault.secrets,
                judge=self._judge(),
                record=self._policy.record,
                environ=environ,
                backend=self._backend,
                logins=self._vault if self._policy.agent else None,
                download_queries=self._download_queries if self._limits_registries else None,
            )
        return self._inspector

    def _judge(self) -> JudgeSettings | None:
        policy = self._policy
        if policy.judge is None:
            return None
        from chimera.network.http.judge import JudgeSettings
        from chimera.policy import network

        found = []
        for name, example in (("judge_url", "http://localhost:8080/v1"), ("judge_model", "NAME")):
            variable = "CHIMERA_" + name.upper()
            value = getattr(policy, name) or self._environ.get(variable.encode(), b"").decode()
            if not value:
                flag = "--" + name.replace("_", "-")
                raise UsageError(f"--judge needs a model; add {flag} {example}, or set {variable}")
            found.append(network.judging(name, value))
        return JudgeSettings(policy.judge, *found)

    async def close(self) -> None:
        if self._inspector:
            await self._inspector.close()
        self._destinations.close()


def allowed_hosts(policy: Policy) -> list[HostRule]:
    """The hosts that --allow-http names."""
    return [rule.host for rule in _parse_rules("allow_http", policy.allow_http)]


def _parse_rules(option: str, given: tuple[str, ...]) -> list[RequestRule]:
    if not given:
        return []
    from chimera.policy import requests

    return [requests.request_rule(option, each) for each in given]
