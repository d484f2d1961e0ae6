"""Proxies of each kind, as the host's variables name them and as a guest addresses them."""

import contextlib
import select
import socket

import pytest

from support.isolated import LAN, OWN, PUBLIC
from support.name_server import NameServer
from support.tcp import Greeter, probing, reached
from support.web import Authority, Server

pytestmark = pytest.mark.isolated
NAT = ("--net", "nat")
ONE, TWO = PUBLIC[:2]
RECORDS = {"one.test": [ONE], "two.test": [TWO], "lan.test": [LAN[0]], "own.test": [OWN[0]]}
GET = "get() { curl -s -o /dev/null -w '%{http_code} ' \"$@\" || :; }\n"


class Proxy(Server):
    """It takes CONNECT and SOCKS, and goes wherever it is told to, on the `ports`."""

    def __init__(self, *arguments, ports=(80, 443), **options):
        self.asked, self.logins, self.ports = [], set(), ports
        super().__init__(*arguments, **options)

    def talk(self, peer):
        stream = peer.makefile("rb", buffering=0)
        speak = {b"\4": self._socks4, b"\5": self._socks5}.get(stream.read(1), self._http)
        host, port, granted = speak(stream, peer)
        self.asked.append(f"{host}:{port}")
        if port not in self.ports:
            return peer.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        with socket.create_connection((host, port)) as server:
            peer.sendall(granted)
            while data := (source := select.select([peer, server], [], [])[0][0]).recv(1 << 16):
                (server if source is peer else peer).sendall(data)

    def _http(self, stream, _):
        host, port = stream.readline().split()[1].decode().split(":")
        self.logins.update(each for each in iter(stream.readline, b"\r\n") if b"Basic" in each)
        return host, int(port), b"HTTP/1.1 200 OK\r\n\r\n"

    def _socks4(self, stream, _):
        head = stream.read(7)
        words = [b"".join(iter(lambda: stream.read(1), b"\0")) for _ in range(1 + (not head[3]))]
        host = socket.inet_ntoa(head[3:]) if head[3] else words[1].decode()
        return host, int.from_bytes(head[1:3]), b"\0Z" + bytes(6)

    def _socks5(self, stream, peer):
        def counted():
            return stream.read(stream.read(1)[0])

        if 2 in counted():
            peer.sendall(b"\5\2")
            self.logins.add((stream.read(1), counted(), counted())[1:])
            peer.sendall(b"\1\0")
        else:
            peer.sendall(b"\5\0")
        host = counted().decode() if stream.read(4)[3] == 3 else socket.inet_ntoa(stream.read(4))
        return host, int.from_bytes(stream.read(2)), b"\5\0\0\1" + bytes(6)


@pytest.fixture
def ca(scratch):
    made = Authority(scratch.root)
    scratch.env["SSL_CERT_FILE"] = str(made.path)
    return made


@pytest.fixture
def sites(scratch, ca):
    with contextlib.ExitStack() as stack:
        stack.enter_context(NameServer(RECORDS))
        yield {
            f"{name}:{port}": stack.enter_context(Server(address, port, tls=tls))
            for name, (address,) in RECORDS.items()
            for port, tls in ((80, None), (443, ca.context(name)))
        }


@pytest.mark.parametrize(
    ("scheme", "told"),
    [
        *[(each, "one.test") for each in ("", "https://", "socks5h://", "socks4a://")],
        *[(each, ONE) for each in ("socks5://", "socks4://")],
    ],
)
def test_each_kind_of_proxy_carries_a_run(scratch, sites, ca, scheme, told):
    sites["one.test:443"].routes["/"] = lambda handler: handler.reply(bytes(3 << 20))
    script = "curl -sSf --proxy-cacert $SSL_CERT_FILE https://one.test/ | wc -c"
    with Proxy(tls=ca.context("127.0.0.1") if scheme == "https://" else None) as proxy:
        settings = {"ALL_PROXY": f"{scheme}me:d%40mmy@127.0.0.1:{proxy.port}"}
        assert int(scratch.host(script, env=settings).stdout) == 3 << 20
        proxy.asked.clear()
        natively, proxy.logins = proxy.logins, set()

        assert int(scratch.run(script, *NAT, env=settings).stdout) == 3 << 20

    assert proxy.asked == [f"{told}:443"]
    assert {str(each).lower() for each in proxy.logins} == {str(e).lower() for e in natively}


