"""What Chimera knows of each agent beyond the options in its profile."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from chimera import text
from chimera.linux import host
from chimera.policy.agents import directories, inner_sandbox, logins, own_files
from chimera.policy.agents.logins import LoginFile
from chimera.policy.options import Policy


@dataclass(frozen=True, slots=True)
class Api:
    """A service that an agent calls."""

    keys: tuple[str, ...]
    """The variables that hold a key for it."""
    host: str | None
    moved_by: tuple[str, ...] = ()
    """The variables and settings that give it another URL. The first that is set counts."""
    is_needed: bool = False
    """Its host is opened even if there is no key."""
    is_in_use: bool = True
    """Otherwise its host is not opened, though it gets its key if the user opens it."""


@dataclass(frozen=True, slots=True)
class Agent:
    """What a coding agent needs to work."""

    apis: tuple[Api, ...]
    arguments: tuple[bytes, ...] = ()
    """Those that it is always given."""
    downloads: tuple[str, ...] = ()
    """Rules for what it fetches from a host that is not opened as a whole."""
    callback: int | None = None
    """The port on localhost that a browser is sent back to, after signing in."""


def _by_litellm(name: str, where: str | None = None) -> Api:
    return Api((f"{name}_API_KEY",), where, (f"{name}_API_BASE",))


KNOWN = {
    "claude": Agent(
        (
            Api(
                ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
                "api.anthropic.com",
                ("ANTHROPIC_BASE_URL",),
            ),
        ),
    ),
    "codex": Agent(
        (
            Api(("CODEX_API_KEY",), "api.openai.com", ("openai_base_url",)),
            Api(("OPENAI_API_KEY",), "api.openai.com", ("openai_base_url", "OPENAI_BASE_URL")),
            Api(("CODEX_ACCESS_TOKEN",), "chatgpt.com", ("chatgpt_base_url",)),
            Api(("CODEX_ACCESS_TOKEN",), "auth.openai.com"),
        ),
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
            _by_litellm("GEMINI", "generativelanguage.googleapis.com"),
            _by_litellm("GROQ", "api.groq.com"),
            _by_litellm("OPENROUTER", "openrouter.ai"),
            _by_litellm("XAI", "api.x.ai"),
            *map(_by_litellm, ("AZURE", "LM_STUDIO", "OLLAMA")),
        ),
        downloads=(
            "GET raw.githubusercontent.com/BerriAI/litellm/main/"
            "model_prices_and_context_window.json",
        ),
        callback=8484,
    ),
}

STEERING = frozenset(
    [variable for variable, _ in directories.MOVED_BY.values()]
    + [b"ANTHROPIC_CONFIG_DIR", b"GOOGLE_CLOUD_LOCATION"]
    + [name.encode() for agent in KNOWN.values() for api in agent.apis for name in api.moved_by]
)
"""The variables that say where a login is saved or a key is sent, so that setting one is a grant.

Chimera itself acts on no other that a policy sets. Those are for the guest alone.
"""


def variables(policy: Policy) -> dict[bytes, bytes]:
    """The host's, with those in STEERING that the policy sets."""
    found = dict(os.environb)
    for name, is_set, value in (entry.partition(b"=") for entry in policy.env):
        if name in STEERING and (is_set or name in os.environb):
            found[name] = value if is_set else os.environb[name]
    return found


def directory(name: str, environ: Mapping[bytes, bytes], home: bytes) -> bytes:
    """Where the agent keeps its login and its settings."""
    return directories.candidates(name, environ, [home])[0]


def login_files(policy: Policy, home: bytes) -> list[LoginFile]:
    environ = variables(policy)
    return [file for name in policy.agent for file in logins.files_of(name, environ, home)]


def masks_logins(policy: Policy) -> bool:
    """On the host's network Chimera sees no request, so the agent has to renew by itself."""
    return policy.has_own_network


def shown_paths(policy: Policy, home: bytes, project: bytes, cwd: bytes) -> list[bytes]:
    """What the policy's agents see of a closed home directory. The paths need not exist."""
    environ = variables(policy)
    each = (own_files.shown(name, environ, home, project, cwd) for name in policy.agent)
    return list(dict.fromkeys(path for found in each for path in found))


def command(policy: Policy, argv: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """With the agent's own sandbox switched off, if `argv` starts one of the policy's agents."""
    name = text.decode(os.path.basename(argv[0]))
    if name not in policy.agent:
        return argv
    more = KNOWN[name].arguments
    if name == "codex" and codex_store(variables(policy), host.home()) == "keyring":
        more += (b"-c", b"cli_auth_credentials_store=file")  # No keyring is within reach.
    return inner_sandbox.switched_off(name, (argv[0], *more, *argv[1:]))


def codex_store(environ: Mapping[bytes, bytes], home: bytes) -> object:
    """Where Codex keeps its login."""
    settings = own_files.read_toml(directory("codex", environ, home) + b"/config.toml")
    return settings.get("cli_auth_credentials_store")
