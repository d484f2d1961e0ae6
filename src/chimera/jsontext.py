"""JSON for Chimera's own files, without the import of `json` on the start-up path.

Bytes are written as strings: UTF-8, with each stray byte as a lone surrogate (PEP 383).
"""

from __future__ import annotations

from _json import encode_basestring_ascii

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def dumps(value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    if isinstance(value, str):
        return encode_basestring_ascii(value)
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        return repr(value) if value - value == 0 else "null"  # JSON has no NaN or infinity.
    if isinstance(value, dict):
        return "{" + ",".join([f"{dumps(key)}:{dumps(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(dumps, value)) + "]"
    raise TypeError(f"{type(value).__name__} has no JSON form")


def loads(text: bytes) -> Any:
    """Raises ValueError for anything that is not JSON, however it fails."""
    import json

    try:
        return json.loads(text, parse_float=finite, parse_constant=finite)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def finite(spelled: str) -> float:
    number = float(spelled)
    if number - number != 0:
        raise ValueError("a number is not finite")
    return number
