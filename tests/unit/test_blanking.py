"""Taking the secrets out of variables and settings files. All are dummies."""

import json
import subprocess
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from chimera.policy import blanking, secret_heuristics, secrets, typos
from chimera.policy.visibility import settings_files

S = "dummy0secret0value"
KEY = "-----BEGIN PRIVATE KEY-----\\nZHVtbXk=\\n-----END PRIVATE KEY-----"

# Each has a syntax, the content, and what is left of it.
FILES = [
    ("shell", f"export A_TOKEN={S} B=1", "export A_TOKEN B=1"),
    ("shell", f'export B=1 A_TOKEN="{S} \\" x"; C=2', 'export B=1 A_TOKEN="${A_TOKEN-}"; C=2'),
    ("shell", f"A_KEY='{S}\nmore'\nexport A_KEY", 'A_KEY="${A_KEY-}"\nexport A_KEY'),
    ("shell", f"declare -x PGPASSWORD=$'{S}'", 'declare -x PGPASSWORD="${PGPASSWORD-}"'),
    ("shell", f"# it's old: export A_TOKEN={S}\nB='x'", "# it's old: export A_TOKEN\nB='x'"),
    ("shell", f'export A_TOKEN="${{A_TOKEN:-{S}}}"', "export A_TOKEN"),
    ("shell", f"alias a='b A_TOKEN={S}'\nalias c='d'", "alias a='b A_TOKEN='\nalias c='d'"),
    ("shell", f"alias a='A_TOKEN=\"{S}\" b'", "alias a='A_TOKEN=\"\" b'"),
    (
        "shell",
        f"alias a='curl -H \"Authorization: Bearer {S}\" b'",
        "alias a='curl -H \"Authorization:\" b'",
    ),
    ("shell", f"a --token {S} -v", 'a --token "" -v'),
    ("shell", f"export I=https://me:{S}@h.test/x", "export I=https://h.test/x"),
    ("shell", f"export https_proxy=me:{S}@h.test:1", "export https_proxy=h.test:1"),
    ("shell", f"export X=ghp_{S}", "export X"),
    ("fish", f"set -gx A_TOKEN '{S}'; set B 1", 'set -gx A_TOKEN "$A_TOKEN"; set B 1'),
    ("fish", f"setenv A_TOKEN {S}", 'setenv A_TOKEN "$A_TOKEN"'),
    ("fish", f"SETUVAR --export A_TOKEN:{S}\nSETUVAR b:c", "SETUVAR b:c"),
    (
        "ini",
        f'a=1\n//h.test:1/:_authToken={S}\n; _auth = "{S}"',
        "a=1\n//h.test:1/:_authToken=\n; _auth = ",
    ),
    ("ini", f"//h/:username=me\n//h/:_password={S}==", "//h/:username=me\n//h/:_password="),
    ("ini", f'key="{KEY}"', 'key=""'),
    (
        "ini",
        f"[global]\nurls =\n  https://{S}12@a/\n  https://u:p@{S}@b/",
        "[global]\nurls =\n  https://a/\n  https://b/",
    ),
    ("ini", f"access-tokens = github.com={S}", "access-tokens = "),
    ("git", f'[url "https://me:{S}@h/"]\n\tinsteadOf = h:', '[url "https://h/"]\n\tinsteadOf = h:'),
    (
        "git",
        f"[http]\n\textraheader = AUTHORIZATION: basic {S}",
        "[http]\n\textraheader = AUTHORIZATION:",
    ),
    ("git", f'[github] token = "a\\\n{S}"\n[a]', "[github] token = \n[a]"),
    ("git", f"[sendemail]\nsmtpPass = {S}", "[sendemail]\nsmtpPass = "),
    (
        "git",
        f'helper = "!f() {{ echo password={S}; }}; f"',
        'helper = "!f() { echo password=; }; f"',
    ),
    ("properties", f"a=1\nrepoPassword : a\\\n  {S}\nb=2", "a=1\nrepoPassword : \nb=2"),
    ("properties", f"gradle.publish.key={S}", "gradle.publish.key="),
    ("properties", f'"//h/:_authToken" "{S}"\n_auth {S}', '"//h/:_authToken" ""\n_auth ""'),
    ("toml", f'[r.a]\ntoken = "Bearer {S}" # c', '[r.a]\ntoken = "" # c'),
    ("toml", f"a = {{ url = 'u', password = '{S}' }}", "a = { url = 'u', password = '' }"),
    ("toml", f'a."api_key" = """\n{S}\n"""\nb = 1', 'a."api_key" = ""\nb = 1'),
    ("toml", f'h = {{ Authorization = "Bearer {S}" }}', 'h = { Authorization = "" }'),
    ("yaml", f'"//h:1":\n  npmAuthToken: {S} # c\n  a: 1', '"//h:1":\n  npmAuthToken: ""\n  a: 1'),
    ("yaml", f"npmAuthIdent: >-\n  {S}\n\n  b\nc: 1", 'npmAuthIdent: ""\nc: 1'),
    ("yaml", f"api-key:\n- a={S}\n- b={S}\nmodel: m", "api-key: []\nmodel: m"),
    ("yaml", f"a: {{b: 1, token: {S}}}", 'a: {b: 1, token: ""}'),
    ("yaml", f"auth:\n  user: me\n  password: '{S}'", 'auth:\n  user: me\n  password: ""'),
    ("yaml", f'BUNDLE_H__TEST: "me:{S}"\nBUNDLE_JOBS: "2"', 'BUNDLE_H__TEST: ""\nBUNDLE_JOBS: "2"'),
    ("yaml", f'BUNDLE_HTTPS://H__TEST/: "me:{S}"', 'BUNDLE_HTTPS://H__TEST/: ""'),
    ("yaml", f"channels:\n  - https://h/t/ab-{S}/c", "channels:\n  - https://h/c"),
    ("json", f'{{"env": {{"A_KEY": "\\"{S}", "B": "1"}}}}', '{"env": {"A_KEY": "", "B": "1"}}'),
    ("json", f'{{"args": ["--api-key", "{S}", "x"]}}', '{"args": ["--api-key", "", "x"]}'),
    ("json", f'{{"url": "https://h/?a=1&token={S}"}}', '{"url": "https://h/?a=1&token="}'),
    ("json", f'{{"db": "postgres://me:{S}@h/d"}}', '{"db": "postgres://me@h/d"}'),
    (
        "xml",
        f"<s><id>a</id><password>\n{S}\n</password></s>",
        "<s><id>a</id><password></password></s>",
    ),
    ("xml", f"<passphrase><![CDATA[<{S}]]></passphrase>", "<passphrase></passphrase>"),
    (
        "xml",
        f"<p><name>Job-Token</name>\n<value>{S}</value></p>",
        "<p><name>Job-Token</name>\n<value></value></p>",
    ),
    (
        "xml",
        f'<add value="{S}" key="ClearTextPassword"/>',
        '<add value="" key="ClearTextPassword"/>',
    ),
    (
        "xml",
        f'<apikeys><add key="u" value="{S}"/></apikeys>',
        '<apikeys><add key="u" value=""/></apikeys>',
    ),
    ("code", f"let g:a_token = '{S}'", "let g:a_token = ''"),
    (
        "code",
        f'(setq a-api-key "{S}") (setenv "B_KEY" "{S}")',
        '(setq a-api-key "") (setenv "B_KEY" "")',
    ),
]

