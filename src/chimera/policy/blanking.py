"""Takes the secrets out of settings, and leaves the rest as it was and valid for its tool.

Each syntax has a function that empties the values of secret names. All content then goes through
`text`, which finds secrets inside values. Nothing is parsed whole, so comments, layout and a
dialect's extras survive, and a login that was commented out is blanked too.
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from chimera.policy import secret_heuristics
from chimera.policy.secret_heuristics import is_secret_setting

Match = re.Match[bytes]

# A repeated group is made atomic, since `(...)*+` can match wrongly before Python 3.11.5.
_DOUBLE = rb'(?<!\\)"(?>(?:[^"\\\n]|\\.)*)"'
_SINGLE = rb"'[^'\n]*+'"
_QUOTED = _DOUBLE + b"|" + _SINGLE
_NAME = rb"(?<![\w.-])[\w.-]{1,128}+"
_BOM = b"\xef\xbb\xbf"


class Variables(NamedTuple):
    """What becomes of the user's variables in the sandbox."""

    values: Mapping[bytes, bytes] = {}
    """Secret values, each with what takes its place wherever it appears."""
    withheld: frozenset[bytes] = frozenset()
    passed: frozenset[bytes] = frozenset()


def settings(content: bytes, syntax: str, variables: Variables | None = None) -> bytes:
    """`content` is in UTF-8, or in another encoding that extends ASCII."""
    variables = variables or Variables()
    mark = _BOM if content.startswith(_BOM) else b""
    blanked = _SYNTAXES[syntax](content[len(mark) :], variables)
    return mark + text(literals(blanked, variables.values))


def sparing(keys: list[bytes], content: bytes, syntax: str, variables: Variables) -> bytes:
    """As `settings`, but the strings that these keys have stay."""
    spared: dict[bytes, bytes] = {}

    def set_aside(found: Match) -> bytes:
        mark = b'"${CHIMERA_SPARED_%d}"' % len(spared)
        spared[mark] = found[2]
        return found[1] + mark

    pair = rb"""(?<![\w-])((?:%s)["']?\s*+[:=]\s*+)(%s)""" % (b"|".join(keys), _QUOTED)
    blanked = settings(re.sub(pair, set_aside, content), syntax, variables)
    return re.sub(rb'"\$\{CHIMERA_SPARED_\d+\}"', lambda m: spared.get(m[0], m[0]), blanked)


def literals(content: bytes, values: Mapping[bytes, bytes]) -> bytes:
    for value in sorted(values, key=len, reverse=True):
        if value in content:
            alone = rb"(?<![A-Za-z0-9])%s(?![A-Za-z0-9])" % re.escape(value)
            content = re.sub(alone, values[value].replace(b"\\", rb"\\"), content)
    return content


def variable(name: bytes, value: bytes) -> bytes:
    """The value of a variable whose name does not say that it is secret."""
    upper = name.upper()
    if upper.startswith(b"BASH_FUNC_") or upper in (b"PROMPT_COMMAND", b"PS1"):
        return settings(value, "shell")
    if value.startswith((b'{"', b"{\n", b"{ ")):
        return settings(value, "json")
    if upper == b"GIT_CONFIG_PARAMETERS":
        return settings(value, "code")
    if upper.endswith((b"_HEADERS", b"_HEADER")):
        return _headers(value)
    if b"://" not in value and (b"PROXY" in upper or b"@tcp(" in value or b"@unix(" in value):
        value = re.sub(rb"\A[^\s:@]*:\S*@", b"", value)
    return text(value, is_value=True)


def _headers(value: bytes) -> bytes:
    """A secret one goes whole, since an empty one would replace that which a client adds."""
    separator = b"\n" if re.match(rb"\s*[\w-]+:", value) else b","
    pairs = [(item, re.split(rb"[:=]", item, maxsplit=1)) for item in value.split(separator)]
    kept = [
        item
        for item, (name, *rest) in pairs
        if not (rest and secret_heuristics.is_secret_variable(name.strip(), rest[0].strip()))
    ]
    return text(separator.join(kept), is_value=True)


