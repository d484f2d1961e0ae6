"""What seccomp_unotify(2) and the kernel's source ask of a supervisor."""

import ctypes
import errno
import fcntl
import mmap
import os
import select
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from chimera.engines.kernel import sockets
from chimera.engines.kernel.auditor import SeccompAuditor
from chimera.engines.launcher.traps import Traps, proceed
from chimera.isolation import bpf, seccomp
from chimera.linux import abi, notify
from chimera.linux.loop import Loop
from chimera.policy.options import Policy
from support import filters, hosts
from support.scratch import python

NEW_LISTENER = 8
FIND_LISTENER = """
import os
links = {int(fd): os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}
(listener,) = (fd for fd, link in links.items() if "seccomp" in link)
"""


@pytest.fixture
def trapped(scratch):
    """Starts Python code whose calls of one name come to this process."""

    def start(name, code):
        near, far = socket.socketpair()
        handing = f"import socket; socket.send_fds(socket.socket(fileno={far.fileno()}), [b'.'], "
        whole = f"{FIND_LISTENER}{handing}[listener])\nos.close(listener)\n{code}"
        words = filters.under({name: [bpf.Case(bpf.NOTIFY)]}, NEW_LISTENER)
        with near, far:
            guest = scratch.spawn([*words, sys.executable, "-Sc", whole], pass_fds=[far.fileno()])
            far.close()
            (fd,) = socket.recv_fds(near, 1, 1)[1]
        scratch.cleanup.callback(os.close, fd)
        assert select.select([fd], [], [], 60)[0]
        return guest, notify.Listener(fd)

    return start


def test_a_guest_cannot_take_over_a_listener_that_has_been_closed():
    """The newest filter's listener would decide, and could let every refused call through."""
    code = f"""{FIND_LISTENER}
import ctypes, struct
os.close(listener)
libc = ctypes.CDLL(None, use_errno=True)
allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
for flags in ({NEW_LISTENER}, 0):
    program = struct.pack("HP", 1, ctypes.addressof(allow))
    result = libc.syscall({abi.SYSCALLS["seccomp"]}, 1, flags, program)
    print(result if result >= 0 else -ctypes.get_errno())
"""
    words = filters.under(seccomp.rules((), listening=True, unix_sockets=False), NEW_LISTENER)
    said = subprocess.check_output([*words, sys.executable, "-Sc", code], timeout=60)
    assert list(map(int, said.split())) == [-errno.EBUSY, 0]


def test_only_a_hang_up_ends_the_listening(trapped):
    """poll says POLLERR if a signal arrives while it waits for the listener's lock."""
    guest, listener = trapped("getppid", "print(os.getppid())")
    loop, watching = Loop(), {}
    loop.watch, loop.unwatch = watching.__setitem__, watching.pop
    traps = Traps(loop, listener.fd, {}, None, None)
    traps.route(("getppid",), lambda listener, call: listener.answer(call, 7))
    (ready,) = watching.values()
    ready(select.POLLERR)
    assert watching
    ready(select.POLLIN)
    assert guest.communicate()[0] == "7\n"
    ready(select.POLLHUP)
    assert not watching
    loop.unwatch = lambda _: None
    traps.close()


def test_a_signal_to_the_supervisor_does_not_fail_a_guests_call(trapped, monkeypatch):
    guest, listener = trapped("getppid", "print(os.read(os.getppid(), 9))")
    call, real, failures = listener.receive(), fcntl.ioctl, [False, True] * 2

    def ioctl(*arguments):
        if failures and failures.pop():
            raise InterruptedError
        return real(*arguments)

    monkeypatch.setattr(fcntl, "ioctl", ioctl)
    reading, writing = os.pipe()
    with open(reading), open(writing, "wb", 0) as pipe:
        pipe.write(b"given")
        listener.answer(call, listener.install(call, reading, 0))
    assert guest.communicate()[0] == "b'given'\n"


@pytest.mark.parametrize("kind", ["openat", "execve", "connect", "socket file"])
def test_what_is_read_for_a_call_that_is_gone_is_not_used(trapped, kind):
    """The thread id may be another process's by then. Here it is made to be this one's."""
    guest, listener = trapped("getppid", "os.getppid()")
    gone = listener.receive()
    guest.kill()
    guest.wait()
    address = ctypes.create_string_buffer(abi.words(abi.AF_UNIX, size=2) + b"/dummy-secret", 300)
    start = ctypes.addressof(address)
    args = {"openat": (0, start + 2, 0), "execve": (start + 2, 0, 0)}.get(kind, (0, start, 20))
    call = gone._replace(thread=os.getpid(), number=abi.SYSCALLS.get(kind, 0), args=args)
    heard = []
    hear = lambda *what, **_: heard.append(what)  # noqa: E731
    events = SimpleNamespace(write=hear, write_encoded=hear)
    hooks = SimpleNamespace(events=events, tried_path=hear, tried_socket=hear)
    auditor = SeccompAuditor(Policy(audit=True), hooks, -1)
    noting = sockets.noting_socket_files(hooks, proceed)
    if kind == "connect":
        auditor.connecting(listener, call, noting)
    else:
        {"openat": auditor.opening, "execve": auditor.executing}.get(kind, noting)(listener, call)
    assert heard == []


def test_a_write_that_is_cut_short_is_a_fault():
    with mmap.mmap(-1, 2 * mmap.PAGESIZE) as pages:
        edge = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(edge), mmap.PAGESIZE, 0) == 0
        with pytest.raises(OSError, match=os.strerror(errno.EFAULT)):
            notify.write_memory(notify.Notification(0, os.getpid(), 0, ()), edge - 4, bytes(8))


def test_a_socket_pair_that_fails_leaves_no_descriptor(kernel):
    hosts.refusing(kernel, "landlock_create_ruleset", error=errno.ENOSYS)
    code = """
        import ctypes, os
        libc, before = ctypes.CDLL(None, use_errno=True), os.listdir("/proc/self/fd")
        print(libc.socketpair(1, 2, 0, None), ctypes.get_errno())
        print(os.listdir("/proc/self/fd") == before)
        ends = (ctypes.c_int * 2)()
        print(libc.socketpair(1, 2, 0, ends), os.write(ends[0], b"x"), os.read(ends[1], 1))
    """
    assert kernel.run(python(code)).stdout == f"-1 {errno.EFAULT}\nTrue\n0 1 b'x'\n"