CLEAN = [
    ("shell", 'export PATH="$HOME/bin:$PATH" SSH_AUTH_SOCK=/run/a GPG_TTY=$(tty)'),
    ("shell", "f() { local key=name token=$1 pass=1; }\nbindkey '^a' x\nexport SSH_KEY=~/.ssh/k"),
    ("shell", 'export I="https://$ME:$A_TOKEN@h/" B_TOKEN=$A_TOKEN C_TOKEN=$(pass show c)'),
    ("ini", "always-auth=true\nauth-type=legacy\n//h/:_authToken=${NPM_TOKEN}\n//h/:keyfile=/a/k"),
    ("git", '[user]\nsigningKey = 0123456789ABCDEF\n[credential "https://h"]\nhelper = store'),
    ("git", "[remote]\nurl = git@h:a/b\npushurl = https://a-long-organisation-name@h/a"),
    ("toml", 'env_key = "A_KEY"\ncredential-provider = "cargo:token"\ntoken_limit = 5'),
    ("toml", 'env_http_headers = { "Authorization" = "MY_HEADER" }'),
    ("json", '{"key": "ctrl+a", "apiKeyHelper": "get-key", "auth": {"selectedType": "a"}}'),
    ("json", '{"A_KEY": "chimera-0123456789abcdef"}'),
    ("xml", "<s><password>${env.A}</password><privateKey>/home/a/k</privateKey></s>"),
]


def blank(content, syntax, **variables):
    return blanking.settings(content.encode(), syntax, blanking.Variables(**variables)).decode()