def text(content: bytes, *, is_value: bool = False) -> bytes:
    """Logins in URLs, headers, options, connection strings, and what has the form of a token.

    With `is_value` it is one value, already expanded, so no quote ends it and no `$` refers.
    """
    stops = rb"\s" if is_value else rb"""\s"'`\\<>"""

    def is_literal(value: bytes) -> bool:
        return is_value or not value.startswith((b"$", b"{", b"(", b"%s"))

    def login(found: Match) -> bytes:
        start = found[1]
        user, _, password = found[2].partition(b":")
        if not secret_heuristics.is_login(found[2]) or not is_literal(password or user):
            return found[0]
        # Given only a name, git and pip would ask for its password. A database needs the name.
        is_web = re.search(rb"(?i)http|socks|ftp|proxy", start)
        return start + user + b"@" if user and password and not is_web else start

    def assignment(found: Match) -> bytes:
        name, value = found["name"], found["value"]
        quotes = value[:1] + value[-1:] if value[:1] in b"\"'" else b""
        inner = value[1:-1] if quotes else value
        is_signature = name == b"sig" and found.string[found.start() - 1] in b"?&"
        if is_literal(inner) and (is_signature or is_secret_setting(name, inner)):
            return found["start"] + quotes
        if quotes or b"=" not in value or len(value) > 4096 or value.count(b"=") > 100:
            return found["start"] + (_inside(value, is_value) if quotes else value)
        return found["start"] + re.sub(assigned, assignment, value)

    def header(found: Match) -> bytes:
        is_secret = is_literal(found[3]) and is_secret_setting(found[2], found[3])
        return found[1] if is_secret else found[0]

    def option(found: Match) -> bytes:
        is_secret = is_literal(found[3]) and is_secret_setting(found[2], found[3])
        return found[1] + (b'""' if found[1][-1:].isspace() else b"") if is_secret else found[0]

    if b"@" in content:
        start = rb"((?<![\w+.-])[\w+.-]{1,32}+://|(?i:proxy)[\"']? ?[=:] ?[\"']?)"
        content = re.sub(rb"%s([^/%s]{1,4096})@" % (start, stops), login, content)
    if b"/t/" in content:  # conda's channels
        content = re.sub(rb"(://[^\s/]++)/t/[\w-]{20,}+", rb"\1", content)
    if b"=" in content:
        if is_value and b";" in content:
            equals, plain = rb" ?= ?", rb"\{[^}]*+\}|[^;\n]++"
        else:
            equals, plain = b"=", rb"[^&;%s]++" % (stops if is_value else stops + b")")
        # A quote that no value follows may end a string that began before the name.
        quoted = _QUOTED if is_value else rb"""(?P<q>["'])[\w+/=.:~@!#%^*-]++(?P=q)"""
        assigned = rb"(?P<start>(?P<name>%s)%s)(?P<value>%s|%s)" % (_NAME, equals, quoted, plain)
        content = re.sub(assigned, assignment, content)
    names = rb"(?i:(?:proxy-)?authorization|cookie|(?:\w++-){1,4}(?:key|token|secret|auth))"
    schemes = rb"(?>(?:(?i:bearer|basic|token|digest|negotiate)(?: |%20))?)"
    before = rb"""(?:^|(?<=["'=])|(?<== ))""" if is_value else rb"""(?:(?<=["'=])|(?<== ))"""
    content = re.sub(rb"%s((%s):) ?%s([^%s]++)" % (before, names, schemes, stops), header, content)
    if b"--" in content:
        gap = rb"""(?:["'],\s*+["']|[ ]++["']?+)"""
        with_value = rb"(--(\w[\w-]{2,64}+)%s)(?!-)([^;)%s]{8,}+)" % (gap, stops)
        content = re.sub(with_value, option, content)
    if secret_heuristics.PRIVATE_KEY in content:
        edge = rb"-----%s [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
        key = edge % b"BEGIN" + rb"[\w\s+/=:,.\\-]{0,20000}?" + edge % b"END"
        content = re.sub(key, b"", content)
    tokens = rb"(?<![\w-])(?:%s)[\w-]{16,}+" % b"|".join(secret_heuristics.TOKEN_STARTS)
    return re.sub(tokens, lambda m: b"" if secret_heuristics.is_random(m[0]) else m[0], content)


def _inside(quoted: bytes, is_value: bool) -> bytes:
    if b"=" not in quoted:
        return quoted
    return quoted[:1] + text(quoted[1:-1], is_value=is_value) + quoted[-1:]


def _unquoted(value: bytes) -> bytes:
    return value.strip().strip(b"\"'")


