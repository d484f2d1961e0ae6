"""--allow-host, --deny-host and --net nat, on every engine."""

import socket
import sys

import pytest

from support import hosts
from support.denials import events
from support.isolated import PUBLIC, PUBLIC6
from support.scratch import IN_PROCESS, NO_NAMESPACES, program, python
from support.tcp import probing, reached

pytestmark = [pytest.mark.isolated, pytest.mark.usefixtures("names", "greeters")]
ONE, TWO = PUBLIC[:2]


def check(scratch, expected, *flags, **options):
    done = scratch.run(probing(*expected), *flags, **options)
    assert reached(done.stdout) == expected
    return done


def allow(*named):
    return [word for host in named for word in ("--allow-host", host)]


def test_an_allowlist_lets_out_what_it_lists_and_nothing_else(each_engine, names, greeters):
    done = check(
        each_engine,
        {
            "one.example.test:443": f"{ONE}:443",
            "ONE.example.test.:443": f"{ONE}:443",
            "listed.example.test:443": f"{ONE}:443",  # from the host's /etc/hosts
            "deep.sub.example.test:443": f"{ONE}:443",
            "six.example.test:7000": f"{PUBLIC6}:7000",
            "one.example.test:7000": "EACCES",
            "missing.example.test:443": "unknown",
            "example.test:443": "unknown",
            "two.other.test:443": "unknown",
            "loop.example.test:443": "EACCES",
            f"{ONE}:443": "EACCES",
            f"[::ffff:{TWO}]:443": "EACCES",
            f"[{PUBLIC6}]:443": "EACCES",
            "127.0.0.1:443": "ECONNREFUSED",
        },
        *allow("*.example.test", "six.example.test:7000"),
    )

    assert not {"two.other.test", "example.test"} & set(names.asked)
    assert [place for place, server in greeters.items() if server.connections] == [
        f"{ONE}:443",
        f"{PUBLIC6}:7000",
    ]
    denied = {each["host"]: each["allow"] for each in events(each_engine, done.id, "denied")}
    assert denied["two.other.test"] == "--allow-host two.other.test"
    assert denied["one.example.test:7000"] == "--allow-host one.example.test:7000"
    assert denied["loop.example.test:443 at 127.0.0.1"] == "--allow-host localhost:443"
    assert (
        "denied a connection to two.other.test once; `--allow-host two.other.test`" in done.stderr
    )
    made = [(each["host"], each["port"]) for each in events(each_engine, done.id, "connect")]
    assert (len(made), made[-1]) == (5, ("six.example.test", 7000))
    assert each_engine.diff(done.id) == []


def test_nat_is_open_but_for_the_hosts_loopback(each_engine):
    done = check(
        each_engine,
        {
            "one.example.test:7000": f"{ONE}:7000",
            f"{TWO}:7000": f"{TWO}:7000",
            f"[{PUBLIC6}]:443": f"{PUBLIC6}:443",
            "one.example.test:9": "ECONNREFUSED",
            "missing.example.test:443": "unknown",
            "localhost:7000": "ECONNREFUSED",
            "0.0.0.0:7000": "ECONNREFUSED",
            "[::ffff:127.0.0.1]:7000": "ECONNREFUSED",
            "loop.example.test:7000": "ECONNREFUSED",
            "localhost:443": "127.0.0.1:443",
        },
        *("--net", "nat", *allow("localhost:443")),
    )

    assert "`--allow-host localhost:7000` allows it" in done.stderr


def test_addresses_and_ranges_can_be_allowed(scratch):
    expected = {
        f"{ONE}:443": f"{ONE}:443",
        f"{ONE}:7000": "EACCES",
        f"{TWO}:443": "EACCES",
        f"[{PUBLIC6}]:7000": f"{PUBLIC6}:7000",
        "one.example.test:443": "unknown",
        "loop.example.test:7000": "127.0.0.1:7000",
    }
    named = ("93.184.216.0/31", "[2606:2800::/32]:7000-7001", "loop.example.test:*", "127.0.0.0/8")

    check(scratch, expected, *allow(*named))


