"""Agents' login files: where they are, their formats, and the changes that Chimera makes to them.

A guest's file is never copied. A renewal is written from the vendor's answer. A sign-in that the
user has confirmed gives only the fields that are named here, each in the form of a token, a word or
a time. All else stays as the host has it: Gemini's file, for one, could name a program to run.
"""

import copy
import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias
from urllib.parse import urlsplit

from chimera import paths, text
from chimera.policy import hosts
from chimera.policy.agents import directories, own_files
from chimera.policy.hosts import Target

MAX_FILE_SIZE = 256 << 10

Fields: TypeAlias = dict[str, Any]
KeyPath: TypeAlias = tuple[str, ...]
"""The keys that lead to an object in a file."""
_Shape: TypeAlias = "Mapping[str, _Shape | Callable[[Any], object]]"
_PLACEHOLDER = re.compile("(at-)?chimera-[0-9a-f]{12,}")
_ASSIGNMENT = re.compile(r"""\s*(?:export\s+)?(\w+)\s*=\s*(["']?)(\S*?)\2\s*""")
_USUAL_LIFETIME = 3600


def _matching(pattern: str) -> Callable[[Any], object]:
    return lambda value: isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII)


def is_placeholder(value: object) -> bool:
    return isinstance(value, str) and bool(_PLACEHOLDER.fullmatch(value))


def _token(value: Any) -> object:
    """A placeholder would replace the host's login with one that works nowhere else."""
    return _matching(r"[\w.~+/=:|-]{0,16384}")(value) and not is_placeholder(value)


def _number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e15


_word = _matching(r"[\w.:-]{0,128}")
_scope = _matching(r"[\w.:/ -]{0,4096}")
_email = _matching(r"[\w.+@'-]{0,254}")
_date = _matching(r"\d{4}-\d\d-\d\dT[\d:.]{8,18}(Z|[+-]\d\d:\d\d)")


def _words(value: Any) -> bool:
    return isinstance(value, list) and len(value) <= 64 and all(map(_word, value))


def _identity(value: Any) -> object:
    """Codex's is a token, or a flat record with a private key."""
    if not isinstance(value, dict):
        return _token(value)
    return all(
        _word(name) and (each in (None, True, False) or _token(each) or _email(each))
        for name, each in value.items()
    )


@dataclass(frozen=True, slots=True)
class GrantLayout:
    """What a file calls the parts of an OAuth grant. An empty name: it keeps no such part."""

    access: str = "access_token"
    refresh: str = "refresh_token"
    id_token: str = ""
    expiry: str = ""
    refresh_expiry: str = ""
    per_second: int = 1000
    scopes: str = ""
    within: KeyPath = ()
    """Where they lie in a server's entry."""


@dataclass(frozen=True, slots=True)
class Grant:
    """A refresh token with what it last gave."""

    place: KeyPath
    layout: GrantLayout
    fields: Fields
    """Part of the file's, so a change to it changes those."""
    server: Fields | None = None
    """The whole entry, if it is an MCP server's."""

    def _string(self, name: str) -> str:
        value = self.fields.get(name) if name else None
        return value if isinstance(value, str) else ""

    @property
    def access(self) -> str:
        return self._string(self.layout.access)

    @property
    def refresh(self) -> str:
        return self._string(self.layout.refresh)

    @property
    def id_token(self) -> str:
        return self._string(self.layout.id_token)

    @property
    def scopes(self) -> list[str]:
        value = self.fields.get(self.layout.scopes)
        if isinstance(value, list):
            return [each for each in value if isinstance(each, str)]
        return self._string(self.layout.scopes).split()

    def seconds_left(self, now: float) -> float | None:
        value: Any = self.fields.get(self.layout.expiry)
        return value / self.layout.per_second - now if _number(value) else None

    def renew(self, answer: Fields, now: float) -> None:
        """`answer` is a token endpoint's, as in RFC 6749."""
        layout, fields = self.layout, self.fields
        for name, given in (
            (layout.access, "access_token"),
            (layout.refresh, "refresh_token"),
            (layout.id_token, "id_token"),
        ):
            if name and isinstance(answer.get(given), str) and answer[given]:
                fields[name] = answer[given]
        for name, seconds in (
            (layout.expiry, answer.get("expires_in", _USUAL_LIFETIME)),
            (layout.refresh_expiry, answer.get("refresh_token_expires_in")),
        ):
            lifetime: Any = int(str(seconds)) if _matching(r"\d{1,12}")(seconds) else seconds
            if name and _number(lifetime):
                fields[name] = int((now + lifetime) * layout.per_second)
        if isinstance(scope := answer.get("scope"), str) and scope and layout.scopes in fields:
            is_list = isinstance(fields[layout.scopes], list)
            fields[layout.scopes] = scope.split() if is_list else scope