def _is_unusable(key: bytes, value: bytes, variables: Variables) -> bool:
    """Yarn stops at a variable that is not set, and pnpm then ignores the whole file."""
    key, value = _unquoted(key), _unquoted(value)
    return is_secret_setting(key, value) or secret_heuristics.reference(value) in variables.withheld


def _ini(content: bytes, variables: Variables) -> bytes:
    """Also npm's, whose keys hold URLs, and git's, whose lines can be continued."""

    def blank(found: Match) -> bytes:
        start, key, value = found.groups()
        if _is_unusable(key, value, variables):
            return start
        if key.strip().lower() == b"extraheader":
            name, colon, rest = _unquoted(value).partition(b":")
            if secret_heuristics.is_secret_variable(name, rest.strip()):
                return start + name + colon  # curl then sends no such header
        return found[0]

    line = rb"(?m)^((?:[ \t]*+\[[^\]\n]*+\])?[ \t#;]*+([^=\n]++)=[ \t]*+)((?>(?:\\\r?\n|[^\r\n])+))"
    return re.sub(line, blank, content)


def _properties(content: bytes, variables: Variables) -> bytes:
    """Java's, and Yarn 1's, which has a space for `=` and quotes around either side."""

    def blank(found: Match) -> bytes:
        start, key, value = found.groups()
        is_prose = start.lstrip()[:1] in b"#!" and not re.search(rb'[=:"]', found[0])
        if is_prose or not _is_unusable(key, value, variables):
            return found[0]
        is_yarns = value.startswith(b'"') or start.rstrip().endswith(key)
        return start + (b'""' if is_yarns else b"")

    key = rb"%s|//\S++|(?>(?:\\.|[^\s=:\\])+)" % _DOUBLE
    line = rb"(?m)^([ \t#!]*+(%s)(?>[ \t]*+[=:]|[ \t])[ \t]*+)((?>(?:\\\r?\n|[^\r\n])+))" % key
    return re.sub(line, blank, content)


def _strings(content: bytes, pattern: bytes) -> bytes:
    """`pattern` has the groups `key` and `value`, a quoted string or a list of them."""

    def blank(found: Match) -> bytes:
        value = found["value"]
        if value is None or not is_secret_setting(_unquoted(found["key"]), _unquoted(value)):
            return found[0]
        empty = b"[]" if value.startswith(b"[") else value[:1] * 2
        return found.string[found.start() : found.start("value")] + empty

    return re.sub(pattern, blank, content)


def _json(content: bytes, _: Variables) -> bytes:
    strings = rb"\[\s*+(?>(?:%s\s*+,?\s*+)+)\]" % _DOUBLE
    pair = rb"(?P<key>%s)(?:\s*+:\s*+(?P<value>%s|(?<=[sS]\": )%s))?" % (_DOUBLE, _DOUBLE, strings)
    return _strings(content, pair)


def _toml(content: bytes, _: Variables) -> bytes:
    """Also Terraform's settings. Codex's `env_http_headers` holds only the names of variables."""
    long = rb'''"""(?>(?:[^"\\]|\\[\s\S]|"(?!""))*)"{3,5}|\'\'\'[\s\S]*?\'{3,5}'''
    names = rb"env_http_headers(?:\][^\[]*+|[^\n]*+)"
    pair = rb"(?P<key>%s|%s)[ \t]*+=[ \t]*+(?P<value>%s|%s)" % (_NAME, _QUOTED, long, _QUOTED)
    return _strings(content, names + b"|" + pair)


def _code(content: bytes, _: Variables) -> bytes:
    """Vim script, Lua, Lisp, Groovy and their like: a name, and then a string."""
    gap = rb"""["']?+\]?+[ \t]*+(?>(?:=>|[=:,(])?)[ \t]*+"""
    ends = rb"(?i:token|secret|pass|passw(?:or)?d|passphrase|key|auth|authorization|pat)"
    pair = rb"(?P<key>%s)(?<=\w)%s(?P<value>%s)" % (rb"(?<![\w-])[\w-]{0,128}" + ends, gap, _QUOTED)
    return _strings(content, pair)


