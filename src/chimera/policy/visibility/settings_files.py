"""Finds and reads the files in which tools keep settings and secrets side by side.

The tables list them by syntax. A name that ends in a slash stands for the files in that directory.
The files that these source or include are followed.
"""

import functools
import os
import stat
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from chimera import paths
from chimera.policy.visibility import host_files

IN_HOME = {
    "shell": b"""
        .profile .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .bashrc.d/ .kshrc
        .zshenv .zprofile .zshrc .zlogin .zlogout .oh-my-zsh/custom/ .mavenrc .env .xprofile
        .xsessionrc .pam_environment .Renviron .tmux.conf
    """,
    "fish": b".cshrc .tcshrc",
    "git": b".gitconfig",
    "ini": b".npmrc .pip/pip.conf .pydistutils.cfg .hgrc .curlrc .wgetrc .m2/maven.config",
    "properties": b".yarnrc .gradle/gradle.properties .cabal/config",
    "toml": b"""
        .bunfig.toml .cargo/config .cargo/config.toml .pixi/config.toml .rye/config.toml
        .terraformrc .tofurc .codex/
    """,
    "yaml": b"""
        .yarnrc.yml .condarc .conda/.condarc .conda/condarc .mambarc .bundle/config .gemrc
        .stack/config.yaml .aider.conf.yml .aider.model.settings.yml .continue/config.yaml
    """,
    "json": b"""
        .composer/config.json .claude.json .claude.json.backup .claude/.claude.json
        .claude/settings.json .claude/settings.local.json .gemini/settings.json .cursor/mcp.json
        .qwen/settings.json .copilot/mcp-config.json .continue/config.json
    """,
    "xml": b".m2/ .ivy2/ivysettings.xml .nuget/NuGet/",
    "code": b"""
        .vimrc .vim/vimrc .emacs .emacs.d/init.el .emacs.d/custom.el .Rprofile .lein/profiles.clj
        .gradle/init.gradle .gradle/init.gradle.kts .gradle/init.d/ .julia/config/startup.jl
    """,
    "text": b".bazelrc .sbt/repositories",
}

IN_CONFIG = {
    "shell": b"zsh/ bash/ shell/ environment.d/ tmux/tmux.conf",
    "fish": b"fish/config.fish fish/fish_variables fish/conf.d/ fish/functions/",
    "git": b"git/config",
    "ini": b"pip/pip.conf npm/npmrc pnpm/rc pnpm/auth.ini go/env nix/nix.conf",
    "toml": b"""
        uv/uv.toml pypoetry/config.toml pdm/config.toml hatch/config.toml pixi/config.toml
        .bunfig.toml mise/config.toml jj/config.toml helix/languages.toml
    """,
    "yaml": b"conda/.condarc conda/condarc pnpm/config.yaml gem/gemrc goose/config.yaml",
    "json": b"""
        composer/config.json Code/User/settings.json Code/User/mcp.json Cursor/User/settings.json
        zed/settings.json opencode/opencode.json amp/settings.json
    """,
    "xml": b"NuGet/",
    "code": b"""
        nvim/init.lua nvim/init.vim nvim/lua/ nvim/lua/config/ nvim/lua/plugins/ vim/vimrc
        emacs/init.el nushell/env.nu nushell/config.nu
    """,
    "text": b"git/",
}

IN_SYSTEM = {
    "shell": b"/etc/environment",
    "git": b"/etc/gitconfig",
    "ini": b"/etc/pip.conf /etc/xdg/pip/pip.conf /etc/npmrc /usr/etc/npmrc /usr/local/etc/npmrc",
    "toml": b"/etc/uv/uv.toml",
    "yaml": b"/etc/conda/.condarc /etc/conda/condarc",
}

SYSTEM_START_UP = b"/etc/profile /etc/profile.d/ /etc/bash.bashrc /etc/bashrc /etc/zsh/zshenv"

