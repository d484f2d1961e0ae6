"""A workspace's manifest: the format version, the policy and how the last run ended."""

from __future__ import annotations

from typing import Any, NamedTuple

from chimera import jsontext, paths, text
from chimera.policy import options
from chimera.policy.options import Policy
from chimera.policy.visibility.closed import Visibility

FILE = b"manifest.json"
FORMAT = 1
OVERLAY, PORTABLE, MIXED = WHITEOUT_FORMATS = ("overlay", "portable", "mixed")
SERVE = (b"(serve)",)
"""Stored as the command of a long-lived sandbox. To ask, use `Manifest.is_long_lived`."""
_LATEST = 1 << 37  # in seconds. A date has a year of four digits.


class NewerFormatError(ValueError):
    """Written by a later release."""


class Manifest(NamedTuple):
    created: float
    cwd: bytes
    project: bytes
    home: bytes
    command: tuple[bytes, ...]
    policy: Policy
    name: str | None = None
    spelling: str = OVERLAY
    whiteout: bytes = b""
    """The target of the symlinks that spell a deletion portably, once one has been needed."""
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
        """Whether its last sandbox stays for many commands, and so can be suspended."""
        return self.command == SERVE

    @property
    def visibility(self) -> Visibility:
        return Visibility(self.closed, self.shown)

    def encode(self) -> bytes:
        fields = {"format": FORMAT, **self._asdict(), "policy": self.policy.to_json()}
        return jsontext.dumps(fields).encode() + b"\n"


def decode(raw: bytes) -> Manifest:
    """Raises ValueError, with the flaw as its text."""
    try:
        stored = jsontext.loads(raw)
    except ValueError:
        raise ValueError("it is not JSON") from None
    if not isinstance(stored, dict):
        raise ValueError("it is no JSON object")
    version = _field(stored, "format", int)
    if version > FORMAT:
        raise NewerFormatError(f"format {version}")
    if version < 1:
        raise ValueError(f"there is no format {version}")
    manifest = Manifest(
        created=float(_field(stored, "created", int, float)),
        cwd=_path(_field(stored, "cwd", str)),
        project=_path(_field(stored, "project", str)),
        home=_path(_field(stored, "home", str)),
        command=tuple(map(text.encode, _strings(stored, "command"))),
        policy=Policy.from_json(stored.get("policy")),
        name=_field(stored, "name", str, type(None)),
        spelling=_field(stored, "spelling", str),
        whiteout=text.encode(_field({"whiteout": "", **stored}, "whiteout", str)),
        hidden=tuple(map(_path, _strings(stored, "hidden"))),
        closed=tuple(map(_path, _strings({"closed": [], **stored}, "closed"))),
        shown=tuple(map(_path, _strings({"shown": [], **stored}, "shown"))),
        unstored=tuple(map(text.encode, _strings({"unstored": [], **stored}, "unstored"))),
        began=_field(stored, "began", int),
        since=_field(stored, "since", int),
        boot=_field(stored, "boot", str),
        entries=_field(stored, "entries", int),
        size=_field(stored, "size", int),
        suspect=_field(stored, "suspect", bool),
        # Before there was this field, only `since` told of an import.
        foreign=_field({"foreign": stored["since"] == 1, **stored}, "foreign", bool),
    )
    if manifest.created >= _LATEST:
        raise ValueError("its field created is missing or wrong")
    if manifest.spelling not in WHITEOUT_FORMATS:
        raise NewerFormatError(f"the spelling {text.quote(manifest.spelling)}")
    whiteout = manifest.whiteout
    if (whiteout or manifest.spelling != OVERLAY) and not (
        len(whiteout) == 48 and whiteout.replace(b"-", b"").isalnum()
    ):
        raise ValueError("its field whiteout is wrong")
    if manifest.name is not None and not options.is_name(manifest.name):
        raise ValueError("its name is not valid")
    return manifest


def _field(stored: dict[str, Any], name: str, *types: type) -> Any:
    value: Any = stored.get(name)
    if type(value) not in types or (type(value) in (int, float) and not 0 <= value < 2**63):
        raise ValueError(f"its field {name} is missing or wrong")
    return value


def _strings(stored: dict[str, Any], name: str) -> list[str]:
    items: list[str] = _field(stored, name, list)
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f"its field {name} is wrong")
    return items


def _path(spelled: str) -> bytes:
    path = text.encode(spelled)
    if not paths.is_normal(path):
        raise ValueError(f"{text.quote(spelled)} is no absolute path")
    return path
