"""Every option of a sandbox, declared once as a field of `Policy` or of `Settings`.

A field's `Option` gives its flag, its key in profiles, its line in --help and in the reference,
its completion, and the checks on its value, both when typed and when read from a manifest.

To add an option, add a field to `Policy`, and read `policy.NAME` where it takes effect. Tests then
ask for its copies: the typed keyword of `Sandbox`, and `python tools/generate_reference.py`.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from chimera import text
from chimera.engines import registry
from chimera.policy import kinds, values
from chimera.policy.kinds import ACCESS as ACCESS
from chimera.policy.values import check_name as check_name
from chimera.policy.values import is_id as is_id
from chimera.policy.values import is_name as is_name
from chimera.policy.values import seconds as seconds

ENGINES = ("auto", *registry.ENGINES)
AGENTS = ("claude", "codex", "gemini", "aider")

# Help lists these options first, and then the others under these titles.
MOST_USED = ("rm", "workspace", "show", "hide", "net")
GROUPS = ("workspace", "files", "network", "limits", "permissions", "general")
WORKSPACE, FILES, NETWORK, LIMITS, PERMISSIONS, GENERAL = GROUPS


class Option(NamedTuple):
    """What a user can give as a flag, as a keyword of `Sandbox`, or as a key in a profile."""

    group: str
    kind: kinds.Kind
    help: str
    short: str = ""
    restricts: bool = False
    """It can only take from a guest. Any other option is dropped from an imported workspace."""
    in_profiles: bool = True
    name: str = ""
    """Filled in from the field's."""

    @property
    def flag(self) -> str:
        return values.flag(self.name)

    def load(self, name: str, stored: Any) -> Any:
        return self.kind.load(name, stored)


class DerivedField(NamedTuple):
    """A field of `Policy` that has no flag of its own."""

    flag: str
    """What messages call it."""
    load: Callable[[str, Any], Any]
    restricts: bool = False


AGENT = kinds.agents(AGENTS)
_KB, _MB = 1 << 10, 1 << 20
_Paths = tuple[bytes, ...]
_Words = tuple[str, ...]


