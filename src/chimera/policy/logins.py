"""What of an agent's login file may go from a guest to the host. Nothing here does any I/O.

The guest's file is never copied. The host's is rewritten with the guest's values for the fields
that are named here, each in the form of a token, a word or a time. All
else stays as the host has it: Gemini's file, for one, could name a program that fetches tokens.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

LARGEST = 256 << 10

Fields: TypeAlias = dict[str, Any]
_Shape: TypeAlias = "Mapping[str, _Shape | Callable[[Any], object]]"
_EACH = "*"
"""In a shape, the entries that the host has already. None is added or removed."""
_PLACEHOLDER = re.compile("chimera-[0-9a-f]{12,}")
_ASSIGNMENT = re.compile(r"""\s*(?:export\s+)?(\w+)\s*=\s*(["']?)(\S*?)\2\s*""")


def _matching(pattern: str) -> Callable[[Any], object]:
    return lambda value: isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII)


def _token(value: Any) -> object:
    """A placeholder would replace the host's login with one that works nowhere else."""
    return _matching(r"[\w.~+/=:|-]{0,16384}")(value) and not _PLACEHOLDER.fullmatch(value)


def _number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e15


_word = _matching(r"[\w.:-]{0,128}")
_date = _matching(r"\d{4}-\d\d-\d\dT[\d:.]{8,18}(Z|[+-]\d\d:\d\d)")


def _words(value: Any) -> bool:
    return isinstance(value, list) and len(value) <= 64 and all(map(_word, value))


@dataclass(frozen=True, slots=True)
class Form:
    shape: _Shape
    tokens: tuple[str, ...]
    """A file with none of these is signed out. Dots lead into objects."""
    age: str = ""
    """The field that grows at each renewal."""
    is_json: bool = True
    """Otherwise it has lines of NAME=VALUE."""

    def parse(self, raw: bytes) -> Fields:
        """Raises ValueError, whose text quotes nothing of the file."""
        if len(raw) > LARGEST:
            raise ValueError(f"it has over {LARGEST >> 10} KB")
        try:
            content = raw.decode("utf-8-sig")
            if not self.is_json:
                lines = (line for line in content.splitlines() if len(line) < 1000)
                return {m[1]: m[3] for m in map(_ASSIGNMENT.fullmatch, lines) if m}
            found = json.loads(content) if content.strip() else {}
        except (ValueError, RecursionError):
            raise ValueError(f"it is not {'JSON' if self.is_json else 'text'}") from None
        if not isinstance(found, dict):
            raise ValueError("it is no JSON object")
        return found

    def tokens_in(self, fields: Fields) -> tuple[object, ...]:
        return tuple(_at(fields, path) for path in self.tokens)

    def is_later(self, one: Fields, other: Fields) -> bool:
        return _is_later(_at(one, self.age), _at(other, self.age))

    def merged(self, hosts: Fields, guests: Fields) -> Fields:
        """Raises ValueError."""
        if not any(self.tokens_in(guests)):
            raise ValueError("it holds no token")
        return _merged(self.shape, hosts, guests)

    def spelled(self, fields: Fields, before: bytes) -> bytes:
        if self.is_json:
            return json.dumps(fields, indent=2).encode() + b"\n"
        starts = re.compile(rf"\s*(export\s+)?({'|'.join(self.shape)})\s*=".encode())
        kept = [line for line in before.splitlines() if not starts.match(line)]
        new = [f'{name}="{fields[name]}"'.encode() for name in self.shape if name in fields]
        return b"\n".join([*kept, *new, b""])


def _at(fields: Any, path: str) -> object:
    for name in path.split("."):
        fields = fields.get(name) if isinstance(fields, dict) else None
    return fields


def _is_later(one: Any, other: Any) -> bool:
    comparable = any(is_kind(one) and is_kind(other) for is_kind in (_number, _date))
    return comparable and bool(one > other)


def _merged(shape: _Shape, hosts: Any, guests: Fields) -> Fields:
    result = dict(hosts) if isinstance(hosts, dict) else {}
    for name, kind in shape.items():
        value = guests.get(name)
        if isinstance(kind, Mapping) and isinstance(each := kind.get(_EACH), Mapping):
            if isinstance(result.get(name), dict) and isinstance(value, dict):
                result[name] = {k: _renewed(each, v, value.get(k)) for k, v in result[name].items()}
        elif name not in guests:
            result.pop(name, None)
        elif isinstance(kind, Mapping) and isinstance(value, dict):
            result[name] = _merged(kind, result.get(name), value)
        elif value is None or (callable(kind) and kind(value)):
            result[name] = value
        else:
            raise ValueError(f"its field {name} has the wrong form")
    return result


def _renewed(shape: _Shape, hosts: Any, guests: Any) -> Any:
    is_renewed = _is_later(_at(guests, "expiresAt"), _at(hosts, "expiresAt"))
    return _merged(shape, hosts, guests) if is_renewed else hosts


_OAUTH = {"accessToken": _token, "refreshToken": _token, "expiresAt": _number}
FORMS = {
    "claude": Form(
        {
            "claudeAiOauth": {
                **_OAUTH,
                "refreshTokenExpiresAt": _number,
                "scopes": _words,
                **dict.fromkeys(("subscriptionType", "rateLimitTier", "clientId"), _word),
                **dict.fromkeys(("accountUuid", "organizationUuid"), _word),
            },
            "mcpOAuth": {_EACH: _OAUTH},
        },
        ("claudeAiOauth.accessToken", "claudeAiOauth.refreshToken"),
        "claudeAiOauth.expiresAt",
    ),
    "codex": Form(
        {
            "auth_mode": _word,
            "OPENAI_API_KEY": _token,
            "tokens": {
                **dict.fromkeys(("id_token", "access_token", "refresh_token"), _token),
                "account_id": _word,
            },
            "last_refresh": _date,
        },
        ("OPENAI_API_KEY", "tokens.access_token", "tokens.refresh_token"),
        "last_refresh",
    ),
    "gemini": Form(
        {
            **dict.fromkeys(("access_token", "refresh_token", "id_token"), _token),
            "token_type": _word,
            "scope": _matching(r"[\w.:/ -]{0,4096}"),
            "expiry_date": _number,
        },
        ("access_token", "refresh_token"),
        "expiry_date",
    ),
    "aider": Form({"OPENROUTER_API_KEY": _token}, ("OPENROUTER_API_KEY",), is_json=False),
}
