"""Which of the settings files that a guest sees hold secrets, and what it is shown of each."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from chimera import paths, text
from chimera.errors import UsageError
from chimera.linux import host, mounts
from chimera.policy import secret_heuristics, secrets
from chimera.policy.options import Policy
from chimera.policy.visibility import homes, project, settings_files
from chimera.policy.visibility.hidden_paths import FILE, MISSING, Hidden
from chimera.policy.visibility.shown_paths import RunContext

_SHORTEST_VALUE = 8
# Such a variable may be withheld, as AUTH_EMAIL is, while git's settings need the same value.
_IDENTITIES = (b"_USER", b"_USERNAME", b"_NAME", b"_EMAIL", b"_LOGIN", b"_OWNER")
_MAX_CACHED_SIZE = 128 << 10
_UTF16_MARKS = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}
_WITHOUT_OVERLAY = (b"vfat", b"msdos", b"exfat")


def candidates(policy: Policy, context: RunContext) -> list[settings_files.SettingsFile]:
    """The settings files of the user, the system and the project's repository."""
    variables = {**context.variables, **secrets.assigned(policy.env), b"HOME": context.home}
    own = (context.project, *project.repository(context.project, context.home))
    writable = {p for p in (*own, *policy.sources("rw")) if not paths.within(context.home, p)}
    found = settings_files.find(homes.own(), variables, writable)
    return found + settings_files.of_repositories(own, variables)


def find(
    files: list[settings_files.SettingsFile],
    policy: Policy,
    context: RunContext,
    hidden: Hidden,
    table: dict[bytes, mounts.Mount],
) -> tuple[Hidden, dict[bytes, bytes], dict[bytes, bytes]]:
    """`hidden` with the originals added, and the blanked contents by real path.

    The first of those go in the tree. The others are shown read-only, since a guest does not see
    the tree where they lie.
    """
    blanker = _blanker(policy, host.variables())
    if blanker.values:
        files = files + settings_files.of_system_shells()
    else:
        files = [file for file in files if not file.is_program]
    agents = _agents_copies(policy, context, hidden) if policy.agent else {}
    contents: dict[bytes, bytes | None] = dict(agents)
    for file in {file.real: file for file in reversed(files)}.values():
        if file.real in agents:
            contents[file.real] = blanker.blank(file, agents[file.real])
        if file.real in contents or file.real in policy.show or not hidden.shows(file.real):
            continue
        try:
            content = settings_files.read(file.real)[1] if file.content is None else file.content
        except OSError:
            continue
        # What is too large to check is hidden.
        blanked = None if content is None else blanker.blank(file, content)
        if blanked is None or blanked != content:
            names = (file.real, *mounts.aliases(file.real, table))
            contents.update(dict.fromkeys(filter(hidden.shows, names), blanked))
    if not contents:
        return hidden, {}, {}
    for path in contents.keys() & policy.sources("rw"):
        raise UsageError(
            f"--rw {text.show(path)} holds a secret, so a guest is shown only a copy without it; "
            f"add --show {text.quote(path)}"
        )

    copies: dict[bytes, bytes] = {}
    read_only: dict[bytes, bytes] = {}
    for path, blanked in contents.items():
        if blanked is not None:
            (copies if _shows_tree(path, policy, table) else read_only)[path] = blanked
    with_originals = hidden._replace(
        kinds=hidden.kinds | {path: MISSING if path in copies else FILE for path in contents},
        protected=(*hidden.protected, *contents),
        credentials=tuple(sorted((*hidden.credentials, *contents))),
    )
    return with_originals, copies, read_only


def _agents_copies(policy: Policy, context: RunContext, hidden: Hidden) -> dict[bytes, bytes]:
    from chimera.policy.agents import masked_copies

    found = masked_copies.settings(policy, context.home, context.project, context.cwd, hidden.shows)
    return {
        path: content
        for path, content in found.items()
        if path not in policy.show and not paths.enclosing(path, hidden.kinds)
    }


def _shows_tree(path: bytes, policy: Policy, table: dict[bytes, mounts.Mount]) -> bool:
    mount = mounts.holding(path, table)
    if path in table or b"ro" in mount.options or mount.kind in _WITHOUT_OVERLAY:
        return False
    return not paths.enclosing(path, policy.sources("rw"))


class _Blanker(NamedTuple):
    """Takes the secrets out of a file's content, for one policy and one set of variables."""

    agents: tuple[str, ...]
    values: tuple[tuple[bytes, bytes], ...]
    """The values of secret variables, each with what takes its place."""
    withheld: frozenset[bytes]
    passed: frozenset[bytes]

    def blank(self, file: settings_files.SettingsFile, content: bytes) -> bytes:
        blank = _blank_cached if len(content) <= _MAX_CACHED_SIZE else _blank
        encoding = _UTF16_MARKS.get(content[:2])
        if encoding is None:
            return blank(self, file, content)
        narrow = content.decode(encoding, "replace").encode()
        blanked = blank(self, file, narrow)
        return content if blanked == narrow else blanked.decode(errors="replace").encode(encoding)


def _blanker(policy: Policy, variables: Mapping[bytes, bytes]) -> _Blanker:
    blanked = secrets.blanked_variables(variables)
    passed = frozenset(
        [entry.partition(b"=")[0] for entry in policy.env]
        + [text.encode(rule.partition("@")[0]) for rule in policy.secret]
    )
    withheld = frozenset(name for name, left in blanked.items() if left is None) - passed
    values = {
        variables[name]: left or b""
        for name, left in blanked.items()
        if name not in policy.env and _is_distinctive(name, variables[name])
    }
    return _Blanker(policy.agent, tuple(values.items()), withheld, passed)


def _blank(blanker: _Blanker, file: settings_files.SettingsFile, content: bytes) -> bytes:
    is_suspect = any(value in content for value, _ in blanker.values)
    if not is_suspect and not file.is_program:
        is_suspect = secret_heuristics.may_hold_secret(content)
        is_suspect = is_suspect or any(name in content for name in blanker.withheld)
    if not is_suspect:
        return content
    from chimera.policy import blanking

    variables = blanking.Variables(dict(blanker.values), blanker.withheld, blanker.passed)
    for agent in blanker.agents:
        endings, keys = settings_files.AGENT_KEYS.get(agent, ((), None))
        if file.path.endswith(endings):
            if keys is None:
                return content
            return blanking.sparing(keys.split(), content, file.syntax, variables)
    return blanking.settings(content, file.syntax, variables)


# The result depends only on the arguments, and every sandbox reads its files afresh.
_blank_cached = functools.lru_cache(maxsize=128)(_blank)


def _is_distinctive(name: bytes, value: bytes) -> bool:
    """Whether a value means the secret wherever it stands. `postgres` does not, nor does a path."""
    if name.upper().endswith(_IDENTITIES):
        return False
    is_word = value.isalpha() and value.islower() and len(value) < 16
    # Taking out a quote or a line break could leave a file that its tool cannot parse.
    has_syntax = value.translate(None, b"\"'\\\n") != value
    return len(value) >= _SHORTEST_VALUE and not (
        is_word or has_syntax or secret_heuristics.is_path(value)
    )