def test_a_setting_that_clients_ignore_stops_nothing(scratch, sites):
    script = GET + "get http://one.test/; get https://one.test/"
    with Proxy() as web, Proxy() as socks:
        both = {
            "https_proxy": f"localhost:{web.port}",
            "all_proxy": f"socks5h://localhost:{socks.port}",
        }
        assert scratch.run(script, *NAT, env=both).stdout == "200 200 "
    assert (web.asked, socks.asked) == (["one.test:443"], ["one.test:80"])

    for stale in (f"http://localhost:{web.port}", "gopher://["):
        assert scratch.run(script, *NAT, env={"HTTP_PROXY": stale}).stdout == "200 200 "
    done = scratch.run(script + "; exit 1", *NAT, env={"https_proxy": "x://me:dummy@a"}, status=1)
    assert done.stdout == "200 000 "
    assert "https_proxy is no URL" in done.stderr and "dummy" not in done.stderr


def test_other_ports_work_beside_a_proxy_for_the_web_only(scratch, sites):
    flags = (*NAT, "--allow-host", f"{LAN[0]}:7000")
    script = probing(
        "one.test:7000", "lan.test:7000", "own.test:443", "unknown.test:7000", "wiki:80"
    )
    with Proxy(ports=[443]) as proxy, Greeter(ONE, 7000), Greeter(LAN[0], 7000):
        done = scratch.run(script, *flags, env={"all_proxy": f"localhost:{proxy.port}"})

    assert list(reached(done.stdout).values()) == [f"{ONE}:7000", f"{LAN[0]}:7000", *["EACCES"] * 3]
    assert proxy.asked == [f"{ONE}:7000"]


@pytest.mark.parametrize("scheme", ["http", "socks5", "socks5h", "socks4a"])
def test_a_proxy_in_a_tools_settings_works_and_is_no_way_around(scratch, sites, scheme):
    with Proxy() as proxy, Server() as local:
        (scratch.home / ".npmrc").write_text(f"proxy={scheme}://127.0.0.1:{proxy.port}\n")
        urls = ["https://one.test", "https://two.test", "https://lan.test", f"https://{OWN[0]}"]
        urls += [f"http://localhost:{local.port}", f"http://localhost:{proxy.port}"]
        tunnel = f"-p -x {scheme}://localhost:{proxy.port}"
        script = GET + "".join(f"get {tunnel} {url}\n" for url in urls)

        done = scratch.run(script, *NAT, "--deny-host", "two.test")

    assert done.stdout.split() == ["200", *["000"] * 5]
    assert proxy.asked == [f"{ONE if scheme == 'socks5' else 'one.test'}:443"]
    assert not local.connections
    assert f"--allow-host {LAN[0]}:443" in done.stderr


def test_each_plain_request_to_a_proxy_is_ruled_and_gets_the_hosts_login(scratch, sites):
    with Server() as proxy:  # It answers every request itself.
        (scratch.home / ".gitconfig").write_text(
            f"[http]\nproxy = me:dummy@localhost:{proxy.port}\n"
        )
        urls = "http://one.test/a http://lan.test/ http://two.test/b http://two.test/c"
        script = f"""
            export http_proxy=localhost:{proxy.port}
            curl -s -w '\\n=%{{http_code}}\\n' {urls} http://localhost:1/ | grep ^=
            curl -s -w '=%{{http_code}}\\n' --noproxy '*' $http_proxy/admin | grep ^=
        """
        flags = ("--allow-host", "*.test", "--deny-http", "two.test/c")

        done = scratch.run(script, *flags)

    assert done.stdout.split() == ["=200", "=403", "=200", "=403", "=403", "=403"]
    assert [each.path for each in proxy.requests] == ["http://one.test/a", "http://two.test/b"]
    assert proxy.requests[0].headers["proxy-authorization"] == "Basic bWU6ZHVtbXk="
