"""The options of a sandbox, declared once for flags, keywords and help.

The policy of one sandbox.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from chimera import paths, text
from chimera.errors import UsageError

ACCESS = ("ro", "rw", "cow")
"""What can become of a write. These options also take SRC:DEST."""
PATH_FIELDS = (*ACCESS, "hide", "show", "socket", "device", "only", "tmpfs", "allow_exec")
SIZE_FIELDS = ("mem", "disk", "io_rbps", "io_wbps")
CALL_FIELDS = ("deny_syscall", "allow_syscall")
ON_DENY = ("refuse", "ask", "kill")
AGENTS = ("claude", "codex", "gemini", "aider")
NETS = ("host", "none", "nat")
RULE_FIELDS = ("allow_host", "deny_host", "allow_http", "deny_http", "secret", "publish")
JUDGE_FIELDS = ("judge", "judge_url", "judge_model")

# A value is in one list of such a group, and the later option says which.
_EXCLUSIVE = ((*ACCESS, "tmpfs"), CALL_FIELDS)
# What is not named here is a grant, so a new field is dropped on import until it is judged.
_RESTRICTING = (
    *("hide", "hide_patterns", "ro", "only", "tmpfs", "allow_exec", "deny_syscall"),
    *("deny_host", "deny_http"),
    *("timeout", "strict", "audit", "guard", "pin", "live", "cpu", "pids", *SIZE_FIELDS),
)


class Policy(NamedTuple):
    """Fields bear the names of their options. None means that the option was not given."""

    hide: tuple[bytes, ...] = ()
    show: tuple[bytes, ...] = ()
    ro: tuple[bytes, ...] = ()
    rw: tuple[bytes, ...] = ()
    socket: tuple[bytes, ...] = ()
    env: tuple[bytes, ...] = ()
    """`NAME` passes a variable, `NAME=VALUE` sets it. The last entry for a name wins."""
    net: str | None = None
    """None is `nat`, unless `allow_host`, `allow_http` or `on_deny` makes an allowlist."""
    timeout: float | None = None
    strict: bool | None = None
    mem: int | None = None
    """In bytes, as `disk` is. The two rates are in bytes a second."""
    cpu: float | None = None
    """In processors."""
    pids: int | None = None
    disk: int | None = None
    io_rbps: int | None = None
    io_wbps: int | None = None
    deny_syscall: tuple[str, ...] = ()
    """Like `allow_syscall`, it holds only names that this machine's table has."""
    allow_syscall: tuple[str, ...] = ()
    allow_exec: tuple[bytes, ...] = ()
    on_deny: str | None = None
    audit: bool | None = None
    guard: bool | None = None
    hide_patterns: tuple[tuple[bytes, bytes], ...] = ()
    """Each is a directory, and a pattern for the paths below it."""
    cow: tuple[bytes, ...] = ()
    mapped: tuple[tuple[str, bytes, bytes], ...] = ()
    """Each SRC:DEST, after the name of its option. `ro`, `rw` and `cow` have the plain paths."""
    rootfs: bytes | None = None
    only: tuple[bytes, ...] = ()
    tmpfs: tuple[bytes, ...] = ()
    device: tuple[bytes, ...] = ()
    imported: tuple[bytes, ...] = ()
    """The paths in `ro`, `only` and `allow_exec` that came with a workspace from elsewhere.

    By themselves they restrict. Beside the user's own --only or --allow-exec they would grant.
    """
    allow_host: tuple[str, ...] = ()
    """This and the next five are spelled as `policy.network` has it."""
    deny_host: tuple[str, ...] = ()
    allow_http: tuple[str, ...] = ()
    deny_http: tuple[str, ...] = ()
    secret: tuple[str, ...] = ()
    publish: tuple[str, ...] = ()
    judge: str | None = None
    judge_url: str | None = None
    judge_model: str | None = None
    record: bytes | None = None
    agent: tuple[str, ...] = ()
    """Those whose logins are shown, and carried back. Only a profile can name one."""
    pin: bool | None = None
    live: bool | None = None
    """Of this and `pin`, the later option switches the other off."""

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

    def plus(self, more: Policy) -> Policy:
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
            return (
                both
                if both.allow_host or both.allow_http or both.judge
                else both._replace(net="none")
            )
        return both

    def _without_outdone(self, more: Policy) -> dict[str, Any]:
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

    def bounds(self) -> Policy:
        """The options that a later one replaces or outdoes, and that name no path of a guest's."""
        names: tuple[str, ...] = (
            "net",
            "on_deny",
            "deny_syscall",
            "timeout",
            "cpu",
            "pids",
            *SIZE_FIELDS,
        )
        names += (*RULE_FIELDS, *JUDGE_FIELDS, "record")
        return Policy(**{name: getattr(self, name) for name in names})

    def restrictions(self) -> Policy:
        """What is left without the grants: the policy of a workspace from elsewhere."""
        # A `nat` would keep open what the user's own later rules are to close.
        return Policy(
            net="none" if self._narrows_network() else None,
            on_deny=self.on_deny if self.on_deny == "kill" else None,
            imported=tuple(dict.fromkeys((*self.ro, *self.only, *self.allow_exec))),
            **{name: getattr(self, name) for name in _RESTRICTING},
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
    def from_json(stored: Any) -> Policy:
        """Raises ValueError. A rule that is not understood is never skipped."""
        if not isinstance(stored, dict):
            raise ValueError("the policy is no object")
        fields: dict[str, Any] = {}
        for name, value in stored.items():
            try:
                fields[name] = _stored(name, value)
            except ValueError:
                raise ValueError(f"the policy's {text.quote(name)} is not understood") from None
        return Policy(**fields)


def _stored(name: str, value: Any) -> Any:
    if name in PATH_FIELDS or name == "imported":
        return tuple(map(_path, _list(value)))
    if name in ("rootfs", "record"):
        return _path(value)
    if name in (*RULE_FIELDS, *JUDGE_FIELDS):
        from chimera.policy import network

        if name in JUDGE_FIELDS:
            return network.judging(name, value)
        return network.rules(name, _list(value))
    if name == "agent":
        _require(all(each in AGENTS for each in _list(value)))
        return tuple(value)
    if name == "env":
        return tuple(map(_bytes, _list(value)))
    if name == "hide_patterns":
        return tuple((_path(top), _bytes(rest)) for top, rest in map(_list, _list(value)))
    if name == "mapped":
        rows = list(map(_list, _list(value)))
        _require(all(access in ACCESS for access, _, _ in rows))
        return tuple((access, _path(source), _path(dest)) for access, source, dest in rows)
    if name in CALL_FIELDS:
        from chimera.policy import values

        return values.calls(name, [text.decode(_bytes(item)) for item in _list(value)])
    if name in (*SIZE_FIELDS, "pids"):
        _require(type(value) is int and 0 < value < 1 << 63)
    elif name in ("timeout", "cpu"):
        _require(type(value) in (int, float) and 0 < value < 1e9)
    elif name in ("pin", "live", "strict", "audit", "guard"):
        _require(value is True)
    else:
        _require(value in {"on_deny": ON_DENY, "net": NETS}.get(name, ()))
    return value


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _list(value: Any) -> list[Any]:
    _require(isinstance(value, list))
    return list(value)


def _bytes(value: Any) -> bytes:
    _require(isinstance(value, str) and value != "" and "\0" not in value)
    return text.encode(value)


def _path(value: Any) -> bytes:
    path = _bytes(value)
    _require(paths.is_normal(path))
    return path


ENGINES = ("auto", "kernel", "dispatch", "translate")


class Option(NamedTuple):
    name: str
    value: str
    """What help calls the value. Empty for a switch."""
    help: str
    many: bool = False
    short: str = ""

    @property
    def flag(self) -> str:
        return "--" + self.name.rstrip("_").replace("_", "-")


OPTIONS = (
    Option("rm", "", "discard the workspace at exit"),
    Option("workspace", "ID", "resume this workspace, with its stored policy", short="-w"),
    Option("from_", "ID", "start from a copy of this workspace, or of a URL or an exported file"),
    Option("name", "NAME", "name the workspace; the name serves wherever an ID does"),
    Option("pin", "", "show the project as it is now, whatever the host does to it later"),
    Option("live", "", "never pin the project, even for an agent or after a guest's commit"),
    Option("hide", "PATH", "make PATH unreadable; patterns such as '**/.env' work", many=True),
    Option("show", "PATH", "show more of home or a drive; name a credential exactly", many=True),
    Option("env", "NAME[=VALUE]", "pass a withheld variable, or set one", many=True),
    Option("ro", "SRC[:DEST]", "make SRC read-only, or show it read-only at DEST", many=True),
    Option("rw", "SRC[:DEST]", "write SRC straight through to the host", many=True),
    Option("cow", "SRC[:DEST]", "show SRC copy-on-write, despite --ro or --only", many=True),
    Option("only", "PATH", "show only PATH, read-only, and what other options name", many=True),
    Option("tmpfs", "PATH", "put an empty directory at PATH, which is never kept", many=True),
    Option("socket", "PATH", "let the guest connect to this host socket", many=True),
    Option(
        "net", "host|none|nat", "the host's network; only a loopback; the internet too (default)"
    ),
    Option("allow_host", "HOST[:PORT]", "allow this host, and close all others", many=True),
    Option("deny_host", "HOST[:PORT]", "refuse this name, *.domain, address or range", many=True),
    Option("publish", "PORT[:INSIDE]", "let the host reach a port, on 127.0.0.1", many=True),
    Option("allow_http", "RULE", "allow 'METHOD HOST/PATH', and close the rest", many=True),
    Option("deny_http", "RULE", "refuse requests that match 'METHOD HOST/PATH'", many=True),
    Option("secret", "NAME@HOST", "put this variable's value only in requests to HOST", many=True),
    Option("judge", "POLICY", "have a model decide the requests that no rule matches"),
    Option("judge_url", "URL", "the judge's OpenAI-compatible or Anthropic endpoint"),
    Option("judge_model", "NAME", "the judge's model"),
    Option("record", "FILE.har", "keep the inspected requests, with secrets redacted"),
    Option("timeout", "SECONDS", "end the command after this long; 90s, 10m and 2h work too"),
    Option("mem", "SIZE", "limit the memory in use, such as 512M, 2G or 60%"),
    Option("cpu", "CPUS", "limit processor time to this many processors, such as 0.5"),
    Option("pids", "COUNT", "limit the number of processes and threads"),
    Option("disk", "SIZE", "limit the size of the workspace"),
    Option("io_rbps", "SIZE", "limit reading from disks to this much a second"),
    Option("io_wbps", "SIZE", "limit writing to disks to this much a second"),
    Option("rootfs", "DIR", "use DIR as the root directory, copy-on-write"),
    Option("device", "PATH", "let the guest use this device", many=True),
    Option("deny_syscall", "NAME", "refuse this system call", many=True),
    Option("allow_syscall", "NAME", "lift a default refusal, such as that of ptrace", many=True),
    Option("allow_exec", "PATH", "run only the programs at or below PATH", many=True),
    Option(
        "on_deny", "refuse|ask|kill", "what a refused call, host or request does (default refuse)"
    ),
    Option("ask", "", "short for --on-deny ask"),
    Option("audit", "", "log every exec, open and connect"),
    Option("guard", "", "have root's `chimera guard` record the sandbox and enforce denials"),
    Option("profile", "NAME|FILE", "take options from a TOML profile, such as pip", many=True),
    Option("engine", "NAME", "how the view is made: auto (default), kernel, dispatch or translate"),
    Option("strict", "", "refuse to run unless the kernel enforces every promise"),
)


class Settings(NamedTuple):
    """All options, checked. Paths are absolute, with their symlinks not yet resolved."""

    policy: Policy
    rm: bool = False
    workspace: str | None = None
    from_: str | None = None
    name: str | None = None
    engine: str = "auto"
    project: bytes | None = None
    """The one to show, for a caller that has its working directory from an imported manifest."""


# What a run has that a workspace does not store. Of these, a profile can give the first two.
_SETTINGS = ("rm", "engine", "workspace", "from_", "name")
_SWITCHES = ("rm", "strict", "audit", "guard", "pin", "live")
_CHOICES = {"net": NETS, "on_deny": ON_DENY, "engine": ENGINES}
_SIMPLE = frozenset((*_SETTINGS, *_SWITCHES, *_CHOICES, "ask", "timeout", "profile"))
_NAMES = frozenset(option.name for option in OPTIONS)


def parse(given: Mapping[str, Any], cwd: bytes, home: bytes) -> Settings:
    """Check options that came as flags or as keywords, by option name. They add to profiles."""
    values = {
        name: value
        for name, value in given.items()
        # A keyword that is left at False does not switch off what a profile asks for.
        if name in _NAMES and value is not None and not (value is False and name in _SWITCHES)
    }
    layers = [layer(values, cwd, home)]
    if "hide" in values:
        from chimera.policy import typos

        typos.check_hidden(layers[0][0])
    if "profile" in values:
        from chimera.policy import profiles

        layers[:0] = profiles.load(values["profile"], cwd, home)
    policy, rest = layers[0]
    for more, others in layers[1:]:
        policy, rest = policy.plus(more), rest | others
    if policy.agent:
        from chimera.policy.agents import api_keys

        every = dict.fromkeys(name for each, _ in layers for name in each.agent)
        policy = policy._replace(agent=tuple(every))
        policy = policy.plus(api_keys.needed(policy, home))
    # Nor does a profile's `false` switch off what a resumed workspace has stored.
    switches: dict[str, Any] = {
        name: getattr(policy, name) or None for name in _SWITCHES if name != "rm"
    }
    settings = Settings(policy._replace(**switches), **rest)
    if settings.workspace is not None and settings.rm:
        whose = "--rm" if "rm" in values else "the profile's rm"
        raise UsageError(
            f"{whose} would discard the workspace that -w resumes; use --from with --rm"
        )
    if settings.workspace is not None and settings.from_ is not None:
        raise UsageError("-w resumes a workspace and --from copies one; give one of them")
    return settings


def layer(values: Mapping[str, Any], cwd: bytes, home: bytes) -> tuple[Policy, dict[str, Any]]:
    """Options that were given together: their policy, and the other fields of `Settings`."""
    found = {name: values[name] for name in ("workspace", "from_") if name in values}
    if not _SIMPLE.issuperset(values):
        from chimera.policy import fields

        found |= fields.of(values, cwd, home)
    for name in values.keys() & _CHOICES:
        found[name] = _choice(name, values[name])
    for name in values.keys() & _SWITCHES:
        found[name] = _switch(name, values[name])
    if "ask" in values and (callable(values["ask"]) or _switch("ask", values["ask"])):
        if found.setdefault("on_deny", "ask") != "ask":
            raise UsageError(f"--ask contradicts --on-deny {found['on_deny']}; give one of them")
    if "timeout" in values:
        found["timeout"] = seconds(values["timeout"])
    if "name" in values:
        found["name"] = check_name(values["name"])
    rest = {name: found.pop(name) for name in _SETTINGS if name in found}
    policy = Policy(**found)
    if policy.pin and policy.live:
        raise UsageError("--pin holds the project still and --live follows the host; give one")
    if policy.net == "host" and policy.has_network_rule:
        raise UsageError("no network rule can hold with --net host; leave that out, or use nat")
    return policy, rest


def grouped() -> dict[str, list[Option]]:
    """The options as help lists them, by title."""
    return {"sandbox": list(OPTIONS)}


def flag_of(field: str) -> str:
    """The option that gives a field of the policy."""
    special = {"hide_patterns": "--hide", "mapped": "SRC:DEST", "imported": "--only"}
    return {**special, "agent": "--profile"}.get(field, "--" + field.replace("_", "-"))


def _wrong(flag: str, wanted: str, value: Any) -> UsageError:
    from chimera.policy import values

    return UsageError(f"{flag.replace('_', '-')} takes {wanted}, not {values.quote(value)}")


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise _wrong(f"--{name}", "true or false, without quotes", value)
    return bool(value)


def _choice(name: str, value: Any) -> str:
    word = value.strip().lower() if isinstance(value, str) else ""
    if word not in _CHOICES[name]:
        raise _wrong(f"--{name}", " or ".join(_CHOICES[name]), value)
    return word


def seconds(value: Any, flag: str = "--timeout") -> float:
    try:
        spelled = str(value).strip().lower()
        unit = {"s": 1, "m": 60, "h": 3600, "d": 86400}.get(spelled[-1:])
        amount = float(spelled[:-1]) * unit if unit else float(spelled)
    except ValueError:
        amount = 0
    if not 0 < amount < 1e9:
        raise _wrong(flag, "a positive time such as 600, 90s or 10m", value)
    return amount


def is_name(name: str) -> bool:
    plain = name.replace("-", "").replace("_", "").replace(".", "")
    return name.isascii() and plain.isalnum() and name[0].isalnum() and len(name) <= 64


def is_id(word: str) -> bool:
    return len(word) == 8 and not word.strip("0123456789abcdef")


def check_name(name: Any) -> str:
    if not isinstance(name, str) or not is_name(name):
        raise UsageError(
            f"{text.quote(str(name))} cannot be a name: use up to 64 letters, digits, '.', '_' "
            "and '-', starting with a letter or digit"
        )
    if is_id(name):
        raise UsageError(f"the name {name} looks like a workspace id; choose another")
    return name
