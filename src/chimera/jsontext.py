"""JSON as Chimera's own files and messages have it: compact, and with only finite numbers.

Bytes are written as strings: UTF-8, with each stray byte as a lone surrogate (PEP 383).
"""

import json
import math
from typing import Any

from chimera import text

dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=text.decode).encode


def loads(raw: bytes) -> Any:
    """Raises ValueError for anything that is not JSON, however it fails."""
    try:
        return json.loads(raw, parse_float=finite, parse_constant=finite)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def finite(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError("a number is not finite")
    return number
