"""What passes, and what is looked at, where a connection may or may not be HTTP."""

import pytest

from support.isolated import PUBLIC
from support.scratch import RESTRICTED, python
from support.web import Server

pytestmark = [pytest.mark.isolated, pytest.mark.usefixtures("names")]
ONE = PUBLIC[0]

_IN_PIECES = """
    import socket, sys, time
    line = socket.create_connection(("one.example.test", int(sys.argv[1])))
    line.sendall(b"DEL")
    time.sleep(0.4)
    line.sendall(b"ETE / HTTP/1.1\\r\\nHost: %s\\r\\n\\r\\n" % sys.argv[2].encode())
    print(line.recv(99).split()[1].decode())
"""
_JUDGE = ("--judge", "Nothing.", "--judge-url", "http://localhost:9/v1", "--judge-model", "none")


@pytest.mark.parametrize(
    ("port", "host", "flags"),
    [(80, "two.other.test", ()), (8080, "one.example.test:8080", _JUDGE)],
)
def test_a_request_in_pieces_is_still_inspected(scratch, port, host, flags):
    with Server(ONE, port) as server:
        allow = ("--allow-host", f"one.example.test:{port}")
        done = scratch.run(python(_IN_PIECES, port, host), *allow, *flags)

    assert (done.stdout, server.requests) == ("403\n", [])


def test_a_server_that_greets_is_heard_beside_http_rules(scratch, greeters):
    script = """
        import socket
        print(socket.create_connection(("one.example.test", 7000)).recv(5).decode())
    """
    flags = ("--allow-host", "one.example.test:7000", "--deny-http", "DELETE one.example.test")

    assert scratch.run(python(script), *flags).stdout == "hello\n"


def test_nat_leaves_plain_http_and_the_guests_own_address_alone(scratch):
    own = """
        import socket
        with socket.create_server(("", 9000)):
            socket.create_connection(("198.18.255.1", 9000))
    """

    with Server(ONE, 80) as server:
        scratch.run(
            f"curl -sSf -H 'Host: any.test' 'http://{ONE}/?q=é'; {python(own)}", "--net", "nat"
        )

    assert server.requests[0].headers["host"] == "any.test"


@pytest.mark.parametrize("each_engine", [RESTRICTED], indirect=True)
@pytest.mark.parametrize("value", ["abc1234", "dummy-value-of-some-length"])
def test_a_secret_that_the_shell_expanded_is_in_no_command_line_or_log(each_engine, value):
    script = f"""
        echo u:{value} $OTHER; pid=$$
        for _ in 1 2 3; do pid=$(ps -o ppid= $pid); tr '\\0' ' ' </proc/${{pid// }}/cmdline; done
    """
    env = {"DUMMY": value, "OTHER": f"u:{value}"}

    done = each_engine.run(script, "--secret", "DUMMY@one.example.test", env=env)

    assert "--secret DUMMY@" in done.stdout
    stored = [path.read_text() for path in each_engine.state.glob("workspaces/*/*.json*")]
    assert len(stored) >= 2
    assert not any(value in each for each in (done.stdout, done.stderr, *stored))
