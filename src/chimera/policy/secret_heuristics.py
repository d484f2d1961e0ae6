"""Which names and values look like secrets. Every run asks, so this compiles no pattern."""

import functools
from collections.abc import Iterator

_SECRET_PARTS = (b"SECRET", b"PASSWORD", b"PASSWD", b"PASSPHRASE", b"CREDENTIAL")
_SECRET_ENDS = (b"TOKEN", b"APIKEY", b"ACCESSKEY", b"PRIVATEKEY", b"AUTHORIZATION")
_SECRET_WORDS = frozenset(b"KEY KEYS PASS PWD PAT AUTH COOKIE DSN JWT WEBHOOK BEARER".split())
_SESSIONS = (b"BW_SESSION", b"OP_SESSION_")
_HARMLESS = frozenset((b"PWD", b"SSH_AUTH_SOCK", b"PASSWORD_STORE_DIR"))
# A variable whose name ends so says how or where a secret is had, and is none itself.
_SETTING_ENDS = frozenset(
    b"""TYPE MECHANISM METHOD MODE HELPER PROVIDER PROVIDERS BACKEND STORE FILE PATH DIR SOCK
    TTL MS SECONDS TIMEOUT LIMIT ENABLED DISABLED REQUIRED REGION HOST DOMAIN BINDINGS""".split()
)
_SWITCH_WORDS = frozenset(b"AUTH SKIP USE NO ENABLE DISABLE REQUIRE ALLOW".split())
_SWITCHES = frozenset(b"0 1 true false yes no on off".split())
_CHOICES = _SWITCHES.union(b"none null nil auto basic digest ntlm oauth prompt keyring".split())
# Bundler names a login after its host, with `__` for each dot. These are its other such settings.
_BUNDLER_SETTINGS = (b"BUILD__", b"LOCAL__", b"MIRROR__", b"GEM__", b"GITHUB__HTTPS")

_KEY_ENDS = tuple(
    b"""
    token secret password passwd passphrase authorization authident apikey apikeys accesskey
    secretkey privatekey accountkey authkey licensekey masterkey accesssignature accesstokens
    """.split()
)
_KEY_WORDS = frozenset(b"auth pass pwd pat jwt bearer cookie credential credentials".split())
_PUBLIC_KEYS = (b"signing", b"public", b"gpg", b"ssh", b"host", b"cache")
_TOP_DIRECTORIES = frozenset(b"dev etc home mnt nix opt proc root run srv tmp usr var".split())

TOKEN_STARTS = tuple(
    b"""
    ghp_ gho_ ghs_ ghu_ github_pat_ glpat- sk- sk_live_ xoxb- xoxp- AKIA ASIA AIza hf_ pypi- npm_
    """.split()
)
PRIVATE_KEY = b"PRIVATE KEY"
# Every name that looks secret holds one of these.
_MARKS = tuple(
    b"""
    token secret pass pwd key auth credential cookie dsn jwt webhook bearer pat _session bundle_
    signature
    """.split()
)
_ALNUM = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"
_NAME = _ALNUM + b"_-"
_SPACE_FOR_OTHERS = bytes(byte if byte in _ALNUM else 32 for byte in range(256))
_MAX_NAME = 128


def _name_verdict(name: bytes) -> bool | None:
    """None if it depends on the value."""
    upper = name.upper()
    if upper in _HARMLESS or upper.startswith(b"GIT_CONFIG_KEY_"):
        return False
    if upper.startswith(_SESSIONS) or _is_bundler_login(upper):
        return True
    words = upper.replace(b"-", b"_").split(b"_")
    if words[-1] in _SETTING_ENDS:
        return None
    for word in words:
        if word in _SECRET_WORDS or word.endswith(_SECRET_ENDS):
            return True
    for part in _SECRET_PARTS:
        if part in upper:
            return True
    return None


_cached_verdict = functools.lru_cache(maxsize=1024)(_name_verdict)


def _is_bundler_login(name: bytes) -> bool:
    rest = name.removeprefix(b"BUNDLE_")
    return rest != name and b"__" in rest and not rest.startswith(_BUNDLER_SETTINGS)


def is_secret_variable(name: bytes, value: bytes) -> bool:
    """Whether all of the value is a secret."""
    verdict = (_cached_verdict if len(name) <= _MAX_NAME else _name_verdict)(name)
    if verdict is None:
        is_token = value.startswith(TOKEN_STARTS) and len(value) >= 20 and b" " not in value
        return is_token or (PRIVATE_KEY + b"-----" in value and not value.startswith(b"{"))
    if verdict and value.lower() in _SWITCHES:
        return _SWITCH_WORDS.isdisjoint(name.upper().split(b"_"))
    return verdict