def test_a_deny_holds_for_every_port_and_for_what_a_name_leads_to(scratch, names):
    expected = {
        "one.example.test:7000": "unknown",
        "deep.sub.example.test:443": f"{ONE}:443",
        "two.other.test:443": "EACCES",
        f"{TWO}:7000": "EACCES",
        "six.example.test:443": "EACCES",
        "six.example.test:7000": f"{PUBLIC6}:7000",
    }
    denied = ("one.example.test", TWO, "six.example.test:443")

    done = check(scratch, expected, *(word for each in denied for word in ("--deny-host", each)))

    assert "one.example.test" not in names.asked
    assert "--deny-host refuses it" in done.stderr


_OTHER_WAYS = """
    import ctypes, socket, struct, sys
    where = (sys.argv[1], 7000)
    def attempt(name, call):
        try:
            call()
            print(name, "went")
        except OSError:
            print(name, "refused")
    udp = lambda: socket.socket(type=socket.SOCK_DGRAM)
    attempt("udp", lambda: udp().sendto(b"x", where))
    attempt("udp-connected", lambda: udp().connect(where))
    attempt("udp-dns", lambda: udp().sendto(b"x", (sys.argv[1], 53)))
    attempt("udp-by-name", lambda: udp().sendto(b"x", ("one.example.test", 7000)))
    attempt("fast-open", lambda: socket.socket().sendto(b"x", socket.MSG_FASTOPEN, where))
    attempt("multipath", lambda: socket.socket(proto=262).connect(where))
    attempt("ping", lambda: socket.socket(type=socket.SOCK_DGRAM, proto=1).sendto(bytes(8), where))
"""


def test_no_other_protocol_leaves(each_engine, greeters):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind((ONE, 7000))
        server.setblocking(False)

        done = each_engine.run(python(_OTHER_WAYS, ONE), *allow("one.example.test"))

        assert set(reached(done.stdout).values()) == {"refused"}, done.stdout
        assert pytest.raises(BlockingIOError, server.recv, 9)
    assert not greeters[f"{ONE}:7000"].connections


def test_other_records_come_from_the_hosts_server_for_allowed_names_alone(each_engine, names):
    asking = """
        import dns.resolver
        print(*dns.resolver.resolve("One.example.test", "TXT"))
        print(*dns.resolver.resolve("one.example.test", "A", tcp=True))
        try:
            dns.resolver.resolve("two.other.test", "TXT")
        except dns.resolver.NXDOMAIN:
            print("unknown")
    """

    done = each_engine.run(python(asking).replace(" -S ", " ", 1), *allow("one.example.test"))

    assert done.stdout.split() == ['"first"', "28.19.0.1", "unknown"]
    assert set(names.asked) == {"one.example.test"}


_OWN_LOOPBACK = """
    import errno, socket
    def talk(server, *where):
        with socket.create_connection(where) as client, server.accept()[0] as accepted:
            assert client.getpeername()[1] == accepted.getsockname()[1] == where[1]
            client.sendall(b"own")
            assert accepted.recv(9) == b"own"
    def fails(number, call, *arguments):
        try:
            call(*arguments)
        except OSError as error:
            assert error.errno == number, error
        else:
            raise AssertionError(arguments)
    with socket.create_server(("127.0.0.1", 7000)) as server:  # The host has that port too.
        assert server.getsockname() == ("127.0.0.1", 7000)
        talk(server, "localhost", 7000)
        fails(errno.EADDRINUSE, socket.create_server, ("", 7000))
    fails(errno.ECONNREFUSED, socket.create_connection, ("127.0.0.1", 7000))
    with socket.create_server(("::", 7000), family=socket.AF_INET6, dualstack_ipv6=True) as server:
        talk(server, "127.0.0.1", 7000)
        talk(server, "::1", 7000)
    with socket.socket() as server:
        server.listen()
        talk(server, "127.0.0.1", server.getsockname()[1])
    with socket.create_server("local", family=socket.AF_UNIX) as server:
        socket.socket(socket.AF_UNIX).connect("local")
"""