@pytest.mark.parametrize(("syntax", "content", "left"), FILES)
def test_a_file_loses_its_secrets_and_nothing_else(syntax, content, left):
    assert secret_heuristics.may_hold_secret(content.encode())
    assert blank(content, syntax) == left
    assert blank(left, syntax) == left
    assert blank(f"\ufeff{content}\n", syntax) == f"\ufeff{left}\n"
    if syntax != "fish":
        windows = f"{content}\n".replace("\n", "\r\n")
        assert blank(windows, syntax) == f"{left}\n".replace("\n", "\r\n")
    parse = {"json": json.loads, "toml": tomllib.loads, "xml": ElementTree.fromstring}.get(syntax)
    if parse:
        parse(left)
    if syntax == "shell":
        subprocess.run(["sh", "-n"], input=left, text=True, check=True)


@pytest.mark.parametrize(("syntax", "content"), CLEAN)
def test_a_file_without_secrets_stays_as_it_is(syntax, content):
    assert blank(content, syntax) == content


def test_the_systems_start_up_files_are_not_even_suspect():
    files = list(Path("/etc/skel").glob(".*"))
    assert files
    assert not [
        f for f in files if f.is_file() and secret_heuristics.may_hold_secret(f.read_bytes())
    ]


def test_what_is_known_of_the_variables_counts():
    assert blank(f"a {S} b{S}", "text", values={S.encode(): b""}) == f"a  b{S}"
    withheld = frozenset([b"T"]), frozenset([b"A_TOKEN"])
    assert blank("npmAuthToken: ${T}", "yaml", withheld=withheld[0]) == 'npmAuthToken: ""'
    assert blank("export A_TOKEN=$(cat t)", "shell", withheld=withheld[1]) == "export A_TOKEN"
    assert blank(f"export I=http://a:{S}@h", "shell", passed=frozenset([b"I"])) == "export I"


@pytest.mark.parametrize(
    "syntax", ["shell", "fish", "ini", "properties", "toml", "yaml", "json", "xml", "code"]
)
@pytest.mark.parametrize(
    "piece", ["a=", "token=a", '"', "'a", " ", "$(", "<a>", "a://", "-", "a: \n", "{a", "[", '\\"']
)
def test_no_content_takes_long(syntax, piece):
    """A repository's settings are untrusted. Quadratic work on this much would never end."""
    blank("@" + piece * 20_000, syntax)


@pytest.mark.parametrize(
    ("name", "value", "left"),
    [
        ("BW_SESSION", S, None),
        ("OP_SESSION_my", S, None),
        ("BUNDLE_GEMS__H__TEST", f"me:{S}", None),
        ("PGPASSWORD", "1", None),
        ("A_HEADERS", f"Authorization: Bearer {S}", None),
        ("A_HEADERS", f"X-Team: a\nX-Api-Key: {S}", "X-Team: a"),
        ("OTEL_EXPORTER_OTLP_HEADERS", f"a=b,Authorization=Bearer%20{S}", "a=b"),
        ("PIP_INDEX_URL", f"https://me:$'{S}@h.test/simple", "https://h.test/simple"),
        ("GOPROXY", f"https://me:{S}@a,https://b,direct", "https://a,https://b,direct"),
        ("http_proxy", f"me:{S}@h.test:3128", "h.test:3128"),
        ("DB", f"postgres://me:{S}@h/d", "postgres://me@h/d"),
        ("DB", f"me:{S}@tcp(h)/d", "tcp(h)/d"),
        ("DB", f"host=h password={S} dbname=d", "host=h password= dbname=d"),
        (
            "JDBC",
            f"jdbc:mysql://h/d?user=u&password={S}&a=1",
            "jdbc:mysql://h/d?user=u&password=&a=1",
        ),
        ("CS", f"AccountName=a;AccountKey=/{S}==;B=c", "AccountName=a;AccountKey=;B=c"),
        ("CS", f"Server=h; Password = {S} b;Pwd={{a;{S}}}", "Server=h; Password = ;Pwd="),
        ("SAS", f"https://h/c?sv=1&sig={S}", "https://h/c?sv=1&sig="),
        (
            "MAVEN_OPTS",
            f"-Xmx1g -Dhttps.proxyPassword={S} -Da=b",
            "-Xmx1g -Dhttps.proxyPassword= -Da=b",
        ),
        ("J", f'{{"type": "a", "private_key": "{KEY}"}}', '{"type": "a", "private_key": ""}'),
        (
            "GIT_CONFIG_PARAMETERS",
            f"'http.extraheader'='Authorization: Basic {S}' 'a.token'='{S}' 'a.b'='c'",
            "'http.extraheader'='Authorization:' 'a.token'='' 'a.b'='c'",
        ),
    ],
)
def test_a_variable_loses_its_secret_and_is_named(name, value, left):
    passed, withheld = secrets.guest_environment({name.encode(): value.encode()}, None, ())
    assert passed == ({} if left is None else {name.encode(): left.encode()})
    assert withheld == [name.encode()]


