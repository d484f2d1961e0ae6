"""From the options of a command line or a call, and the profiles that they name, to `Settings`."""

from collections.abc import Mapping
from typing import Any

from chimera.errors import UsageError
from chimera.policy import kinds, layers
from chimera.policy.options import BY_NAME, Settings

_SWITCHES = frozenset(name for name, option in BY_NAME.items() if option.kind is kinds.SWITCH)


def parse(given: Mapping[str, Any], cwd: bytes, home: bytes) -> Settings:
    """Check options that came as flags or as keywords, by option name. They add to profiles."""
    values = {
        name: value
        for name, value in given.items()
        # A keyword that is left at False does not switch off what a profile asks for.
        if name in BY_NAME and value is not None and not (value is False and name in _SWITCHES)
    }
    references = values.pop("profile", None)
    stack = [layers.parse(values, cwd, home)]
    if "hide" in values:
        from chimera.policy import typos

        typos.check_hidden(stack[0].policy)
    if references is not None:
        from chimera.policy import profiles

        stack[:0] = profiles.load(references, cwd, home)
    policy, rest = stack[0]
    for more, others in stack[1:]:
        policy, rest = policy.plus(more), rest | others
    if policy.agent:
        from chimera.policy.agents import api_keys

        every = dict.fromkeys(name for layer in stack for name in layer.policy.agent)
        policy = policy._replace(agent=tuple(every))
        policy = policy.plus(api_keys.needed(policy, home))
    # Nor does a profile's `false` switch off what a resumed workspace has stored.
    unset: dict[str, Any] = {name: None for name, on in policy._asdict().items() if on is False}
    settings = Settings(policy._replace(**unset), **rest)
    if settings.workspace is not None and settings.rm:
        whose = "--rm" if "rm" in values else "the profile's rm"
        raise UsageError(
            f"{whose} would discard the workspace that -w resumes; use --from with --rm"
        )
    if settings.workspace is not None and settings.from_ is not None:
        raise UsageError("-w resumes a workspace and --from copies one; give one of them")
    return settings
