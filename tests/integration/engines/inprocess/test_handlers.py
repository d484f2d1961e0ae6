"""`SystemCalls` on both engines that catch calls."""

import errno
import gc
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from chimera import ChimeraError, Sandbox, SystemCalls, host_syscall
from support.scratch import TRANSLATING, eventually, program

pytestmark = pytest.mark.skipif(not TRANSLATING, reason="handlers need x86-64")
LIMIT = 120
"""Seconds. It only keeps a failure from hanging."""


def handler(function, calls=None):
    return type("Handler", (SystemCalls,), {"handle": staticmethod(function), "calls": calls})()


def let_through(call):
    pass


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    place = SimpleNamespace(root=tmp_path_factory.mktemp("guest"))
    return program(place, "integration/engines/inprocess/programs/handled.c")


@pytest.fixture(params=["translate", "dispatch"])
def run(request, entered):
    """Runs a command under a function that handles its calls."""

    def run(argv, function, calls=None, *, status=0, timeout=LIMIT, **options):
        box = Sandbox(
            system_calls=handler(function, calls), engine=request.param, **{"rm": True, **options}
        )
        done = box.run(argv, input="", capture_output=True, text=True, timeout=timeout)
        assert done.returncode == status, done.stderr
        done.box = box
        return done

    return run


def test_a_forwarded_call_has_its_effect_and_its_result(run):
    seen = []

    def watch(call):
        written = call.read(*call.args[1:3])
        seen.append((call.name, call.number, call.args[0], written, host_syscall(call)))

    assert run(["echo", "hello"], watch, {"write"}).stdout == "hello\n"
    assert seen == [("write", 1, 1, b"hello\n", 6)]


def test_a_denied_call_is_not_made(run):
    def deny(call):
        call.set_result(-errno.EROFS)

    done = run(["sh", "-c", "mkdir new; ls"], deny, {"mkdir", "mkdirat"})
    assert "Read-only file system" in done.stderr
    assert done.stdout == ""


def test_a_handler_answers_even_calls_that_linux_lacks(run, guest):
    seen = {}

    def answer(call):
        seen[call.name] = call.args
        call.set_result({"tuxcall": 1 << 40, "syscall_999": 999}.get(call.name))

    run([guest, "answers"], answer)
    assert seen["tuxcall"] == [1, 2, 3, 4, 5, -6]
    assert "syscall_998" in seen


def test_a_result_can_be_replaced(run):
    assert run(["id", "-u"], lambda c: c.set_result(host_syscall(c) + 1), "geteuid").stdout == (
        f"{os.geteuid() + 1}\n"
    )


def test_calls_that_are_not_asked_for_never_reach_python(run):
    script = ["sh", "-c", "for i in $(seq 40); do : </dev/null; done; ls / | wc -l"]
    for calls in ({"openat", "execve"}, set()):
        seen = []
        run(script, lambda call, seen=seen: seen.append(call.name), calls)
        assert set(seen) == calls


def test_a_busy_call_site_still_leads_to_the_handler(run):
    """`dispatch` patches such sites, and libc's `syscall` serves wanted calls and others alike."""
    code = """if 1:
        from ctypes import CDLL
        call = CDLL(None).syscall
        print({call(39) > 0 for _ in range(100)}, {call(110) for _ in range(100)})"""
    done = run([sys.executable, "-S", "-c", code], lambda call: call.set_result(77), {"getppid"})
    assert done.stdout == "{True} {77}\n"


def fails(error, function, *arguments):
    with pytest.raises(OSError, match=os.strerror(error)) as caught:
        function(*arguments)
    return isinstance(caught.value, ChimeraError) and caught.value.errno == error


def test_guest_memory(run, guest):
    def inspect(call):
        start, size = call.args[:2]
        read_only, closed = start + size, start + size + 4096
        letters = bytes(97 + i % 23 for i in range(size - 1))
        assert call.read(start, size) == letters + b"\0"
        assert call.read_string(start, size) == letters
        assert call.read_string(read_only - 4) == letters[-3:]
        assert call.read_string(read_only - 1) == call.read(0, 0) == b""
        assert fails(errno.ENAMETOOLONG, call.read_string, start)
        assert fails(errno.ENAMETOOLONG, call.read_string, start, size - 1)
        assert len(call.read(closed - 1, 1)) == 1
        assert fails(errno.EFAULT, call.read, closed - 1, 2)
        assert fails(errno.EFAULT, call.read, start, 1 << 30)
        assert fails(errno.EFAULT, call.read_string, closed - 9)
        assert fails(errno.EFAULT, call.write, read_only - 1, b"xy")
        for nowhere in (0, 8, closed, 1 << 63, -1, (1 << 64) - 4):
            assert fails(errno.EFAULT, call.read, nowhere, 8)
            assert fails(errno.EFAULT, call.read_string, nowhere)
            assert fails(errno.EFAULT, call.write, nowhere, b"12345678")
        call.write(start, bytearray(i % 251 for i in range(size)))
        call.set_result(0)

    run([guest, "memory"], inspect, {"tuxcall"})


