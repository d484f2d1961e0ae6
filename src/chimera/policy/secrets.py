"""Where credentials usually live, and which variables look like secrets."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

IN_HOME = (
    b".ssh/id_rsa",
    b".ssh/id_dsa",
    b".ssh/id_ecdsa",
    b".ssh/id_ecdsa_sk",
    b".ssh/id_ed25519",
    b".ssh/id_ed25519_sk",
    b".gnupg/private-keys-v1.d",
    b".gnupg/secring.gpg",
    b".password-store",
    b".pki/nssdb",
    b".netrc",
    b".git-credentials",
    b".aws",
    b".azure",
    b".boto",
    b".s3cfg",
    b".oci",
    b".kube",
    b".docker/config.json",
    b".terraform.d/credentials.tfrc.json",
    b".vault-token",
    b".pgpass",
    b".my.cnf",
    b".pypirc",
    b".cargo/credentials",
    b".cargo/credentials.toml",
    b".gem/credentials",
    b".cache/huggingface/token",
    b".cache/huggingface/stored_tokens",
    b".mozilla",
    b".librewolf",
    b".thunderbird",
    b"snap/firefox",
    b"snap/chromium",
    b".var/app/org.mozilla.firefox",
    b".var/app/org.chromium.Chromium",
    b".var/app/com.google.Chrome",
    b".var/app/com.brave.Browser",
)

IN_CONFIG = (
    b"git/credentials",
    b"gh/hosts.yml",
    b"hub",
    b"glab-cli",
    b"gcloud",
    b"doctl",
    b"rclone/rclone.conf",
    b"containers/auth.json",
    b"sops/age",
    b"op",
    b"mozilla",
    b"google-chrome",
    b"google-chrome-beta",
    b"chromium",
    b"BraveSoftware",
    b"microsoft-edge",
    b"vivaldi",
    b"opera",
)

IN_DATA = (b"keyrings", b"kwalletd")

# Variables that move credentials elsewhere, each with what is secret below its value.
MOVED_BY = (
    (b"AWS_SHARED_CREDENTIALS_FILE", b""),
    (b"AZURE_CONFIG_DIR", b""),
    (b"CARGO_HOME", b"/credentials.toml"),
    (b"CLOUDSDK_CONFIG", b""),
    (b"DOCKER_CONFIG", b"/config.json"),
    (b"GH_CONFIG_DIR", b"/hosts.yml"),
    (b"GNUPGHOME", b"/private-keys-v1.d"),
    (b"GOOGLE_APPLICATION_CREDENTIALS", b""),
    (b"KUBECONFIG", b""),
    (b"NETRC", b""),
    (b"PASSWORD_STORE_DIR", b""),
    (b"XDG_RUNTIME_DIR", b"/containers/auth.json"),
)

# Settings that tools need, and that count as credentials only when they hold one of these marks.
MARKED_IN_HOME = (
    (b".npmrc", (b"_auth", b"_password")),
    (b".yarnrc.yml", (b"npmAuthToken", b"npmAuthIdent")),
)

# What is in each agent's folder that only its own profile shows. The first is its login.
AGENT_LOGINS = {
    "claude": (b".credentials.json",),
    "codex": (b"auth.json", b".credentials.json"),
    "gemini": (b"oauth_creds.json", b"gemini-credentials.json", b"mcp-oauth-tokens.json", b".env"),
    "aider": (b"oauth-keys.env",),
}
AGENTS_MOVED_BY = {
    "claude": (b"CLAUDE_CONFIG_DIR", b""),
    "codex": (b"CODEX_HOME", b""),
    "gemini": (b"GEMINI_CLI_HOME", b"/.gemini"),
}

_SECRET_PARTS = (b"SECRET", b"PASSWORD", b"PASSWD", b"PASSPHRASE", b"CREDENTIAL")
_SECRET_ENDS = (b"TOKEN", b"APIKEY", b"ACCESSKEY", b"PRIVATEKEY")
_SECRET_WORDS = frozenset(b"KEY KEYS PASS PWD PAT AUTH COOKIE DSN JWT WEBHOOK BEARER".split())
_HARMLESS = frozenset((b"PWD", b"SSH_AUTH_SOCK", b"PASSWORD_STORE_DIR"))
_TOKEN_STARTS = (
    *(b"ghp_", b"gho_", b"ghs_", b"ghu_", b"github_pat_", b"glpat-", b"sk-", b"sk_live_"),
    *(b"xoxb-", b"xoxp-", b"AKIA", b"ASIA", b"AIza", b"hf_", b"pypi-", b"npm_"),
)
_MOST_VERDICTS, _LONGEST_REMEMBERED = 1024, 128
_verdicts: dict[bytes, bool | None] = {}


def agent_folders(name: str, environ: Mapping[bytes, bytes], homes: Iterable[bytes]) -> list[bytes]:
    """The one that a variable names comes first."""
    variable, rest = AGENTS_MOVED_BY.get(name, (b"", b""))
    moved = environ.get(variable, b"")
    usual = [home.rstrip(b"/") + b"/." + name.encode() for home in homes]
    return [b"/" + moved.lstrip(b"/") + rest, *usual] if moved.startswith(b"/") else usual


def _says_secret(name: bytes) -> bool | None:
    """None if that depends on the value."""
    upper = name.upper()
    if upper in _HARMLESS or upper.startswith(b"GIT_CONFIG_KEY_"):
        return False
    for word in upper.replace(b"-", b"_").split(b"_"):
        if word in _SECRET_WORDS or word.endswith(_SECRET_ENDS):
            return True
    for part in _SECRET_PARTS:
        if part in upper:
            return True
    return None


def looks_secret(name: bytes, value: bytes) -> bool:
    if name in _verdicts:
        verdict = _verdicts[name]
    else:
        verdict = _says_secret(name)
        if len(_verdicts) < _MOST_VERDICTS and len(name) <= _LONGEST_REMEMBERED:
            _verdicts[name] = verdict
    if verdict is not None:
        return verdict
    if value.startswith(_TOKEN_STARTS) and len(value) >= 20 and b" " not in value:
        return True
    return b"PRIVATE KEY-----" in value or (b"@" in value and _has_login(value))


def _has_login(value: bytes) -> bool:
    """Whether `value` holds a URL with a password, or with a token in place of a user name."""
    for rest in value.split(b"://")[1:]:
        login = rest.partition(b"/")[0].rpartition(b"@")[0]
        if b":" in login or len(login) >= 20:
            return True
    return False


def guest_environment(
    host: Mapping[bytes, bytes], asked: Mapping[bytes, bytes] | None, options: tuple[bytes, ...]
) -> tuple[dict[bytes, bytes], list[bytes]]:
    """The guest's variables, and the names of those withheld.

    `asked` replaces the host's environment as it does for `subprocess`. A secret of the host's
    is withheld from it too, since callers build it as `{**os.environ, ...}`.
    """
    passed = {}
    withheld = set()
    for name, value in (host if asked is None else asked).items():
        if looks_secret(name, value) and host.get(name) == value:
            withheld.add(name)
        else:
            passed[name] = value
    for entry in options:
        name, assigned, value = entry.partition(b"=")
        if assigned or name in host:
            passed[name] = value if assigned else host[name]
    return passed, sorted(withheld - passed.keys())
