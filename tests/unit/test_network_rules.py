"""Host rules, names and greetings, as pure functions. Nothing here connects."""

import contextlib
import ipaddress
import itertools
import random
import shlex
import ssl

import dns.message
import pytest

from chimera.errors import UsageError
from chimera.network import dns as stub
from chimera.network import sniffing
from chimera.network.proxies import ProxyVariables
from chimera.network.rules import PROFILE_HOSTS, Rules
from chimera.policy import hosts, parsing
from chimera.policy.hosts import Target
from chimera.policy.options import Policy


def policy(**given):
    return parsing.parse(given, b"/", b"/").policy


def rules(**given):
    return Rules.of(policy(**given), (), ())


def is_open(by, host, port=443):
    return by.check_connect(Target(hosts.canonical(host), port)) is None


def leads(by, address, port=443):
    return by.check_address(Target("a.test", port), ipaddress.ip_address(address)) is None


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (" Example.TEST. ", "example.test"),
        ("*.example.test:8443", "*.example.test:8443"),
        ("bücher.test", "xn--bcher-kva.test"),
        ("127.0.0.1:80", "localhost:80"),
        ("[::1]:80-90", "localhost:80-90"),
        ("2001:DB8::0001", "2001:db8::1"),
        ("[2001:db8::/32]:*", "[2001:db8::/32]:*"),
        ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
        ("10.1.2.3/32:22", "10.1.2.3:22"),
    ],
)
def test_a_rule_has_one_spelling(given, stored):
    assert policy(allow_host=given).allow_host == policy(deny_host=stored).deny_host == (stored,)


@pytest.mark.parametrize(
    ("name", "given", "hint"),
    [
        ("allow_host", "https://example.test/x", "other parts: example.test"),
        ("allow_host", "a.test,b.test", "one host at a time"),
        ("allow_host", "a.test:0", "from 1 to 65535"),
        ("allow_host", "a.test/path", "belongs in --allow-http"),
        ("allow_host", ".a.test", "'*.a.test'"),
        ("allow_host", [], "empty list"),
        ("deny_host", "10.1.2.3/8", "its range is 10.0.0.0/8"),
        *[("deny_host", each, "give a name") for each in ("", "a*.test", "0x7f.1", "1.2.3", 5)],
        ("deny_host", "*.10.0.0.1", "give a name"),
        ("publish", "0.0.0.0:80:80", "always listens on 127.0.0.1"),
        ("publish", "8000-8000", "PORT:INSIDE"),
        ("publish", True, "PORT:INSIDE"),
        ("judge_url", "https://me:dummy@a.test/v1", "no login"),
    ],
)
def test_a_bad_rule_names_the_hint(name, given, hint):
    assert hint in str(pytest.raises(UsageError, policy, **{name: given}).value)


INNER = [
    *("127.0.0.1", "127.9.9.9", "0.0.0.0", "::1", "::", "::ffff:127.0.0.1", "64:ff9b::7f00:1"),
    *("169.254.169.254", "::ffff:169.254.169.254", "2002:a9fe:a9fe::", "fe80::1", "fd00:ec2::254"),
]
PRIVATE = ["10.0.0.1", "172.16.0.1", "192.168.1.1", "100.64.0.1", "fd12::1", "64:ff9b::a00:1"]


@pytest.mark.parametrize("address", INNER)
def test_inner_addresses_are_closed_to_all_but_their_own_rule(address):
    wide = rules(allow_host=["*", "a.test", "0.0.0.0/0", "::/0"])
    for by in (rules(net="nat"), rules(deny_host="b.test"), wide):
        assert not is_open(by, address)
        assert not leads(by, address)


@pytest.mark.parametrize("address", PRIVATE)
def test_private_addresses_need_a_range_or_the_exact_name(address):
    for by in (rules(), rules(net="nat"), rules(allow_host="*"), rules(allow_host="*:*")):
        assert not is_open(by, address)
        assert not leads(by, address)
    assert not leads(rules(allow_host="*.test"), address)
    assert leads(rules(allow_host=["*.test:22", "0.0.0.0/0", "::/0"]), address, 22)
    assert leads(rules(allow_host="a.test"), address)
    assert not leads(rules(allow_host=["*:*", "a.test"]), address, 22)