def is_secret_setting(key: bytes, value: bytes) -> bool:
    """In a file, where `key` and `auth` are parts of many names, so that the last word decides."""
    if not value or value.lower() in _CHOICES or is_path(value) or reference(value):
        return False
    if _is_placeholder(value):
        return False
    if key.isupper() and is_secret_variable(key, value):
        return True
    words = key.translate(_SPACE_FOR_OTHERS).split() or [b""]
    joined, last = b"".join(words).lower(), words[-1]
    if joined.endswith(_KEY_ENDS) or last.lower() in _KEY_WORDS:
        return True
    if last.endswith((b"Auth", b"Pass", b"Pwd", b"Credentials")):
        return True
    is_key = joined.endswith(b"key") and not any(kind in joined for kind in _PUBLIC_KEYS)
    return is_key and is_random(value)


def _is_placeholder(value: bytes) -> bool:
    """What a guest has in place of a --secret."""
    start, _, digits = value.rpartition(b" ")[2].removeprefix(b"at-").partition(b"-")
    return start == b"chimera" and len(digits) >= 12 and not digits.strip(b"0123456789abcdef")


def is_path(value: bytes) -> bool:
    """A key in base64 can start with a slash too."""
    top, slash, rest = value.partition(b"/")
    if not top:
        return rest.partition(b"/")[0] in _TOP_DIRECTORIES
    return bool(slash) and top in (b"~", b".", b"..", b"$HOME", b"${HOME}")


def reference(value: bytes) -> bytes:
    """The variable that `value` stands for, as in `${NAME}`, `$NAME` and `%NAME%`; or nothing."""
    if value.startswith((b"${", b"{env:")) and value.endswith(b"}"):
        return value[value.index(b"{") + 1 : -1]
    name = value[1:-1] if value[:1] == value[-1:] == b"%" else value.removeprefix(b"$")
    return name if name != value and name.isupper() and not name.strip(_NAME) else b""


def is_random(value: bytes) -> bool:
    """Whether it has a long run of letters and digits that is neither a word nor a number."""
    runs = value.translate(_SPACE_FOR_OTHERS).split()
    return any(len(run) >= 16 and not run.isalpha() and not run.isdigit() for run in runs)


def is_login(login: bytes) -> bool:
    """Of what a URL has before its `@`: a password, or a token in place of a user name."""
    return b":" in login or (len(login) >= 20 and login.translate(None, b"0123456789") != login)


def may_hold_secret(content: bytes) -> bool:
    """True of all that `blanking` would change by itself, and seldom of anything else."""
    if PRIVATE_KEY in content or b"sig=" in content or (b"@" in content and _has_login(content)):
        return True
    for start in (*TOKEN_STARTS, b"/t/"):
        for offset in _offsets(content, start):
            if is_random(content[offset : offset + 200].split()[0]):
                return True
    lower = content.lower()
    return any(_is_assigned(content, offset) for mark in _MARKS for offset in _offsets(lower, mark))


def _offsets(content: bytes, mark: bytes) -> Iterator[int]:
    offset = content.find(mark)
    while offset >= 0:
        yield offset
        offset = content.find(mark, offset + len(mark))


def _has_login(content: bytes) -> bool:
    for offset in _offsets(content, b"@"):
        line = content[max(offset - 4096, 0) : offset].rpartition(b"\n")[2]
        above, _, login = line.rpartition(b"/")
        is_bare = b"proxy" in login.lower() or content.startswith((b"@tcp(", b"@unix("), offset)
        if is_login(login) and (above.endswith(b":/") or is_bare):
            return True
    return False


def _is_assigned(content: bytes, offset: int) -> bool:
    """Whether the name around this offset looks secret, and seems to be given a value."""
    before = content[max(offset - _MAX_NAME, 0) : offset].rpartition(b"\n")[2]
    after = content[offset : offset + 2 * _MAX_NAME].partition(b"\n")[0]
    lead, rest = before.rstrip(_NAME + b"."), after.lstrip(_NAME + b".")
    name = before[len(lead) :] + after[: len(after) - len(rest)]
    if name.startswith(b"BUNDLE_HTTP") or lead.endswith(b"<name>"):
        return True
    follows = rest.lstrip()[:1]
    is_assignment = follows in (b"=", b":", b">", b'"', b"'", b"(") and not lead.endswith(b"[")
    # fish, csh, options, Java's properties and Yarn 1 have only a space before a value.
    is_spaced = rest[:1].isspace() and (
        name.startswith((b"-", b"_")) or name.isupper() or b"set " in lead or b" " not in lead
    )
    if not is_assignment and not (is_spaced and not lead.endswith(b"[")):
        return False
    return is_secret_setting(name, rest.strip(b" \t\r=:>\"',;") or b"on the next line")
