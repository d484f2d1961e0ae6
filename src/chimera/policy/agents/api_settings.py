"""Reads which APIs an agent would use, and the keys for them that its own files hold.

Only the user's settings and the administrator's count. A project's are a guest's to write.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from chimera import paths, text
from chimera.policy import secrets
from chimera.policy.agents import catalog, inner_sandbox, own_files
from chimera.policy.agents.catalog import Api
from chimera.policy.agents.own_files import read_json, read_toml, table

CLAUDE_MANAGED = b"/etc/claude-code/managed-settings"
CODEX_SYSTEM = b"/etc/codex"

_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(?:"([^"\n]*)"|'([^'\n]*)'|([^\s#]*))""", re.M
)
_AIDER_SETTING = re.compile(
    r"""^((?:openai|anthropic)-api-key|openai-api-base)[ \t]*:[ \t]*["']?([^\s"'#]+)""", re.M
)
_AIDER_LIST = re.compile(r"^(api-key|set-env)[ \t]*:(.*(?:\n[ \t#-].*|\n\r?(?=\n))*)", re.M)
_PAIR = re.compile(r"""([\w-]+)=([^\s,"'\]#]+)""")
_REGION = re.compile("[a-z0-9-]{1,40}")


@dataclass(frozen=True, slots=True)
class AgentSetting:
    """A setting, named by the variable that does the same."""

    name: str
    value: str
    source: bytes
    """A file's path, or the name of a variable that holds more than this."""


@dataclass(slots=True)
class AgentSetup:
    """What one agent's variables and settings files add up to."""

    apis: list[Api]
    values: dict[str, str]
    """Variables and settings, each with the value that wins."""
    stored: list[AgentSetting] = field(default_factory=list)

    def add(self, found: list[AgentSetting], *, wins: bool = True) -> None:
        self.stored += found
        for each in found:
            if wins or not self.values.get(each.name):
                self.values[each.name] = each.value


def read(
    agent: str, environ: Mapping[bytes, bytes], home: bytes, argv: tuple[bytes, ...] = ()
) -> AgentSetup:
    """`argv` is the agent's command, if the user has typed it."""
    values = {text.decode(name): text.decode(value) for name, value in environ.items()}
    setup = AgentSetup(list(catalog.KNOWN[agent].apis), values)
    directory = catalog.directory(agent, environ, home)
    if agent == "claude":
        _claude(setup, directory, claude_state(environ, home))
    elif agent == "codex":
        _codex(setup, directory, argv)
    elif agent == "gemini":
        _gemini(setup, directory)
    else:
        _aider(setup, directory, home)
    return setup


def claude_state(environ: Mapping[bytes, bytes], home: bytes) -> bytes:
    moved = environ.get(b"CLAUDE_CONFIG_DIR", b"")
    return paths.normal(paths.join(moved if moved.startswith(b"/") else home, b".claude.json"))


def dotenv(path: bytes) -> list[AgentSetting]:
    content = _text(path)
    return [
        AgentSetting(m[1], m[2] or m[3] or m[4] or "", path) for m in _ASSIGNMENT.finditer(content)
    ]


def _text(path: bytes) -> str:
    return text.decode(own_files.head(path, own_files.MAX_SETTINGS)).removeprefix("\ufeff")


def _strings(fields: Mapping[str, Any], source: bytes) -> list[AgentSetting]:
    return [
        AgentSetting(name, value, source)
        for name, value in fields.items()
        if isinstance(value, str)
    ]


def _secret_headers(name: str, headers: Mapping[str, Any], source: bytes) -> Iterator[AgentSetting]:
    for each in _strings(headers, source):
        if secrets.looks_secret(text.encode(each.name.strip()), text.encode(each.value.strip())):
            yield from (AgentSetting(name, word, source) for word in each.value.split()[-1:])


def _claude(setup: AgentSetup, directory: bytes, state: bytes) -> None:
    custom = "ANTHROPIC_CUSTOM_HEADERS"
    headers = [AgentSetting(custom, setup.values.get(custom, ""), custom.encode())]
    kept = read_json(state)
    setup.add(_strings({"ANTHROPIC_API_KEY": kept.get("primaryApiKey")}, state), wins=False)
    setup.add(_strings(table(kept, "env"), state))
    extra = sorted(each for each in own_files.names(CLAUDE_MANAGED + b".d") if each[:1] != b".")
    for path in (
        directory + b"/settings.json",
        CLAUDE_MANAGED + b".json",
        *(b"%s.d/%s" % (CLAUDE_MANAGED, name) for name in extra if name.endswith(b".json")),
        directory + b"/remote-settings.json",
    ):
        setup.add(_strings(table(read_json(path), "env"), path))
    for each in headers + [each for each in setup.stored if each.name == custom]:
        pairs = dict(line.partition(":")[::2] for line in each.value.splitlines())
        setup.stored += _secret_headers("ANTHROPIC_AUTH_TOKEN", pairs, each.source)


