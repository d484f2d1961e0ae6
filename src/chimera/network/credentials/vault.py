"""The credentials for which guests get placeholders: values of --secret, and agents' logins."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from chimera.errors import UsageError
from chimera.linux import host
from chimera.policy.hosts import HostRule, Target
from chimera.policy.options import Policy

if TYPE_CHECKING:
    from chimera.network.credentials.host_login import HostLogin
    from chimera.policy.requests import SecretRule

MIN_SECRET, MAX_SECRET = 4, 8192
_MIN_PLACEHOLDER = 20
_MIN_SUBSTRING = 8
"""A shorter value would be found inside innocent words, so it counts only as a word itself."""


def placeholder(name: str, length: int) -> bytes:
    """The same in every run, since a guest may have written it into its workspace."""
    import hashlib

    written = b"chimera-" + hashlib.shake_128(name.encode()).hexdigest(MAX_SECRET // 2).encode()
    return written[: max(length, _MIN_PLACEHOLDER)]


class Vault:
    """Holds the real secrets, and hides them in what a guest or a log gets."""

    def __init__(self, wanted: tuple[str, ...], environ: Mapping[bytes, bytes]) -> None:
        self.secrets: list[tuple[SecretRule, bytes, bytes]] = []
        """Each rule with its placeholder and its value."""
        self.hosts: list[HostRule] = []
        self.unset: list[str] = []
        """The rules whose variables have no value."""
        self.logins: list[HostLogin] = []
        """Added before a guest starts, once it is known which of them are hidden."""
        self.is_ending = False
        """No renewal may begin, as the process might exit before its answer."""
        self._renewals: set[asyncio.Task[Any]] = set()
        for written in wanted:
            from chimera.policy import requests

            rule = requests.secret_rule(written)
            self.hosts.append(rule.host)
            value = environ.get(rule.name.encode(), b"").strip()
            if not value:
                self.unset.append(written)
            elif MIN_SECRET <= len(value) <= MAX_SECRET and all(32 <= b != 127 for b in value):
                self.secrets.append((rule, placeholder(rule.name, len(value)), value))
            else:
                raise UsageError(
                    f"--secret {rule.name}: a header can carry one line of {MIN_SECRET} to "
                    f"{MAX_SECRET:,} bytes, and this variable holds something else; mend it"
                )
        self.secrets.sort(key=lambda each: -len(each[2]))
        self._variables = {rule.name.encode(): stand_in for rule, stand_in, _ in self.secrets}

    @staticmethod
    def of(policy: Policy, environ: Mapping[bytes, bytes]) -> Vault:
        vault = Vault(policy.secret, environ)
        if policy.agent:
            vault._add_agents_keys(policy, environ)
        return vault

    def _add_agents_keys(self, policy: Policy, environ: Mapping[bytes, bytes]) -> None:
        """Their hosts are not added: the policy has those that are to be open."""
        from chimera.policy import requests
        from chimera.policy.agents import api_keys

        self.secrets = [
            (rule, api_keys.kept_start(rule.name, value) + stand_in, value)
            for rule, stand_in, value in self.secrets
        ]
        self._variables = {rule.name.encode(): stand_in for rule, stand_in, _ in self.secrets}
        keys = api_keys.stored(policy, host.home())
        for key in keys:
            with suppress(UsageError):
                rule = requests.secret_rule(f"{key.name}@{key.host}")
                self.secrets.append((rule, key.placeholder, key.value))
        self.secrets.sort(key=lambda each: -len(each[2]))
        for name in {key.source for key in keys} & environ.keys() - set(policy.env):
            value = api_keys.concealed(environ[name], keys)
            if not api_keys.has_other_secret(name, value):
                self._variables[name] = value

    def has_token_endpoint(self, target: Target) -> bool:
        return any(each.target == target for login in self.logins for each in login.endpoints)

    def track(self, renewal: asyncio.Task[Any]) -> None:
        self._renewals.add(renewal)
        renewal.add_done_callback(self._renewals.discard)

    async def finish_renewals(self) -> None:
        """The vendor may have spent the old token already."""
        self.is_ending = True
        await asyncio.gather(*self._renewals, return_exceptions=True)

    def conceal(self, word: bytes) -> bytes:
        """A shell may have put the value into an argument, or into another variable."""
        for _, stand_in, value in self.secrets:
            if len(value) >= _MIN_SUBSTRING:
                word = word.replace(value, stand_in)
            elif value in word:
                word = re.sub(rb"(?<![^\W_])%s(?![^\W_])" % re.escape(value), stand_in, word)
        return word

    def wipe_command_line(self) -> None:
        """Without a pid namespace, guests can read this process's."""
        start, end = map(int, host.read(b"/proc/self/stat").rpartition(b")")[2].split()[45:47])
        given = host.read(b"/proc/self/cmdline")[: end - start]
        wiped = given
        for _, _, value in self.secrets if self.conceal(given) != given else ():
            wiped = wiped.replace(value, b"*" * len(value))
        if wiped != given:
            import ctypes

            ctypes.memmove(start, wiped, len(wiped))

    def environment(self, variables: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        """A client of a warm sandbox may have a value that the sandbox lacks."""
        unset = {each.partition("@")[0].encode() for each in self.unset}
        kept = {name: self.conceal(value) for name, value in variables.items() if name not in unset}
        return kept | self._variables
