"""What a run without an allowlist reaches: the internet, and what the host's settings name."""

import shlex
import subprocess
import sys
import textwrap

import pytest

from support.isolated import LAN, OWN, PUBLIC
from support.name_server import NameServer
from support.scratch import NO_NAMESPACES
from support.tcp import Greeter, probing, reached

pytestmark = pytest.mark.isolated
NAT = ("--net", "nat")
both_ways = pytest.mark.parametrize("each_engine", ["kernel", *NO_NAMESPACES[:1]], indirect=True)
PLACES = {"far": PUBLIC[0], "lan": LAN[0], "own": OWN[0], "near": OWN[1], "loop": "127.0.0.1"}


@pytest.fixture(autouse=True)
def servers(scratch):
    """NAME.test has a server on the ports 7000 and 7001."""
    records = {f"{name}.test": [address] for name, address in PLACES.items()}
    scratch.cleanup.enter_context(NameServer(records))
    for address in PLACES.values():
        for port in (7000, 7001):
            scratch.cleanup.enter_context(Greeter(address, port))


def opened(done):
    return {target for target, said in reached(done.stdout).items() if ":" in said}


@both_ways
def test_the_host_and_its_network_are_closed_until_a_hint_is_followed(each_engine):
    internet = {"far.test:7000", f"{PUBLIC[0]}:7000"}
    closed = [f"{host}:7000" for name, at in PLACES.items() for host in (f"{name}.test", at)]
    script = probing(*closed, f"[::ffff:{OWN[0]}]:7000", "0.0.0.0:7000", "own.test:7001")
    assert opened(each_engine.run(script, *NAT)) == internet

    for target in ("own.test:7000", f"{LAN[0]}:7000"):
        script = probing(target, target.replace("7000", "7001"), *internet)
        hint = each_engine.run(probing(target), "--deny-host", "a.test").stderr.split("`")[1]
        assert opened(each_engine.run(script, *shlex.split(hint))) == {target, *internet}


def test_an_address_that_the_host_gains_is_its_own_at_once():
    code = """
        import ipaddress, subprocess
        from chimera.network.discovery.own_addresses import OwnAddresses, _can_bind
        own = OwnAddresses()
        def check(spelled, expected):
            address = ipaddress.ip_address(spelled)
            assert (address in own, _can_bind(address)) == (expected, expected), spelled
        def ip(change):
            subprocess.run(["ip", *change.split()], check=True)
        ip("link set lo up")
        for change, gained in (
            ("address add 93.184.218.1 dev lo", "93.184.218.1"),
            ("route add local 93.184.219.0/24 dev lo", "93.184.219.7"),
        ):
            check(gained, False)
            ip(change)
            check(gained, True)
        ip("route add local 2606:2800::7 dev lo table local")
        assert ipaddress.ip_address("2606:2800::7") in own
        check("93.184.218.2", False)
    """
    subprocess.run(["unshare", "-rn", sys.executable, "-c", textwrap.dedent(code)], check=True)


@both_ways
def test_mirrors_and_remotes_are_open_on_their_own_ports(each_engine):
    scratch = each_engine
    (scratch.home / ".npmrc").write_text("registry=http://loop.test:7000/\n")
    scratch.host(f"git init -q; git remote add origin ssh://git@{LAN[0]}:7000/a")
    settings = {"PIP_INDEX_URL": "http://own.test:7000/", "GOPROXY": "http://127.0.0.1:7001"}
    named = {"loop.test:7000", f"{LAN[0]}:7000", "own.test:7000", "localhost:7001"}
    script = f"""
        echo registry=http://near.test:7000 | tee .npmrc > ~/.npmrc
        git remote add other http://near.test:7000/a
        {probing(*named, f"{LAN[0]}:7001", "own.test:7001", "near.test:7000", "localhost:7000")}
    """

    assert opened(scratch.run(script, *NAT, "--name", "w", env=settings)) == named
    assert opened(scratch.run(probing("near.test:7000"), "-w", "w", env=settings)) == set()


def test_an_exact_name_and_a_profiles_mirror_may_be_private(scratch):
    settings = {"PIP_INDEX_URL": "http://loop.test:7000/", "GOPROXY": "http://own.test:7000"}
    flags = ("--profile", "pip", "--allow-host", "lan.test:7000", "--allow-host", "*.test:7001")
    script = probing(*(f"{name}.test:{port}" for name in PLACES for port in (7000, 7001)))

    done = scratch.run(script, *flags, env=settings)

    assert opened(done) == {"loop.test:7000", "lan.test:7000", "far.test:7001"}