def _codex(setup: AgentSetup, directory: bytes, argv: tuple[bytes, ...]) -> None:
    chosen = list(inner_sandbox.values_of(argv, b"-p", b"--profile"))[-1:]
    layers = [(path, read_toml(path)) for path in codex_files(directory, chosen)]
    settings: dict[str, Any] = {}
    for _, layer in layers:
        settings |= layer
    for key, value in inner_sandbox.codex_overrides(argv):
        settings[text.decode(key)] = text.decode(value)
    setup.values["openai_base_url"] = str(settings.get("openai_base_url") or "")
    setup.values["chatgpt_base_url"] = str(settings.get("chatgpt_base_url") or "")

    login = directory + b"/auth.json"
    kept = read_json(login)
    names = {"CODEX_API_KEY": "OPENAI_API_KEY", "CODEX_ACCESS_TOKEN": "personal_access_token"}
    setup.stored += _strings({name: kept.get(key) for name, key in names.items()}, login)

    name = settings.get("model_provider")
    provider: dict[str, Any] = {}
    for _, layer in layers:
        provider |= table(table(layer, "model_providers"), name)
    provider |= {
        key.rpartition(".")[2]: value
        for key, value in settings.items()
        if key.rpartition(".")[0] == f"model_providers.{name}"
    }
    if url := provider.get("base_url"):
        in_headers = table(provider, "env_http_headers").values()
        keys = [provider.get("env_key"), *filter(_is_withheld, in_headers)]
        if provider.get("requires_openai_auth") is True:
            keys.append("CODEX_API_KEY")
        variables = tuple(key for key in keys if isinstance(key, str) and key.isidentifier())
        setup.values["base_url"] = str(url)
        unused = [replace(api, is_in_use=False) for api in setup.apis]
        setup.apis = [Api(variables, None, ("base_url",)), *unused]
    _codex_tokens(setup, directory)


def _codex_tokens(setup: AgentSetup, directory: bytes) -> None:
    """Each provider's own, whichever is chosen. It goes to the URL beside it."""
    own = [name for name in own_files.names(directory) if name.endswith(b"config.toml")]
    for path in (paths.join(directory, name) for name in sorted(own)):
        providers = table(read_toml(path), "model_providers")
        for name in providers:
            provider, label = table(providers, name), f"provider_{len(setup.apis)}"
            found = _strings({label: provider.get("experimental_bearer_token")}, path)
            found += _secret_headers(label, table(provider, "http_headers"), path)
            if found and isinstance(url := provider.get("base_url"), str):
                setup.values[label] = url
                setup.apis.append(Api((label,), None, (label,), is_in_use=False))
                setup.stored += found


def codex_files(directory: bytes, profiles: list[bytes]) -> list[bytes]:
    """A later one wins."""
    own = [b"%s/%s.config.toml" % (directory, name) for name in profiles if b"/" not in name]
    system, managed = CODEX_SYSTEM + b"/config.toml", CODEX_SYSTEM + b"/managed_config.toml"
    return [system, directory + b"/config.toml", *own, managed]


def _is_withheld(name: object) -> bool:
    raw = text.encode(name) if isinstance(name, str) else b""
    return secrets.looks_secret(raw, os.environb.get(raw, b""))


def _gemini(setup: AgentSetup, directory: bytes) -> None:
    for path in (directory + b"/.env", paths.join(paths.parent(directory), b".env")):
        setup.add(dotenv(path), wins=False)
    region = setup.values.get("GOOGLE_CLOUD_LOCATION", "")
    hosts = ["aiplatform.googleapis.com"]
    if region in ("us", "eu"):
        hosts.append(f"aiplatform.{region}.rep.googleapis.com")
    elif region != "global" and _REGION.fullmatch(region):
        hosts.append(f"{region}-aiplatform.googleapis.com")
    # Its settings may have comments.
    is_chosen = '"vertex-ai"' in _text(directory + b"/settings.json")
    is_chosen |= setup.values.get("GOOGLE_GENAI_USE_VERTEXAI") == "true"
    moved_by = ("GOOGLE_VERTEX_BASE_URL",)
    setup.apis += [Api(("GOOGLE_API_KEY",), host, moved_by, is_needed=is_chosen) for host in hosts]


def _aider(setup: AgentSetup, directory: bytes, home: bytes) -> None:
    def keys_in(listed: str, source: bytes) -> list[AgentSetting]:
        return [
            AgentSetting(f"{m[1].upper()}_API_KEY", m[2], source) for m in _PAIR.finditer(listed)
        ]

    setup.stored += keys_in(setup.values.get("AIDER_API_KEY", ""), b"AIDER_API_KEY")
    for path in (directory + b"/oauth-keys.env", paths.join(home, b".env")):
        setup.add(found := dotenv(path))
        for each in found:
            if each.name == "AIDER_API_KEY":
                setup.stored += keys_in(each.value, path)
    content = _text(path := paths.join(home, b".aider.conf.yml"))
    for name, listed in _AIDER_LIST.findall(content):
        listed = re.sub(r"(?m)(?<!\S)#.*", "", listed)
        variables = [AgentSetting(m[1], m[2], path) for m in _PAIR.finditer(listed)]
        setup.add(keys_in(listed, path) if name == "api-key" else variables)
    settings = _AIDER_SETTING.findall(content)
    setup.add(
        [AgentSetting(name.upper().replace("-", "_"), value, path) for name, value in settings]
    )