class Policy(NamedTuple):
    """What a sandbox may see and do. A workspace stores it. None means "not given"."""

    hide: Annotated[
        _Paths,
        Option(
            FILES,
            kinds.PATTERNS,
            "make PATH unreadable; patterns such as '**/.env' work",
            restricts=True,
        ),
    ] = ()
    show: Annotated[
        _Paths,
        Option(FILES, kinds.PATHS, "show more of home or a drive; name a credential exactly"),
    ] = ()
    ro: Annotated[
        _Paths,
        Option(
            FILES,
            kinds.MAPPINGS,
            "make SRC read-only, or show it read-only at DEST",
            restricts=True,
        ),
    ] = ()
    rw: Annotated[
        _Paths, Option(FILES, kinds.MAPPINGS, "write SRC straight through to the host")
    ] = ()
    cow: Annotated[
        _Paths, Option(FILES, kinds.MAPPINGS, "show SRC copy-on-write, despite --ro or --only")
    ] = ()
    only: Annotated[
        _Paths,
        Option(
            FILES,
            kinds.ALLOWED_PATHS,
            "show only PATH, read-only, and what other options name",
            restricts=True,
        ),
    ] = ()
    tmpfs: Annotated[
        _Paths,
        Option(
            FILES,
            kinds.PATHS,
            "put an empty directory at PATH, which is never kept",
            restricts=True,
        ),
    ] = ()
    rootfs: Annotated[
        bytes | None,
        Option(FILES, kinds.path("DIR"), "use DIR as the root directory, copy-on-write"),
    ] = None

    net: Annotated[
        str | None,
        Option(
            NETWORK,
            kinds.choice("host", "none", "nat"),
            "the host's network; only a loopback; the internet too (default)",
        ),
    ] = None
    """None is `nat`, unless `allow_host`, `allow_http` or `on_deny` makes an allowlist."""
    allow_host: Annotated[
        _Words, Option(NETWORK, kinds.rules("HOST[:PORT]"), "allow this host, and close all others")
    ] = ()
    deny_host: Annotated[
        _Words,
        Option(
            NETWORK,
            kinds.rules("HOST[:PORT]"),
            "refuse this name, *.domain, address or range",
            restricts=True,
        ),
    ] = ()
    publish: Annotated[
        _Words,
        Option(NETWORK, kinds.rules("PORT[:INSIDE]"), "let the host reach a port, on 127.0.0.1"),
    ] = ()
    allow_http: Annotated[
        _Words, Option(NETWORK, kinds.rules("RULE"), "allow 'METHOD HOST/PATH', and close the rest")
    ] = ()
    deny_http: Annotated[
        _Words,
        Option(
            NETWORK,
            kinds.rules("RULE"),
            "refuse requests that match 'METHOD HOST/PATH'",
            restricts=True,
        ),
    ] = ()
    secret: Annotated[
        _Words,
        Option(
            NETWORK, kinds.rules("NAME@HOST"), "put this variable's value only in requests to HOST"
        ),
    ] = ()
    judge: Annotated[
        str | None,
        Option(
            NETWORK, kinds.phrase("POLICY"), "have a model decide the requests that no rule matches"
        ),
    ] = None
    judge_url: Annotated[
        str | None,
        Option(NETWORK, kinds.JUDGE_URL, "the judge's OpenAI-compatible or Anthropic endpoint"),
    ] = None
    judge_model: Annotated[
        str | None, Option(NETWORK, kinds.phrase("NAME"), "the judge's model")
    ] = None
    record: Annotated[
        bytes | None,
        Option(
            NETWORK, kinds.path("FILE.har"), "keep the inspected requests, with secrets redacted"
        ),
    ] = None

    timeout: Annotated[
        float | None,
        Option(
            LIMITS,
            kinds.SECONDS,
            "end the command after this long; 90s, 10m and 2h work too",
            restricts=True,
        ),
    ] = None
    mem: Annotated[
        int | None,
        Option(
            LIMITS,
            kinds.size(4 * _MB, is_memory=True),
            "limit the memory in use, such as 512M, 2G or 60%",
            restricts=True,
        ),
    ] = None
    cpu: Annotated[
        float | None,
        Option(
            LIMITS,
            kinds.CPUS,
            "limit processor time to this many processors, such as 0.5",
            restricts=True,
        ),
    ] = None
    pids: Annotated[
        int | None,
        Option(LIMITS, kinds.COUNT, "limit the number of processes and threads", restricts=True),
    ] = None
    disk: Annotated[
        int | None,
        Option(LIMITS, kinds.size(64 * _KB), "limit the size of the workspace", restricts=True),
    ] = None
    io_rbps: Annotated[
        int | None,
        Option(
            LIMITS, kinds.RATE, "limit reading from disks to this much a second", restricts=True
        ),
    ] = None
    io_wbps: Annotated[
        int | None,
        Option(LIMITS, kinds.RATE, "limit writing to disks to this much a second", restricts=True),
    ] = None

    env: Annotated[
        tuple[bytes, ...],
        Option(PERMISSIONS, kinds.VARIABLES, "pass a withheld variable, or set one"),
    ] = ()
    """The last entry for a name wins."""
    socket: Annotated[
        _Paths, Option(PERMISSIONS, kinds.PATHS, "let the guest connect to this host socket")
    ] = ()
    device: Annotated[
        _Paths, Option(PERMISSIONS, kinds.PATHS, "let the guest use this device")
    ] = ()
    deny_syscall: Annotated[
        _Words, Option(PERMISSIONS, kinds.SYSCALLS, "refuse this system call", restricts=True)
    ] = ()
    allow_syscall: Annotated[
        _Words,
        Option(PERMISSIONS, kinds.SYSCALLS, "lift a default refusal, such as that of ptrace"),
    ] = ()
    allow_exec: Annotated[
        _Paths,
        Option(
            PERMISSIONS,
            kinds.ALLOWED_PATHS,
            "run only the programs at or below PATH",
            restricts=True,
        ),
    ] = ()
    on_deny: Annotated[
        str | None,
        Option(
            PERMISSIONS,
            kinds.choice("refuse", "ask", "kill"),
            "what a refused call, host or request does (default refuse)",
        ),
    ] = None
    audit: Annotated[
        bool | None,
        Option(PERMISSIONS, kinds.SWITCH, "log every exec, open and connect", restricts=True),
    ] = None
    guard: Annotated[
        bool | None,
        Option(
            PERMISSIONS,
            kinds.SWITCH,
            "have root's `chimera guard` record the sandbox and enforce denials",
            restricts=True,
        ),
    ] = None

    pin: Annotated[
        bool | None,
        Option(
            WORKSPACE,
            kinds.SWITCH,
            "show the project as it is now, whatever the host does to it later",
            restricts=True,
        ),
    ] = None
    live: Annotated[
        bool | None,
        Option(
            WORKSPACE,
            kinds.SWITCH,
            "never pin the project, even for an agent or after a guest's commit",
            restricts=True,
        ),
    ] = None
    strict: Annotated[
        bool | None,
        Option(
            GENERAL,
            kinds.SWITCH,
            "refuse to run unless the kernel enforces every promise",
            restricts=True,
        ),
    ] = None

    hide_patterns: Annotated[
        tuple[tuple[bytes, bytes], ...], DerivedField("--hide", kinds.load_patterns, restricts=True)
    ] = ()
    """Each is a directory, and a pattern for the paths below it."""
    mapped: Annotated[
        tuple[tuple[str, bytes, bytes], ...], DerivedField("SRC:DEST", kinds.load_mappings)
    ] = ()
    """Each SRC:DEST, after the name of its option. `ro`, `rw` and `cow` have the plain paths."""
    imported: Annotated[_Paths, DerivedField("--only", kinds.PATHS.load)] = ()
    """The paths in `ro`, `only` and `allow_exec` that came with a workspace from elsewhere.

    By themselves they restrict. Beside the user's own --only or --allow-exec they would grant.
    """
    agent: Annotated[_Words, DerivedField("--profile", AGENT.load)] = ()
    """Those whose logins are shown, and carried back. Only a profile can name one."""

    @property
    def has_network_rule(self) -> bool:
        return bool(self.judge) or any(getattr(self, name) for name in RULE_FIELDS)

    @property
    def is_relayed(self) -> bool:
        """Whether the guests' connections go through the supervisor."""
        return self.net in (None, "nat") or self.has_network_rule

    @property
    def has_default_network(self) -> bool:
        """Whether it is `nat`, with nothing added or taken away."""
        return self.net in (None, "nat") and not (self.has_network_rule or self.asks_about_hosts)

    @property
    def asks_about_hosts(self) -> bool:
        return self.net is None and self.on_deny == "ask"

    @property
    def has_own_network(self) -> bool:
        return self.net == "none" or self.is_relayed

    @property
    def rearranges(self) -> bool:
        """Whether the guest has anything at another place than the host has it."""
        return bool(self.rootfs or self.mapped or self.only or self.tmpfs)

    def sources(self, name: str) -> tuple[bytes, ...]:
        """The host paths that an option names, plainly or as the SRC of SRC:DEST."""
        return (*getattr(self, name), *(src for option, src, _ in self.mapped if option == name))

    def plus(self, more: "Policy") -> "Policy":
        """This policy with later options added: lists grow, single values are replaced."""
        merged = self._without_outdone(more)
        for name, value in more._asdict().items():
            if isinstance(value, tuple):
                again = set(value)
                merged[name] = (*(item for item in merged[name] if item not in again), *value)
            elif value is not None:
                merged[name] = value
        both = Policy(**merged)
        if both.net == "host" and both.has_network_rule:  # No rule holds on the host's network.
            return both._replace(net="nat" if more.net else None)
        if more.asks_about_hosts and self.net == "host" and self.on_deny != "ask":
            return both._replace(net=None)
        if self.asks_about_hosts and not (both.asks_about_hosts or both.net):
            # To stop asking is not to open what was asked about.
            if not (both.allow_host or both.allow_http or both.judge):
                return both._replace(net="none")
        return both

    def _without_outdone(self, more: "Policy") -> dict[str, Any]:
        fields = self._asdict()

        def drop(name: str, outdone: set[Any]) -> None:
            fields[name] = tuple(item for item in fields[name] if item not in outdone)

        covered = {dest for _, _, dest in more.mapped}
        for group in _EXCLUSIVE:
            later = covered.union(*(getattr(more, name) for name in group))
            for name in group:
                drop(name, later)
        covered.update(*(getattr(more, name) for name in _EXCLUSIVE[0]))
        drop("mapped", {each for each in self.mapped if each[2] in covered})
        if more.only or more.rootfs:
            drop("only", set(self.imported))
        if more.allow_exec:
            drop("allow_exec", set(self.imported))
        if more.agent:  # A workspace does not hand one agent's login on to the next.
            fields["agent"] = ()
        if more.pin or more.live:
            fields.update(pin=None, live=None)
        if more.net:  # It says anew what is open.
            fields["allow_host"] = ()
        if more.net == "none":
            fields.update(allow_http=(), publish=())
        if more.publish:
            ports = {each.partition(":")[0] for each in more.publish}
            drop("publish", {each for each in self.publish if each.partition(":")[0] in ports})
        drop("imported", {*more.ro, *more.only, *more.allow_exec})
        return fields

    def bounds(self) -> "Policy":
        """The options that a later one replaces or outdoes, and that name no path of a guest's."""
        names = [each.name for each in OPTIONS if each.group in (NETWORK, LIMITS)]
        names += ["on_deny", "deny_syscall"]
        return Policy(**{name: getattr(self, name) for name in names})

    def restrictions(self) -> "Policy":
        """What is left without the grants: the policy of a workspace from elsewhere."""
        # A `nat` would keep open what the user's own later rules are to close.
        return Policy(
            net="none" if self._narrows_network() else None,
            on_deny=self.on_deny if self.on_deny == "kill" else None,
            imported=tuple(dict.fromkeys((*self.ro, *self.only, *self.allow_exec))),
            **{name: getattr(self, name) for name, field in _FIELDS.items() if field.restricts},
        )

    def _narrows_network(self) -> bool:
        """Whether some of the internet is closed by other means than deny rules."""
        if self.net == "none" or self.asks_about_hosts or self.judge:
            return True
        if self.net is None and self.allow_http:
            return True
        if not self.allow_host:
            return False
        from chimera.policy import hosts

        named = [hosts.rule("allow_host", each).hosts for each in self.allow_host]
        is_near = (
            each == hosts.LOCALHOST if isinstance(each, str) else not each.is_global
            for each in named
        )
        return "*:*" not in self.allow_host and not (self.net == "nat" and all(is_near))

    def to_json(self) -> dict[str, object]:
        return {name: value for name, value in self._asdict().items() if value}

    @staticmethod
    def from_json(stored: Any) -> "Policy":
        """Raises ValueError. A rule that is not understood is never skipped."""
        if not isinstance(stored, dict):
            raise ValueError("the policy is no object")
        fields: dict[str, Any] = {}
        for name, value in stored.items():
            try:
                fields[name] = _FIELDS[name].load(name, value)
            except (KeyError, ValueError):
                raise ValueError(f"the policy's {text.quote(name)} is not understood") from None
        return Policy(**fields)


