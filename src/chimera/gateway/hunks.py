"""One file's change as rows for the page, with nothing in them that a reader could not see."""

import itertools
import os
import re
from collections.abc import Iterator

from chimera import text
from chimera.api import FileDiff, FileVersion
from chimera.gateway.highlight import Highlighter, Spans

Piece = tuple[str, str]
"""A class of the style sheet, and text."""
Row = tuple[str, int, int, list[Piece]]
"""`+`, `-`, a space, `@` for a hunk or `!` for a message; the old and new line number, or 0."""

_MAX_LINE = 5000
_HUNK = re.compile(rb"@@ -(\d+)(?:,\d+)? \+(\d+)")


def message(words: str) -> Row:
    return "!", 0, 0, [("", words)]


def rows(file: FileDiff, highlighter: Highlighter) -> Iterator[Row]:
    old = new = 0
    pair = (file.old, file.new)
    colours: list[list[Spans]] = []
    for line in file.readable_lines():
        if hunk := _HUNK.match(line):
            colours = colours or [_colours(version, highlighter) for version in pair]
            old, new = map(int, hunk.groups())
            yield "@", 0, 0, [("", line.decode().rstrip())]
        elif line.startswith(b"Binary files "):
            sizes = " -> ".join(text.size(version.size) for version in pair if version)
            yield message(f"binary, or too large to show ({sizes})")
        elif colours and line.startswith(b"\\"):
            yield message("no newline at the end of the file")
        elif colours:
            mark, content = chr(line[0]), text.decode(line[1:]).removesuffix("\n")
            side, number = (colours[0], old) if mark == "-" else (colours[1], new)
            spans = side[number - 1] if number <= len(side) else []
            in_old, in_new = mark != "+", mark != "-"
            yield mark, old if in_old else 0, new if in_new else 0, list(_pieces(content, spans))
            old, new = old + in_old, new + in_new


def _colours(version: FileVersion | None, highlighter: Highlighter) -> list[Spans]:
    if version is None:
        return []
    return highlighter.spans(os.path.basename(version.path), version.text() or "")


def _pieces(line: str, spans: Spans) -> Iterator[Piece]:
    """The lexer only says where to cut, so it cannot change the text."""
    shown, start = line[:_MAX_LINE], 0
    for style, length in (*spans, ("", len(shown))):
        piece, start = shown[start : start + length], start + length
        if piece and piece.isprintable():
            yield style, piece
            continue
        for is_plain, run in itertools.groupby(piece, lambda c: c.isprintable() or c == "\t"):
            yield style if is_plain else "escape", text.escape("".join(run), keep="\t")
    if len(line) > _MAX_LINE:
        yield "escape", f"and {len(line) - _MAX_LINE:,} more characters"
