"""Rules about HTTP requests and secrets, and the paths that they match.

Servers disagree about what a path means: one decodes %2F, one drops ;params, one takes a backslash
for a slash. So a path has several readings. A deny holds if it matches any of them, and an allow
only if it matches them all.
"""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field

from chimera import text
from chimera.errors import UsageError
from chimera.policy import hosts
from chimera.policy.hosts import HostRule
from chimera.policy.values import flag, nearest, quote

MAX_READINGS = 128
_MAX_WORK = 1 << 18  # in characters of all the readings
_MAX_RULE = 4096
_USUAL_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_SCHEMES = ("https://", "http://", "wss://", "ws://")

_LITERAL = "-A-Za-z0-9._~!$&'()+,=:@"
_PLAIN = re.compile(rf"(?:/(?!\.+(?:/|\Z))[{_LITERAL}]++(?<!\.))*+/?")
_IS_LITERAL = re.compile(f"[{_LITERAL}]".encode()).fullmatch
_TO_ESCAPE = re.compile(rf"%[0-9A-Fa-f]{{2}}|[^{_LITERAL}/\\;]".encode())
_ESCAPE = re.compile(rb"%[0-9A-Fa-f]{2}")
_OVERLONG = {b"\xc0\xae": b".", b"\xc0\xaf": b"/", b"\xc1\x9c": b"\\"}


def without_dots(path: str) -> str:
    """Resolves `.` and `..`, escaped or not, and changes nothing else. Servers are sent this."""
    kept: list[str] = []
    plain = ""
    for segment in path.split("/")[1:]:
        plain = segment.lower().replace("%2e", ".") if len(segment) <= 6 else segment
        if plain == "..":
            del kept[-1:]
        elif plain != ".":
            kept.append(segment)
    if plain in (".", ".."):
        kept.append("")
    return "/" + "/".join(kept)


def normalised(path: str) -> str:
    """One form for all that every server takes to be the same path. It holds no `*`."""
    return _escaped(text.encode(without_dots(path)))


def _escaped(path: bytes) -> str:
    def escape(found: re.Match[bytes]) -> bytes:
        byte = found[0] if len(found[0]) == 1 else _byte(found)
        return byte if _IS_LITERAL(byte) else b"%%%02X" % byte[0]

    return _TO_ESCAPE.sub(escape, path).decode()


def _byte(escape: re.Match[bytes]) -> bytes:
    return bytes([int(escape[0][1:], 16)])


def _decoded(path: str) -> str:
    if "%" not in path:
        return path
    raw = _ESCAPE.sub(_byte, path.encode())
    for long, short in _OVERLONG.items():
        raw = raw.replace(long, short)
    raw = re.sub(rb"%[uU]00([0-9A-Fa-f]{2})", rb"%\1", raw)
    return _escaped(text.encode(unicodedata.normalize("NFKC", text.decode(raw))))


def _trimmed(path: str) -> str:
    """URL parsers drop tabs and line ends, and Windows the blanks and dots that end a name."""
    segments = re.sub("%0[9AD]", "", path).replace("%20", " ").split("/")
    kept = (each.rstrip(". ") or each.strip(" ")[:2] for each in segments)
    return "/".join(kept).replace(" ", "%20")


_SERVER_QUIRKS: tuple[Callable[[str], str], ...] = (
    _decoded,
    _trimmed,
    without_dots,
    lambda path: path.replace("\\", "/"),
    lambda path: re.sub(";[^/]*", "", path),
    lambda path: path.partition(";")[0],
    lambda path: re.sub("//+", "/", path),
    lambda path: re.sub("^//+[^/]*/?", "/", path),  # as a URL with a host and no scheme
    lambda path: re.split("%(?:00|23|3F)", path, maxsplit=1)[0],
)


def readings(path: str) -> tuple[str, ...]:
    """What servers may take `path` for, with the normalised path first. It has no query.

    Raises ValueError if there are too many to check.
    """
    if _PLAIN.fullmatch(path):
        return (path,)
    found = [normalised(path)]
    for each in found:
        for quirk in _SERVER_QUIRKS:
            if (other := quirk(each)) not in found:
                found.append(other)
        if len(found) > MAX_READINGS or len(found) * len(found[0]) > _MAX_WORK:
            raise ValueError("servers could read the path in too many ways")
    return tuple(found)


def _fits(pattern: str, path: str) -> bool:
    first, *rest = pattern.split("*")
    if not rest:
        return path == first
    start, end = len(first), len(path) - len(rest[-1])
    if start > end or not (path.startswith(first) and path.endswith(rest[-1])):
        return False
    for piece in rest[:-1]:
        if (start := path.find(piece, start, end)) < 0:
            return False
        start += len(piece)
    return True