@pytest.mark.parametrize("address", ["198.18.0.1", "192.0.2.1", "240.0.0.1", "2001:db8::1"])
def test_all_other_addresses_are_the_internet(address):
    assert is_open(rules(), address, 22)
    assert leads(rules(), address, 22)


class Host:
    """It has one public address, a mirror, a remote and a proxy."""

    registries = downloads = {Target("mirror.test", 8081): []}  # noqa: RUF012
    remotes = (Target("forge.test", 22), Target("169.254.169.254", 80))
    proxies = {Target("localhost", 3128): "the proxy"}  # noqa: RUF012

    def is_own(self, address):
        return str(address) == "8.8.4.4"

    def registries_of(self, ecosystem):
        return self.registries if ecosystem == "pip" else ()


def on_host(given=None, **more):
    return Rules.of((given or Policy()).plus(policy(**more)), (), (), Host())


def following(hint):
    words = shlex.split(hint)
    found = {"allow_host": [b for a, b in itertools.pairwise(words) if a == "--allow-host"]}
    return found | ({"net": "nat"} if "--net" in words else {})


OWN = ["8.8.4.4", "::ffff:8.8.4.4", "64:ff9b::808:404", "64:ff9b:1::808:404", "2002:808:404::1"]


@pytest.mark.parametrize(
    "address", [*INNER, *PRIVATE, *OWN, "224.0.0.1", "255.255.255.255", "ff02::1"]
)
@pytest.mark.parametrize(
    "before", [{}, {"net": "nat"}, {"deny_host": "x.test"}, {"allow_host": "*:*"}]
)
def test_following_a_hint_opens_that_port_and_closes_nothing(address, before):
    literal, named = Target(hosts.canonical(address), 5432), Target("a.test", 5432)
    meant = hosts.address_of(address)

    for ask in (lambda by: by.check_connect(literal), lambda by: by.check_address(named, meant)):
        after = on_host(policy(**before), **following(ask(on_host(**before)).allow))

        assert ask(after) is None
        assert is_open(after, "b.test", 22) and is_open(after, "8.8.8.8", 53)
        assert not is_open(after, address, 5433) and not leads(after, address, 5433)


def test_a_public_host_beside_nat_is_still_an_allowlist():
    for listed in ("a.test", "8.8.8.8", "0.0.0.0/0"):
        assert not is_open(on_host(net="nat", allow_host=[listed, "10.0.0.1"]), "b.test")


def test_under_nat_a_name_opens_no_other_port_of_an_allowed_address():
    by = rules(net="nat", allow_host=["localhost", "10.0.0.1"])

    assert leads(by, "127.0.0.1", 80) and leads(by, "10.0.0.1", 80)
    assert not leads(by, "127.0.0.1", 22) and not leads(by, "10.0.0.1", 22)


def reaches(by, host, port, address):
    target = Target(host, port)
    return not (by.check_connect(target) or by.check_address(target, ipaddress.ip_address(address)))


@pytest.mark.parametrize("address", ["127.0.0.1", "10.0.0.1", "8.8.4.4", "169.254.169.254"])
def test_what_settings_name_is_open_wherever_it_resolves_on_that_port(address):
    by = on_host()

    assert reaches(by, "mirror.test", 8081, address)
    assert reaches(by, "forge.test", 22, address) == (address != "169.254.169.254")
    assert not is_open(by, "169.254.169.254", 80)
    assert not reaches(by, "mirror.test", 443, address)
    assert not reaches(by, "mirror.test", 8081, "0.0.0.0")
    assert by.check_datagram(Target("mirror.test", 8081), ipaddress.ip_address(address))
    assert not reaches(on_host(deny_host="mirror.test"), "mirror.test", 8081, address)
    assert not reaches(on_host(allow_host="a.test"), "mirror.test", 8081, address)


