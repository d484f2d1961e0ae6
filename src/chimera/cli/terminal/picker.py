"""The full-screen part of `review`: a list to tick above, and the current item's diff below."""

import curses
import locale
import unicodedata
from collections.abc import Callable
from contextlib import suppress

from chimera import text
from chimera.api import GROUP_TITLES, ReviewItem
from chimera.errors import UsageError

Details = Callable[[ReviewItem], list[tuple[str, str]]]

_KEYS = "j/k move  space pick  a/n all/none  f/b scroll  tab zoom  enter apply  q quit"
_COLOURS = {
    "A": curses.COLOR_GREEN,
    "M": curses.COLOR_YELLOW,
    "R": curses.COLOR_YELLOW,
    "T": curses.COLOR_YELLOW,
    "D": curses.COLOR_RED,
    "!": curses.COLOR_MAGENTA,
    "hunk": curses.COLOR_CYAN,
}


def pick(title: str, items: list[ReviewItem], details: Details) -> list[ReviewItem] | None:
    """The items that the user wants applied, or None if the user quits."""
    try:
        locale.setlocale(locale.LC_CTYPE, "")
        curses.setupterm()
    except (curses.error, locale.Error) as error:
        raise UsageError(
            f"review cannot draw on this terminal ({error}); check TERM and LANG"
        ) from None
    return curses.wrapper(lambda window: _Picker(window, title, items, details).run())


