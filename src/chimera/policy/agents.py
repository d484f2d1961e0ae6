"""What Chimera knows of each agent beyond the options in its profile."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

from chimera import text
from chimera.errors import UsageError
from chimera.policy import agentfiles, agentfolders, loginfiles
from chimera.policy.loginfiles import LoginFile
from chimera.policy.model import Policy


@dataclass(frozen=True, slots=True)
class Api:
    keys: tuple[str, ...]
    """The variables that hold a key for it."""
    host: str | None
    moved_by: tuple[str, ...] = ()
    """The variables and settings that give it another URL. The first that is set counts."""


@dataclass(frozen=True, slots=True)
class Agent:
    apis: tuple[Api, ...]
    unsandboxed: tuple[bytes, ...] = ()
    """The arguments that switch off its own sandbox, which needs namespaces."""
    arguments: tuple[bytes, ...] = ()
    """Others that it is always given."""
    callback: int | None = None
    """The port on localhost that a browser is sent back to, after signing in."""


def _by_litellm(name: str, host: str | None = None) -> Api:
    return Api((f"{name}_API_KEY",), host, (f"{name}_API_BASE",))


KNOWN = {
    "claude": Agent(
        (
            Api(
                ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
                "api.anthropic.com",
                ("ANTHROPIC_BASE_URL",),
            ),
        ),
        unsandboxed=(b"--settings", b'{"sandbox":{"enabled":false}}'),
    ),
    "codex": Agent(
        (
            Api(("CODEX_API_KEY",), "api.openai.com", ("openai_base_url",)),
            Api(("OPENAI_API_KEY",), "api.openai.com", ("openai_base_url", "OPENAI_BASE_URL")),
        ),
        unsandboxed=(b"--sandbox", b"danger-full-access"),
        # The daemon would end with the sandbox, and leave a copy of Codex in each workspace.
        arguments=(b"-c", b"features.daemon_auto_start=false"),
        callback=1455,
    ),
    "gemini": Agent(
        (
            Api(
                ("GEMINI_API_KEY",),
                "generativelanguage.googleapis.com",
                ("GOOGLE_GEMINI_BASE_URL",),
            ),
            Api(("GOOGLE_API_KEY",), "aiplatform.googleapis.com", ("GOOGLE_VERTEX_BASE_URL",)),
        )
    ),
    "aider": Agent(
        (
            Api(
                ("ANTHROPIC_API_KEY", "AIDER_ANTHROPIC_API_KEY"),
                "api.anthropic.com",
                ("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"),
            ),
            Api(
                ("OPENAI_API_KEY", "AIDER_OPENAI_API_KEY"),
                "api.openai.com",
                ("AIDER_OPENAI_API_BASE", "OPENAI_BASE_URL", "OPENAI_API_BASE"),
            ),
            _by_litellm("DEEPSEEK", "api.deepseek.com"),
            Api((), None, ("GEMINI_API_BASE",)),  # Its key goes in the URL, where no secret can.
            _by_litellm("GROQ", "api.groq.com"),
            _by_litellm("OPENROUTER", "openrouter.ai"),
            _by_litellm("XAI", "api.x.ai"),
            *map(_by_litellm, ("AZURE", "LM_STUDIO", "OLLAMA")),
        ),
        callback=8484,
    ),
}

STEERING = frozenset(
    [variable for variable, _ in agentfolders.MOVED_BY.values()]
    + [b"ANTHROPIC_CONFIG_DIR"]
    + [name.encode() for agent in KNOWN.values() for api in agent.apis for name in api.moved_by]
)
"""The variables that say where a login is saved or a key is sent, so that setting one is a grant.

Chimera itself acts on no other that a policy sets. Those are for the guest alone.
"""

_GEMINI_SANDBOXED = (b"-s", b"--sandbox", b"--sandbox=true")
_CODEX_UNSANDBOXED = (b"--dangerously-bypass-approvals-and-sandbox", b"--yolo")
_CODEX_SANDBOXED = (b"--full-auto", b"--approve-for-me")


def variables(policy: Policy) -> dict[bytes, bytes]:
    """The host's, with those in STEERING that the policy sets."""
    found = dict(os.environb)
    for name, is_set, value in (entry.partition(b"=") for entry in policy.env):
        if name in STEERING and (is_set or name in os.environb):
            found[name] = value if is_set else os.environb[name]
    return found


def folder(name: str, environ: Mapping[bytes, bytes], home: bytes) -> bytes:
    """Where the agent keeps its login and its settings."""
    return agentfolders.folders(name, environ, [home])[0]


def login_files(policy: Policy, home: bytes) -> list[LoginFile]:
    environ = variables(policy)
    return [file for name in policy.agent for file in loginfiles.of(name, environ, home)]


def masks_logins(policy: Policy) -> bool:
    """On the host's network Chimera sees no request, so the agent has to renew by itself."""
    return policy.has_own_network


def shown_paths(policy: Policy, home: bytes, project: bytes, cwd: bytes) -> list[bytes]:
    """What the policy's agents see of a closed home folder. The paths need not exist."""
    environ = variables(policy)
    each = (agentfiles.shown(name, environ, home, project, cwd) for name in policy.agent)
    return list(dict.fromkeys(path for found in each for path in found))


def command(policy: Policy, argv: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """With the agent's own sandbox switched off, if `argv` starts one of the policy's agents."""
    name = text.decode(os.path.basename(argv[0]))
    if name not in policy.agent:
        return argv
    words = argv[1 : argv.index(b"--") if b"--" in argv else None]
    for word in words if name == "gemini" else ():
        if word in _GEMINI_SANDBOXED:
            raise _no_inner_sandbox(name, word)
    agent, is_off = KNOWN[name], name == "codex" and _is_unsandboxed(words)
    return (argv[0], *agent.arguments, *(() if is_off else agent.unsandboxed), *argv[1:])


def _is_unsandboxed(words: tuple[bytes, ...]) -> bool:
    """Codex refuses a second --sandbox. Raises if one is asked for, which must not be ignored."""
    found = False
    for word, after in zip(words, (*words[1:], b""), strict=False):
        flag, _, attached = word.partition(b"=")
        is_mode = flag in (b"-s", b"--sandbox")
        if word in _CODEX_UNSANDBOXED or (is_mode and (attached or after) == b"danger-full-access"):
            found = True
        elif is_mode or word in _CODEX_SANDBOXED:
            raise _no_inner_sandbox("codex", flag)
    return found


def _no_inner_sandbox(name: str, flag: bytes) -> UsageError:
    return UsageError(
        f"{text.quote(flag)} asks for {name}'s own sandbox, which cannot start inside this one; "
        "leave that out, and give Chimera `--ro .` if nothing is to be written"
    )
