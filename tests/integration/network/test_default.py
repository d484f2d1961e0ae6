"""What ordinary programs do on the network with no flags."""

import ipaddress
import socket
import threading
import time
from pathlib import Path

import pytest

from chimera.network import guest_settings
from support.denials import events
from support.isolated import LAN, OWN, PUBLIC, PUBLIC6
from support.scratch import ENGINES, NO_NAMESPACES, python
from support.tcp import Greeter, probing, reached

pytestmark = [pytest.mark.isolated, pytest.mark.usefixtures("names")]
ONE, TWO = PUBLIC[:2]
with_namespaces = pytest.mark.parametrize(
    "each_engine", [each for each in ENGINES if each not in NO_NAMESPACES], indirect=True
)
on_both_hosts = pytest.mark.parametrize(
    "each_engine", ["kernel", *NO_NAMESPACES[:1]], indirect=True
)


def with_packages(script, *arguments):
    return python(script, *arguments).replace(" -S ", " ", 1)


@pytest.fixture
def etc():
    """Adds to a file of this test's own mount namespace, until the test ends."""
    before = {}

    def add(name, lines):
        path = Path("/etc", name)
        path.write_text(before.setdefault(path, path.read_text()) + lines)

    yield add
    for path, content in before.items():
        path.write_text(content)


@pytest.fixture
def echoes():
    """UDP servers on port 7000, which answer with their address and the size of what came."""

    def serve(server, address):
        while (received := server.recvfrom(1 << 16))[0]:
            heard.append(address)
            server.sendto(f"{address} {len(received[0])}".encode(), received[1])

    heard, servers = [], []
    for address in (ONE, TWO, PUBLIC6, LAN[0], OWN[0], "127.0.0.1"):
        server = socket.socket(
            socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM
        )
        server.bind((address, 7000))
        servers.append((server, threading.Thread(target=serve, args=(server, address))))
        servers[-1][1].start()
    yield heard
    for server, thread in servers:
        assert pytest.raises(OSError, server.shutdown, socket.SHUT_RD)  # It wakes the reader.
        thread.join()
        server.close()


def test_the_internet_is_open_and_this_machine_is_not(each_engine, greeters):
    expected = {
        "one.example.test:7000": f"{ONE}:7000",
        "six.example.test:443": f"{PUBLIC6}:443",
        f"{TWO}:9": "ECONNREFUSED",
        "localhost:7000": "ECONNREFUSED",
        f"{OWN[0]}:7000": "EACCES",
        f"{LAN[0]}:7000": "EACCES",
    }

    with Greeter(OWN[0], 7000), Greeter(LAN[0], 7000):
        done = each_engine.run(probing(*expected))
        old = each_engine.run(probing(*expected), "--rm", "--net", "host")

    assert reached(done.stdout) == expected
    assert "`--net nat --allow-host localhost:7000` allows it" in done.stderr
    assert events(each_engine, done.id, "connect")[0]["host"] == "one.example.test"
    assert reached(old.stdout)["localhost:7000"] == "127.0.0.1:7000"


_LOOKUPS = """
    import socket, dns.resolver
    for name in ("one.example.test", "six.example.test", "short"):
        found = socket.getaddrinfo(name, 80, type=socket.SOCK_STREAM, flags=socket.AI_ADDRCONFIG)
        print(*(each[4][0] for each in found))
    print(socket.gethostbyaddr("93.184.216.1")[0])
    for name, kind in (("one", "TXT"), ("one", "MX"), ("_db._tcp", "SRV")):
        print(*dns.resolver.resolve(name + ".example.test", kind))
"""


