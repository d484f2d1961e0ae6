"""Where each agent keeps its login. Every run reads this, so it stays light."""

from collections.abc import Iterable, Mapping

# What is in each agent's directory that only its own profile shows. The first is its main login.
LOGINS = {
    "claude": (b".credentials.json",),
    "codex": (b"auth.json", b".credentials.json"),
    "gemini": (
        b"oauth_creds.json",
        b"gemini-credentials.json",
        b"mcp-oauth-tokens.json",
        b"a2a-oauth-tokens.json",
        b".env",
    ),
    "aider": (b"oauth-keys.env",),
}
# The variable that moves each agent's directory, with the directory's place below its value.
MOVED_BY = {
    "claude": (b"CLAUDE_CONFIG_DIR", b""),
    "codex": (b"CODEX_HOME", b""),
    "gemini": (b"GEMINI_CLI_HOME", b"/.gemini"),
}
# The names of the files that are saved on the host. No workspace keeps a copy of one.
SAVED_NAMES = frozenset(name for names in LOGINS.values() for name in names if name != b".env")


def candidates(name: str, environ: Mapping[bytes, bytes], homes: Iterable[bytes]) -> list[bytes]:
    """The one that a variable names comes first."""
    variable, rest = MOVED_BY.get(name, (b"", b""))
    moved = environ.get(variable, b"")
    usual = [home.rstrip(b"/") + b"/." + name.encode() for home in homes]
    return [b"/" + moved.lstrip(b"/") + rest, *usual] if moved.startswith(b"/") else usual


def console_candidates(environ: Mapping[bytes, bytes], homes: Iterable[bytes]) -> list[bytes]:
    """Where a Claude Console sign-in keeps `configs` and `credentials`. The first is in use."""
    found = [
        b"/" + value.lstrip(b"/") + rest
        for name, rest in ((b"ANTHROPIC_CONFIG_DIR", b""), (b"XDG_CONFIG_HOME", b"/anthropic"))
        if (value := environ.get(name, b"")).startswith(b"/")
    ]
    return found + [home.rstrip(b"/") + b"/.config/anthropic" for home in homes]


def is_login(path: bytes) -> bool:
    """By its name alone. A Claude Console login is named after its profile."""
    directory, _, name = path.rpartition(b"/")
    return name in SAVED_NAMES or (directory.endswith(b"/credentials") and name.endswith(b".json"))