class Settings(NamedTuple):
    """All options of a run, checked: its policy, and those that no workspace stores.

    Paths are absolute, with their symlinks not yet resolved.
    """

    policy: Policy
    rm: Annotated[bool, Option(WORKSPACE, kinds.SWITCH, "discard the workspace at exit")] = False
    workspace: Annotated[
        str | None,
        Option(
            WORKSPACE,
            kinds.unchecked("ID"),
            "resume this workspace, with its stored policy",
            short="-w",
            in_profiles=False,
        ),
    ] = None
    from_: Annotated[
        str | None,
        Option(
            WORKSPACE,
            kinds.unchecked("ID"),
            "start from a copy of this workspace, or of a URL or an exported file",
            in_profiles=False,
        ),
    ] = None
    name: Annotated[
        str | None,
        Option(
            WORKSPACE,
            kinds.WORKSPACE_NAME,
            "name the workspace; the name serves wherever an ID does",
            in_profiles=False,
        ),
    ] = None
    engine: Annotated[
        str,
        Option(
            GENERAL,
            kinds.choice(*ENGINES)._replace(metavar="NAME"),
            f"one of {', '.join(ENGINES)}; the default is auto",
        ),
    ] = "auto"
    project: bytes | None = None
    """The one to show, for a caller that has its working directory from an imported manifest."""


