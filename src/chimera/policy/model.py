"""The policy of one sandbox."""

from __future__ import annotations

from typing import Any, NamedTuple

from chimera import paths, text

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
    """Each is a folder, and a pattern for the paths below it."""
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
