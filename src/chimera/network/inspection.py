"""Which hosts the HTTP layer is for. That layer is loaded only once it is needed."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from typing import TYPE_CHECKING

from chimera.errors import UsageError
from chimera.network.outside import Line, Outside
from chimera.policy.hosts import HostRule, Target
from chimera.policy.model import Policy

if TYPE_CHECKING:
    from chimera.network.http.inspector import Inspector
    from chimera.network.http.judge import JudgeSettings
    from chimera.network.vault import Vault
    from chimera.policy.requests import RequestRule


class Inspection:
    outside: Outside

    def __init__(self, policy: Policy, vault: Vault, environ: Mapping[bytes, bytes]) -> None:
        self._policy, self._vault, self._environ = policy, vault, environ
        self._allow = _parsed("allow_http", policy.allow_http)
        self._deny = _parsed("deny_http", policy.deny_http)
        self.has_judge = policy.judge is not None
        self._inspector: Inspector | None = None
        if policy.record and not (self._allow or self._deny or policy.secret or self.has_judge):
            raise UsageError(
                "--record keeps the requests that are inspected, and none would be; name the "
                "hosts, as in --allow-http '* example.com/*'"
            )

    @property
    def allowed_hosts(self) -> list[HostRule]:
        return [rule.host for rule in self._allow]

    def is_ruled(self, target: Target) -> bool:
        return any(rule.host.covers(target) for rule in (*self._allow, *self._deny))

    def only_denies(self, target: Target) -> bool:
        return not self.has_judge and not any(rule.host.covers(target) for rule in self._allow)

    def decrypts(self, target: Target) -> bool:
        has_secret = any(rule.host.covers(target) for rule, _, _ in self._vault.secrets)
        return has_secret or self.has_judge or self.is_ruled(target)

    def trust(self) -> tuple[dict[bytes, bytes], dict[bytes, bytes]]:
        """See `Inspector.trust`."""
        policy = self._policy
        is_needed = self._allow or self._deny or policy.secret or self.has_judge
        return self._loaded().trust() if is_needed else ({}, {})

    def _loaded(self) -> Inspector:
        if self._inspector is None:
            from chimera.network.http.inspector import Inspector

            self._inspector = Inspector(
                allow=self._allow,
                deny=self._deny,
                secrets=self._vault.secrets,
                judge=self._judge(),
                record=self._policy.record,
                environ=self._environ,
                outside=self.outside,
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

    async def serve(
        self,
        guest: socket.socket,
        target: Target,
        pid: int | None,
        *,
        tls: bool,
        line: Line | None = None,
    ) -> None:
        await self._loaded().serve(guest, target, pid, tls=tls, line=line)

    async def close(self) -> None:
        if self._inspector:
            await self._inspector.close()


def _parsed(option: str, spelled: tuple[str, ...]) -> list[RequestRule]:
    if not spelled:
        return []
    from chimera.policy import requests

    return [requests.request_rule(option, each) for each in spelled]
