"""Whether something that is about to be sent looks like a credential, by name or by content."""

import re

from chimera import paths
from chimera.policy import secrets
from chimera.policy.agents import directories
from chimera.policy.visibility import credential_paths

_KNOWN = (
    *credential_paths.IN_HOME,
    *(b".config/" + name for name in credential_paths.IN_CONFIG),
    *(b".local/share/" + name for name in credential_paths.IN_DATA),
    *(
        b".%s/%s" % (agent.encode(), name)
        for agent, names in directories.LOGINS.items()
        for name in names
    ),
    b".config/anthropic/credentials",
)
_KNOWN_PLACE = re.compile(b"/(?:%s)(?:/|$)" % b"|".join(map(re.escape, _KNOWN)))
_KEY_FILE = re.compile(rb"id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)?|.*\.(?:p12|pfx|kdbx|keytab)", re.S)
_ENV_FILE = re.compile(rb"\.envrc|\.env(?:\..*)?|.*\.env", re.S)
_TEMPLATES = (b".example", b".sample", b".template", b".dist")
_ASSIGNMENT = re.compile(rb"^(?:export )?[ \t]{0,8}(\w{1,99}) ?= ?[\"']?([^\s\"'#$]\S*)", re.M)

# Each starts with a literal, which `re` finds many times faster than any of several.
_MARKS = {
    re.compile(pattern): reason
    for pattern, reason in {
        rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn]){1,40}"
        rb"(?:[A-Za-z0-9+/]{40}|Proc-Type|Version:|Comment:)": "a private key",
        rb"AGE-SECRET-KEY-1[0-9A-Z]{58}": "a private key",
        rb"AKIA(?<!\wAKIA)(?!\w{9}EXAMPLE)[A-Z2-7]{16}\b": "an AWS access key",
        rb"ASIA(?<!\wASIA)(?!\w{9}EXAMPLE)[A-Z2-7]{16}\b": "an AWS access key",
        rb"gh[pousr]_[A-Za-z0-9]{36}": "a GitHub token",
        rb"github_pat_\w{60}": "a GitHub token",
        rb"glpat-[\w-]{20}": "a GitLab token",
        rb"xox[bpar]-[0-9]{8}[\w-]{16}": "a Slack token",
        rb"sk-(?<![\w-]sk-)(?:(?:ant|proj)-[\w-]{32}|[A-Za-z0-9]{40})": "an API key",
        rb"sk_live_[A-Za-z0-9]{24}": "an API key",
        rb"AIza(?<![\w+/]AIza)[\w-]{35}(?![\w+/-])": "an API key",
        rb"hf_(?<!\whf_)[A-Za-z]{34}\b": "a Hugging Face token",
        rb"npm_[A-Za-z0-9]{36}\b": "an npm token",
        rb"pypi-AgE[\w-]{50}": "a PyPI token",
    }.items()
}
_LOGIN = re.compile(rb"://[^\s/:@]{1,99}:[^\s/@$]{1,999}@")
_BEARER = re.compile(rb"Bearer [\w.~+/-]{16}")
_SETTING = re.compile(rb"(?<!\w)([A-Z][A-Z0-9_]{1,98})=(?:\\?[\"'])?(\w[\w+/.=-]{11,999})")


def in_text(content: bytes) -> str | None:
    """What it holds, as in "a private key"."""
    return next((reason for mark, reason in _MARKS.items() if mark.search(content)), None)


def in_commands(log: bytes) -> str | None:
    """Like `in_text`, for JSON that holds command lines."""
    log = log.replace(b"\\n", b"\n").replace(b"\\t", b"\t")
    if found := in_text(log):
        return found
    if _LOGIN.search(log):
        return "a URL with a password"
    if _BEARER.search(log):
        return "a bearer token"
    secret = (name for name, value in _SETTING.findall(log) if secrets.looks_secret(name, value))
    return next((f"a value for {name.decode()}" for name in secret), None)


def in_file(path: bytes, start: bytes) -> str | None:
    """Why a file looks like a credential. `start` is its first chunk."""
    name = paths.split(path)[1]
    if _KNOWN_PLACE.search(path) or _KEY_FILE.fullmatch(name):
        return "credentials are usually kept under this name"
    if b"\0" in start:
        return None
    if found := in_text(start):
        return f"it holds {found}"
    if any(mark in start for mark in dict(credential_paths.MARKED_IN_HOME).get(name, ())):
        return "it holds a registry login"
    if path.endswith(b"/.git/config") and _LOGIN.search(start):
        return "it holds a URL with a password"
    if _ENV_FILE.fullmatch(name) and not name.endswith(_TEMPLATES):
        for variable, value in _ASSIGNMENT.findall(start):
            if secrets.looks_secret(variable, value):
                return f"it sets {variable.decode()}"
    return None