@pytest.mark.parametrize(
    "variable",
    """
    GEMINI_API_KEY_AUTH_MECHANISM=bearer GEMINI_DEFAULT_AUTH_TYPE=vertex-ai
    CLAUDE_CODE_SKIP_BEDROCK_AUTH=1 CLAUDE_CODE_API_KEY_HELPER_TTL_MS=60000 XDG_SESSION_ID=2
    BUNDLE_BUILD__PG=--with-pg BUNDLE_PATH=vendor IMAGE=a:1@sha256:00 LS_COLORS=di=01;34:*.key=00
    DBUS_SESSION_BUS_ADDRESS=unix:path=/run/a,guid=0123456789abcdef0123456789abcdef
    """.split(),
)
def test_settings_pass(variable):
    assert not secrets.looks_secret(*variable.encode().split(b"=", 1))


def test_gits_variables_keep_their_count():
    pairs = [("http.extraheader", f"Authorization: Bearer {S}"), ("github.token", S)]
    pairs += [
        (f"url.https://me:{S}@h/.insteadOf", "h:"),
        ("http.proxy", f"me:{S}@h:1"),
        ("a.b", ""),
    ]
    host = {b"GIT_CONFIG_COUNT": b"5"}
    for n, (key, value) in enumerate(pairs):
        host |= {b"GIT_CONFIG_KEY_%d" % n: key.encode(), b"GIT_CONFIG_VALUE_%d" % n: value.encode()}
    passed, withheld = secrets.guest_environment(host, None, ())
    listed = subprocess.check_output(["git", "config", "-l"], env=passed, cwd="/", text=True)
    assert listed.splitlines()[-5:] == [
        *("http.extraheader=", "github.token=", "url.https://h/.insteadof=h:"),
        *("http.proxy=h:1", "a.b="),
    ]
    assert len(withheld) == 4


def test_a_secret_is_not_stored_as_a_request_for_the_hosts_own():
    options = (b"A_TOKEN", b"A_TOKEN=x", b"B=1", b"C_TOKEN", b"I=http://a:b@h")
    assert secrets.storable(options) == ((b"B=1", b"C_TOKEN", b"I=http://h"), (b"A_TOKEN", b"I"))


def test_sourced_and_included_files_are_found(tmp_path):
    files = {
        ".bashrc": """
            [ -f ~/a ] && . ~/a
            export D="${XDG_CONFIG_HOME:-$HOME/.config}/d"; source "$D/b c"
            for f in ~/.{e,f} "$HOME"/g/*.sh; do
                [ -r "$f" ] && source "$f"
            done
            # . ~/no
            cp -r . ~/no; . ~/project/rc
        """,
        ".gitconfig": '[includeIf "gitdir:~/w/"]\n path = h ; c\n[a]\n path = no',
        "a": "if true; then . $HOME/nested; fi",
        "project/rc": ". ~/named-by-the-project",
    }
    included = [".config/d/b c", ".e", ".f", "g/1.sh", "h", "nested"]
    for name in (*files, *included, "no", "named-by-the-project"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(files.get(name, ""))
    home = bytes(tmp_path)
    found = settings_files.find([home], {b"HOME": home}, {home + b"/project"})
    own = {f.path[len(home) + 1 :].decode(): f.is_included for f in found if home in f.path}
    assert sorted(n for n in own if own[n]) == sorted([*included, "a", "project/rc"])
    assert sorted(n for n in own if not own[n]) == [".bashrc", ".gitconfig", "named-by-the-project"]


@pytest.mark.parametrize(
    "pair",
    """
    .evn:.env env:.env Secrets:secrets secret:secrets keys:keys.json
    credentails.jsn:credentials.json
    """.split(),
)
def test_near_names(pair):
    assert typos.is_near(*pair.encode().split(b":"))


@pytest.mark.parametrize("pair", ".env:.venv .env:.env.example .env:.envrc a:b src:docs".split())
def test_names_that_are_not_near(pair):
    assert not typos.is_near(*pair.encode().split(b":"))