# These two stand for other options, so they have no field.
_ASK = Option(PERMISSIONS, kinds.SWITCH, "short for --on-deny ask", name="ask")
_PROFILE = Option(
    GENERAL,
    kinds.unchecked("NAME|FILE", many=True),
    "take options from a TOML profile, such as pip",
    in_profiles=False,
    name="profile",
)


def _declared(record: type) -> dict[str, Option | DerivedField]:
    found = {}
    for name, hint in record.__annotations__.items():
        for field in getattr(hint, "__metadata__", ()):
            found[name] = field._replace(name=name) if isinstance(field, Option) else field
    return found


_FIELDS = _declared(Policy)
OPTIONS = tuple(
    each
    for each in (*_declared(Settings).values(), *_FIELDS.values(), _ASK, _PROFILE)
    if isinstance(each, Option)
)
BY_NAME = {option.name: option for option in OPTIONS}
PATH_FIELDS, SIZE_FIELDS, RULE_FIELDS = (
    tuple(option.name for option in OPTIONS if option.kind.family == family)
    for family in ("paths", "size", "rules")
)
# A value is in one list of such a group, and the later option says which.
_EXCLUSIVE = ((*ACCESS, "tmpfs"), ("deny_syscall", "allow_syscall"))


def grouped_options() -> dict[str, list[Option]]:
    """The options as help lists them, by title."""
    others = [option for option in OPTIONS if option.name not in MOST_USED]
    return {
        "most used": [BY_NAME[name] for name in MOST_USED],
        **{title: [option for option in others if option.group == title] for title in GROUPS},
    }


def flag_of(field: str) -> str:
    """The option that gives a field of the policy."""
    return _FIELDS[field].flag
