"""The values of the network options, each in the one form that is stored."""

from typing import Any
from urllib.parse import urlsplit

from chimera.errors import UsageError
from chimera.policy import hosts, values
from chimera.policy.values import flag, quote

MAX_PUBLISHED = 128


def rules(name: str, given: Any) -> tuple[str, ...]:
    """For an option that takes several values."""
    items = [given] if isinstance(given, int) else values.several(name, given)
    if not items and name in ("allow_host", "allow_http"):
        raise UsageError(
            f"{flag(name)} got an empty list, which would allow everything; name a host, or use "
            "--net none"
        )
    if name == "publish" and len(items) > MAX_PUBLISHED:
        raise UsageError(f"--publish takes at most {MAX_PUBLISHED} ports")
    return tuple(dict.fromkeys(_rule(name, item) for item in items))


def _rule(name: str, item: Any) -> str:
    if name == "publish":
        return "{}:{}".format(*published(item))
    if name in ("allow_host", "deny_host"):
        return str(hosts.rule(name, item))
    from chimera.policy import requests

    if name == "secret":
        return str(requests.secret_rule(item))
    stored = str(requests.request_rule(name, item))
    if stored != item:  # Escapes can make it too long, or like a range. It would never load again.
        requests.request_rule(name, stored)
    return stored


def published(given: Any) -> tuple[int, int]:
    """The host's port, and the sandbox's."""
    words = str(given).strip().split(":") if type(given) in (int, str) else []
    if not 1 <= len(words) <= 2 or not all(w.isdigit() and hosts.port_range(w) for w in words):
        raise UsageError(
            f"--publish takes PORT or PORT:INSIDE, such as 8080:3000, not {quote(given)}; "
            "it always listens on 127.0.0.1"
        )
    return int(words[0]), int(words[-1])


def judging(name: str, given: Any) -> str:
    word = values.phrase(name, given)
    if name != "judge_url":
        return word
    try:
        parts = urlsplit(word)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url or parts.username is not None or not word.isprintable():
        raise UsageError(
            "--judge-url takes a URL with no login, such as http://localhost:8080/v1; "
            "the key goes in CHIMERA_JUDGE_KEY"
        )
    return word