def _yaml(content: bytes, variables: Variables) -> bytes:
    """A value goes with the deeper lines after it, unless those are a mapping."""
    pair = re.compile(rb"([ \t#]*+(?>(?:- ++)*))(%s|[^\s\"'{\[]+?)[ \t]*+:(?!\S)(.*)" % _QUOTED)
    lines = content.splitlines(keepends=True)
    kept, index = [], 0
    while index < len(lines):
        line, index = lines[index], index + 1
        found = pair.match(line.rstrip(b"\r\n"))
        if found:
            value = re.sub(rb"(?:^|\s)#.*", b"", found[3]).strip()
            end = _yaml_end(lines, index, found.end(1), is_open=not value)
            below = b"".join(lines[index:end]).strip()
            is_mapping = value.startswith(b"{") or (not value and pair.match(below))
            if not is_mapping and _is_unusable(found[2], value or below, variables):
                is_list = value.startswith(b"[") or (not value and below.startswith(b"- "))
                anchor = b" " + value.split()[0] if value.startswith(b"&") else b""
                empty = anchor + (b" []" if is_list else b' ""')
                line, index = line[: found.start(3)] + empty + line[found.end() :], end
        kept.append(line)

    def in_flow(found: Match) -> bytes:
        return found[1] + b'""' if _is_unusable(found[2], found[3], variables) else found[0]

    flow = rb"([{,]\s*+(%s|%s): ++)(%s|[^\s,{}\[\]\"']++)" % (_NAME, _QUOTED, _QUOTED)
    return re.sub(flow, in_flow, b"".join(kept))


def _yaml_end(lines: list[bytes], start: int, indent: int, *, is_open: bool) -> int:
    """Where the lines end that belong to a key. A list may stand as deep as its key."""
    end = start
    if lines[start - 1].lstrip().startswith(b"#"):
        return end
    for index in range(start, min(len(lines), start + 1000)):
        rest = lines[index].lstrip()
        if rest and not rest.startswith(b"#"):
            depth = len(lines[index]) - len(rest)
            if depth < indent or (depth == indent and not (is_open and rest.startswith(b"- "))):
                break
            end = index + 1
    return end


def _xml(content: bytes, _: Variables) -> bytes:
    """Maven's elements and HTTP headers, and NuGet's `<add key= value=>`."""

    def element(found: Match) -> bytes:
        return found[1] + found[4] if is_secret_setting(found[2], found[3].strip()) else found[0]

    def header(found: Match) -> bytes:
        is_secret = secret_heuristics.is_secret_variable(found[2], found[3])
        return found[1] if is_secret and not secret_heuristics.reference(found[3]) else found[0]

    def added(found: Match, *, is_key: bool = False) -> bytes:
        key = re.search(rb"\bkey\s*=\s*(%s)" % _QUOTED, found[0])
        value = re.search(rb"\bvalue\s*=\s*(%s)" % _QUOTED, found[0])
        if not (key and value):
            return found[0]
        if is_secret_setting(b"apikey" if is_key else key[1][1:-1], value[1][1:-1]):
            return found[0][: value.start(1)] + b'""' + found[0][value.end(1) :]
        return found[0]

    inner = rb"(?>(?:[^<]|<!\[CDATA\[[\s\S]{0,20000}?\]\]>)+)"
    content = re.sub(rb"(<([\w.-]++)(?:\s[^<>]*+)?>)(%s)(</\2\s*>)" % inner, element, content)
    content = re.sub(rb"(<name>\s*+([\w-]++)\s*+</name>\s*+<value>)([^<]++)", header, content)
    add = rb"<add\s(?>(?:%s|[^<>\"'])*)>" % _QUOTED
    keys = rb"(?i)<apikeys>(?>(?:[^<]|<(?!/?apikeys))*)"
    content = re.sub(keys, lambda m: re.sub(add, lambda a: added(a, is_key=True), m[0]), content)
    return re.sub(add, added, content)


_EXPANSION = rb"\$\((?>(?:[^()]|\([^()]*+\))*)\)|\$\{[^}\n]*+\}|`[^`\n]*+`"
_PIECE = (
    rb"""%s|\$'(?>(?:[^'\\\n]|\\.)*)'|%s|"(?>(?:%s|[^"\\\n]|\\.)*)"|\\\r?[\s\S]|[^\s;&|()<>'"`\\]"""
    % (_EXPANSION, _SINGLE, _EXPANSION)
)
# Only a quote at a value's start may hold line breaks: a later one may close an outer string.
_WORD = rb"""(?:%s|'[^']*+'|"(?>(?:[^"\\]|\\[\s\S])*)")(?>(?:%s)*)""" % (_PIECE, _PIECE)
_OUTSIDE_QUOTES = rb"""(?>(?:[^'"\\]|\\.|%s)*)""" % _QUOTED


