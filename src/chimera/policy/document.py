"""A TOML file as editors really save it, and the lines that its keys are on."""

from __future__ import annotations

import codecs
import re
import tomllib
from typing import Any

from chimera import text
from chimera.errors import UsageError

MOST_BYTES = 64 << 10
# tomllib takes quadratic time and memory over the parts of a dotted key.
_MOST_DOTS = 500
_MOST_CANDIDATES = 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WORD_PROCESSED = re.compile("[\u2018\u2019\u201c\u201d\u00a0]")
_BARE_VALUE = re.compile(r"\s*([\w-]+)\s*=\s*([^\s\"'\[{#][^\"'#]*)")


class Document:
    def __init__(self, path: bytes, raw: bytes) -> None:
        self.path = path
        if len(raw) > MOST_BYTES:
            raise self.error(f"a profile has at most {MOST_BYTES >> 10} KB; split it with extends")
        self._lines = re.split("\r\n|\r|\n", self._decode(raw).lstrip("\ufeff"))
        if not "".join(self._lines).strip():  # as a failed save or a failed `<(...)` leaves it
            raise self.error("it is empty; if that is meant, put a comment in it")
        for number, line in enumerate(self._lines, 1):
            if line.count(".") > _MOST_DOTS:
                raise self.error(f"a line has at most {_MOST_DOTS} dots; break it up", number)
        try:
            self.table: dict[str, Any] = tomllib.loads("\n".join(self._lines))
        except RecursionError:
            raise self.error("it is nested too deeply; a value is at most a list") from None
        except ValueError as error:
            raise self._malformed(str(error)) from None
        for key, value in self.table.items():
            if _has_stray_byte(value):
                raise self.error("this is not UTF-8; save the file as UTF-8", self.line_of(key))

    def _decode(self, raw: bytes) -> str:
        """A stray byte does no harm in a comment, so UTF-8 is checked in the values."""
        encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), None)
        if encoding is None and b"\0" in raw[:2]:
            encoding = "utf-16-le" if raw[0] else "utf-16-be"
        try:
            return raw.decode(encoding) if encoding else text.decode(raw)
        except UnicodeError:
            raise self.error("it is not text; save it as UTF-8") from None

    def _malformed(self, said: str) -> UsageError:
        found = re.fullmatch(r"(.*) \(at line (\d+), column \d+\)", said, re.DOTALL)
        cause, number = (found[1], int(found[2])) if found else (said, len(self._lines))
        line, way_out = self._lines[number - 1], 'write each option as name = "value"'
        if _WORD_PROCESSED.search(line):
            way_out = "use plain quotes and spaces"
        elif "overwrite" in cause:
            way_out = "give each option once, and several values as a list"
        elif "\\" in line:
            way_out = "put a value that has a backslash in 'single quotes'"
        elif bare := _BARE_VALUE.match(line):
            word = bare[2].strip()[:80]
            meant = word.lower() if word.lower() in ("true", "false") else f'"{word}"'
            way_out = f"write {bare[1][:80]} = {meant}"
        return self.error(text.escape(f"this is not TOML ({cause[:200]}); {way_out}"), number)

    def line_of(self, key: str) -> int | None:
        start = re.compile(rf"\s*\[*\s*[\"']?{re.escape(key)}[\"']?\s*[=.\]]")
        candidates = [index for index, line in enumerate(self._lines) if start.match(line)]
        for index in candidates[:_MOST_CANDIDATES]:
            try:
                tomllib.loads("\n".join(self._lines[:index]))
            except ValueError:
                continue  # It lies inside a string or a list.
            return index + 1
        return None

    def error(self, message: str, line: int | None = None) -> UsageError:
        return UsageError(f"{text.show(self.path)}{f', line {line}' if line else ''}: {message}")


def _has_stray_byte(value: Any) -> bool:
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return any(
        isinstance(item, str) and re.search("[\udc80-\udcff]", item)
        for item in (items if isinstance(items, list) else [items])
    )
