"""Real clients in a real sandbox, none of them set up for it."""

import base64
import hashlib
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from support import web
from support.inspector import HOST, REAL
from support.isolated import PUBLIC
from support.name_server import NameServer
from support.scratch import NO_NAMESPACES, need, python

pytestmark = pytest.mark.isolated
URL, OTHER = f"https://{HOST}", "other.example.test"
SECRET = ("--secret", f"KEY@{HOST}")
PROGRAMS = Path(__file__).with_name("programs")
both_ways = pytest.mark.parametrize("each_engine", ["kernel", *NO_NAMESPACES[:1]], indirect=True)


@pytest.fixture
def site(ca, cleanup):
    cleanup.enter_context(NameServer({HOST: [PUBLIC[0]], OTHER: [PUBLIC[0]]}))
    return cleanup.enter_context(web.Server(PUBLIC[0], 443, tls=ca.context(HOST, OTHER)))


@pytest.fixture
def env(ca):
    return {"SSL_CERT_FILE": str(ca.path), "KEY": REAL}


def events(scratch, workspace, kind):
    lines = scratch.chimera("events", workspace, "--json", "--kind", kind).stdout.splitlines()
    return list(map(json.loads, lines))


def test_rules_a_secret_and_a_record(each_engine, site, env):
    scratch = each_engine
    script = f"""
        curl -sS -H "Authorization: Bearer $KEY" {URL}/v1/a
        curl -sS -X DELETE {URL}/v1/a
        curl -sSv -H "Authorization: Bearer $KEY" https://{OTHER}/ 2>&1 | grep issuer:
    """
    rules = ("--allow-http", f"GET {HOST}/v1/*", "--allow-host", OTHER, "--name", "w")

    done = scratch.run(script, *SECRET, *rules, "--record", scratch.root / "a.har", env=env)

    echoed, refusal, issuer = done.stdout.splitlines()
    placeholder = json.loads(echoed)["headers"]["authorization"]
    assert [each.headers["authorization"] for each in site.requests] == [
        f"Bearer {REAL}",
        placeholder,
    ]
    option = f"--allow-http 'DELETE {HOST}/v1/a'"
    assert refusal.endswith(option) and option in done.stderr
    assert "Test CA" in issuer  # That host is not decrypted.
    assert [each["status"] for each in events(scratch, "w", "request")] == [200, 403]
    assert len(json.loads((scratch.root / "a.har").read_text())["log"]["entries"]) == 2
    assert scratch.diff("w") == []
    assert REAL not in done.stdout + done.stderr
    scratch.host(f"refused grep -rlsF {REAL} {scratch.root}")


@pytest.mark.long
def test_clients_trust_the_sandbox_and_still_the_host(kernel, site, env, tmp_path_factory):
    for tool in ("curl", "wget", "node", "java", "go"):
        need(tool)
    cache = {"GOCACHE": str(tmp_path_factory.getbasetemp() / "go"), "CGO_ENABLED": "0"}
    kernel.call(["go", "build", "-o", "get", PROGRAMS / "get.go"], env=cache)
    fetch = """
        import os, sys, urllib.request as r
        for url in sys.argv[1:]:
            r.urlopen(r.Request(url, headers={"X-Key": os.environ["KEY"]})).read()
    """
    in_node = "process.argv.slice(1).map(u => fetch(u, {headers: {'X-Key': process.env.KEY}}))"
    clients = {
        "curl1": 'curl -sSf --http1.1 -H "X-Key: $KEY"',
        "curl2": 'curl -sSf --http2 -H "X-Key: $KEY"',
        "wget": 'wget -qO- --header "X-Key: $KEY"',
        "python": python(fetch),
        "node": f'node -e "{in_node}"',
        "go": "./get",
        "java": f"java -XX:TieredStopAtLevel=1 {PROGRAMS}/Get.java",
    }
    script = "\n".join(
        f"{how} {URL}/{name} https://{OTHER}/{name}" for name, how in clients.items()
    )

    done = kernel.run(script, "--rm", "--show", PROGRAMS, *SECRET, env=env)

    found = {
        (each.path[1:], each.headers["host"], each.headers["x-key"] == REAL)
        for each in site.requests
    }
    assert found == {(name, host, host == HOST) for name in clients for host in (HOST, OTHER)}
    assert "HTTP/2.0" in done.stdout and "HTTP_2" in done.stdout and REAL not in done.stdout