@pytest.mark.parametrize("name", PROFILE_HOSTS)
def test_a_package_profile_opens_its_own_mirrors(name):
    by = on_host(profile=name)

    assert by.ecosystems == (name,)
    assert reaches(by, "mirror.test", 8081, "10.0.0.1") == (name == "pip")
    assert (by.check_lookup("mirror.test") is None) == (name == "pip")
    assert not is_open(by, "forge.test", 22)


def test_an_agent_only_downloads_unless_the_host_is_allowed_outright():
    agent, mirror = policy(profile="claude"), Target("mirror.test", 8081)

    assert reaches(on_host(agent), "mirror.test", 8081, "10.0.0.1")
    assert on_host(agent).download_queries(mirror) == []
    assert not is_open(on_host(agent), "forge.test", 22)
    for more in ({"allow_host": str(mirror)}, {"profile": "pip"}, {"net": "nat"}):
        assert on_host(agent, **more).download_queries(mirror) is None
    with_login = Rules.of(agent, (), [hosts.rule("secret", str(mirror))], Host())
    assert with_login.download_queries(mirror) == []
    for more in ({}, {"allow_host": "a.test"}):
        assert on_host(agent, net="none", **more).check_connect(mirror)
        assert on_host(agent, net="none", **more).check_lookup("mirror.test")


def test_a_proxy_is_answered_for_unless_just_its_port_is_allowed():
    proxy = Target("localhost", 3128)

    for by in (on_host(), on_host(allow_host="a.test"), on_host(allow_host="localhost:*")):
        assert by.check_connect(proxy) is None and by.proxy_at(proxy)
    assert on_host().check_server(proxy)
    assert on_host(deny_host="localhost").check_connect(proxy)
    assert on_host(allow_host="localhost:3128").proxy_at(proxy) is None


def test_a_name_that_only_a_proxy_knows_must_be_of_the_web():
    assert on_host().check_unresolved(Target("a.test", 443)) is None
    assert on_host().check_unresolved(Target("forge.test", 22)) is None
    for target in (Target("a.test", 5432), Target("wiki", 80), Target("host.docker.internal", 80)):
        after = on_host(**following(on_host().check_unresolved(target).allow))
        assert after.check_unresolved(target) is None
        assert is_open(after, "b.test", 22)


def test_an_inner_address_opens_by_its_own_rule_and_nat_stays_open():
    by = rules(net="nat", allow_host=["169.254.169.254:80", "localhost:5432"])

    assert is_open(by, "169.254.169.254", 80)
    assert leads(by, "::1", 5432)
    assert is_open(by, "b.test", 22)
    assert not is_open(by, "169.254.169.253", 80)
    assert not leads(by, "127.0.0.1", 5433)


def test_a_deny_wins_in_every_spelling():
    by = rules(allow_host=["0.0.0.0/0", "::/0", "*.a.test"], deny_host=["8.8.0.0/16", "x.a.test"])

    for host in ("8.8.8.8", "::ffff:8.8.8.8", "64:ff9b::808:808", "X.A.test."):
        assert not is_open(by, host)
    assert not leads(by, "64:ff9b::808:808")
    assert [is_open(by, host) for host in ("y.a.test", "a.test", "ya.test")] == [True, False, False]


def test_a_later_net_says_anew_what_is_open():
    listed = policy(allow_host="a.test", deny_host="b.test", publish=80)

    assert listed.plus(policy(net="none")) == policy(net="none", deny_host="b.test")
    assert listed.plus(policy(net="host")) == policy(net="nat", deny_host="b.test", publish=80)
    assert policy(net="host").plus(listed) == listed
    assert is_open(Rules.of(policy(net="none").plus(listed), (), ()), "a.test")
    assert listed.restrictions() == policy(net="none", deny_host="b.test")
    assert pytest.raises(UsageError, policy, net="host", deny_host="b.test")
    assert not policy(net="host", ask=True).is_relayed