@dataclass(frozen=True, slots=True)
class RequestRule:
    """A value of --allow-http or --deny-http.

    The caller checks `host.covers`. The methods take the result of `readings`.
    """

    methods: tuple[str, ...]
    """Empty for all."""
    host: HostRule
    path: str
    """Normalised. `*` stands for any characters, slashes too."""
    _patterns: tuple[str, ...] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        star = "$star$"  # No quirk changes it.
        found = readings(self.path.replace("*", star))
        object.__setattr__(self, "_patterns", tuple(each.replace(star, "*") for each in found))

    def allows(self, method: str, paths: tuple[str, ...]) -> bool:
        return (
            (not self.methods or method in self.methods)
            and _fits(self.path, paths[0])
            and all(any(_fits(each, path) for each in self._patterns) for path in paths[1:])
        )

    def denies(self, method: str, paths: tuple[str, ...]) -> bool:
        """Whatever the case, and with or without a last slash, since many servers ignore both."""
        if self.methods and method.upper() not in self.methods:
            return False
        bare = [path.lower().removesuffix("/") for path in paths]
        return any(
            _fits(each, path) or _fits(each, path + "/")
            for each in map(str.lower, self._patterns)
            for path in bare
        )

    def __str__(self) -> str:
        return f"{','.join(self.methods) or '*'} {self.host}{self.path}"


def request_rule(option: str, given: object) -> RequestRule:
    """`option` is the name of the one that `given` is a value of."""

    def wrong(hint: str) -> UsageError:
        return UsageError(f"{flag(option)} cannot take {quote(given)}; {hint}")

    usual = "write 'METHOD HOST/PATH' in quotes, such as 'GET api.example.com/v1/*'"
    if not isinstance(given, str) or len(given) > _MAX_RULE or not given.strip():
        raise wrong(usual)
    *before, place = given.split()
    listed = ",".join(before).upper().replace("|", ",")
    methods = sorted(set(filter(None, listed.split(","))))
    if not all(re.fullmatch(r"\*|[A-Z][-A-Z_]*", each) for each in methods):
        raise wrong(f"{usual}, with %20 for a space in the path")
    if place.upper().split(",")[0] in _USUAL_METHODS or not place.isprintable():
        raise wrong(usual)
    for method in methods:
        if method in ("ANY", "ALL"):
            raise wrong("write * for every method")
        if method not in _USUAL_METHODS and (meant := _meant_method(method)):
            raise wrong(f"did you mean {meant}?")
    if place.lower().startswith(_SCHEMES):
        place = place.partition("://")[2]
    host, slash, path = place.partition("/")
    if "?" in place or "#" in place:
        raise wrong("rules do not see the query, so end the rule before the ? or #")
    if not host or "@" in host or (host.endswith(":") and path.startswith("/")):
        raise wrong(usual)
    if hosts.address_of(host) and re.match(r"\d{1,3}/", path) and host.endswith((".0", "::")):
        raise wrong("it takes one address, not a range; for a path, put the port before it")
    path = slash + path if slash else "/*"
    if without_dots(path) != path:
        raise wrong(f"write the path without . and ..: {quote(without_dots(path))}")
    pattern = "*".join(_escaped(text.encode(piece)) for piece in re.split(r"\*+", path))
    where = hosts.rule(option, host)
    try:
        return RequestRule(() if "*" in methods else tuple(methods), where, pattern)
    except ValueError as error:
        raise wrong(f"{error}, so use a * for the odd part") from None


def _meant_method(method: str) -> str | None:
    """A deny with a slip in it would deny nothing. Other methods, such as WebDAV's, are fine."""
    real = ("PROPPATCH", "SEARCH", "REPORT", "PURGE", "LIST", "RELEASE")
    near = nearest(method, map(str.lower, _USUAL_METHODS))
    is_close = near and method not in real and abs(len(near) - len(method)) <= 1
    return near.upper() if near and is_close else None


@dataclass(frozen=True, slots=True)
class SecretRule:
    """A value of --secret."""

    name: str
    """Of the variable."""
    host: HostRule

    def __str__(self) -> str:
        return f"{self.name}@{self.host}"


def secret_rule(given: object) -> SecretRule:
    """Its errors quote no part of `given` that may be the secret itself."""
    name, at_sign, place = given.strip().rpartition("@") if isinstance(given, str) else ("", "", "")
    if not at_sign or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,255}", name):
        raise UsageError(
            "--secret takes NAME@HOST, such as GITHUB_TOKEN@api.github.com; "
            "NAME is the variable that holds the value, not the value itself"
        )
    if place.lower().startswith("https://"):
        place = place.partition("://")[2].removesuffix("/")
    host = hosts.rule("secret", place)
    where, hint = host.hosts, None
    if where == "*" or (not isinstance(where, str) and where.num_addresses > 1):
        hint = "name each host that may have the secret"
    elif isinstance(where, str) and where.startswith("*.") and where.count(".") == 1:
        hint = "anyone can have a name there, so name a domain, as in '*.example.com'"
    elif host.is_local and (host.ports is None or len(host.ports) > 1):
        hint = "name the one port that may have the secret, as in localhost:8080"
    if hint:
        raise UsageError(f"--secret cannot take the host {quote(place)}; {hint}")
    return SecretRule(name, host)
