"""The policy of one sandbox."""

from __future__ import annotations

from chimera import paths, text
from chimera.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PATH_FIELDS = ("hide", "show", "ro", "rw", "socket", "allow_exec")
SIZE_FIELDS = ("mem", "disk", "io_rbps", "io_wbps")
CALL_FIELDS = ("deny_syscall", "allow_syscall")
ON_DENY = ("refuse", "ask", "kill")


class Policy(Record):
    """Fields bear the names of their options. None means that the option was not given."""

    hide: tuple[bytes, ...] = ()
    show: tuple[bytes, ...] = ()
    ro: tuple[bytes, ...] = ()
    rw: tuple[bytes, ...] = ()
    socket: tuple[bytes, ...] = ()
    env: tuple[bytes, ...] = ()
    """`NAME` passes a variable, `NAME=VALUE` sets it. The last entry for a name wins."""
    net: str | None = None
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
    allow_syscall: tuple[str, ...] = ()
    allow_exec: tuple[bytes, ...] = ()
    on_deny: str | None = None
    audit: bool | None = None

    def plus(self, more: Policy) -> Policy:
        """This policy with later options added: lists grow, single values are replaced."""
        merged = self._asdict()
        for name, value in more._asdict().items():
            if isinstance(value, tuple):
                merged[name] = (*(item for item in merged[name] if item not in value), *value)
            elif value is not None:
                merged[name] = value
        # A path is one of the two, and the later option says which.
        merged["ro"] = tuple(
            path for path in merged["ro"] if path in more.ro or path not in more.rw
        )
        merged["rw"] = tuple(
            path for path in merged["rw"] if path in more.rw or path not in more.ro
        )
        return Policy(**merged)

    def restrictions(self) -> Policy:
        """What is left without the grants: the policy of a workspace from elsewhere."""
        net = self.net if self.net == "none" else None
        on_deny = self.on_deny if self.on_deny == "kill" else None
        grants: dict[str, Any] = dict.fromkeys(("show", "rw", "socket", "env", "allow_syscall"), ())
        return self._replace(net=net, on_deny=on_deny, **grants)

    def to_json(self) -> dict[str, object]:
        return {name: value for name, value in self._asdict().items() if value}

    @staticmethod
    def from_json(stored: Any) -> Policy:
        """Raises ValueError. A rule that is not understood is never skipped."""
        if not isinstance(stored, dict):
            raise ValueError("the policy is no object")
        fields: dict[str, Any] = {}
        for name, value in stored.items():
            if name in PATH_FIELDS or name == "env":
                valid = isinstance(value, list) and all(isinstance(item, str) for item in value)
                value = tuple(map(text.encode, value)) if valid else ()
                valid = valid and (name == "env" or all(map(paths.is_normal, value)))
            elif name in CALL_FIELDS:
                valid = isinstance(value, list) and all(isinstance(item, str) for item in value)
                value = tuple(value) if valid else ()
            elif name in (*SIZE_FIELDS, "pids"):
                valid = type(value) is int and 0 < value < 1 << 63
            elif name == "on_deny":
                valid = value in ON_DENY
            elif name in ("strict", "audit"):
                valid = value is True
            elif name == "net":
                valid = value in ("host", "none")
            else:
                valid = (
                    name in ("timeout", "cpu") and type(value) in (int, float) and 0 < value < 1e9
                )
            if not valid:
                raise ValueError(f"the policy's {text.quote(name)} is not understood")
            fields[name] = value
        return Policy(**fields)