# Variables that move such files, each with the files below its value.
MOVED_BY = {
    b"BASH_ENV": ("shell", (b"",)),
    b"ENV": ("shell", (b"",)),
    b"ZDOTDIR": ("shell", (b"/.zshenv", b"/.zprofile", b"/.zshrc", b"/.zlogin", b"/.zlogout")),
    b"ZSH_CUSTOM": ("shell", (b"/",)),
    b"GIT_CONFIG_GLOBAL": ("git", (b"",)),
    b"GIT_CONFIG_SYSTEM": ("git", (b"",)),
    b"GOENV": ("ini", (b"",)),
    b"NPM_CONFIG_GLOBALCONFIG": ("ini", (b"",)),
    b"NPM_CONFIG_PREFIX": ("ini", (b"/etc/npmrc",)),
    b"NPM_CONFIG_USERCONFIG": ("ini", (b"",)),
    b"npm_config_globalconfig": ("ini", (b"",)),
    b"npm_config_prefix": ("ini", (b"/etc/npmrc",)),
    b"npm_config_userconfig": ("ini", (b"",)),
    b"NVM_BIN": ("ini", (b"/../etc/npmrc",)),
    b"PIP_CONFIG_FILE": ("ini", (b"",)),
    b"GRADLE_USER_HOME": ("properties", (b"/gradle.properties",)),
    b"CARGO_HOME": ("toml", (b"/config", b"/config.toml")),
    b"CODEX_HOME": ("toml", (b"/",)),
    b"POETRY_CONFIG_DIR": ("toml", (b"/config.toml",)),
    b"TF_CLI_CONFIG_FILE": ("toml", (b"",)),
    b"UV_CONFIG_FILE": ("toml", (b"",)),
    b"BUNDLE_USER_CONFIG": ("yaml", (b"",)),
    b"BUNDLE_USER_HOME": ("yaml", (b"/config",)),
    b"CONDARC": ("yaml", (b"",)),
    b"CONDA_EXE": ("yaml", (b"/../../.condarc",)),
    b"CONDA_PREFIX": ("yaml", (b"/.condarc",)),
    b"MAMBARC": ("yaml", (b"",)),
    b"MAMBA_ROOT_PREFIX": ("yaml", (b"/.condarc", b"/.mambarc")),
    b"CLAUDE_CONFIG_DIR": ("json", (b"/settings.json", b"/.claude.json", b"/.claude.json.backup")),
    b"COMPOSER_HOME": ("json", (b"/config.json",)),
    b"GEMINI_CLI_HOME": ("json", (b"/.gemini/settings.json",)),
    b"M2_HOME": ("xml", (b"/conf/settings.xml",)),
    b"MAVEN_HOME": ("xml", (b"/conf/settings.xml",)),
}

# In a directory, only the files with such an ending have that syntax.
ENDINGS = {
    "fish": (b".fish",),
    "toml": (b".toml",),
    "xml": (b".config", b".Config", b".xml", b".bak", b".old", b".orig", b"~"),
    "code": (b".lua", b".vim", b".gradle", b".kts"),
}

# The keys that are an agent's own login, which it is shown under its profile. None stands for all.
AGENT_KEYS = {
    "claude": (
        (b".claude.json", b".claude.json.backup", b"settings.json", b"settings.local.json"),
        b"""primaryApiKey ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN ANTHROPIC_CUSTOM_HEADERS
        CLAUDE_CODE_OAUTH_TOKEN AWS_BEARER_TOKEN_BEDROCK ANTHROPIC_FOUNDRY_API_KEY""",
    ),
    "codex": ((b"config.toml",), b"experimental_bearer_token"),
    "aider": ((b".aider.conf.yml", b".aider.model.settings.yml"), None),
}


MAX_FILES = 500
MAX_SIZE = 16 << 20
# A larger file that a shell sources is a program, such as nvm.sh.
MAX_SCRIPT_SIZE = 32 << 10
_INCLUDING = ("shell", "fish", "git")
_COMMAND_STARTS = frozenset(b"; { ( then do else and or builtin command".split())
_BOM = b"\xef\xbb\xbf"
_NOT_FILES = (b"/dev", b"/proc", b"/sys")
_NAME = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"


class SettingsFile(NamedTuple):
    """A file that may hold secrets, and that a guest may then be shown only without them."""

    path: bytes
    """As its tool names it."""
    real: bytes
    syntax: str
    content: bytes | None
    """None if it has not been read yet."""
    is_included: bool = False
    """Other settings name it, and no guest can have written those."""
    is_program: bool = False
    """Its names mean nothing, so it is searched only for the values of withheld variables."""


def find(
    homes: Iterable[bytes], variables: Mapping[bytes, bytes], writable: Container[bytes] = ()
) -> list[SettingsFile]:
    """The user's and the system's. `writable` has the directories that a guest can write in."""
    pending = list(_listed(b"", IN_SYSTEM))
    for home in homes:
        pending += _listed(home, IN_HOME)
        pending += _listed(paths.join(home, b".config"), IN_CONFIG)
    if (moved := variables.get(b"XDG_CONFIG_HOME", b"")).startswith(b"/"):
        pending += _listed(moved, IN_CONFIG)
    for name in MOVED_BY.keys() & variables.keys():
        syntax, rests = MOVED_BY[name]
        for rest in rests if variables[name].startswith(b"/") else ():
            path = paths.normal(variables[name] + rest)
            pending += _files(path + b"/" if rest == b"/" else path, syntax)
    return _read_all(pending, variables, writable)


