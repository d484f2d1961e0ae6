"""The relay under load, and with servers that misbehave."""

import hashlib
import random
import resource
import socket
import struct

import pytest

from chimera.network import broker
from support.denials import events
from support.isolated import PUBLIC
from support.scratch import python
from support.web import Server

pytestmark = pytest.mark.isolated
ONE = PUBLIC[0]
NAT = ("--net", "nat")


def test_bytes_arrive_whole_when_both_sides_are_slow_by_turns(scratch, greeters):
    script = """
        import hashlib, random, socket, sys, threading, time
        results = []
        def talk(seed):
            line = socket.create_connection((sys.argv[1], 7000))
            send = lambda: (line.sendall(random.Random(seed).randbytes(12 << 20)), line.shutdown(1))
            threading.Thread(target=send).start()
            time.sleep(0.2)
            stream = line.makefile("rb")
            stream.readline()
            results.append(f"{seed} {hashlib.sha256(stream.read()).hexdigest()}")
        threads = [threading.Thread(target=talk, args=[seed]) for seed in range(4)]
        [each.start() for each in threads], [each.join() for each in threads]
        print(*sorted(results), sep="\\n")
    """

    done = scratch.run(python(script, ONE), *NAT)

    sent = (random.Random(seed).randbytes(12 << 20) for seed in range(4))
    assert done.stdout.split()[1::2] == [hashlib.sha256(each).hexdigest() for each in sent]


class Resetter(Server):
    def talk(self, peer):
        peer.recv(9)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def test_a_reset_stays_a_reset_and_a_stall_holds_up_nothing_else(scratch, greeters):
    script = """
        import socket, sys
        stalled = socket.socket()
        stalled.setblocking(False)
        stalled.connect_ex((sys.argv[1], 7002))
        line = socket.create_connection((sys.argv[1], 7001))
        line.sendall(b"x")
        try:
            line.recv(9)
        except ConnectionResetError:
            print("reset")
        print(socket.create_connection((sys.argv[1], 7000)).recv(5).decode())
    """
    # With its one place taken, a listener drops every further SYN.
    full = socket.create_server((ONE, 7002), backlog=0)
    with full, socket.create_connection((ONE, 7002)), Resetter(ONE, 7001):
        done = scratch.run(python(script, ONE), *NAT)

    assert done.stdout.split() == ["reset", "hello"]


def test_a_failure_is_an_event_and_a_remark(scratch):
    script = "import socket, sys; socket.socket().connect_ex((sys.argv[1], 9)); sys.exit(1)"

    done = scratch.run(python(script, ONE), *NAT, status=1)

    (event,) = events(scratch, done.id, "connect")
    assert event["error"] == f"cannot reach {ONE}:9: Connection refused"
    assert event["error"] in done.stderr


@pytest.mark.slow
def test_a_connection_past_the_limit_is_refused_at_once(scratch):
    script = """
        import resource, socket, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
        lines = []
        try:
            while len(lines) < 3000:
                lines.append(socket.create_connection((sys.argv[1], 7001)))
        except ConnectionRefusedError:
            print(len(lines))
    """
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 8192:
        pytest.skip("this needs room for 8,192 descriptors")

    with socket.create_server((ONE, 7001), backlog=4096):
        done = scratch.call(
            ["prlimit", "--nofile=1024:", *scratch.launcher(*NAT), "sh", "-c", python(script, ONE)]
        )

    assert int(done.stdout) == broker.MAX_CONNECTIONS
    assert "the limit of 2,048 connections refuses it" in done.stderr


def test_a_run_with_no_rule_does_not_load_the_networks_thread(scratch):
    done = scratch.run(":", "--rm", env={"PYTHONPROFILEIMPORTTIME": "1"})

    assert "chimera.supervisor.supervisor" in done.stderr
    assert "network.service" not in done.stderr
    assert "asyncio" not in done.stderr
