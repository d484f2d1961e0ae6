"""Reads git's configuration syntax, without running git, to find programs and remotes in it."""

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
    "hook protocol instaweb sendemail tar trailer".split()
)
_WORDS = frozenset(
    "editor pager askpass sshcommand gitproxy hookspath fsmonitor alternaterefscommand worktree "
    "external textconv command cmd driver program helper difffilter templatedir uploadpack "
    "receivepack packobjectshook recentobjectshook defaultkeycommand vcs tool guitool browser "
    "viewer tunnel path clean smudge process standalonetransferagent".split()
)

# What decides where git connects, and whom it believes there.
_REMOTE_WORDS = frozenset(
    "url pushurl insteadof pushinsteadof proxy pushdefault pushremote mirror push curloptresolve "
    "sslverify sslcainfo sslcapath uri".split()
)
_PUBLIC_FORGE = re.compile(
    rb"(https://|ssh://git@|git@)(github\.com|gitlab\.com|codeberg\.org|bitbucket\.org)[:/][\w.~/-]+"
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
        return False  # A submodule's own configuration points back at its directory.
    return section in _SECTIONS or word in _WORDS


def names_remote(key: str, value: bytes) -> bool:
    section, word = key.partition(".")[0], key.rpartition(".")[2]
    if section == "branch" and word == "remote":  # a remote's name, or a URL in its place
        return b":" in value or b"/" in value
    return word in _REMOTE_WORDS


def is_usual_origin(url: bytes) -> bool:
    """Whether a remote there opens nothing that is closed: it is a path, or a public forge."""
    is_path = url.startswith((b"/", b"./", b"../", b"file:///"))
    return is_path or bool(_PUBLIC_FORGE.fullmatch(url))


def parse_or_empty(content: bytes) -> list[Setting]:
    try:
        return parse(content)
    except ValueError:
        return []


def new_programs(old: bytes, new: bytes) -> list[str]:
    """The keys that name a program in `new` and did not do so, with that value, in `old`."""
    added = set(parse(new)) - set(parse_or_empty(old))
    return sorted({key for key, value in added if names_program(key, value)})


def changed_remotes(old: bytes, new: bytes) -> list[Setting]:
    """The settings for remotes that differ. Git fetches from the first of several URLs."""
    before, after = _remotes(parse_or_empty(old)), _remotes(parse(new))
    return [
        (key, value)
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
        for value in after.get(key) or before[key]
    ]


def _remotes(settings: list[Setting]) -> dict[str, list[bytes]]:
    found: dict[str, list[bytes]] = {}
    for key, value in settings:
        if names_remote(key, value):
            found.setdefault(key, []).append(value)
    return found