def of_repositories(tops: Iterable[bytes], variables: Mapping[bytes, bytes]) -> list[SettingsFile]:
    """Git's settings in these work trees or git directories, and in their submodules."""
    directories = [directory for top in tops for directory in (paths.join(top, b".git"), top)]
    pending = []
    for directory in directories:
        if not os.path.isdir(directory) or len(directories) > MAX_FILES:
            continue
        if os.access(directory + b"/HEAD", os.F_OK):
            pending += [(directory + name, "git") for name in (b"/config", b"/config.worktree")]
            directories += host_files.matches(directory + b"/modules/*")
            directories += host_files.matches(directory + b"/worktrees/*")
        elif b"/modules/" in directory.partition(b".git")[2]:  # A submodule's name can hold a `/`.
            directories += host_files.matches(directory + b"/*")
    return _read_all(pending, variables, (paths.ROOT,))


def of_system_shells() -> list[SettingsFile]:
    """Mostly the distribution's programs, but an image may export a token in one."""
    listed = _listed(b"", {"shell": SYSTEM_START_UP})
    return [
        SettingsFile(path, os.path.realpath(path), syntax, None, is_program=True)
        for path, syntax in listed
    ]


def _listed(directory: bytes, table: Mapping[str, bytes]) -> Iterator[tuple[bytes, str]]:
    """With no directory, the table's names are absolute."""
    syntaxes = {name: syntax for syntax, names in table.items() for name in host_files.words(names)}
    for name in host_files.present(directory, tuple(syntaxes)) if directory else syntaxes:
        yield from _files(name, syntaxes[paths.relative(name, directory) if directory else name])


def _files(path: bytes, syntax: str) -> list[tuple[bytes, str]]:
    if not path.endswith(b"/"):
        return [(path, syntax)]
    endings = ENDINGS.get(syntax, b"")
    inside = sorted(host_files.matches(path + b"*"))
    return [(each, syntax) for each in inside if each.endswith(endings)]


def _read_all(
    listed: list[tuple[bytes, str]], variables: Mapping[bytes, bytes], writable: Container[bytes]
) -> list[SettingsFile]:
    pending = [(path, syntax, False, True) for path, syntax in listed]
    found: dict[bytes, SettingsFile] = {}
    known = dict(variables)
    for path, syntax, is_named, is_trusted in pending:
        if path in found or (is_named and len(found) >= MAX_FILES):
            continue
        is_script = is_named and syntax != "git"
        limit = MAX_SCRIPT_SIZE if is_script else MAX_SIZE
        try:
            real, content = read(path, limit if syntax in _INCLUDING else 0)
        except (OSError, ValueError):
            continue
        is_program = is_script and (content is None or paths.within(real, b"/usr"))
        found[path] = SettingsFile(path, real, syntax, content, is_named and is_trusted, is_program)
        if content and not is_program:
            is_trusted = is_trusted and not paths.enclosing(real, writable)
            named = _named_in(path, syntax, content, known)
            pending += [(each, syntax, True, is_trusted) for each in named[:MAX_FILES]]
    return list(found.values())


def read(path: bytes, limit: int = MAX_SIZE) -> tuple[bytes, bytes | None]:
    """A file's real path, and its content unless that is larger. No device or FIFO is opened."""
    anchor = os.open(path, os.O_PATH)
    try:
        status = os.fstat(anchor)
        link = b"/proc/self/fd/%d" % anchor
        real = os.readlink(link)
        if not stat.S_ISREG(status.st_mode) or paths.enclosing(real, _NOT_FILES):
            raise FileNotFoundError
        if status.st_size > limit:
            return real, None
        with open(link, "rb", buffering=0) as file:
            return real, file.readall()
    finally:
        os.close(anchor)


def _named_in(path: bytes, syntax: str, content: bytes, known: dict[bytes, bytes]) -> list[bytes]:
    if syntax == "git":
        written = _included(content) if b"[include" in content.lower() else []
        expanded = filter(None, (_expanded(each, known) for each in written))
        return [os.path.join(paths.parent(path), each) for each in expanded]
    return _sourced(content, known)