@on_both_hosts
def test_lookups_give_the_real_records(each_engine, names, etc):
    etc("resolv.conf", "search example.test\n")
    names.records["short.example.test"] = [TWO]
    names.records["_db._tcp.example.test"] = [("SRV", "1 2 5432 one.example.test.")]
    names.records["1.216.184.93.in-addr.arpa"] = [("PTR", "one.example.test.")]

    done = each_engine.run(with_packages(_LOOKUPS), "--rm")

    assert done.stdout.splitlines() == [
        *(ONE, PUBLIC6, TWO, "one.example.test", '"first"'),
        *("10 mail.example.test.", "1 2 5432 one.example.test."),
    ]


def test_a_guest_reaches_the_very_address_that_it_picked(scratch, names, greeters):
    names.records["both.example.test"] = [ONE, TWO]

    done = scratch.run(f"getent hosts both.example.test >&2; {probing(f'{TWO}:443', f'{ONE}:443')}")

    assert reached(done.stdout) == {f"{each}:443": f"{each}:443" for each in (ONE, TWO)}


def test_made_up_addresses_look_public(scratch):
    script = "getent ahosts six.example.test | cut -d' ' -f1 | sort -u"

    done = scratch.run(script, "--rm", "--allow-host", "six.example.test")

    found = list(map(ipaddress.ip_address, done.stdout.split()))
    assert [each.version for each in found] == [4, 6]
    assert all(each.is_global and not each.is_reserved for each in found)


_OWN_NAMES = """
    import socket
    with socket.create_server(("", 7000)) as server:
        for name in (socket.gethostname(), "app.localhost", "dev.test", "loop.example.test"):
            with socket.create_connection((name, 7000)), server.accept()[0]:
                pass
    socket.create_server(("", 80)).close()  # This host lets users have it.
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(("10.255.255.255", 1))
        with socket.create_server((probe.getsockname()[0], 0)) as server:
            socket.create_connection(server.getsockname()).close()
"""


def test_the_machines_own_names_and_address_lead_to_the_guest(each_engine, greeters, etc):
    etc("hosts", f"127.0.0.1\tdev.test # mine\r\n{OWN[0]} {socket.gethostname()}\n")

    done = each_engine.run(python(_OWN_NAMES), "--rm")

    assert not greeters["127.0.0.1:7000"].connections
    assert "denied" not in done.stderr


def test_which_rows_of_etc_hosts_a_guest_gets():
    given = (
        b"\xef\xbb\xbf127.0.0.1 localhost a\r\n#127.0.0.1 b\n10.0.0.1 c\n10.0.0.2 me.corp me\n::1"
    )

    assert guest_settings.loopback_names(given, b"me") == [
        [b"127.0.0.1", b"localhost", b"a"],
        [b"127.0.1.1", b"me.corp", b"me"],
    ]


_SLOW_SERVERS = """
    import errno, select, socket, sys
    lines = [socket.socket() for _ in range(2)]
    for line, port in zip(lines, (7001, 7002)):
        line.setblocking(False)
        assert line.connect_ex((sys.argv[1], port)) == errno.EINPROGRESS
    print(len(select.select([], lines, [], 0.1)[1]), flush=True)
    for line in lines:
        assert select.select([], [line], [], 20)[1]
        print(errno.errorcode.get(line.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), "made"))
    assert lines[0].getpeername() == (sys.argv[1], 7001)
    lines[0].send(b"late")
"""


@on_both_hosts
def test_a_connect_is_in_progress_until_the_server_answers(each_engine):
    # With its one place taken, a listener drops every further SYN.
    late, gone = (socket.create_server((ONE, port), backlog=0) for port in (7001, 7002))
    with late, gone, socket.create_connection((ONE, 7001)), socket.create_connection((ONE, 7002)):
        argv = [*each_engine.launcher("--rm"), "bash", "-ec", python(_SLOW_SERVERS, ONE)]
        guest = each_engine.spawn(argv)
        assert guest.stdout.readline() == "0\n"
        gone.close()
        late.settimeout(20)
        late.accept()[0].close()
        with late.accept()[0] as peer:
            assert peer.recv(9) == b"late"

    assert guest.stdout.read() == "made\nECONNREFUSED\n"