@dataclass(frozen=True, slots=True)
class LoginFormat:
    """How one kind of login file is read and written."""

    shape: _Shape
    """The fields of a sign-in with the vendor."""
    main: tuple[KeyPath, GrantLayout] | None = None
    servers: tuple[KeyPath, GrantLayout] | None = None
    """The object that has an entry for each MCP server."""
    keys: tuple[str, ...] = ()
    """The credentials that are never renewed."""
    renewed_at: str = ""
    syntax: Literal["object", "list", "lines"] = "object"
    """A JSON object, a JSON list of servers' entries, or lines of NAME=VALUE."""

    def parse(self, raw: bytes) -> Fields:
        """Raises ValueError, whose text quotes nothing of the file."""
        if len(raw) > MAX_FILE_SIZE:
            raise ValueError(f"it has over {MAX_FILE_SIZE >> 10} KB")
        try:
            content = raw.decode("utf-8-sig")
            if self.syntax == "lines":
                lines = (line for line in content.splitlines() if len(line) < 1000)
                return {m[1]: m[3] for m in map(_ASSIGNMENT.fullmatch, lines) if m}
            found = json.loads(content) if content.strip() else {}
            if self.syntax == "list":
                found = {str(each["serverName"]): each for each in found}
        except (ValueError, RecursionError, TypeError, KeyError):
            raise ValueError("it is not in the form that the agent writes") from None
        if not isinstance(found, dict):
            raise ValueError("it is no JSON object")
        return found

    def spelled(self, fields: Fields, before: bytes) -> bytes:
        if self.syntax != "lines":
            whole = list(fields.values()) if self.syntax == "list" else fields
            return json.dumps(whole, indent=2).encode() + b"\n"
        starts = re.compile(rf"\s*(export\s+)?({'|'.join(self.shape)})\s*=".encode())
        kept = [line for line in before.splitlines() if not starts.match(line)]
        new = [f'{name}="{fields[name]}"'.encode() for name in self.shape if name in fields]
        return b"\n".join([*kept, *new, b""])

    def grants(self, fields: Fields) -> dict[KeyPath, Grant]:
        found = []
        if self.main and (own := _object_at(fields, self.main[0])):
            found.append(Grant(*self.main, own))
        if self.servers:
            place, layout = self.servers
            for name, entry in _object_at(fields, place).items():
                if own := _object_at(entry, layout.within):
                    found.append(Grant((*place, name), layout, own, entry))
        return {each.place: each for each in found if each.refresh or each.access}

    def credentials(self, fields: Fields) -> set[str]:
        """Those that last. An access token counts only where nothing renews it."""
        found = {each.refresh or each.access for each in self.grants(fields).values()}
        return found | self._keys(fields)

    def tokens(self, fields: Fields) -> set[str]:
        """All that stand for the account with the vendor."""
        own = self.grants(fields).get(self.main[0]) if self.main else None
        found = {own.access, own.refresh, own.id_token} if own else set()
        return (found - {""}) | self._keys(fields)

    def _keys(self, fields: Fields) -> set[str]:
        return {str(fields[name]) for name in self.keys if fields.get(name)}

    def renew(self, fields: Fields, grant: Grant, answer: Fields, now: float) -> None:
        grant.renew(answer, now)
        if self.renewed_at:
            fields[self.renewed_at] = f"{datetime.fromtimestamp(now, UTC):%Y-%m-%dT%H:%M:%S.%fZ}"

    def signed_in(self, hosts: Fields, guests: Fields, known: Collection[str]) -> Fields:
        """The host's with the guest's new credentials. No server is added. Raises ValueError."""
        result, theirs = copy.deepcopy(hosts), self.grants(guests)
        masked = [name for name in self.keys if is_placeholder(guests.get(name))]
        guests = guests | {name: hosts.get(name) for name in masked}
        own = theirs.get(self.main[0]) if self.main else None
        has_new_grant = own is not None and (own.refresh or own.access) not in known
        if has_new_grant or (not own and self._keys(guests).difference(known)):
            result = _merged(self.shape, result, guests)
        elif self._keys(guests).difference(known):
            result = _merged({name: self.shape[name] for name in self.keys}, result, guests)
        for place, grant in self.grants(result).items():
            new = theirs.get(place)
            if grant.server and new and (new.refresh or new.access) not in known:
                layout = grant.layout
                shape = {layout.access: _token, layout.refresh: _token, layout.expiry: _number}
                merged = _merged(shape, grant.fields, new.fields)
                grant.fields.clear()
                grant.fields.update(merged)
        return result


