"""Line-by-line comparison and three-way merge of text.

difflib does the matching, but alone it can take minutes on a long file with many edits. So the
texts are first cut at lines that occur once in each, as patience diff does.
"""

import bisect
from collections import Counter
from typing import NamedTuple

# A stretch with no unique line and more pairs of lines than this counts as one replacement.
_MAX_PAIRS = 250_000


class Edit(NamedTuple):
    """Lines `start:end` of the old text become lines `new_start:new_end` of the new."""

    start: int
    end: int
    new_start: int
    new_end: int


def split(content: bytes) -> list[bytes]:
    """Lines with their ends. Only a line feed ends a line, as in git."""
    lines = [line + b"\n" for line in content.split(b"\n")]
    last = lines.pop()[:-1]
    return [*lines, last] if last else lines


def is_text(content: bytes) -> bool:
    return b"\0" not in content


def _anchors(old: list[bytes], new: list[bytes]) -> list[tuple[int, int]]:
    """The longest run of lines that occur once in each text, in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: j for j, line in enumerate(new) if in_new[line] == 1 == in_old[line]}
    pairs = [(i, places[line]) for i, line in enumerate(old) if line in places]
    tops: list[int] = []
    last_of_length: list[int] = []
    before: list[int] = []
    for index, (_, j) in enumerate(pairs):
        length = bisect.bisect(tops, j)
        tops[length : length + 1] = [j]
        last_of_length[length : length + 1] = [index]
        before.append(last_of_length[length - 1] if length else -1)
    chain = []
    index = last_of_length[-1] if pairs else -1
    while index >= 0:
        chain.append(pairs[index])
        index = before[index]
    return chain[::-1]


def edits(old: list[bytes], new: list[bytes]) -> list[Edit]:
    found = []
    i = j = 0
    for anchor_i, anchor_j in (*_anchors(old, new), (len(old), len(new))):
        end_i, end_j = anchor_i, anchor_j
        while i < end_i and j < end_j and old[i] == new[j]:
            i, j = i + 1, j + 1
        while i < end_i and j < end_j and old[end_i - 1] == new[end_j - 1]:
            end_i, end_j = end_i - 1, end_j - 1
        if 1 < (end_i - i) * (end_j - j) <= _MAX_PAIRS:
            from difflib import SequenceMatcher  # Most applies compare no lines.

            matcher = SequenceMatcher(None, old[i:end_i], new[j:end_j])
            found += [
                Edit(i + a, i + b, j + c, j + d)
                for tag, a, b, c, d in matcher.get_opcodes()
                if tag != "equal"
            ]
        elif i < end_i or j < end_j:
            found.append(Edit(i, end_i, j, end_j))
        i, j = anchor_i + 1, anchor_j + 1
    return found


def _reach(base: list[bytes], start: int, end: int, new: list[bytes]) -> tuple[int, int]:
    """How far an edit could slide. Among equal lines, nobody knows which one was meant."""
    block = base[start:end] if not new else new if start == end else []
    up = down = 0
    while block and up < start and base[start - up - 1] == block[(-up - 1) % len(block)]:
        up += 1
    while block and end + down < len(base) and base[end + down] == block[down % len(block)]:
        down += 1
    return start - up, end + down


def merge(base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
    """Both sides' edits, or None if two different ones overlap or touch."""
    old = split(base)
    sides = [
        {
            (edit.start, edit.end, tuple(new[edit.new_start : edit.new_end]))
            for edit in edits(old, new)
        }
        for new in (split(ours), split(theirs))
    ]
    reaches = sorted(
        (*_reach(old, start, end, list(lines)), side)
        for side in (0, 1)
        for start, end, lines in sides[side]
        if (start, end, lines) not in sides[1 - side]
    )
    furthest = [-1, -1]
    for start, end, side in reaches:
        if start <= furthest[1 - side]:
            return None
        furthest[side] = max(furthest[side], end)
    merged: list[bytes] = []
    position = 0
    for start, end, lines in sorted(sides[0] | sides[1]):
        merged += [*old[position:start], *lines]
        position = end
    return b"".join([*merged, *old[position:]])
