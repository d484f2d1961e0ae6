"""The options of a sandbox, declared once for flags, keywords and help."""

from __future__ import annotations

import os

from chimera import text
from chimera.errors import UsageError
from chimera.policy.model import CALL_FIELDS, ON_DENY, PATH_FIELDS, SIZE_FIELDS, Policy
from chimera.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

ENGINES = ("auto", "kernel", "dispatch", "translate")
MOST_VALUES = 10_000


class Option(Record):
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
    Option("from_", "ID", "start from a copy of this workspace"),
    Option("name", "NAME", "name the workspace; the name serves wherever an ID does"),
    Option("hide", "PATH", "make PATH unreadable", many=True),
    Option("show", "PATH", "exempt PATH from the default hiding of credentials", many=True),
    Option("env", "NAME[=VALUE]", "pass a withheld variable, or set one", many=True),
    Option("ro", "PATH", "make PATH read-only", many=True),
    Option("rw", "PATH", "write PATH straight through to the host", many=True),
    Option("socket", "PATH", "let the guest connect to this host socket", many=True),
    Option("net", "host|none", "the host's network (default), or only a private loopback"),
    Option("timeout", "SECONDS", "end the command after this long; 90s, 10m and 2h work too"),
    Option("mem", "SIZE", "limit the memory in use, such as 512M or 2G"),
    Option("cpu", "CPUS", "limit processor time to this many processors, such as 0.5"),
    Option("pids", "COUNT", "limit the number of processes and threads"),
    Option("disk", "SIZE", "limit the size of the workspace"),
    Option("io_rbps", "SIZE", "limit reading from disks to this much a second"),
    Option("io_wbps", "SIZE", "limit writing to disks to this much a second"),
    Option("rootfs", "DIR", "use DIR as the root folder"),
    Option("device", "PATH", "let the guest use this device", many=True),
    Option("deny_syscall", "NAME", "refuse this system call", many=True),
    Option("allow_syscall", "NAME", "lift a default refusal, such as that of ptrace", many=True),
    Option("allow_exec", "PATH", "run only the programs at or below PATH", many=True),
    Option("on_deny", "refuse|ask|kill", "what a refused system call does (default refuse)"),
    Option("ask", "", "short for --on-deny ask"),
    Option("audit", "", "log every exec, open and connect"),
    Option("profile", "NAME|FILE", "take options from a TOML profile"),
    Option("engine", "NAME", "how the view is made: auto (default), kernel, dispatch or translate"),
    Option("strict", "", "refuse to run unless the kernel enforces every promise"),
)


class Settings(Record):
    """All options, checked. Paths are absolute, with their symlinks not yet resolved."""

    policy: Policy
    rm: bool = False
    workspace: str | None = None
    from_: str | None = None
    name: str | None = None
    engine: str = "auto"


def parse(given: Mapping[str, Any], cwd: bytes, home: bytes) -> Settings:
    """Check options that came as flags or as keywords, by option name."""
    values = {name: value for name, value in given.items() if value is not None}
    for name in values.keys() & {"rootfs", "device", "profile"}:
        raise UsageError(f"--{name} cannot be enforced; leave it out")
    fields: dict[str, Any] = {
        name: tuple(_path(name, item, cwd, home) for item in _several(name, values[name]))
        for name in PATH_FIELDS
        if name in values
    }
    if "env" in values:
        fields["env"] = _variables(values["env"])
    if "net" in values:
        fields["net"] = _choice("net", values["net"], ("host", "none"))
    fields.update({name: True for name in ("strict", "audit") if values.get(name)})
    fields.update({name: size(name, values[name]) for name in SIZE_FIELDS if name in values})
    for name in CALL_FIELDS:
        fields[name] = tuple(map(str, _several(name, values.get(name, ()))))
    if "pids" in values:
        fields["pids"] = int(values["pids"])
    if "cpu" in values:
        fields["cpu"] = float(values["cpu"])
    if "on_deny" in values or values.get("ask"):
        fields["on_deny"] = _choice("on_deny", values.get("on_deny", "ask"), ON_DENY)
    if "timeout" in values:
        fields["timeout"] = seconds(values["timeout"])
    settings = Settings(
        Policy(**fields),
        bool(values.get("rm")),
        values.get("workspace"),
        values.get("from_"),
        check_name(values["name"]) if "name" in values else None,
        _choice("engine", values.get("engine", "auto"), ENGINES),
    )
    if settings.workspace is not None and settings.rm:
        raise UsageError("--rm would discard the workspace that -w resumes; use --from with --rm")
    if settings.workspace is not None and settings.from_ is not None:
        raise UsageError("-w resumes a workspace and --from copies one; give one of them")
    return settings


def _several(name: str, value: Any) -> list[Any]:
    if isinstance(value, str | bytes | os.PathLike):
        return [value]
    try:
        items = list(value)
    except TypeError:
        raise UsageError(f"{name} takes a string or a list of them, not {value!r}") from None
    if len(items) > MOST_VALUES:
        raise UsageError(f"--{name} takes at most {MOST_VALUES:,} values")
    return items


def _bytes(name: str, value: Any) -> bytes:
    try:
        raw = os.fsencode(value)
    except (TypeError, UnicodeError):
        raise UsageError(f"{name} takes strings, not {value!r}") from None
    if b"\0" in raw:
        raise UsageError(f"a value of --{name} holds a NUL byte")
    return raw


def _path(name: str, value: Any, cwd: bytes, home: bytes) -> bytes:
    path = _bytes(name, value)
    if not path:
        raise UsageError(f"--{name} got an empty path; is a shell variable unset?")
    if path == b"~" or path.startswith(b"~/"):
        path = home + path[1:]
    return os.path.join(cwd, path)


def _variables(value: Any) -> tuple[bytes, ...]:
    if hasattr(value, "items"):
        entries = [
            _bytes("env", name) + (b"" if item is None else b"=" + _bytes("env", item))
            for name, item in value.items()
        ]
    else:
        entries = [_bytes("env", item) for item in _several("env", value)]
    if not all(entry.partition(b"=")[0] for entry in entries):
        raise UsageError("--env takes NAME or NAME=VALUE, and the name is missing")
    return tuple(entries)


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise UsageError(f"--{name} takes {' or '.join(choices)}, not {text.quote(str(value))}")
    return str(value)


def seconds(value: Any, flag: str = "--timeout") -> float:
    spelled = str(value).strip().lower()
    unit = {"s": 1, "m": 60, "h": 3600, "d": 86400}.get(spelled[-1:])
    try:
        amount = float(spelled[:-1]) * unit if unit else float(spelled)
    except ValueError:
        amount = 0
    if not 0 < amount < 1e9:
        raise UsageError(
            f"{flag} takes a positive time such as 600, 90s or 10m, not {text.quote(str(value))}"
        )
    return amount


def size(name: str, value: Any) -> int:
    spelled = str(value).strip().upper()
    power = "KMGT".find(spelled[-1:]) + 1
    return int(float(spelled[:-1] if power else spelled) * 1024**power)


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