def test_the_sandbox_has_a_loopback_of_its_own(each_engine, greeters):
    each_engine.run(python(_OWN_LOOPBACK), "--rm", "--net", "nat")

    assert not any(server.connections for server in greeters.values())


def test_one_port_is_open_each_way_and_no_second(each_engine):
    serving = """
        import socket, sys
        servers = [socket.create_server(("", port)) for port in (3000, 3001)]
        print("ready", flush=True)
        with servers[0].accept()[0] as caller:
            caller.sendall(caller.recv(9).upper())
        sys.stdin.read()
    """
    flags = ("--rm", "--publish", "8080:3000", *allow("localhost:7000"))
    script = f"{probing('localhost:7000', 'localhost:443')}; {python(serving)}"
    guest = each_engine.spawn([*each_engine.launcher(*flags), "bash", "-ec", script])

    said = [guest.stdout.readline() for _ in range(3)]

    assert said == ["localhost:7000 127.0.0.1:7000\n", "localhost:443 ECONNREFUSED\n", "ready\n"]
    for closed in (("127.0.0.1", 3000), ("127.0.0.1", 3001), (ONE, 8080), (ONE, 3000)):
        assert pytest.raises(ConnectionRefusedError, socket.create_connection, closed)
    with socket.create_connection(("127.0.0.1", 8080)) as caller:
        caller.sendall(b"in")
        assert caller.recv(9) == b"IN"
    guest.communicate()
    assert guest.returncode == 0


def test_a_port_that_is_taken_stops_the_run(scratch):
    done = scratch.run("touch ran", "--publish", "7000", status=125)

    assert "cannot publish port 7000: Address already in use; choose another" in done.stderr
    assert scratch.workspaces() == []


@pytest.mark.parametrize("each_engine", ["kernel", *NO_NAMESPACES[:1]], indirect=True)
def test_the_rules_hold_in_a_cell_and_under_an_audit(each_engine):
    shown = [word for path in {sys.prefix, sys.base_prefix} for word in ("--only", path)]
    flags = ["--profile", "cell", *shown, "--audit", *allow("one.example.test")]
    expected = {"one.example.test:443": f"{ONE}:443", f"{TWO}:443": "EACCES"}

    done = check(each_engine, expected, *flags)

    assert any(each.get("address") == f"{TWO}:443" for each in events(each_engine, done.id))


@pytest.mark.parametrize("each_engine", IN_PROCESS[:2], indirect=True)
def test_the_walls_hold_behind_the_runtimes_back(each_engine):
    command = f"{program(each_engine, 'integration/network/programs/bypass.c')} {ONE} 7000"

    done = each_engine.run(command, "--rm", *allow("one.example.test"))

    assert done.stdout == "behind the runtime\n"
    assert each_engine.host(command).stdout.count("\n") == 5


@pytest.mark.skipif(not IN_PROCESS, reason="this machine has only the kernel engine")
def test_another_engine_takes_over_where_the_kernels_cannot_relay(scratch):
    hosts.with_outer_listener(scratch)
    expected = {"one.example.test:443": f"{ONE}:443", f"{TWO}:443": "EACCES"}

    check(scratch, expected, *allow("one.example.test"))

    refusal = scratch.run(":", "--engine", "kernel", "--net", "nat", status=125).stderr
    assert "needs the one seccomp listener" in refusal


def test_a_workspace_keeps_its_rules_and_an_import_only_those_that_restrict(scratch):
    expected = {"one.example.test:443": f"{ONE}:443", "two.other.test:443": "unknown"}
    first = scratch.run(":", *allow("one.example.test"))

    check(scratch, expected, "-w", first.id)
    scratch.chimera("workspace", "export", first.id, scratch.root / "it.tar.gz")
    copy = scratch.chimera("workspace", "import", scratch.root / "it.tar.gz").stdout.strip()
    check(scratch, {f"{ONE}:443": "ENETUNREACH"}, "-w", copy)
    check(scratch, {"two.other.test:443": f"{TWO}:443"}, "-w", first.id, "--net", "nat")
