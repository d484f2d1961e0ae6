"""Finds an agent's login files, and the token endpoints at which each may be renewed."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from chimera import paths, text
from chimera.policy import agentfiles, agentfolders, hosts
from chimera.policy.hosts import Target
from chimera.policy.logins import FORMS, Form, Grant, Place

_CLAUDE_URLS = (
    "https://platform.claude.com/v1/oauth/token",
    "https://console.anthropic.com/v1/oauth/token",
)
_GOOGLE_URLS = ("https://oauth2.googleapis.com/token",)
_PROFILE_NAME = re.compile(rb"\w[\w.-]{0,127}")
_MAX_CONSOLE_PROFILES = 32


@dataclass(frozen=True, slots=True)
class Endpoint:
    target: Target
    tls: bool
    path: str | None
    """None where the file names only the server. A path that ends in `token` then counts."""

    def has(self, target: Target, tls: bool, path: str) -> bool:
        is_path = path == self.path if self.path else path.rstrip("/").endswith("token")
        return is_path and (target, tls) == (self.target, self.tls)


@dataclass(frozen=True, slots=True)
class LoginFile:
    agent: str
    path: bytes
    """With the symlinks to its folder resolved."""
    form: Form
    vendors: tuple[Endpoint, ...] = ()

    def endpoints(self, grant: Grant) -> tuple[Endpoint, ...]:
        """`grant` must be the host's, as an MCP server's entry names its own."""
        if (entry := grant.server) is None:
            return self.vendors
        if exact := _endpoints(entry.get("tokenUrl")):
            return exact
        discovered = agentfiles.table(entry, "discoveryState")
        urls = [entry.get(name) for name in ("serverUrl", "server_url", "issuer")]
        found = _endpoints(*urls, discovered.get("authorizationServerUrl"))
        return tuple(Endpoint(each.target, each.tls, None) for each in found)

    def placeholder(self, place: Place) -> str:
        """The same in every run. It stands for whatever refresh token the host has there."""
        name = ascii((self.path, place)).encode()
        return "chimera-" + hashlib.sha256(name).hexdigest()[:40]

    def for_guest(self, raw: bytes) -> bytes:
        """With a placeholder for each refresh token whose endpoint is known."""
        with suppress(ValueError):
            for grant in self.form.grants(fields := self.form.parse(raw)).values():
                if grant.refresh and any(each.path for each in self.endpoints(grant)):
                    grant.fields[grant.layout.refresh] = self.placeholder(grant.place)
            if fields != self.form.parse(raw):
                return self.form.spelled(fields, raw)
        return raw


def of(agent: str, environ: Mapping[bytes, bytes], home: bytes) -> Iterator[LoginFile]:
    folder = os.path.realpath(agentfolders.folders(agent, environ, [home])[0])

    def file(name: bytes, form: str, *urls: object) -> LoginFile:
        return LoginFile(agent, paths.join(folder, name), FORMS[form], _endpoints(*urls))

    main = agentfolders.LOGINS[agent][0]
    if agent == "claude":
        own = os.environ.get("CLAUDE_CODE_CUSTOM_OAUTH_URL", "").rstrip("/") + "/v1/oauth/token"
        yield file(main, agent, *_CLAUDE_URLS, own)
        yield from _console_files(agentfolders.console_folders(environ, [home])[0])
    elif agent == "codex":
        own = os.environ.get("CODEX_REFRESH_TOKEN_URL_OVERRIDE", "")
        yield file(main, agent, "https://auth.openai.com/oauth/token", own)
        yield file(b".credentials.json", "codex-mcp")
    elif agent == "gemini":
        yield file(main, agent, *_GOOGLE_URLS)
        yield file(b"mcp-oauth-tokens.json", "gemini-mcp")
        yield file(b"a2a-oauth-tokens.json", "gemini-mcp")
    else:
        yield file(main, agent, "https://openrouter.ai/api/v1/auth/keys")


def _console_files(top: bytes) -> Iterator[LoginFile]:
    """One for each profile, and one for the profile that a first sign-in would make."""
    folder = os.path.realpath(top + b"/credentials")
    active = os.environb.get(b"ANTHROPIC_PROFILE") or agentfiles.head(top + b"/active_config")
    there = [name for name in sorted(agentfiles.names(folder)) if name.endswith(b".json")]
    names = dict.fromkeys([(active.strip() or b"default") + b".json", *there])
    for name in list(filter(_PROFILE_NAME.fullmatch, names))[:_MAX_CONSOLE_PROFILES]:
        settings = agentfiles.read_json(b"%s/configs/%s" % (top, name))
        bases = [settings.get("base_url"), os.environ.get("ANTHROPIC_BASE_URL")]
        if name in there:  # Otherwise the API's own traffic need not be decrypted.
            bases.append("https://api.anthropic.com")
        urls = [f"{base.rstrip('/')}/v1/oauth/token" for base in bases if isinstance(base, str)]
        vendors = _endpoints(*(urls if name in there else ()), *_CLAUDE_URLS)
        yield LoginFile("claude", paths.join(folder, name), FORMS["console"], vendors)


def _endpoints(*urls: object) -> tuple[Endpoint, ...]:
    """Of those that are URLs to which a token may go."""
    found = []
    for url in urls:
        with suppress(ValueError, KeyError):
            parts = urlsplit(url if isinstance(url, str) else "")
            port = parts.port or {"http": 80, "https": 443}[parts.scheme]
            host = hosts.canonical(parts.hostname or "")
            if parts.scheme == "https" or host in ("localhost", "127.0.0.1", "::1"):
                path = text.escape(parts.path or "/")
                found.append(Endpoint(Target(host, port), parts.scheme == "https", path))
    return tuple(found)
