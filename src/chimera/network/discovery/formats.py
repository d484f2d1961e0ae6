"""Turns each format of settings into keys and values. Nested keys are joined by dots.

Each function raises ValueError for a file that its tool could not read either.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

from chimera.policy.hosts import bracketed

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

Pairs: TypeAlias = Iterator[tuple[str, str]]


def _lines(content: str) -> list[str]:
    """Those that are more than a comment, and without the one at their end."""
    bare = (re.sub(r"(^|\s)[#;].*", "", line).rstrip() for line in content.splitlines())
    return list(filter(None, bare))


def _flattened(value: object, key: str = "") -> Pairs:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for inner in value:
            yield from _flattened(inner, key)
    elif isinstance(value, str):
        yield key, value


def assignments(content: str) -> Pairs:
    """`key=value` or `key value`, as in .npmrc, .yarnrc, .curlrc and Go's env file."""
    for line in _lines(content):
        if found := re.fullmatch(r"\s*([^\s=]+)\s*[=\s]\s*(.*)", line):
            yield found[1].strip("\"'"), found[2].strip("\"'")


def ini(content: str) -> Pairs:
    import configparser

    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(content)
    except configparser.Error as error:
        raise ValueError from error
    return _flattened({name: dict(section) for name, section in parser.items()})


def toml(content: str) -> Pairs:
    import tomllib

    return _flattened(tomllib.loads(content))


def uv(content: str) -> Pairs:
    """An entry of `index` replaces PyPI only if it says that it is the default."""
    import tomllib

    table = tomllib.loads(content)
    indexes = table.get("index")
    for index in indexes if isinstance(indexes, list) else ():
        if isinstance(index, dict) and index.get("default") is True:
            yield from _flattened(index.get("url"), "index-url")
    yield from _flattened(table)


def cargo(content: str) -> Pairs:
    """It also gives, as `crates-io`, the URL of the source that replaces that one."""
    found = dict(toml(content))
    name = found.get("source.crates-io.replace-with")
    url = found.get(f"source.{name}.registry") or found.get(f"registries.{name}.index", "")
    yield "crates-io", url
    yield from found.items()


def json(content: str) -> Pairs:
    from json import loads

    return _flattened(loads(content))


def yaml(content: str) -> Pairs:
    """The part that settings are written in: nested keys, lists and quoted strings."""
    above: list[tuple[int, str]] = []
    for line in _lines(content):
        rest = line.lstrip(" -")
        depth = len(line) - len(rest)
        while above and above[-1][0] >= depth:
            above.pop()
        if found := re.fullmatch(r"(\S+?)\s*:(?:\s+(.*))?", rest):
            above.append((depth, found[1].strip("\"':")))
            rest = found[2] or ""
        key = ".".join(name for _, name in above)
        for value in re.findall(r"""[^\s,"']+""", re.sub(r"^\[(.*)\]$", r"\1", rest)):
            yield key, value


def _xml(content: str) -> Element:
    from xml.etree import ElementTree

    try:
        return ElementTree.fromstring(content.lstrip())
    except ElementTree.ParseError as error:
        raise ValueError from error


def _proxy_url(scheme: str, host: str, port: str, user: str, password: str) -> str:
    from urllib.parse import quote

    login = f"{quote(user, '${}')}:{quote(password, '${}')}@" if user else ""
    return f"{scheme}://{login}{bracketed(host)}:{port}"


def maven(content: str) -> Pairs:
    def field(element: Element, name: str) -> str:
        return (element.findtext("{*}" + name) or "").strip()

    root = _xml(content)
    for mirror in root.iterfind("{*}mirrors/{*}mirror"):
        replaced = {each.strip() for each in field(mirror, "mirrorOf").split(",")}
        is_central = replaced & {"*", "external:*", "central"} and "!central" not in replaced
        if field(mirror, "blocked") != "true":
            yield "central" if is_central else "repository", field(mirror, "url")
    for tag in ("repository", "pluginRepository"):
        for each in root.iterfind(".//{*}" + tag):
            yield "central" if field(each, "id") == "central" else "repository", field(each, "url")
    for proxy in root.iterfind("{*}proxies/{*}proxy"):
        if field(proxy, "active") != "false":
            host, port = field(proxy, "host"), field(proxy, "port") or "8080"
            login = field(proxy, "username"), field(proxy, "password")
            yield "proxy", _proxy_url("http", host, port, *login)


def nuget(content: str) -> Pairs:
    root = _xml(content)
    disabled = {each.get("key") for each in root.iterfind("disabledPackageSources/add")}
    for section in root:
        for each in section.iterfind("add"):
            if each.get("key") not in disabled:
                yield f"{section.tag}.{each.get('key')}", each.get("value", "")


def java(content: str) -> Pairs:
    """The proxies among system properties, in gradle.properties or as -D options."""
    pattern = r"(?:systemProp\.|-D)([\w.]+)[ \t]*[=:][ \t]*(\S*)"
    found = {k: v.strip("\"'") for k, v in re.findall(pattern, "\n".join(_lines(content)))}
    for prefix, scheme, port in (
        ("http.proxy", "http", "80"),
        ("https.proxy", "http", "443"),
        ("socksProxy", "socks5", "1080"),
    ):
        if host := found.get(prefix + "Host"):
            login = found.get(prefix + "User", ""), found.get(prefix + "Password", "")
            yield "proxy", _proxy_url(scheme, host, found.get(prefix + "Port", port), *login)


def gradle(content: str) -> Pairs:
    """An init script is a program, so only its literal URLs can be known."""
    code = re.sub(r"(?s:(?<!\S)/\*.*?\*/)|(?<![:\w/])//.*", "", content)
    for url in re.findall(r"""["'](https?://[^"'\s]+)["']""", code):
        yield "url", url


def apt_sources(content: str) -> Pairs:
    """Both the format of one line and deb822. A list of mirrors has a URL on each line."""
    for stanza in re.split(r"\n\s*\n", content):
        lines = "\n".join(_lines(stanza))
        if not re.search(r"(?im)^enabled:\s*(no|false)", lines):
            one_line = r"^\s*deb(?:-src)?\s+(?:\[.*?\]\s*)?(\S+)"
            for found in re.findall(rf"(?im){one_line}|^uris:(.*(?:\n[ \t].*)*)|^(http\S+)", lines):
                yield "uri", "".join(found)


def apt_conf(content: str) -> Pairs:
    scope: list[str] = []
    name = ""
    for token in re.findall(r'"[^"\n]*"|(?s:/\*.*?\*/)|(?://|#).*|[{};]|[^\s{};"]+', content):
        if token.startswith('"'):
            yield "::".join((*scope, name)), token[1:-1]
        elif token == "{":
            scope.append(name)
        elif token == "}":
            del scope[-1:]
        elif not token.startswith(("/*", "//", "#")):
            name = token
