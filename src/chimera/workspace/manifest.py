"""A workspace's manifest: the format version, the policy and how the last run ended."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from chimera import jsontext, paths, text
from chimera.policy import options
from chimera.policy.options import Policy
from chimera.policy.visibility.closed import Visibility

FILE = b"manifest.json"
FORMAT = 1
OVERLAY, PORTABLE, MIXED = WHITEOUT_FORMATS = ("overlay", "portable", "mixed")
SERVE = (b"(serve)",)
"""Stored as the command of a long-lived sandbox. To ask, use `is_long_lived`."""
_STORED_AS = {"whiteout_format": "spelling"}
_LATEST = 1 << 37  # in seconds. A date has a year of four digits.


def is_long_lived(command: Sequence[bytes]) -> bool:
    """Whether this stands for a sandbox that stays for many commands, and so can be suspended."""
    return tuple(command) == SERVE


class NewerFormatError(ValueError):
    """Written by a later release."""


class Manifest(NamedTuple):
    """The content of `manifest.json`."""

    created: float
    cwd: bytes
    project: bytes
    home: bytes
    command: tuple[bytes, ...]
    policy: Policy
    name: str | None = None
    whiteout_format: str = OVERLAY
    whiteout: bytes = b""
    """The target of the symlinks that are portable whiteouts, once one has been needed."""
    hidden: tuple[bytes, ...] = ()
    """What the last run hid."""
    closed: tuple[bytes, ...] = ()
    shown: tuple[bytes, ...] = ()
    """With `closed`, what the last run had of homes and drives."""
    unstored: tuple[bytes, ...] = ()
    """The variables that --env gave a secret, which `policy` lacks."""
    began: int = 0
    """When the run began whose changes still lack base records, in nanoseconds; else 0."""
    since: int = 0
    """When the first run began whose changes are still here, in nanoseconds; or 0."""
    boot: str = ""
    """The boot in which the tree was last written without a sync."""
    entries: int = 0
    size: int = 0
    """With `entries`, a tally of the tree. If it differs after a reboot, data was lost."""
    suspect: bool = False
    foreign: bool = False
    """An archive or a remote chose `project`, and the user did not."""

    @property
    def is_long_lived(self) -> bool:
        return is_long_lived(self.command)

    @property
    def visibility(self) -> Visibility:
        return Visibility(self.closed, self.shown)

    def encode(self) -> bytes:
        fields = {_STORED_AS.get(name, name): value for name, value in self._asdict().items()}
        fields = {"format": FORMAT, **fields, "policy": self.policy.to_json()}
        return jsontext.dumps(fields).encode() + b"\n"


def decode(raw: bytes) -> Manifest:
    """Raises ValueError, with the flaw as its text."""
    try:
        fields = jsontext.loads(raw)
    except ValueError:
        raise ValueError("it is not JSON") from None
    if not isinstance(fields, dict):
        raise ValueError("it is no JSON object")
    version = _field(fields, "format", int)
    if version > FORMAT:
        raise NewerFormatError(f"format {version}")
    if version < 1:
        raise ValueError(f"there is no format {version}")
    fields = {"whiteout": "", "closed": [], "shown": [], "unstored": [], **fields}
    manifest = Manifest(
        created=float(_field(fields, "created", int, float)),
        cwd=_path(_field(fields, "cwd", str)),
        project=_path(_field(fields, "project", str)),
        home=_path(_field(fields, "home", str)),
        command=tuple(map(text.encode, _strings(fields, "command"))),
        policy=Policy.from_json(fields.get("policy")),
        name=_field(fields, "name", str, type(None)),
        whiteout_format=_field(fields, "spelling", str),
        whiteout=text.encode(_field(fields, "whiteout", str)),
        hidden=tuple(map(_path, _strings(fields, "hidden"))),
        closed=tuple(map(_path, _strings(fields, "closed"))),
        shown=tuple(map(_path, _strings(fields, "shown"))),
        unstored=tuple(map(text.encode, _strings(fields, "unstored"))),
        began=_field(fields, "began", int),
        since=_field(fields, "since", int),
        boot=_field(fields, "boot", str),
        entries=_field(fields, "entries", int),
        size=_field(fields, "size", int),
        suspect=_field(fields, "suspect", bool),
        # Before there was this field, only `since` told of an import.
        foreign=_field({"foreign": fields["since"] == 1, **fields}, "foreign", bool),
    )
    if manifest.created >= _LATEST:
        raise ValueError("its field created is missing or wrong")
    if manifest.whiteout_format not in WHITEOUT_FORMATS:
        raise NewerFormatError(f"the whiteout format {text.quote(manifest.whiteout_format)}")
    whiteout = manifest.whiteout
    if (whiteout or manifest.whiteout_format != OVERLAY) and not (
        len(whiteout) == 48 and whiteout.replace(b"-", b"").isalnum()
    ):
        raise ValueError("its field whiteout is wrong")
    if manifest.name is not None and not options.is_name(manifest.name):
        raise ValueError("its name is not valid")
    return manifest


def _field(fields: dict[str, Any], name: str, *types: type) -> Any:
    value: Any = fields.get(name)
    if type(value) not in types or (type(value) in (int, float) and not 0 <= value < 2**63):
        raise ValueError(f"its field {name} is missing or wrong")
    return value


def _strings(fields: dict[str, Any], name: str) -> list[str]:
    items: list[str] = _field(fields, name, list)
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f"its field {name} is wrong")
    return items


def _path(encoded: str) -> bytes:
    path = text.encode(encoded)
    if not paths.is_normal(path):
        raise ValueError(f"{text.quote(encoded)} is no absolute path")
    return path