def _object_at(fields: Any, place: KeyPath) -> Fields:
    for name in place:
        fields = fields.get(name) if isinstance(fields, dict) else None
    return fields if isinstance(fields, dict) else {}


def _merged(shape: _Shape, hosts: Any, guests: Fields) -> Fields:
    result = dict(hosts) if isinstance(hosts, dict) else {}
    for name, kind in shape.items():
        value = guests.get(name)
        if name not in guests:
            result.pop(name, None)
        elif isinstance(kind, Mapping) and isinstance(value, dict):
            result[name] = _merged(kind, result.get(name), value)
        elif value is None or (callable(kind) and kind(value)):
            result[name] = value
        else:
            raise ValueError(f"its field {name} has the wrong form")
    return result


_TOKENS = dict.fromkeys(("access_token", "refresh_token", "id_token"), _token)
_CLAUDE = GrantLayout(
    "accessToken",
    "refreshToken",
    expiry="expiresAt",
    refresh_expiry="refreshTokenExpiresAt",
    scopes="scopes",
)
FORMATS = {
    "claude": LoginFormat(
        {
            "claudeAiOauth": {
                **dict.fromkeys(("accessToken", "refreshToken"), _token),
                **dict.fromkeys(("expiresAt", "refreshTokenExpiresAt"), _number),
                "scopes": _words,
                **dict.fromkeys(("subscriptionType", "rateLimitTier", "clientId"), _word),
                **dict.fromkeys(("accountUuid", "organizationUuid"), _word),
            },
        },
        (("claudeAiOauth",), _CLAUDE),
        (
            ("mcpOAuth",),
            GrantLayout("accessToken", "refreshToken", expiry="expiresAt", scopes="scope"),
        ),
    ),
    "console": LoginFormat(
        {
            **_TOKENS,
            "expires_at": _number,
            "scope": _scope,
            "account_email": _email,
            **dict.fromkeys(("version", "type", "organization_uuid", "workspace_id"), _word),
        },
        ((), GrantLayout(expiry="expires_at", per_second=1, scopes="scope")),
    ),
    "codex": LoginFormat(
        {
            "auth_mode": _word,
            **dict.fromkeys(("OPENAI_API_KEY", "personal_access_token"), _token),
            "agent_identity": _identity,
            "tokens": {**_TOKENS, "account_id": _word},
            "last_refresh": _date,
        },
        (("tokens",), GrantLayout(id_token="id_token")),
        keys=("OPENAI_API_KEY", "personal_access_token", "agent_identity"),
        renewed_at="last_refresh",
    ),
    "codex-mcp": LoginFormat({}, servers=((), GrantLayout(expiry="expires_at", scopes="scopes"))),
    "gemini": LoginFormat(
        {**_TOKENS, "token_type": _word, "scope": _scope, "expiry_date": _number},
        ((), GrantLayout(id_token="id_token", expiry="expiry_date", scopes="scope")),
    ),
    "gemini-mcp": LoginFormat(
        {},
        servers=(
            (),
            GrantLayout(
                "accessToken", "refreshToken", expiry="expiresAt", scopes="scope", within=("token",)
            ),
        ),
        syntax="list",
    ),
    "aider": LoginFormat(
        {"OPENROUTER_API_KEY": _token}, keys=("OPENROUTER_API_KEY",), syntax="lines"
    ),
}