_DATAGRAMS = """
    import errno, socket, sys
    for target in sys.argv[1:]:
        host, _, port = target.rpartition(":")
        family, *_, where = socket.getaddrinfo(host, int(port))[0]
        connected, free = (socket.socket(family, socket.SOCK_DGRAM) for _ in range(2))
        connected.settimeout(20), free.settimeout(20)
        try:
            connected.connect(where)
            connected.send(bytes(3000))
            said = connected.recv(99).decode()
        except OSError as error:
            print(target, errno.errorcode.get(error.errno, "silence"))
            continue
        free.sendmsg([bytes(20)], [(socket.IPPROTO_UDP, 103, bytes([10, 0]))], 0, where)
        for _ in range(2):  # UDP_SEGMENT has cut it in two.
            data, sender = free.recvfrom(99)
            assert (data.split()[1], sender) == (b"10", where), (data, sender)
        print(target, said)
"""


@with_namespaces
def test_udp_reaches_the_internet_and_nothing_near(each_engine, echoes):
    expected = {
        "one.example.test:7000": f"{ONE} 3000",
        f"{TWO}:7000": f"{TWO} 3000",
        f"{PUBLIC6}:7000": f"{PUBLIC6} 3000",
        f"{TWO}:9": "ECONNREFUSED",
        f"{PUBLIC6}:9": "ECONNREFUSED",
        f"{LAN[0]}:7000": "EHOSTUNREACH",
        f"{OWN[0]}:7000": "EHOSTUNREACH",
        "127.0.0.1:7000": "ECONNREFUSED",
    }

    done = each_engine.run(python(_DATAGRAMS, *expected), "--rm")

    assert reached(done.stdout) == expected
    assert set(echoes) == {ONE, TWO, PUBLIC6}
    assert f"{LAN[0]}:7000 over UDP once; `--net nat --allow-host {LAN[0]}:7000`" in done.stderr


def test_udp_keeps_to_the_rules(scratch, echoes):
    expected = {
        "one.example.test:7000": f"{ONE} 3000",
        "one.example.test:443": "EHOSTUNREACH",  # QUIC would hide the server's name.
        f"{LAN[0]}:7000": f"{LAN[0]} 3000",
        f"{TWO}:7000": "EHOSTUNREACH",
        f"{PUBLIC6}:7000": "EACCES",
    }
    allowed = ("--allow-host", "one.example.test:*", "--allow-host", f"{LAN[0]}:7000")

    listed = scratch.run(python(_DATAGRAMS, *expected), "--rm", *allowed)
    denied = scratch.run(python(_DATAGRAMS, "two.other.test:7000"), "--rm", "--deny-host", TWO)

    assert reached(listed.stdout) == expected
    assert reached(denied.stdout) == {"two.other.test:7000": "EHOSTUNREACH"}
    assert set(echoes) == {ONE, LAN[0]}


_PING = """
    import socket, sys
    for host in sys.argv[1:]:
        with socket.socket(type=socket.SOCK_DGRAM, proto=socket.IPPROTO_ICMP) as line:
            line.settimeout(20 if host == sys.argv[1] else 0.5)
            line.sendto(bytes([8, 0, 0, 0, 0, 0, 0, 7]) + b"odd", (host, 0))
            try:
                data, sender = line.recvfrom(99)
                print(sender[0], data[0], data[7], data[8:].decode())
            except TimeoutError:
                print("silence")
"""


def test_ping_works_where_the_user_may_ping(scratch):
    done = scratch.run(python(_PING, ONE, "93.184.216.99", LAN[0]), "--rm")

    assert done.stdout.splitlines() == [f"{ONE} 0 7 odd", "silence", "silence"]
    assert f"{LAN[0]} by ping once; `--net host` allows it" in done.stderr


