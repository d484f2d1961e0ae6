"""The refused system calls. Their arguments are invalid, so none could do anything if let in."""

import errno
import json
import signal

import pytest

from chimera.linux import abi
from support.scratch import RESTRICTED, need, python

REFUSED = """
    init_module finit_module delete_module kexec_load kexec_file_load bpf perf_event_open ptrace
    mount umount2 pivot_root fsopen fsconfig fsmount fspick move_mount open_tree mount_setattr
    open_by_handle_at setns unshare clone add_key request_key keyctl io_uring_setup io_uring_enter
    io_uring_register userfaultfd pidfd_getfd
""".split()

CALL = """
    import ctypes, sys
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    for number in sys.argv[1:]:
        assert syscall(*map(ctypes.c_long, [int(number), -1, -1, -1, -1, -1, -1])) == -1
        print(ctypes.get_errno())
"""


def errors(done):
    return [int(word) for word in done.stdout.split()]


@pytest.mark.core
def test_refusals_are_answered_and_logged(each_engine):
    done = each_engine.run(python(CALL, *map(abi.SYSCALLS.get, REFUSED)) + "; false", status=1)
    assert errors(done) == [errno.EPERM] * len(REFUSED)
    assert "denied the system calls add_key, bpf" in done.stderr
    log = (each_engine.state / "workspaces" / done.id / "events.jsonl").read_text()
    events = list(map(json.loads, log.splitlines()))
    by_the_host = ("mount", "setns", "unshare", "clone") if each_engine.engine == RESTRICTED else ()
    logged = [event["call"] for event in events if event["kind"] == "denied"]
    assert logged == [name for name in REFUSED if name not in by_the_host]
    assert (events[0]["kind"], events[-1]["kind"], events[-1]["status"]) == ("start", "exit", 1)


def test_clone3_and_unknown_calls_do_not_exist(each_engine):
    assert errors(each_engine.run(python(CALL, abi.SYSCALLS["clone3"], 999))) == [errno.ENOSYS] * 2


@pytest.mark.core
def test_calls_that_the_supervisor_hears_of_fail_as_they_do_outside(each_engine):
    code = """
        import ctypes, os, socket, sys
        syscall = ctypes.CDLL(None, use_errno=True).syscall
        renameat2, linkat, make_socket, make_pair = map(int, sys.argv[1:])
        def attempt(*args):
            result = syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in args))
            print(str(args[1:])[:60], result, ctypes.get_errno())
        for number in (renameat2, linkat):
            for bad in (-1, 0, b"", b"folder/..", b"folder/.", b"file/", b"x" * 5000):
                attempt(number, -100, bad, -100, b"new", 0)
                attempt(number, -100, b"folder", -100, bad, 1 if number == renameat2 else 0)
            attempt(number, 999, b"folder", -100, b"new", 0)
            attempt(number, -100, b"folder", -100, b"new", 3)
        attempt(make_socket, socket.AF_UNIX, 97, 0)
        attempt(make_socket, socket.AF_UNIX, socket.SOCK_STREAM, 99)
        attempt(make_pair, socket.AF_UNIX, socket.SOCK_DGRAM, 0, 8)
    """
    each_engine.write({"folder/file": "", "file": ""})
    script = python(code, *map(abi.SYSCALLS.get, ("renameat2", "linkat", "socket", "socketpair")))
    assert each_engine.run(script).stdout == each_engine.host(script).stdout


def test_no_new_namespace(each_engine):
    script = f"{need('unshare')} --user true"
    each_engine.host(script)
    each_engine.run(script, status=1)


@pytest.mark.core
def test_no_privileges(each_engine):
    status = each_engine.run("cat /proc/self/status").stdout
    fields = dict(line.split(":", 1) for line in status.splitlines())
    wanted = {"NoNewPrivs": 1, "Seccomp": 2, "CapEff": 0, "CapPrm": 0, "CapAmb": 0, "CapInh": 0}
    assert {name: int(fields[name], 16) for name in wanted} == wanted


@pytest.mark.skipif(abi.MACHINE != "x86_64", reason="test_aarch64.py has its own")
def test_a_foreign_abi_is_refused(each_engine):
    getpid = 'int main(void) { int n = 20; __asm__ volatile("int $0x80" : "+a"(n)); return n < 1; }'
    each_engine.write({"i386.c": getpid})
    each_engine.call([need("cc"), "-o", "i386", "i386.c"])
    x32 = python(CALL, 0x40000000 | abi.SYSCALLS["close"])
    assert errors(each_engine.run(x32)) == [errno.ENOSYS]
    works_outside = each_engine.call(["./i386"], status=None).returncode == 0
    death = signal.SIGSYS if works_outside else signal.SIGSEGV
    each_engine.run("ulimit -c 0; exec ./i386", status=128 + death)
