"""The environment variables that a sandbox's commands get."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from chimera.control.messages import Message
from chimera.policy import secrets
from chimera.policy.options import Policy
from chimera.supervisor.networking import LazyNetwork


class CommandVariables(NamedTuple):
    """One command's environment."""

    given: dict[bytes, bytes]
    withheld: list[bytes]
    """The names of the caller's variables that look like secrets."""


class GuestEnvironment:
    """Filters callers' variables, and remembers the secrets passed on, to keep them out of logs."""

    def __init__(self, policy: Policy, network: LazyNetwork | None, workspace_id: str) -> None:
        self._options, self._network, self._id = policy.env, network, workspace_id.encode()
        self._secrets: set[bytes] = set()
        self._last: tuple[object, CommandVariables] | None = None

    def conceal(self, words: Sequence[bytes]) -> Sequence[bytes]:
        return secrets.concealed(words, self._secrets)

    def for_caller(
        self,
        callers: Mapping[bytes, bytes],
        exact: Mapping[bytes, bytes] | None,
        passed: Sequence[bytes] = (),
    ) -> CommandVariables:
        """`exact` takes the place of the caller's, and `passed` has more values of --env."""
        options = (*self._options, *passed)
        # What the sandbox was started to pass needs no client to bring it.
        own = {name: os.environb[name] for name in self._options if name in os.environb}
        callers = {**own, **callers} if own else callers
        self._secrets |= secrets.given_secrets(options, callers)
        variables, withheld = secrets.guest_environment(callers, exact, options)
        if self._network:
            before, variables = variables, self._network.environment(variables)
            replaced = {name for name, value in variables.items() if before.get(name) != value}
            withheld = [name for name in withheld if name not in replaced]
        variables[b"CHIMERA_WORKSPACE"] = self._id
        return CommandVariables(variables, withheld)

    def for_request(self, request: Message) -> CommandVariables:
        """One client's commands bring the same variables again and again."""
        fields = [request.get(key, []) for key in (b"env", b"replace", b"only", b"pass")]
        if self._last is None or self._last[0] != fields:
            callers, replaces, only, passed = fields
            exact = _parse(only) if replaces else None
            self._last = (fields, self.for_caller(_parse(callers), exact, passed))
        return self._last[1]


def _parse(entries: list[bytes]) -> dict[bytes, bytes]:
    return {name: value for name, _, value in (entry.partition(b"=") for entry in entries)}