class _Picker:
    """The state of the screen, and what each key does to it."""

    def __init__(
        self, window: curses.window, title: str, items: list[ReviewItem], details: Details
    ) -> None:
        self._window, self._title, self._items, self._details = window, title, items, details
        self._picked = {item.number for item in items if item.is_default}
        self._current = self._top = self._scroll = 0
        self._shown: tuple[int, int, list[tuple[str, str]]] = (-1, 0, [])
        self._enlarged = False
        self._styles = {"title": curses.A_BOLD, "bar": curses.A_REVERSE}
        try:
            curses.curs_set(0)
            curses.use_default_colors()
            for pair, (style, colour) in enumerate(_COLOURS.items(), 1):
                curses.init_pair(pair, colour, -1)
                self._styles[style] = curses.color_pair(pair)
        except curses.error:
            pass  # a terminal without colour
        curses.flushinp()  # A guest may have left keys waiting.

    def run(self) -> list[ReviewItem] | None:
        message, count = "", len(self._items)
        steps = {"j": 1, "KEY_DOWN": 1, "k": -1, "KEY_UP": -1, "G": count, "g": -count}
        while True:
            page = self._draw(message or _KEYS)
            message = ""
            key = self._key()
            item = self._items[self._current]
            scrolls = {"f": page, "KEY_NPAGE": page, "b": -page, "KEY_PPAGE": -page}
            if key == "q":
                return None
            if key in steps:
                self._move(steps[key])
            elif key in scrolls:
                self._scroll = max(0, self._scroll + scrolls[key])
            elif key == " " and item.obstacle:
                message = f"cannot be applied: {item.obstacle}"
            elif key == " ":
                self._picked ^= {item.number}
            elif key == "a":
                self._picked |= {
                    each.number
                    for each in self._items  # A risky one is only ever ticked by itself.
                    if not (each.obstacle or each.risk or each.is_outside)
                }
            elif key == "n":
                self._picked.clear()
            elif key == "\t":
                self._enlarged = not self._enlarged
            elif key in ("\n", "KEY_ENTER") and self._confirm():
                return self._picked_items()

    def _picked_items(self) -> list[ReviewItem]:
        return [item for item in self._items if item.number in self._picked]

    def _key(self) -> str:
        try:
            return self._window.getkey()
        except curses.error:  # the terminal has gone
            return "q"

    def _move(self, step: int) -> None:
        target = max(0, min(len(self._items) - 1, self._current + step))
        if target != self._current:
            self._current, self._scroll = target, 0

    def _wrapped(self, width: int) -> list[tuple[str, str]]:
        """Long lines wrap, or a guest could hide something off the edge."""
        if self._shown[:2] != (self._current, width):
            lines = [
                (style, piece)
                for style, line in self._details(self._items[self._current])
                for piece in _wrap(self._encodable(line).expandtabs(4), max(width, 2))
            ]
            self._shown = (self._current, width, lines)
        return self._shown[2]

    def _encodable(self, line: str) -> str:
        encoding = self._window.encoding
        return line.encode(encoding, "backslashreplace").decode(encoding)

    def _confirm(self) -> bool:
        picked = self._picked_items()
        risky = sum(bool(item.risk) for item in picked)
        outside = sum(item.is_outside for item in picked)
        warning = f", {risky} of them risky" if risky else ""
        warning += f", {outside} outside the project" if outside else ""
        if any(item.commits for item in picked):
            rejected = sum(
                each.is_committed and each.number not in self._picked for each in self._items
            )
            warning += f", with {rejected} left out of the commits" if rejected else ""
        self._draw(f"Apply {text.count(len(picked), 'item')}{warning}? [y/N]")
        return self._key() in ("y", "Y")

    def _draw(self, footer: str) -> int:
        """Returns how many lines of the diff fit."""
        self._window.erase()
        height, width = self._window.getmaxyx()
        rows = 1 if self._enlarged else max(1, min(len(self._items), (height - 3) * 2 // 5))
        self._top = min(self._top, len(self._items) - rows)
        self._top = max(min(self._top, self._current), self._current - rows + 1)
        header = f" {self._title}: {len(self._picked):,} of {len(self._items):,} picked"
        self._put(0, header.ljust(width), "bar")
        for row, item in enumerate(self._items[self._top : self._top + rows]):
            mark = "-" if item.obstacle else "x" if item.number in self._picked else " "
            tags = "  [conflict]" if item.obstacle else "  [risky]" if item.risk else ""
            tags += "  [outside]" if item.is_outside else ""
            kind = " " if item.is_bundle else item.kind
            start = f"{'>' if self._top + row == self._current else ' '} [{mark}] {kind} "
            space = width - len(start) - len(tags) - 1
            label = (
                _wrap(item.label, max(space, 2))[0]
                if item.commits
                else _shortened(item.label, space)
            )
            self._put(1 + row, start + label + tags, "!" if item.obstacle or item.risk else kind)

        wrapped = self._wrapped(width - 1)
        page = max(1, height - rows - 3)
        self._scroll = max(0, min(self._scroll, len(wrapped) - page))
        last = min(self._scroll + page, len(wrapped))
        where = f" {self._current + 1:,} of {len(self._items):,}"
        where += f", {GROUP_TITLES[self._items[self._current].group]}"
        if len(wrapped) > page:
            where += f": lines {self._scroll + 1:,}-{last:,} of {len(wrapped):,}"
        self._put(rows + 1, where.ljust(width), "bar")
        for row, (style, line) in enumerate(wrapped[self._scroll : last]):
            self._put(rows + 2 + row, line, style)
        self._put(height - 1, footer, "title")
        self._window.refresh()
        return page

    def _put(self, row: int, line: str, style: str) -> None:
        width = self._window.getmaxyx()[1]
        # the last cell of the screen, or a window too small for this row
        with suppress(curses.error):
            self._window.addnstr(row, 0, self._encodable(line), width, self._styles.get(style, 0))


def _wrap(line: str, width: int) -> list[str]:
    if line.isascii():
        return [line[start : start + width] for start in range(0, max(len(line), 1), width)]
    pieces, used = [""], 0
    for char in line:
        cells = 1 + (unicodedata.east_asian_width(char) in "WF")
        if used + cells > width:
            pieces.append("")
            used = 0
        pieces[-1] += char
        used += cells
    return pieces


def _shortened(label: str, width: int) -> str:
    """The end of a path says most."""
    if len(_wrap(label, max(width, 2))) == 1:
        return label
    return "..." + _wrap(label[::-1], max(width - 3, 2))[0][::-1]
