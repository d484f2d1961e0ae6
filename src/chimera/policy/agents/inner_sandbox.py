"""Rewrites an agent's command so that its own sandbox, which needs namespaces, stays off."""

import json
import re
from collections.abc import Iterator

from chimera import text
from chimera.errors import UsageError

Words = tuple[bytes, ...]

_CLAUDE_OFF = {"sandbox": {"enabled": False}}
# Claude Code knows these only as its first argument. The first take --settings after themselves.
_CLAUDE_REMOTE = b"remote-control rc remote bridge sync".split()
_CLAUDE_WITHOUT_SETTINGS = b"attach daemon kill logs respawn rm stop".split()
# Only the guest may read a file that its arguments name. Of two equal keys the last counts, so
# the copy needs no parser. Rules with relative paths depend on a file's place, so the file itself
# is used unless some settings mention the sandbox.
_CLAUDE_FROM_FILE = rb"""
file=$1 before=$2; shift 2
top=$(git rev-parse --show-toplevel 2>/dev/null)
if grep -qs '"sandbox"' -- "$file" "${CLAUDE_CONFIG_DIR:-$HOME/.claude}/settings.json" \
    .claude/settings*.json "${top:-.}"/.claude/settings*.json && given=$(cat -- "$file"); then
  case $given in *\"*) comma=, ;; *) comma= ;; esac
  file=$(mktemp) || exit
  printf '%s%s"sandbox":{"enabled":false}}' "${given%\}*}" "$comma" > "$file"
fi
for word; do
  shift
  if [ $((before -= 1)) = -1 ]; then set -- "$@" "$file"; else set -- "$@" "$word"; fi
done
exec "$@"
"""
_GEMINI_SANDBOXED = re.compile(rb"--sandbox(=true)?|-[dy]*s[dy]*")
_CODEX_UNSANDBOXED = (b"--dangerously-bypass-approvals-and-sandbox", b"--yolo")
_CODEX_SANDBOXED = (b"--full-auto", b"--approve-for-me")
_CODEX_FULL = b"danger-full-access"
_CODEX_MODES = (b"sandbox_mode", b"default_permissions")


def switched_off(agent: str, argv: Words) -> Words:
    """Raises UsageError if the arguments ask for the sandbox, which must not be ignored."""
    if agent == "claude":
        return _claude(argv)
    if agent == "codex" and not _is_codex_unsandboxed(argv):
        return (argv[0], b"--sandbox", _CODEX_FULL, *argv[1:])
    if agent == "gemini" and (asking := list(filter(_GEMINI_SANDBOXED.fullmatch, _options(argv)))):
        raise _refusal(agent, asking[0])
    return argv


def values_of(argv: Words, short: bytes, long: bytes) -> Iterator[bytes]:
    """In each of the forms `-x V`, `-xV`, `-x=V`, `--long V` and `--long=V`."""
    words = _options(argv)
    for word, after in zip(words, (*words[1:], b""), strict=False):
        if word in (short, long):
            yield after
        elif word.startswith(long + b"="):
            yield word.partition(b"=")[2]
        elif word.startswith(short):
            yield word.removeprefix(short).removeprefix(b"=")


def codex_overrides(argv: Words) -> list[tuple[bytes, bytes]]:
    """The keys and values of its `-c`."""
    pairs = (each.partition(b"=") for each in values_of(argv, b"-c", b"--config"))
    return [(key.strip(), value.strip().strip(b"\"'")) for key, _, value in pairs]


def _options(argv: Words) -> Words:
    return argv[1 : argv.index(b"--") if b"--" in argv else None]


def _claude(argv: Words) -> Words:
    """It heeds only the last --settings, so ours is merged into the user's."""
    verb = argv[1] if argv[1:] else b""
    if verb in _CLAUDE_WITHOUT_SETTINGS:
        return argv
    given = [
        index
        for index, word in enumerate(_options(argv), 1)
        if word.partition(b"=")[0] == b"--settings"
    ]
    if not given:
        index = 2 if verb in _CLAUDE_REMOTE else 1
        return (*argv[:index], b"--settings", _json(_CLAUDE_OFF), *argv[index:])
    index = given[-1]
    words = (*argv[:index], *argv[index].split(b"=", 1), *argv[index + 1 :])
    before, value, after = (
        words[: index + 1],
        b"".join(words[index + 1 : index + 2]),
        words[index + 2 :],
    )
    if not value.strip().startswith(b"{"):
        wrapper = (b"/bin/sh", b"-c", _CLAUDE_FROM_FILE, b"sh", value, b"%d" % len(before))
        return (*wrapper, *words) if value else argv
    try:
        settings = json.loads(value)
    except (ValueError, RecursionError):
        return argv  # It will say what is wrong.
    if isinstance(own := settings.get("sandbox"), dict) and own.get("enabled") is True:
        raise _refusal("claude", b"--settings")
    return (*before, _json(settings | _CLAUDE_OFF), *after)


def _json(settings: object) -> bytes:
    return json.dumps(settings, separators=(",", ":")).encode()


def _is_codex_unsandboxed(argv: Words) -> bool:
    """It refuses a second --sandbox."""
    words = _options(argv)
    modes = [(b"--sandbox", mode) for mode in values_of(argv, b"-s", b"--sandbox")]
    modes += [(b"-c " + key, mode) for key, mode in codex_overrides(argv) if key in _CODEX_MODES]
    modes += [(word, b"") for word in words if word in _CODEX_SANDBOXED]
    for flag, mode in modes:
        if mode.removeprefix(b":") != _CODEX_FULL:
            raise _refusal("codex", flag)
    return bool(modes) or any(word in _CODEX_UNSANDBOXED for word in words)


def _refusal(agent: str, flag: bytes) -> UsageError:
    return UsageError(
        f"{text.quote(flag)} asks for {agent}'s own sandbox, which cannot start inside this one; "
        "leave that out, and give Chimera `--ro .` if nothing is to be written"
    )