_CLAUDE_URLS = (
    "https://platform.claude.com/v1/oauth/token",
    "https://console.anthropic.com/v1/oauth/token",
)
_GOOGLE_URLS = ("https://oauth2.googleapis.com/token",)
_PROFILE_NAME = re.compile(rb"\w[\w.-]{0,127}")
_MAX_CONSOLE_PROFILES = 32


@dataclass(frozen=True, slots=True)
class TokenEndpoint:
    """A URL at which a refresh token may be renewed."""

    target: Target
    tls: bool
    path: str | None
    """None where the file names only the server. A path that ends in `token` then counts."""

    def has(self, target: Target, tls: bool, path: str) -> bool:
        is_path = path == self.path if self.path else path.rstrip("/").endswith("token")
        return is_path and (target, tls) == (self.target, self.tls)


@dataclass(frozen=True, slots=True)
class LoginFile:
    """One of an agent's login files on the host, which need not exist."""

    agent: str
    path: bytes
    """With the symlinks to its directory resolved."""
    form: LoginFormat
    vendors: tuple[TokenEndpoint, ...] = ()

    def endpoints(self, grant: Grant) -> tuple[TokenEndpoint, ...]:
        """`grant` must be the host's, as an MCP server's entry names its own."""
        if (entry := grant.server) is None:
            return self.vendors
        if exact := _endpoints(entry.get("tokenUrl")):
            return exact
        discovered = own_files.table(entry, "discoveryState")
        urls = [entry.get(name) for name in ("serverUrl", "server_url", "issuer")]
        found = _endpoints(*urls, discovered.get("authorizationServerUrl"))
        return tuple(TokenEndpoint(each.target, each.tls, None) for each in found)

    def placeholder(self, place: KeyPath) -> str:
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


def files_of(agent: str, environ: Mapping[bytes, bytes], home: bytes) -> Iterator[LoginFile]:
    directory = os.path.realpath(directories.candidates(agent, environ, [home])[0])

    def file(name: bytes, form: str, *urls: object) -> LoginFile:
        return LoginFile(agent, paths.join(directory, name), FORMATS[form], _endpoints(*urls))

    main = directories.LOGINS[agent][0]
    if agent == "claude":
        own = os.environ.get("CLAUDE_CODE_CUSTOM_OAUTH_URL", "").rstrip("/") + "/v1/oauth/token"
        yield file(main, agent, *_CLAUDE_URLS, own)
        yield from _console_files(directories.console_candidates(environ, [home])[0])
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
    directory = os.path.realpath(top + b"/credentials")
    active = os.environb.get(b"ANTHROPIC_PROFILE") or own_files.head(top + b"/active_config")
    there = [name for name in sorted(own_files.names(directory)) if name.endswith(b".json")]
    names = dict.fromkeys([(active.strip() or b"default") + b".json", *there])
    for name in list(filter(_PROFILE_NAME.fullmatch, names))[:_MAX_CONSOLE_PROFILES]:
        settings = own_files.read_json(b"%s/configs/%s" % (top, name))
        bases = [settings.get("base_url"), os.environ.get("ANTHROPIC_BASE_URL")]
        if name in there:  # Otherwise the API's own traffic need not be decrypted.
            bases.append("https://api.anthropic.com")
        urls = [f"{base.rstrip('/')}/v1/oauth/token" for base in bases if isinstance(base, str)]
        vendors = _endpoints(*(urls if name in there else ()), *_CLAUDE_URLS)
        yield LoginFile("claude", paths.join(directory, name), FORMATS["console"], vendors)


def _endpoints(*urls: object) -> tuple[TokenEndpoint, ...]:
    """Of those that are URLs to which a token may go."""
    found = []
    for url in urls:
        with suppress(ValueError, KeyError):
            parts = urlsplit(url if isinstance(url, str) else "")
            port = parts.port or {"http": 80, "https": 443}[parts.scheme]
            host = hosts.canonical(parts.hostname or "")
            if parts.scheme == "https" or host in ("localhost", "127.0.0.1", "::1"):
                path = text.escape(parts.path or "/")
                found.append(TokenEndpoint(Target(host, port), parts.scheme == "https", path))
    return tuple(found)
