"""Real clients that know nothing of proxies, and a company's real proxy."""

import subprocess
from pathlib import Path

import pytest

from support.isolated import PUBLIC
from support.scratch import NO_NAMESPACES, eventually, need
from support.tcp import probing, reached
from support.web import Authority, Server

pytestmark = [pytest.mark.isolated, pytest.mark.usefixtures("names")]
ONE, TWO, PROXY = PUBLIC[:3]
ALLOWED = ("--rm", "--allow-host", "one.example.test")
# The other engines have the network namespace of the first, or the stand-in of the second.
both_ways = pytest.mark.parametrize("each_engine", ["kernel", *NO_NAMESPACES[:1]], indirect=True)

JAVA = """
    public class Get {
        public static void main(String[] urls) throws Exception {
            var request = java.net.http.HttpRequest.newBuilder(java.net.URI.create(urls[0]));
            var text = java.net.http.HttpResponse.BodyHandlers.ofString();
            var client = java.net.http.HttpClient.newHttpClient();
            System.out.println(client.send(request.build(), text).body());
        }
    }
"""
GO = """
    package main
    import ("fmt"; "io"; "net"; "os")
    func main() {
        line, err := net.Dial("tcp", "one.example.test:80")
        if err != nil { panic(err) }
        fmt.Fprint(line, "GET /go HTTP/1.0\\r\\nHost: one.example.test\\r\\n\\r\\n")
        io.Copy(os.Stdout, line)
    }
"""
NODE = """
    const url = "http://one.example.test/node";
    require("dns").promises.resolve4("one.example.test").then(() => fetch(url)).then(r => r.text())
"""


@pytest.mark.long
@both_ways
def test_clients_reach_an_allowed_host_with_no_set_up(each_engine):
    scratch = each_engine
    scratch.write({"Get.java": JAVA, "get.go": GO, "get.js": NODE})
    for tool in ("curl", "node", "java", "go"):
        need(tool)
    cache = {"GOCACHE": str(scratch.root.parents[1] / "go"), "CGO_ENABLED": "0"}
    scratch.host("go build -o get get.go", env=cache)
    script = """
        curl -sSf http://one.example.test/curl; ./get; node get.js
        java -XX:TieredStopAtLevel=1 Get.java http://one.example.test/java
    """

    with Server(ONE, 80) as server:
        scratch.run(script, *ALLOWED)

    assert [each.path for each in server.requests] == ["/curl", "/go", "/node", "/java"]


def test_a_static_musl_program_finds_an_allowed_name(each_engine, greeters):
    source = Path(__file__).with_name("programs") / "fetch.c"
    each_engine.call([need("musl-gcc"), "-static", "-o", "fetch", source])

    done = each_engine.run("./fetch one.example.test 443; ./fetch two.other.test 443", *ALLOWED)

    assert done.stdout == f"hello {ONE}:443\nunknown\n"


class SshServer(Server):
    def talk(self, peer):
        subprocess.run(self.command, stdin=peer, stdout=peer, stderr=subprocess.DEVNULL)


@both_ways
@pytest.mark.parametrize("rule", [(), ("--allow-http", "GET one.example.test/*")])
def test_git_clones_over_ssh(each_engine, rule):
    scratch = each_engine
    scratch.host("""
        git init -q ../origin; git -C ../origin commit -q --allow-empty -m first
        for name in host user; do ssh-keygen -q -t ed25519 -N '' -f $name; done
    """)
    options = [f"AuthorizedKeysFile={scratch.project}/user.pub", "StrictModes=no", "UsePAM=no"]
    ssh = "ssh -F none -i user -o StrictHostKeyChecking=no -o UserKnownHostsFile=known"
    script = f"git clone -q one.example.test:{scratch.home}/origin; git -C origin log --format=%s"

    with SshServer(ONE, 22) as server:
        server.command = [need("sshd"), "-i", "-f", "/dev/null", "-h", scratch.project / "host"]
        server.command += [f"-o{each}" for each in options]
        flags = ("--rm", "--allow-host", "one.example.test:22", *rule)
        done = scratch.run(script, *flags, env={"GIT_SSH_COMMAND": ssh})

    assert done.stdout == "first\n"