def _included(content: bytes) -> Iterator[bytes]:
    is_include = False
    for line in map(bytes.strip, content.removeprefix(_BOM).splitlines()):
        if line.startswith(b"["):
            is_include, line = line.lower().startswith(b"[include"), line.partition(b"]")[2]
        key, _, value = line.partition(b"=")
        if is_include and key.strip().lower() == b"path":
            yield value.partition(b" #")[0].partition(b" ;")[0].strip()


def _sourced(content: bytes, known: dict[bytes, bytes]) -> list[bytes]:
    """What `source` and `.` name, as far as assignments of paths and `for` loops tell."""
    found = []
    loops: dict[bytes, list[bytes]] = {}
    for words in _naming_lines(content):
        for index, word in enumerate(words[1:-1], 1):
            following = words[index + 1 : words.index(b";", index)]
            if (
                word in (b"source", b".", b"\\.")
                and following
                and words[index - 1] in _COMMAND_STARTS
            ):
                name = following[0].strip(b'"${}')
                found += loops.get(name) or _matching(following[0], known)
            elif word == b"for" and following[1:2] == [b"in"]:
                loops[following[0]] = [p for w in following[2:] for p in _matching(w, known)]
            elif word == b"set" and len(following) > 1:
                _assign(following[-2], following[-1], known)
            elif b"=" in word:
                name, _, value = word.partition(b"=")
                _assign(name, value, known)
    return found


@functools.lru_cache(maxsize=16)
def _naming_lines(content: bytes) -> list[list[bytes]]:
    """The words of those that may source a file, and of any that may set a variable for that."""
    lines = content.removeprefix(_BOM).splitlines()
    lines = [line for line in lines if b"/" in line or b"$" in line]
    lines = [line for line in lines if not line.lstrip().startswith(b"#")]
    sourcing = [line for line in lines if b"source" in line or b". " in line]
    if b"$" in b"".join(sourcing).replace(b"$HOME/", b""):
        wanted = set(sourcing)
        sourcing = [line for line in lines if b"/" in line or line in wanted]
    return [[b";", *_words(line.partition(b" #")[0])[:MAX_FILES], b";"] for line in sourcing]


def _words(line: bytes) -> list[bytes]:
    """Split at spaces outside quotes, which are left out. Each operator becomes a `;`."""
    pieces = line.replace(b"'", b'"').split(b'"')
    for index, piece in enumerate(pieces):
        is_quoted = index % 2
        spaced = piece.replace(b"&", b";").replace(b"|", b";").replace(b";", b" ; ")
        pieces[index] = piece.replace(b" ", b"\0") if is_quoted else spaced
    return [word.replace(b"\0", b" ") for word in b"".join(pieces).split()]


def _assign(name: bytes, value: bytes, known: dict[bytes, bytes]) -> None:
    if name != b"HOME" and b":" not in value.replace(b":-", b""):
        if (path := _expanded(value, known)).startswith(b"/"):
            known[name] = path


def _matching(word: bytes, known: Mapping[bytes, bytes]) -> list[bytes]:
    """One list in braces and one pattern in the last name are understood."""
    path = _expanded(word.removesuffix(b"(N)"), known)
    if not path.startswith(b"/"):
        return []
    head, _, rest = path.partition(b"{")
    choices, _, tail = rest.partition(b"}")
    written = [head + choice + tail for choice in choices.split(b",")]
    return [
        found
        for each in written
        if b"*" not in os.path.dirname(each)
        for found in sorted(host_files.matches(each))
        # A shell's `*` matches no name that starts with a dot.
        if b"/." not in found[len(os.path.dirname(each)) :] or b"/*" not in each
    ]


def _expanded(word: bytes, known: Mapping[bytes, bytes]) -> bytes:
    """With `~`, `$NAME` and `${NAME:-default}` replaced. Empty if that takes a shell."""
    word = word.replace(b'"', b"")
    if word.startswith(b"~/"):
        word = b"$HOME" + word[1:]
    for _ in range(8):
        head, dollar, rest = word.rpartition(b"$")
        if not dollar:
            return b"" if b"`" in word or len(word) > 4096 else word
        if rest.startswith(b"{"):
            inner, _, tail = rest[1:].partition(b"}")
            name, _, default = inner.replace(b":-", b"-").partition(b"-")
        else:
            tail = rest.lstrip(_NAME)
            name, default = rest[: len(rest) - len(tail)], b""
        value = known.get(name) or default
        if not value:
            break
        word = head + value + tail
    return b""
