"""Which variables hold secrets, and what guests and manifests get in their place."""

from collections.abc import Collection, Mapping, Sequence

from chimera.policy import secret_heuristics

_SHORTEST_CONCEALED = 4


def looks_secret(name: bytes, value: bytes) -> bool:
    """Whether a variable is a secret, or holds one."""
    return without_secret(name, value) != value


def without_secret(name: bytes, value: bytes) -> bytes | None:
    """The settings in a variable's value, or None if nothing of it can be passed."""
    if secret_heuristics.is_secret_variable(name, value):
        return None
    is_plain = b"=" not in value and b" " not in value and b"@" not in value and b":" not in value
    is_header = name.upper().endswith((b"_HEADER", b"_HEADERS"))
    if is_plain or not (is_header or secret_heuristics.may_hold_secret(name + b"=" + value)):
        return value
    from chimera.policy import blanking

    return blanking.variable(name, value) or None


def _git_setting(name: bytes, variables: Mapping[bytes, bytes]) -> bytes:
    """GIT_CONFIG_KEY_n or GIT_CONFIG_VALUE_n, blanked. git fails if one of those is missing."""
    value = variables[name]
    key = variables.get(name.replace(b"_VALUE_", b"_KEY_"), b"") if b"_VALUE_" in name else b""
    if secret_heuristics.is_secret_setting(key, value):
        return b""
    is_header = key.lower().endswith(b".extraheader")
    blanked = without_secret(b"_HEADER" if is_header else b"_" + key.rpartition(b".")[2], value)
    return blanked or b""


def blanked_variables(variables: Mapping[bytes, bytes]) -> dict[bytes, bytes | None]:
    """Those that hold a secret, each with what is left of it."""
    found = {}
    for name, value in variables.items():
        is_gits = name.startswith((b"GIT_CONFIG_KEY_", b"GIT_CONFIG_VALUE_"))
        left = _git_setting(name, variables) if is_gits else without_secret(name, value)
        if left != value:
            found[name] = left
    return found


def guest_environment(
    host: Mapping[bytes, bytes], asked: Mapping[bytes, bytes] | None, options: tuple[bytes, ...]
) -> tuple[dict[bytes, bytes], list[bytes]]:
    """The guest's variables, and the names of those that are withheld, in whole or in part.

    `asked` replaces the host's environment as it does for `subprocess`. A secret of the host's
    is withheld from it too, since callers build it as `{**os.environ, ...}`.
    """
    passed = dict(host if asked is None else asked)
    withheld = set()
    for name, left in blanked_variables(passed).items():
        if host.get(name) == passed[name]:
            withheld.add(name)
            if left is None:
                del passed[name]
            else:
                passed[name] = left
    for entry in options:
        name, assigned, value = entry.partition(b"=")
        if assigned or name in host:
            passed[name] = value if assigned else host[name]
            withheld.discard(name)
    return passed, sorted(withheld)


def assigned(options: tuple[bytes, ...]) -> dict[bytes, bytes]:
    """The variables that entries of --env set. The last entry for a name counts."""
    last = {entry.partition(b"=")[0]: entry for entry in options}
    return {name: entry[len(name) + 1 :] for name, entry in last.items() if entry != name}


def storable(options: tuple[bytes, ...]) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
    """The entries of --env without their secrets, and the names that had one.

    A secret does not become a bare NAME: that would pass the host's own in its place.
    """
    blanked = blanked_variables(assigned(options))
    last = {entry.partition(b"=")[0]: entry for entry in options}
    for name, left in blanked.items():
        if left is None:
            del last[name]
        else:
            last[name] = name + b"=" + left
    return tuple(last.values()), tuple(blanked)


def given_secrets(options: tuple[bytes, ...], host: Mapping[bytes, bytes]) -> set[bytes]:
    """The secret values that entries of --env set or pass."""
    found = set()
    for name, is_set, value in (entry.partition(b"=") for entry in options):
        value = value if is_set else host.get(name, b"")
        if len(value) >= _SHORTEST_CONCEALED and looks_secret(name, value):
            found.add(value)
    return found


def concealed(words: Sequence[bytes], values: Collection[bytes]) -> tuple[bytes, ...]:
    """A command line as it is stored."""
    for value in sorted(values, key=len, reverse=True):
        words = [word.replace(value, b"[secret]") for word in words]
    return tuple(words)