@pytest.fixture
def company(scratch):
    """Returns the proxy's log."""
    log = scratch.root / "proxy.log"
    settings = f'Listen {PROXY}\nPort 3128\nLogFile "{log}"\nLogLevel Connect\nBasicAuth me dummy\n'
    (scratch.root / "proxy.conf").write_text(settings)
    scratch.spawn([need("tinyproxy"), "-d", "-c", scratch.root / "proxy.conf"])
    listening = ":0C38 00000000:0000 0A"  # An earlier test's connections linger on this port.
    eventually(lambda: listening in Path("/proc/net/tcp").read_text(), "the proxy's port")
    scratch.env.update(
        dict.fromkeys(("HTTPS_PROXY", "http_proxy"), f"http://me:dummy@{PROXY}:3128")
    )
    return log


def test_allowed_requests_go_through_the_hosts_proxy_and_denied_ones_never_reach_it(
    scratch, company
):
    ca = Authority(scratch.root)
    tls = ca.context("one.example.test", "deep.sub.example.test", "listed.example.test")
    script = """
        env | grep -iE '^https?_proxy=' && exit 1
        curl -sSf https://one.example.test/passed http://one.example.test/plain
        curl -sSf https://deep.sub.example.test/inspected https://listed.example.test/direct
        curl -sS https://two.other.test/ || curl -sS https://loop.example.test/ ||
            curl -sS -d x https://deep.sub.example.test/inspected
    """
    flags = ("--allow-host", "*.example.test", "--allow-http", "GET deep.sub.example.test/*")
    settings = {"SSL_CERT_FILE": str(ca.path), "NO_PROXY": "corp.test, .listed.example.test"}

    with Server(ONE, 443, tls=tls) as secure, Server(ONE, 80) as plain:
        done = scratch.run(script, *flags, env=settings)

    assert [each.path for each in secure.requests] == ["/passed", "/inspected", "/direct"]
    assert [each.path for each in plain.requests] == ["/plain"]
    assert "--allow-http 'POST deep.sub.example.test/inspected'" in done.stdout
    asked = [
        line.split()[-3:-1] for line in company.read_text().splitlines() if "Request (" in line
    ]
    assert asked == [
        ["CONNECT", "one.example.test:443"],
        ["GET", "http://one.example.test/plain"],
        ["CONNECT", "deep.sub.example.test:443"],
    ]


def test_a_server_that_speaks_first_is_heard_through_the_proxy(scratch, company, greeters):
    done = scratch.run(probing("one.example.test:7000"), "--net", "nat")

    assert reached(done.stdout) == {"one.example.test:7000": f"{ONE}:7000"}
    assert f"CONNECT {ONE}:7000" in company.read_text()


def test_a_proxy_that_refuses(scratch, company):
    wrong = {"HTTPS_PROXY": f"http://me:wrong@{PROXY}:3128"}
    script = probing("one.example.test:443") + "; exit 1"
    done = scratch.run(script, "--net", "nat", env=wrong, status=1)
    assert reached(done.stdout) == {"one.example.test:443": "ECONNREFUSED"}
    assert "proxy, for one.example.test:443: it answered 40" in done.stderr
    done = scratch.run(script, "--net", "nat", env={"HTTPS_PROXY": f"{PROXY}:3128"}, status=1)
    assert "it answered 407; give its URL the right login" in done.stderr


def test_an_allowed_server_is_no_way_to_another_site_on_it(scratch):
    ca = Authority(scratch.root)
    script = """
        get() { curl -s -o /dev/null -w '%{http_code} ' "$@" || :; }
        get https://one.example.test/own
        get --connect-to ::one.example.test: https://two.other.test/
        get --connect-to ::one.example.test: http://two.other.test/
    """

    tls = ca.context("one.example.test", "two.other.test")
    with Server(ONE, 443, tls=tls) as secure, Server(ONE, 80) as plain:
        done = scratch.run(script, *ALLOWED, env={"SSL_CERT_FILE": str(ca.path)})

    assert done.stdout.split()[:2] == ["200", "000"]
    assert [each.path for each in secure.requests + plain.requests] == ["/own"]
    assert (
        "two.other.test:443 at one.example.test once; `--allow-host two.other.test`" in done.stderr
    )
