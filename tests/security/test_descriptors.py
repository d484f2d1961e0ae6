"""A descriptor's link in /proc gives no more than the descriptor, nor a grant than its path."""

import os

import pytest

from support.canaries import Server
from support.scratch import program, python

LINK = """
    import os, sys
    try:
        link = f"/proc/self/fd/{os.open(sys.argv[1], os.O_PATH)}"
        os.link(link, "mine", src_dir_fd=0, follow_symlinks=True)
    except OSError:
        pass
"""


def test_a_host_socket_gets_no_name_in_the_workspace(in_process):
    server = Server(in_process, in_process.project / "socket")
    before = in_process.snapshot()
    script = f"{python(LINK, 'socket')}; chmod 707 mine || :; {server.probe('mine')}"
    assert in_process.run(script).stdout == "refused\n"
    assert (in_process.snapshot(), server.was_reached()) == (before, False)


def test_an_output_file_gets_no_name_in_the_workspace(in_process):
    launcher = " ".join(in_process.launcher())
    in_process.host(f"{launcher} sh -c 'ln -L /proc/self/fd/1 mine || echo no' > out")
    assert (in_process.project / "out").read_text() == "no\n"
    assert (in_process.project / "out").stat().st_nlink == 1


def test_a_fifo_given_for_reading_is_not_written(in_process):
    os.mkfifo(in_process.project / "fifo")
    given = os.open(in_process.project / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    in_process.cleanup.callback(os.close, given)
    assert in_process.run("echo x 1<> /dev/stdin || :; echo ran", stdin=given).stdout == "ran\n"
    assert os.read(given, 10) == b""


@pytest.mark.parametrize("act", ["rmdir out", "rm file", "mv out moved", "mv -T out/../new out"])
def test_what_rw_grants_keeps_its_name(each_engine, act):
    each_engine.host("mkdir out new; touch file")
    before = each_engine.snapshot()
    each_engine.run(f"refused {act}", "--rw", "out", "--rw", "file")
    assert each_engine.snapshot() == before


def test_a_vfork_child_is_killed_at_any_moment(engine_or_native):
    built = program(engine_or_native, "security/programs/killed_children.c")
    assert engine_or_native.run(str(built)).stdout == "ok\n"


def test_a_limit_on_data(engine_or_native):
    assert engine_or_native.run("ulimit -d 100000; /bin/true; /bin/echo ran").stdout == "ran\n"


CONNECT = """
    import ctypes, signal, socket, struct, threading, time
    server = socket.socket(socket.AF_UNIX)
    server.bind("own")
    server.listen(0)
    first, second = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    first.connect("own")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    threading.Timer(0.3, server.accept).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, 0.03, 0.03)
    print(ctypes.CDLL(None).connect(second.fileno(), struct.pack("H4s", socket.AF_UNIX, b"own"), 6))
    signal.setitimer(signal.ITIMER_REAL, 0)
"""


def test_a_blocked_connect_is_restarted(engine_or_native):
    assert engine_or_native.run(python(CONNECT)).stdout == "0\n"