def test_no_order_of_options_opens_the_network_unasked():
    assert policy(ask=True).plus(policy(on_deny="kill")).net == "none"
    assert policy(net="host").plus(policy(ask=True)).asks_about_hosts
    for theirs in (policy(net="nat"), policy(publish=80), policy(net="nat", deny_host="b.test")):
        mine = theirs.restrictions().plus(policy(allow_host="localhost:80"))
        assert theirs.restrictions().has_own_network
        assert not is_open(Rules.of(mine, (), ()), "a.test")


def test_no_start_of_a_request_is_taken_for_another_protocol():
    for line in (b"DELETE /a HTTP/1.1", b"\r\n M_X\thttp://a/\xff", b"OPTIONS a HTTP/1.0"):
        told = [line[:end] for end in range(1, 30) if sniffing.is_decisive(line[:end])]
        assert set(map(sniffing.protocol, told)) == {sniffing.HTTP}
    for other in (b"*1\r\n$4", b"\0\0\0\x08", b"PING now\n"):
        assert (sniffing.is_decisive(other), sniffing.protocol(other)) == (True, sniffing.OTHER)


def test_a_stored_rule_is_checked_again():
    assert Policy.from_json({"allow_host": ["a.test:22"]}) == policy(allow_host="a.test:22")
    for stored in ({"deny_host": ["a b"]}, {"secret": "A@a.test"}, {"publish": [[]]}, {"judge": 1}):
        assert pytest.raises(ValueError, Policy.from_json, stored)


def test_no_proxy_covers_subdomains_ranges_and_ports():
    spared = b"a.test,.b.test, 10.0.0.0/8,c.test:8443,<local>"
    proxies = ProxyVariables({b"https_proxy": b"proxy.test:3128", b"NO_PROXY": spared})
    direct = ["a.test", "x.a.test", "b.test", "10.1.1.1", "localhost"]

    for host in (*direct, "xa.test", "c.test"):
        assert (proxies.for_target(Target(host, 443), plain_http=False) is None) == (host in direct)


def _mangled(message, count=3000):
    chance = random.Random(1)
    for _ in range(count):
        changed = bytearray(message[: chance.randint(0, 2 * len(message))])
        for _ in range(chance.randint(0, 3) * bool(changed)):
            changed[chance.randrange(len(changed))] = chance.randrange(256)
        yield bytes(changed)


def test_only_the_question_of_a_query_is_passed_on():
    query = dns.message.make_query("A.Example.test", "TXT", use_edns=True, pad=128).to_wire()

    sent = dns.message.from_wire(stub.query(7, stub.question(query + b"smuggled")))

    assert (str(sent.question[0]), sent.edns) == ("a.example.test. IN TXT", -1)
    assert stub.question(dns.message.make_query("x\\.a.test", "A").to_wire()).name is None


def test_any_query_gets_a_sound_reply_or_none():
    replies = 0
    for message in _mangled(dns.message.make_query("a.example.test", "A").to_wire()):
        try:
            asked = stub.question(message)
        except ValueError:
            continue
        replies += dns.message.from_wire(stub.reply(asked, stub.NO_SUCH_NAME)).id == asked.id
    assert replies > 500


def test_the_server_name_is_found_however_the_hello_is_cut():
    out = ssl.MemoryBIO()
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), out, False, "a.test")
    assert pytest.raises(ssl.SSLWantReadError, client.do_handshake)
    hello = out.read()
    pieces = b"".join(hello[:3] + b"\0\1" + bytes([byte]) for byte in hello[5:])

    assert sniffing.server_name(hello) == sniffing.server_name(pieces) == b"a.test"
    assert not any(sniffing.has_hello(hello[:end]) for end in range(len(hello)))
    for message in _mangled(hello):
        with contextlib.suppress(ValueError):
            sniffing.server_name(message)
