"""The options of a sandbox, declared once for flags, keywords and help."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from chimera import text
from chimera.errors import UsageError
from chimera.policy.model import NETS, ON_DENY, Policy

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
    Option("tmpfs", "PATH", "put an empty folder at PATH, which is never kept", many=True),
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
    Option("rootfs", "DIR", "use DIR as the root folder, copy-on-write"),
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
        from chimera.policy import keys

        every = dict.fromkeys(name for each, _ in layers for name in each.agent)
        policy = policy._replace(agent=tuple(every))
        policy = policy.plus(keys.needed(policy, home))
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


def flag_of(field: str) -> str:
    """The option that gives a field of the policy."""
    special = {"hide_patterns": "--hide", "mapped": "SRC:DEST", "imported": "--only"}
    return {**special, "agent": "--profile"}.get(field, "--" + field.replace("_", "-"))


def _wrong(flag: str, wanted: str, value: Any) -> UsageError:
    from chimera.policy import values

    return UsageError(f"{flag.replace('_', '-')} takes {wanted}, not {values.spelled(value)}")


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