def _is_secret_word(name: bytes, word: bytes, variables: Variables) -> bool:
    """Whether a shell must not give the variable this value."""
    if name in variables.passed and secret_heuristics.may_hold_secret(b"%s=%s" % (name, word)):
        return True
    bare = re.sub(_SINGLE, b"", word) if word.startswith((b"'", b"$'")) else word
    if not re.search(rb"(?<!\\)\$[\w{(]|`|^\(", bare):
        return is_secret_setting(name, _unquoted(word.removeprefix(b"$")))
    if not is_secret_setting(name, b"some value"):
        return False
    if re.search(rb"\$\(|`|^\(", word):  # It would fetch the secret again, or fail noisily.
        return name in variables.withheld or name in variables.passed
    literal = re.sub(rb"\$\{?\w++", b" ", word)
    return b"/" not in literal and bool(re.search(rb"[\w+-]{8}", literal))


def _assignments(
    content: bytes, head: bytes, value: bytes, replace: Callable[[Match, bytes], bytes | None]
) -> bytes:
    """Gives `replace` each `head` outside quotes, with the `value` after it."""
    kept, done = [], 0
    rest = re.compile(value)
    for found in re.finditer(head, content):
        line = content[max(found.start() - 4096, 0) : found.start()].rpartition(b"\n")[2]
        is_comment = line.lstrip().startswith(b"#")
        if found.start() < done or not (is_comment or re.fullmatch(_OUTSIDE_QUOTES, line)):
            continue
        line_end = content.find(b"\n", found.end())
        end = line_end if is_comment and line_end > 0 else len(content)
        word = rest.match(content, found.end(), end)
        if word and (new := replace(found, word[0])) is not None:
            kept += [content[done : found.start()], new]
            done = word.end()
    return b"".join([*kept, content[done:]])


def _shell(content: bytes, variables: Variables) -> bytes:
    """sh, bash and zsh. A blanked variable keeps the value that it came with, if any."""

    def keep(found: Match, word: bytes) -> bytes | None:
        export, name = found[1], found[2]
        if not _is_secret_word(name, word, variables):
            return None
        return export + name if export else b'%s="${%s-}"' % (name, name)

    head = rb"(?<![^\s;&|({#])(export[ \t]++)?([A-Za-z_]\w*+)="
    return _assignments(content, head, _WORD, keep)


def _fish(content: bytes, variables: Variables) -> bytes:
    """Also the file in which it keeps universal variables."""

    def keep(found: Match, words: bytes) -> bytes | None:
        name = found[1] or found[2]
        if not _is_secret_word(name, words, variables):
            return None
        return found[0] + b'"$%s"' % name

    def universal(found: Match) -> bytes:
        value = re.sub(rb"\\x([0-7][0-9a-f])", lambda m: bytes([int(m[1], 16)]), found[3])
        if is_secret_setting(found[2], value):
            return b""
        blanked = variable(found[2], literals(value, variables.values))
        escaped = re.sub(rb"[^\w/\\]", lambda m: b"\\x%02x" % m[0][0], blanked)
        return found[0] if blanked == value else found[1] + escaped + b"\n"

    content = re.sub(rb"(?m)^(SETUVAR (?>(?:--\w++ )*)(\w++):)(.*)\n?", universal, content)
    head = rb"(?<![^\s;#])(?:set(?:env)?(?>(?:[ \t]++-[\w-]++)*)[ \t]++(\w++)[ \t]++|(\w++)=)"
    word = rb"(?>(?:%s|\((?>(?:[^()\n]|\([^()\n]*+\))*)\))+)" % _WORD
    return _assignments(content, head, word, keep)


def _only_text(content: bytes, _: Variables) -> bytes:
    return content


_SYNTAXES: dict[str, Callable[[bytes, Variables], bytes]] = {
    "shell": _shell,
    "fish": _fish,
    "ini": _ini,
    "git": _ini,
    "properties": _properties,
    "toml": _toml,
    "yaml": _yaml,
    "json": _json,
    "xml": _xml,
    "code": _code,
    "text": _only_text,
}