_SERVERS = """
    import socket, sys
    for port, address in enumerate(("127.0.0.1", "::1", "0.0.0.0", "::", "127.0.1.1"), 3000):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, port), family=family) as server:
            print(port, flush=True)
            for _ in range(2):
                with server.accept()[0] as caller:
                    caller.sendall(caller.recv(9).upper())
    print("closed", flush=True)
    sys.stdin.read()
"""


def is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def test_a_port_is_published_while_a_guest_listens(each_engine):
    guest = each_engine.spawn([*each_engine.launcher("--rm"), "bash", "-ec", python(_SERVERS)])

    for port in range(3000, 3005):
        assert guest.stdout.readline() == f"{port}\n"
        assert pytest.raises(ConnectionRefusedError, socket.create_connection, (OWN[0], port))
        for address in ("127.0.0.1", "::1"):
            with socket.create_connection((address, port)) as caller:
                caller.sendall(b"in")
                assert caller.recv(9) == b"IN"
    assert guest.stdout.readline() == "closed\n"
    deadline = time.monotonic() + 20
    while not all(map(is_free, range(3000, 3005))):
        assert time.monotonic() < deadline
        time.sleep(0.02)

    assert guest.communicate()[1].count("chimera: published port 300") == 5


_MANY_PORTS = """
    import socket
    socket.create_server(("", 7000)).close()
    for port in [0] * 40 + [3000] * 3 + list(range(3001, 3040)):
        socket.create_server(("", port)).close()
"""


@on_both_hosts
def test_a_taken_port_is_reported_and_many_do_not_flood(each_engine, greeters):
    done = each_engine.run(python(_MANY_PORTS))

    said = [line for line in done.stderr.splitlines() if "publish" in line]
    assert "cannot publish port 7000: Address already in use; choose another" in said[0]
    assert said[1:-1] == [
        f"chimera: published port {n} at localhost:{n}" for n in range(3000, 3007)
    ]
    assert "--kind publish` lists" in said[-1]


@pytest.mark.parametrize("flags", [("--allow-host", "one.example.test"), ("--net", "none")])
def test_nothing_is_published_from_a_closed_network(scratch, flags):
    guest = scratch.spawn([*scratch.launcher("--rm", *flags), "bash", "-ec", python(_SERVERS)])

    assert guest.stdout.readline() == "3000\n"
    assert is_free(3000)
    guest.terminate()
    assert "publish" not in guest.communicate()[1]


def test_a_default_sandbox_can_be_ruled_while_it_runs(scratch, greeters):
    box = scratch.serve()

    scratch.chimera("policy", "deny", box.id, "--host", "one.example.test")

    done = scratch.run(probing("one.example.test:443", f"{TWO}:443"), "-w", box.id, "--net", "nat")
    assert reached(done.stdout) == {"one.example.test:443": "unknown", f"{TWO}:443": f"{TWO}:443"}


@pytest.mark.parametrize("flags", ["--net host", "--net nat --allow-host localhost:7000"])
def test_an_import_gets_the_default_network(scratch, greeters, flags):
    first = scratch.run(":", *flags.split())
    scratch.chimera("workspace", "export", first.id, scratch.root / "it.tar.gz")
    copy = scratch.chimera("workspace", "import", scratch.root / "it.tar.gz").stdout.strip()

    done = scratch.run(probing(f"{ONE}:443", "localhost:7000"), "-w", copy)

    assert reached(done.stdout) == {f"{ONE}:443": f"{ONE}:443", "localhost:7000": "ECONNREFUSED"}


@pytest.mark.parametrize("net", ["nat", "host", "none"])
def test_a_hosts_abstract_socket_seems_absent(each_engine, net):
    """X11's clients go on to the socket file only after this error."""
    script = "import socket; print(socket.socket(socket.AF_UNIX).connect_ex('\\0display'))"

    with socket.create_server("\0display", family=socket.AF_UNIX):
        done = each_engine.run(python(script), "--rm", "--net", net)

    assert done.stdout == "111\n"