@pytest.mark.parametrize("then", [let_through, host_syscall])
def test_changed_arguments(run, entered, then):
    entered.write({"asked": "no", "given": "yes"})

    def change(call):
        if call.name == "openat" and call.read_string(call.args[1]) == b"asked":
            call.args[1] = b"given"
        elif call.name == "execve" and call.read_string(call.args[0]) == b"/no/head":
            call.args[0] = b"/usr/bin/head"
        elif call.name == "write":
            shout = call.read(*call.args[1:3]).upper()
            call.args[:2] = 2, shout
        elif call.name == "exit_group":
            call.args[0] = 9
        then(call)

    done = run(["sh", "-c", "/no/head asked"], change, status=9)
    assert (done.stdout, done.stderr) == ("", "YES")


def test_giving_a_descriptor(run, guest, entered):
    entered.write({"file": "gift"})

    def give(call):
        assert fails(errno.EBADF, call.give, 987_654)
        with open("file") as file:
            call.set_result(call.give(file.fileno(), inheritable=bool(call.args[0])))

    run([guest, "gifts"], give, {"tuxcall"})


@pytest.mark.parametrize("others", [None, let_through, host_syscall])
def test_threads_forks_and_execs_are_followed(run, guest, others):
    answered = []

    def identify(call):
        if call.name != "tuxcall":
            return others(call)
        assert [call.pid, call.tid] == call.args[:2]
        answered.append(threading.current_thread())
        call.set_result(call.tid + call.args[2])

    run([guest, "family"], identify, None if others else {"tuxcall"})
    assert (len(set(answered)), len(answered)) == (13, 13 * 50)


def test_an_exec_and_an_exit_have_no_result_and_keep_their_order(run):
    seen = []

    def watch(call):
        seen.append((call.name, host_syscall(call)))

    run(["env", "PATH=/nowhere:/bin", "true"], watch, {"execve", "set_robust_list", "exit_group"})
    start = ("set_robust_list", 0)
    assert seen == [start, ("execve", -errno.ENOENT), ("execve", None), start, ("exit_group", None)]


def test_a_blocked_call_and_a_blocked_handler_stall_no_other_thread(run, guest):
    reading, holding, released = (threading.Event() for _ in range(3))
    order = []

    def handle(call):
        if call.name == "read" and call.args[0] == 77:
            reading.set()
            order.append(("read", host_syscall(call)))
        elif call.name == "tuxcall":
            step = call.args[0]
            {1: holding, 3: released}.get(step, threading.Event()).set()
            assert all(e.wait(LIMIT) for e in {1: [released], 2: [reading, holding], 3: []}[step])
            order.append(step)
            call.set_result(0)

    run([guest, "blocked"], handle)
    assert order[:2] == [2, ("read", 1)]


@pytest.mark.parametrize("name", ["interrupted", "masks", "stacks", "storm"])
def test_signals_during_handled_calls(run, guest, name):
    assert subprocess.run([guest, name]).returncode == 0
    for function in (let_through, host_syscall):
        run([guest, name], function)


def test_a_killed_guest_unwinds_its_handler(run, guest):
    waiting, dead, unwound = (threading.Event() for _ in range(3))
    seen = []

    def handle(call):
        if call.args[0] == 1:
            waiting.set()
            assert dead.wait(LIMIT)
            try:
                seen.append(host_syscall(call))
                seen.append(call.read(0, 1))
            finally:
                unwound.set()
        if call.args[0] == 3:
            dead.set()
        assert (waiting if call.args[0] == 2 else unwound).wait(LIMIT)
        call.set_result(0)

    run([guest, "killed"], handle, {"tuxcall"})
    assert seen == [None]


def test_a_guest_that_dies_or_runs_out_of_time_in_a_call(run):
    run(["sh", "-c", "kill -KILL $$"], host_syscall, status=-signal.SIGKILL)
    with pytest.raises(subprocess.TimeoutExpired):
        run(["sleep", "100"], host_syscall, timeout=0.2)


@pytest.mark.parametrize(
    "error", [KeyError("k"), FileNotFoundError(2, "gone"), SystemExit(3)], ids=repr
)
def test_what_a_handler_raises_ends_the_sandbox_and_comes_out_of_run(run, entered, error):
    def fail(call):
        raise error

    script = "sleep 1000 & mkdir first; echo >second; wait"
    with pytest.raises(type(error)) as caught:
        run(["sh", "-c", script], fail, {"mkdir", "mkdirat"}, rw=entered.project)
    assert caught.value is error
    assert (os.listdir(), entered.workspaces()) == ([], [])


