"""The manual as data: its pages, their examples and their prose."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}

_BLOCK = re.compile(
    r"^ *```(?P<language>\w*)\n(?P<fenced>(?s:.*?))^ *```$|(?<=\n\n)(?P<indented>(?:    .*\n)+)",
    re.MULTILINE,
)


class Example(NamedTuple):
    page: str
    language: str
    text: str


def examples(page):
    return [
        Example(page, each["language"] or "", textwrap.dedent(each["fenced"] or each["indented"]))
        for each in _BLOCK.finditer(PAGES[page].read_text())
    ]


def example(page, words):
    """The one example of a page that has these words."""
    found = [each for each in examples(page) if words in each.text]
    assert len(found) == 1, f"{len(found)} examples of {page} have {words!r}"
    return found[0]


def prose(page):
    return _BLOCK.sub("", PAGES[page].read_text())
