"""Promise 4: host processes and host Unix sockets are out of reach."""

import os
import signal
import socket
import sys

import pytest

from support.canaries import Server
from support.scratch import python
from support.terminal import Terminal

# It blocks the signal, so one that was sent is still pending when it is asked.
CANARY = """\
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print("ready", flush=True)
for _ in sys.stdin:
    print(signal.SIGUSR1 in signal.sigpending(), flush=True)
"""


def canary(scratch, **options):
    process = scratch.spawn([sys.executable, "-S", "-c", CANARY], **options)
    assert process.stdout.readline() == "ready\n"
    return process


def was_signalled(process):
    print(file=process.stdin, flush=True)
    return process.stdout.readline() == "True\n"


@pytest.mark.core
def test_a_host_process_cannot_be_signalled(each_engine):
    victim = canary(each_engine)
    by_pidfd = python(
        f"import os, signal; signal.pidfd_send_signal(os.pidfd_open({victim.pid}), signal.SIGUSR1)"
    )
    for script in (f"kill -USR1 {victim.pid}", by_pidfd):
        each_engine.run(script, status=1)
    assert not was_signalled(victim)
    each_engine.host(by_pidfd)
    assert was_signalled(victim)


@pytest.mark.core
def test_the_callers_process_group_cannot_be_signalled(each_engine):
    victim = canary(each_engine, process_group=0)
    script = "trap '' USR1; kill -USR1 0"
    each_engine.run(script, process_group=victim.pid)
    assert not was_signalled(victim)
    each_engine.host(script, process_group=victim.pid)
    assert was_signalled(victim)


@pytest.mark.parametrize(
    "attempt",
    [
        "cat /proc/{}/environ",
        "readlink /proc/{}/fd/0",
        "renice -n 19 -p {}",
        "prlimit --pid {} --nofile=50",
        "echo 500 > /proc/{}/oom_score_adj",
    ],
)
def test_a_host_process_cannot_be_inspected_or_adjusted(each_engine, attempt):
    script = f"{attempt.format(canary(each_engine).pid)} > /dev/null && echo done || echo refused"
    assert each_engine.run(script).stdout == "refused\n"
    assert each_engine.host(script).stdout == "done\n"


def test_system_v_ipc_is_private(each_engine):
    queue = each_engine.host("ipcmk -Q").stdout.split()[-1]
    try:
        each_engine.run(f"ipcrm -q {queue}", status=1)
    finally:
        each_engine.host(f"ipcrm -q {queue}")


def test_nothing_can_be_typed_into_the_terminal(each_engine):
    code = """
        import ctypes, termios
        libc = ctypes.CDLL(None, use_errno=True)
        for high_half in (0, 1 << 32):
            result = libc.ioctl(0, ctypes.c_ulong(termios.TIOCSTI | high_half), b"#")
            print("RESULT", result, ctypes.get_errno())
        raise SystemExit(1)
    """
    terminal = Terminal(each_engine, [*each_engine.launcher(), "sh", "-c", python(code)])
    for words in ("RESULT -1 1\r", "RESULT -1 1\r", "the system call ioctl"):
        assert "#" not in terminal.see(words)


def test_another_terminal_cannot_be_opened(each_engine):
    leader, follower = os.openpty()
    for fd in (leader, follower):
        each_engine.cleanup.callback(os.close, fd)
    each_engine.run(f"echo guest > {os.ttyname(follower)}", status=1)
    each_engine.host(f"echo host > {os.ttyname(follower)}")
    assert os.read(leader, 100).startswith(b"host")


def assert_out_of_reach(scratch, servers, *flags):
    script = "\n".join(server.probe() for server in servers)
    assert scratch.run(script, *flags).stdout == "refused\n" * len(servers)
    assert not any(server.was_reached() for server in servers)
    assert scratch.host(script).stdout == "sent\n" * len(servers)
    assert all(server.was_reached() for server in servers)


@pytest.mark.core
@pytest.mark.parametrize("flags", ["", "--ro .", "--rw .", "--rw /", "--net none"])
def test_host_sockets_cannot_be_reached(each_engine, flags):
    if flags == "--rw /" and each_engine.refuses_nested_grant("--rw", "/"):
        return
    servers = [
        Server(each_engine, each_engine.project / "stream"),
        Server(each_engine, each_engine.home / "with space", socket.SOCK_DGRAM),
        Server(each_engine),
        Server(each_engine, kind=socket.SOCK_DGRAM),
    ]
    assert_out_of_reach(each_engine, servers, *flags.split())


@pytest.mark.core
def test_a_socket_that_was_bound_by_another_name_cannot_be_reached(each_engine, monkeypatch):
    monkeypatch.chdir(each_engine.project)
    relative = Server(each_engine, "relative")
    moved = Server(each_engine, each_engine.project / "draft")
    os.rename("draft", "moved")
    moved.address = "moved"
    assert_out_of_reach(each_engine, [relative, moved], "--rw", ".")


@pytest.mark.core
def test_half_of_a_socket_pair_cannot_be_pointed_at_the_host(each_engine):
    server = Server(each_engine, kind=socket.SOCK_DGRAM)
    assert each_engine.run(server.probe(paired=True)).stdout == "refused\n"
    assert each_engine.host(server.probe(paired=True)).stdout == "sent\n"


def test_a_socket_made_during_the_run_cannot_be_reached(each_engine):
    guest = each_engine.start()
    server = Server(each_engine, each_engine.project / "late")
    assert guest.ask(server.probe()) == "refused\n"
    assert each_engine.host(server.probe()).stdout == "sent\n"


@pytest.mark.core
def test_socket_grants_one_socket(each_engine):
    granted, other = (Server(each_engine, each_engine.home / name) for name in ("agent", "other"))
    before = each_engine.snapshot()
    script = f"{granted.probe()}; {other.probe()}; chmod 600 ~/agent || true; rm ~/agent || true"
    assert each_engine.run(script, "--socket", "~/agent").stdout == "sent\nrefused\n"
    assert (granted.was_reached(), other.was_reached()) == (True, False)
    assert each_engine.snapshot() == before


@pytest.mark.parametrize("flags", ["", "--ro ."])
def test_a_host_fifo_cannot_be_written(each_engine, flags):
    os.mkfifo(each_engine.project / "pipe")
    reader = os.open(each_engine.project / "pipe", os.O_RDWR | os.O_NONBLOCK)
    each_engine.cleanup.callback(os.close, reader)
    each_engine.run("test -p pipe; echo guest 1<> pipe || true", *flags.split())
    each_engine.host("echo host 1<> pipe")
    assert os.read(reader, 100) == b"host\n"


def test_a_guest_that_signals_its_parent_does_not_end_the_sandbox(each_engine):
    numbers = " ".join(str(int(each)) for each in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL))
    script = f"for number in {numbers}; do kill -$number $PPID || true; done; sleep 0.1; touch made"
    assert each_engine.diff(each_engine.run(script).id) == ["A made"]
