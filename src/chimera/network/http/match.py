"""Where a request goes and what the rules say about it. It does no I/O."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from chimera import text
from chimera.network.http import messages
from chimera.network.http.messages import HttpRequest, RequestError
from chimera.policy import hosts, requests
from chimera.policy.hosts import Target
from chimera.policy.requests import RequestRule

_METHOD = re.compile(rb"[-!#$%&'*+.^_`|~0-9A-Za-z]{1,64}")
_TARGET = re.compile(rb'/[!"$-~]*|\*')
_ABSOLUTE = re.compile(rb"(?i)https?://([^/?#]*)(.*)")
_AUTHORITY = re.compile(rb"(\[[0-9A-Fa-f:.]+\]|[-\w.]+)(?::(\d{0,5}))?")
_OTHER_METHODS = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_METHOD_PARAMETER = re.compile(rb"[?&;][+ ]*[_.+ ]method=[+ ]*(\w+)")
REROUTING = frozenset(
    b"x-original-url x-rewrite-url x-forwarded-host x-original-host x-host forwarded".split()
)
"""Headers that make some servers take another path or host than the request's own."""
_DECLINED_UPGRADES = (b"h2c", b"tls/")  # Clients offer these, and go on without them.
_MAX_SUGGESTION = 300


@dataclass(frozen=True, slots=True)
class Origin:
    """What a guest's connection leads to."""

    target: Target
    tls: bool
    server_name: bytes | None = None

    @property
    def usual_port(self) -> int:
        return 443 if self.tls else 80

    @property
    def authority(self) -> str:
        return str(self.target).removesuffix(f":{self.usual_port}")

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}"

    def host_in(self, authority: bytes) -> str | None:
        """The host as `authority` has it, if that names this origin."""
        found = _AUTHORITY.fullmatch(authority)
        if not found or int(found[2] or self.usual_port) != self.target.port:
            return None
        return found[1].decode().strip("[]").removesuffix(".") if self.is_named(found[1]) else None

    def is_named(self, host: bytes) -> bool:
        try:
            return hosts.canonical(host.decode("ascii")) == self.target.host
        except ValueError:
            return False


@dataclass(frozen=True, slots=True)
class RuleDecision:
    """What the HTTP rules say about one request."""

    is_allowed: bool | None
    """None if no rule matches."""
    rule: str | None
    why: str = ""
    """For the guest, if it is denied."""
    allow: str | None = None
    """The option that would allow it."""


def _refused(why: str) -> RuleDecision:
    """Whatever the rules say."""
    return RuleDecision(False, "default", why)


def normalize(request: HttpRequest, origin: Origin) -> RuleDecision | None:
    """Gives `request` an authority and a path without dots, or refuses it whatever the rules."""
    if request.method.upper() == b"CONNECT":
        return _refused("a tunnel cannot be inspected; connect without a proxy")
    claimed = [] if request.authority is None else [request.authority]
    if found := _ABSOLUTE.fullmatch(request.target):
        claimed.append(found[1])
        request.target = found[2] if found[2].startswith(b"/") else b"/" + found[2]
    if not (_METHOD.fullmatch(request.method) and _TARGET.fullmatch(request.target)):
        raise RequestError(400, "the request's method or target is not valid")
    length = messages.value_of(request.headers, b"content-length") or b"0"
    if not length.isdigit() or (length.strip(b"0") and not request.has_body):
        raise RequestError(400, "the request's Content-Length is not that of its body")
    request.authority = claimed[-1] if claimed else origin.authority.encode()
    path, mark, query = request.target.partition(b"?")
    if b"/." in path or b"/%" in path:
        request.target = requests.without_dots(path.decode()).encode() + mark + query

    wrong = [each for each in claimed if not origin.host_in(each)]
    if origin.server_name is not None and not origin.is_named(origin.server_name):
        wrong.append(origin.server_name)
    if wrong:
        why = f"it names {text.quote(wrong[0][:300])}, but its connection is to {origin.target}"
        return _refused(why)
    offers = messages.tokens(request.headers, b"upgrade")
    if messages.is_websocket(request.headers):
        if request.method != b"GET" or request.has_body:
            raise RequestError(400, "a WebSocket starts with a GET that has no body")
    elif not all(each.startswith(_DECLINED_UPGRADES) for each in offers):
        return _refused("only an upgrade to WebSocket can be inspected")
    return None


def path_of(request: HttpRequest) -> str:
    return "/" if request.target == b"*" else request.target.partition(b"?")[0].decode("latin-1")


def decide(
    request: HttpRequest, origin: Origin, allow: Sequence[RequestRule], deny: Sequence[RequestRule]
) -> RuleDecision:
    """For a normalized request, by the rules that cover its origin."""
    if not (allow or deny):
        return RuleDecision(None, None)
    try:
        paths = requests.readings(path_of(request))
    except ValueError as error:
        return _refused(f"{error}; send it with fewer escapes and dots")
    methods = _methods(request)
    for rule in deny:
        if any(rule.denies(method, paths) for method in methods):
            option = f"--deny-http {text.quote(str(rule))}"
            why = f"it matches {option}, which only the user can remove"
            return RuleDecision(False, option, why)
    found = [next((rule for rule in allow if rule.allows(each, paths)), None) for each in methods]
    if all(found):
        return RuleDecision(True, f"--allow-http {text.quote(str(found[0]))}")
    return RuleDecision(None, None)


def unless_download(
    request: HttpRequest, origin: Origin, queries: Sequence[str]
) -> RuleDecision | None:
    """Refuses a normalized request that could upload. At `queries`, a POST only asks."""
    methods = set(_methods(request))
    if methods <= {"GET", "HEAD"}:
        if not (request.has_body or messages.is_websocket(request.headers)):
            return None
    elif methods == {"POST"} and request.target.decode("latin-1") in queries:
        return None
    option = f"--allow-host {text.quote(str(origin.target).removesuffix(':443'))}"
    why = "an agent may only download from a registry"
    return RuleDecision(False, "the agent's profile", why, option)


def _methods(request: HttpRequest) -> list[str]:
    """Its own, and those that it asks the server to act on in its place."""
    found = [request.method]
    for name, value in request.headers:
        if name.lower().replace(b"_", b"-") in _OTHER_METHODS:
            found += [each.strip().upper() for each in value.split(b",")]
    found += map(bytes.upper, _METHOD_PARAMETER.findall(unquote_to_bytes(request.target)))
    return [each.decode("latin-1") for each in dict.fromkeys(found)]


def option_for(request: HttpRequest, origin: Origin) -> str:
    """The option that allows this request, and as little else as it can."""
    path = requests.normalised(path_of(request))
    if len(path) > _MAX_SUGGESTION:
        path = path[: path.rindex("/", 0, _MAX_SUGGESTION) + 1] + "*"
    methods = ",".join(_methods(request))
    if not re.fullmatch("[A-Z]+(,[A-Z]+){0,3}", methods):
        methods = "*"
    return f"--allow-http {text.quote(f'{methods} {origin.authority}{path}')}"