def test_git_clones_and_pushes_with_basic_auth(kernel, site, env):
    served = kernel.root / "served"
    kernel.host(f"""
        git init -q -b main first; cd first; echo hello >a; git add a; git commit -qm one
        git clone -q --bare . {served}/r.git
    """)

    def backend(handler):
        body, (path, _, query) = b"".join(handler.pieces()), handler.path.partition("?")
        if (
            handler.headers["Authorization"]
            != "Basic " + base64.b64encode(f"x:{REAL}".encode()).decode()
        ):
            return handler.reply(status=401, headers={"WWW-Authenticate": 'Basic realm="r"'})
        cgi = {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": handler.command}
        cgi |= {"CONTENT_TYPE": handler.headers.get("Content-Type", ""), "REMOTE_USER": "x"}
        cgi |= {"GIT_PROJECT_ROOT": served, "GIT_HTTP_EXPORT_ALL": "1", **kernel.env}
        said = subprocess.check_output(["git", "http-backend"], input=body, env=cgi)
        head, _, rest = said.partition(b"\r\n\r\n")
        handler.reply(rest, headers=[line.split(": ", 1) for line in head.decode().splitlines()])

    site.default = backend
    script = f"""
        git clone -q https://x:$KEY@{HOST}/r.git; cd r; cat a .git/config
        git commit -q --allow-empty -m two; git push -q
    """
    no_push = ("--deny-http", f"{HOST}/*/git-receive-pack")

    assert "403" in kernel.run(script, "--rm", *SECRET, *no_push, env=env, status=1).stderr
    assert kernel.host(f"git -C {served}/r.git log --format=%s").stdout == "one\n"
    done = kernel.run(script, "--rm", *SECRET, env=env)

    assert done.stdout.startswith("hello\n") and REAL not in done.stdout
    assert kernel.host(f"git -C {served}/r.git log --format=%s").stdout == "two\none\n"


def test_the_real_value_is_nowhere_in_the_guest(each_engine, site, env):
    words = [
        sys.executable,
        "-S",
        PROGRAMS / "search.py",
        URL,
        bytes(byte + 1 for byte in REAL.encode()).hex(),
    ]
    env |= {"COPY": f"Bearer {REAL}", "CHIMERA_JUDGE_KEY": REAL}

    done = each_engine.call([*each_engine.launcher("--rm", *SECRET), *words], env=env)

    assert site.requests[0].headers["x-key"] == REAL
    assert done.stdout == "found only the planted copy\n"


@pytest.mark.slow
def test_a_slow_stream_and_much_data_leave_memory_flat(kernel, site, env):
    heard, size = threading.Semaphore(0), 64 << 20
    ticks = (b"data: %d\n" % n for n in range(3) if not n or heard.acquire(timeout=60))
    site.routes["/events"] = lambda handler: handler.stream(ticks)
    site.routes["/big"] = lambda handler: handler.stream(bytes(1 << 20) for _ in range(64))
    kernel.env |= env
    guest = kernel.start("--rm", *SECRET)

    guest.tell(f"curl -sSN {URL}/events")
    for n in range(3):
        assert guest.process.stdout.readline() == f"data: {n}\n"
        heard.release()

    def peak():
        status = Path(f"/proc/{guest.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    before = peak()
    for version in ("--http1.1", "--http2"):
        seen = json.loads(guest.ask(f"head -c {size} /dev/zero | curl -sS {version} -T - {URL}/"))
        assert seen["sha256"] == hashlib.sha256(bytes(size)).hexdigest()
        assert int(guest.ask(f"curl -sS {version} {URL}/big | (sleep 0.3; wc -c)")) == size
    assert peak() - before < size / 4


@both_ways
def test_a_judge_and_a_secret_on_the_hosts_loopback(each_engine, site, env, plain, cleanup):
    def model(handler):
        verdict = "deny" if b"DELETE" in b"".join(handler.pieces()) else "allow"
        said = json.dumps({"reason": "So it seems.", "verdict": verdict})
        handler.reply(json.dumps({"choices": [{"message": {"content": said}}]}))

    port = cleanup.enter_context(web.Server(default=model)).port
    judge = (
        "--judge",
        "Reads only.",
        "--judge-url",
        f"http://127.0.0.1:{port}",
        "--judge-model",
        "m",
    )
    local = f"localhost:{plain.port}"
    script = f"""
        echo "key: $CHIMERA_JUDGE_KEY"; curl -sSf -o /dev/null {URL}/; curl -sS -X DELETE {URL}/
        curl -sSf -H "X-Key: $KEY" http://{local}/; refused curl -sf http://127.0.0.1:{port}/
    """
    flags = ("--name", "w", "--secret", f"KEY@{local}", "--allow-host", local, "--allow-host", HOST)

    done = each_engine.run(script, *judge, *flags, env=env | {"CHIMERA_JUDGE_KEY": "dummy"})

    assert done.stdout.startswith("key: \n") and "the judge denied it: So it seems." in done.stdout
    assert [each.method for each in site.requests] == ["GET"]
    assert plain.requests[0].headers["x-key"] == REAL
    assert [each["verdict"] for each in events(each_engine, "w", "judge")][:2] == ["allow", "deny"]
