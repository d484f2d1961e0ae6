"""Reads git's configuration syntax, without running git, to find settings that name programs."""

from __future__ import annotations

import re

_SECTION = re.compile(rb'\[([A-Za-z0-9.-]*)(?:[ \t]+"((?:[^"\\\n]|\\.)*)")?\]')
_SETTING = re.compile(
    rb'([A-Za-z][A-Za-z0-9-]*)[ \t]*(?:=((?:[^"\\\n#;]|\\.|"(?:[^"\\\n]|\\.)*")*)|(?=[\n#;]|\Z))',
    re.DOTALL,
)
_BACK = re.compile(rb"(\.\./)+(?!.*\.\./)[^.].*")
_BLANK = re.compile(rb"(?:\s|[#;][^\n]*)*")

# Whole sections, and last words in any section, that run something or bring in more settings.
_SECTIONS = frozenset(
    "alias pager include includeif filter credential difftool mergetool browser man guitool "
    "hook protocol url instaweb sendemail".split()
)
_WORDS = frozenset(
    "editor pager askpass sshcommand gitproxy hookspath fsmonitor alternaterefscommand worktree "
    "external textconv command cmd driver program helper difffilter templatedir uploadpack "
    "receivepack packobjectshook recentobjectshook defaultkeycommand vcs tool guitool browser "
    "viewer tunnel path".split()
)

Setting = tuple[str, bytes]


def parse(content: bytes) -> list[Setting]:
    """Keys are in lower case but for their subsection. Raises ValueError where git would too."""
    content = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    settings: list[Setting] = []
    section = ""
    position = 0
    while True:
        blank = _BLANK.match(content, position)
        position = blank.end() if blank else position
        if position == len(content):
            return settings
        if found := _SECTION.match(content, position):
            section = found[1].decode().lower()
            section += "." + found[2].decode(errors="replace") if found[2] is not None else ""
        elif found := _SETTING.match(content, position):
            value = (found[2] or b"").replace(b"\\\n", b"").replace(b'"', b"").strip()
            settings.append((f"{section}.{found[1].decode().lower()}", value))
        else:
            raise ValueError("not git's syntax")
        position = found.end()


def names_program(key: str, value: bytes) -> bool:
    section, word = key.partition(".")[0], key.rpartition(".")[2]
    if value.startswith((b"!", b"ext::")):
        return True
    if section == "submodule" or (word == "worktree" and _BACK.fullmatch(value)):
        return False  # A submodule's own configuration points back at its folder.
    return section in _SECTIONS or word in _WORDS


def new_programs(old: bytes, new: bytes) -> list[str]:
    """The keys that name a program in `new` and did not do so, with that value, in `old`."""
    try:
        before = set(parse(old))
    except ValueError:
        before = set()
    return sorted(
        {
            key
            for key, value in parse(new)
            if (key, value) not in before and names_program(key, value)
        }
    )
