"""Rules about requests and secrets, as pure functions."""

import itertools
import posixpath
from urllib.parse import unquote, urljoin, urlsplit

import pytest

from chimera.errors import UsageError
from chimera.policy.requests import normalised, readings, request_rule, secret_rule


def rule(given):
    return request_rule("allow_http", given)


@pytest.mark.parametrize(
    ("given", "canonical"),
    [
        ("GET a.test/v1/*", "GET a.test/v1/*"),
        (" head, get  HTTPS://A.test.:8443/a%2fb/** ", "GET,HEAD a.test:8443/a%2Fb/*"),
        ("a.test", "* a.test/*"),
        ("GET,* *.a.test/", "* *.a.test/"),
        ("DELETE *", "DELETE */*"),
        ("POST [::1]:80/%7Ex/%2a", "POST localhost:80/~x/%2A"),
        ("PROPFIND 10.0.0.1/é", "PROPFIND 10.0.0.1/%C3%A9"),
    ],
)
def test_a_rule_has_one_form(given, canonical):
    assert str(rule(given)) == canonical
    assert rule(canonical) == rule(given)


@pytest.mark.parametrize(
    ("given", "hint"),
    [
        *(
            (each, "METHOD HOST/PATH")
            for each in ("", 7, "GET", "GET /x", "ftp://a.test", "a" * 5000)
        ),
        ("GET a.test/a b", "%20"),
        ("DELTE a.test", "did you mean DELETE"),
        ("ANY a.test", r"write \*"),
        ("GET a.test/x?y=1", "query"),
        ("GET a.test/a/../b", "/b"),
        ("GET a.test:99999/", "a port is"),
        ("GET 10.0.0.0/8/x", "not a range"),
    ],
)
def test_a_bad_rule_names_the_hint(given, hint):
    with pytest.raises(UsageError, match=f"^--allow-http .*{hint}"):
        rule(given)


DISGUISES = (
    "/public/../admin/x /public/%2e%2E/admin/x /public/.%2e/admin/x /public/..%2fadmin/x "
    "/public/..\\admin\\x /public/..%5Cadmin/x /public/..;/admin/x /public/%252e%252e/admin/x "
    "/public/%c0%ae%c0%ae/admin/x /public/%u002e%u002e/admin/x /public/.%09./admin/x "
    "/public/..%20/admin/x /public/%ef%bc%8e%ef%bc%8e/admin/x /public/a//..%2f../admin/x "
    "//admin/x //public/admin/x /%61dmin/x /admin;a=b/x /admin%2Fx /ADMIN/x /admin /admin./x "
    "/admin%00/x /admin%3F /./admin//x /../admin/x"
).split()


@pytest.mark.parametrize("path", DISGUISES)
def test_no_disguise_gets_past_a_deny_or_into_an_allow(path):
    assert rule("a.test/admin/*").denies("GET", readings(path))
    assert not rule("a.test/public/*").allows("GET", readings(path))


def test_rules_agree_with_how_pythons_libraries_read_paths():
    allow, deny = rule("a.test/p/*"), rule("a.test/a/*")
    pieces = ["/", "/p/", "/a/", "..", "%2e", "%2f", "%25"]
    allowed = 0
    for parts in itertools.product(pieces, repeat=4):
        paths = readings(sent := normalised("/p/" + "".join(parts) + "x"))
        allowed += allow.allows("GET", paths)
        for seen in (posixpath.normpath(unquote(sent)), urlsplit(urljoin("http://h", sent)).path):
            assert seen.startswith("/p/") or not allow.allows("GET", paths), sent
            assert not seen.startswith("/a/") or deny.denies("GET", paths), sent
    assert allowed > 1000


@pytest.mark.parametrize(
    ("pattern", "path", "is_allowed"),
    [
        ("/v1/*", "/v1/", True),
        ("/v1/*", "/v1", False),
        ("/v1/*", "/V1/a", False),
        ("/v1/*", "/v1/a//b;c=d/e%20f%2Fg", True),
        ("/v1/*", "/other/../v1/a", True),
        ("/r/*/pulls/*", "/r/a/b/pulls/1", True),
        ("/a*a", "/a", False),
        ("/@scope/*", "/%40scope/x", True),
        ("/p/a%2Fb/*", "/p/a%2fb/issues", True),
        ("/p/a%2Fb/*", "/p/a/b/issues", False),
        ("/*.txt", "/key%00.txt", False),
        ("/*.txt", "/key;.txt", False),
        ("/%2A", "/a", False),
    ],
)
def test_what_an_allow_matches(pattern, path, is_allowed):
    assert rule(f"a.test{pattern}").allows("GET", readings(path)) == is_allowed


def test_methods():
    assert rule("GET,PUT a.test").allows("PUT", ("/",))
    assert not rule("GET a.test").allows("get", ("/",))
    assert rule("DELETE a.test").denies("delete", ("/",))
    assert not rule("DELETE a.test").denies("GET", ("/",))
    assert not rule("a.test/admin/*").denies("GET", readings("/administrator"))


def test_work_is_bounded():
    with pytest.raises(ValueError, match="too many ways"):
        readings("/%" + "25" * 5000)
    assert not rule("a.test/" + "*a" * 500 + "*b").allows("GET", readings("/" + "a" * 60000))


def test_a_secrets_rule():
    assert str(secret_rule("KEY@https://API.a.test/")) == "KEY@api.a.test"
    assert str(secret_rule("KEY@127.0.0.1:81")) == "KEY@localhost:81"
    for place in ("*", "*:443", "*.com", "10.0.0.0/8", "localhost", "localhost:*", "127.0.0.2", ""):
        with pytest.raises(UsageError, match=r"^--secret cannot take"):
            secret_rule(f"KEY@{place}")
    for given in ("KEY=dummy@a.test", "sk-dummy@a.test", "dummy"):
        with pytest.raises(UsageError, match="NAME@HOST") as caught:
            secret_rule(given)
        assert "dummy" not in str(caught.value)