def test_a_denial_that_is_only_returned_does_not_let_the_call_through(run, entered):
    async def later(call):
        call.set_result(-errno.EPERM)

    for function, words in ((lambda call: -errno.EPERM, "set_result"), (later, "async")):
        with pytest.raises(ChimeraError, match=words):
            run(["mkdir", "made"], function, {"mkdir", "mkdirat"}, rw=entered.project)
    assert os.listdir() == []


def test_an_error_after_the_last_call_is_not_lost(run):
    def fail(call):
        if host_syscall(call) is None:
            raise KeyError(call.name)

    with pytest.raises(KeyError, match="kill"):
        run(["sh", "-c", "kill -KILL $$"], fail, {"kill"})


def test_host_syscall_stays_under_the_overlay_and_the_policy(run, entered):
    entered.write({"file": "host", "secret": "dummy"})
    before = entered.snapshot()
    results = {}

    def redirect(call):
        if call.name == "openat":
            asked = call.read_string(call.args[1])
            call.args[1] = {b"decoy": b"secret", b"other": b"file"}.get(asked, asked)
            results[asked] = host_syscall(call)
        else:
            results[call.name] = host_syscall(call)

    script = "echo guest >other; cat decoy; /usr/sbin/chroot / true; cat file"
    done = run(["sh", "-c", script], redirect, rm=False, hide="secret")
    assert done.stdout == "guest\n"
    assert (results[b"decoy"], results["chroot"]) == (-errno.EACCES, -errno.EPERM)
    assert [Path(change.path).name for change in done.box.workspace.diff()] == ["file"]
    assert entered.snapshot() == before


def test_no_thread_descriptor_or_mapping_is_left(run, guest):
    def held():
        mapped = Path("/proc/self/maps").read_text().count("/memfd:")
        return set(threading.enumerate()), sorted(os.listdir("/proc/self/fd")), mapped

    def keep(call):
        kept.append(call)
        if call.name == "tuxcall":
            call.set_result(call.tid + call.args[2])

    kept = []
    gc.collect()
    before = held()
    run([guest, "family"], keep)
    assert held() == before
    with pytest.raises(ZeroDivisionError) as caught:
        run(["sh", "-c", "sleep 1000 & mkdir x"], lambda call: 1 / (call.name != "mkdir") and None)
    assert held() == before, caught


def test_the_mailboxes_of_ended_processes_are_given_back(run):
    """A process that exits says no goodbye, so each has to be found dead."""

    def wait_until_alone(call):
        if call.name == "chdir":
            ours = "chimera guest"
            eventually(lambda: sum(t.name.startswith(ours) for t in threading.enumerate()) == 1)
            call.set_result(-errno.EDOM)

    script = "for i in 1 2 3 4 5; do /bin/true; (:); done; cd /"
    run(["sh", "-c", script], wait_until_alone, status=2)


def _set_argument(call, value):
    call.args[1] = value


MISUSE = {
    "cannot be a result": lambda call: call.set_result("3"),
    "-5000 cannot be a result": lambda call: call.set_result(-5000),
    "cannot be a size": lambda call: call.read(call.args[1], -1),
    "does not fit a register": lambda call: _set_argument(call, 1 << 64),
    "give a number, or bytes": lambda call: _set_argument(call, "text"),
    "pass fewer": lambda call: _set_argument(call, bytes(1 << 20)),
    "six arguments": lambda call: call.args.__delitem__(5),
    "takes bytes, not str": lambda call: call.write(call.args[1], "text"),
    "is no descriptor": lambda call: call.give(sys.stderr),
    "takes the call": lambda call: host_syscall(call.number),
}


@pytest.mark.parametrize(("message", "misuse"), MISUSE.items(), ids=MISUSE)
def test_misuse_in_a_handler(entered, message, misuse):
    with pytest.raises(ChimeraError, match=message):
        Sandbox(system_calls=handler(misuse, {"write"}), rm=True).run(["echo"])


def test_misuse_outside_a_handler(entered):
    for given, message in [
        (type(handler(let_through)), "takes an instance"),
        (let_through, "takes an instance"),
        (handler(let_through, {"opnat"}), "did you mean openat"),
        (handler(let_through, {257}), "a set of names"),
        (handler(let_through, iter(["read"])), "a set of names"),
    ]:
        with pytest.raises(ChimeraError, match=message):
            Sandbox(system_calls=given)
    with pytest.raises(ChimeraError, match="use translate, dispatch or auto"):
        Sandbox(system_calls=handler(let_through), engine="kernel").run(["true"])
    assert entered.workspaces() == []
    kept = []
    Sandbox(system_calls=handler(kept.append), rm=True).run(["true"], check=True)
    with pytest.raises(ChimeraError, match="call is over"):
        host_syscall(kept[0])
