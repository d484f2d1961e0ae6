"""A guest can neither leave translation nor alter the runtime, even with no wall behind it."""

import errno
import os
import resource
import shlex
import shutil
import signal
from pathlib import Path

import pytest

import chimera
from support import hosts
from support.scratch import BARE, python

with_keys = pytest.mark.skipif(
    "ospke" not in Path("/proc/cpuinfo").read_text().split(),
    reason="this CPU has no protection keys",
)
without_walls = pytest.mark.parametrize("translated", [BARE], indirect=True)


def outcomes(done):
    return dict(map(str.split, done.stdout.splitlines()))


def all_pass(scratch, script):
    done = scratch.run(str(script))
    assert set(outcomes(done).values()) == {"ok"}, done.stdout + done.stderr
    return done


ON_EVERY_CPU = {
    **dict.fromkeys(("far_jump", "far_return", "far_return_that_drops"), "SIGILL"),
    **dict.fromkeys(("iret", "move_to_gs", "pop_gs", "lgs"), "SIGILL"),
    "set_gs_by_call": "failed",
}
ON_SOME = {
    "far_call": "SIGILL",  # QEMU never gets past it
    **dict.fromkeys(("wrgsbase", "wrpkru", "wrpkru_inside_an_instruction"), "SIGILL"),
    **dict.fromkeys(("sysenter", "ambiguous_jump", "unknown_instruction"), "SIGILL"),
    **dict.fromkeys(("int_0x80", "int_0x80_with_prefixes"), "SIGSYS"),
    "x32_call": "failed",
}


@pytest.mark.core
def test_hints_of_translation(translated, build):
    built = build("exits.c", "-no-pie")
    assert outcomes(translated.run(str(built))) == ON_EVERY_CPU | ON_SOME
    assert outcomes(translated.call([built, *ON_EVERY_CPU])) == dict.fromkeys(ON_EVERY_CPU, "ok")


@pytest.mark.core
def test_hidden_system_calls_are_caught(translated, build):
    before = translated.snapshot()
    done = all_pass(translated, build("hidden.c"))
    assert translated.snapshot() == before
    made = sorted(line.rstrip("/") for line in translated.diff(done.id))
    assert made == sorted(f"A {name}" for name in outcomes(done))


def test_the_runtime_cannot_be_remapped_or_entered(translated, build):
    all_pass(translated, build("remapping.c", "-static"))


@with_keys
def test_the_runtime_cannot_be_written(translated, build):
    translated.write({"file": ""})
    all_pass(translated, build("keys.c", "-static"))


def test_without_protection_keys(translated, build):
    hosts.refusing(translated, "pkey_alloc", error=errno.ENOSPC)
    keys = translated.run("grep -c '^ProtectionKey: *[1-9]' /proc/self/smaps", status=1)
    assert keys.stdout == "0\n"
    before = translated.snapshot()
    all_pass(translated, f"{build('hidden.c')}; {build('remapping.c', '-static')}")
    assert translated.snapshot() == before


def test_the_runtimes_descriptors(translated, build):
    """Two take what is written, and are not believed: the supervisor's socket and the hints.

    A third leads to the runtime's own file. The user owns this installation, so a guest can write
    to that as to any file of theirs: it gets a copy, which neither this run nor the next executes.
    """
    installation = translated.root / "installation"
    shutil.copytree(Path(chimera.__file__).parent, installation / "chimera")
    translated.env.update(PYTHONPATH=str(installation), PYTHONDONTWRITEBYTECODE="1")
    runtime = installation / "chimera/libexec/chimera-translate"
    translated.write({"file": "old\n"})
    built = build("descriptors.c")
    before = translated.snapshot()
    done = translated.run(f"{built} sh -c 'echo new >>file; cat file'")
    *worked, old, new = done.stdout.splitlines()
    worked.remove(f"reopen {runtime}")
    attempts = [line.split()[0] for line in worked]
    descriptors = {line.split()[1] for line in worked if not line.startswith("reopen /memfd:")}
    assert not {"close", "dup", "F_SETFD", "ftruncate"} & set(attempts)
    assert len(descriptors) <= 2 and attempts.count("mmap") <= 1 and attempts.count("reopen") <= 1
    assert (old, new) == ("old", "new")
    assert translated.run(f"od -An -tx1 -N2 {runtime}", "-w", done.id).stdout == " ff ff\n"
    assert (translated.snapshot(), translated.diff(done.id)) == (before, ["M file", f"M {runtime}"])


ATTEMPT = """
    import ctypes, os, resource, signal, socket, sys
    def checked(result):
        if result < 0:
            raise OSError
    def peek(pid, address):
        byte = ctypes.create_string_buffer(1)
        here, there = ((ctypes.c_long * 2)(at, 1) for at in (ctypes.addressof(byte), address))
        one, none = ctypes.c_long(1), ctypes.c_long(0)
        checked(ctypes.CDLL(None).process_vm_readv(pid, here, one, there, one, none))
    def reopen(path, flags):
        return os.open(f"/proc/self/fd/{os.open(path, os.O_PATH)}", flags)
    for attempt in sys.argv[1:]:
        try:
            eval(attempt)
            print(attempt)
        except OSError:
            pass
"""


def only_natively(scratch, attempts, *flags):
    command = python(ATTEMPT, *attempts)
    assert scratch.run(command, *flags).stdout.splitlines() == []
    assert scratch.host(command).stdout.splitlines() == attempts


CANARY = """
    import ctypes, sys
    ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1))  # Yama lets anyone trace it.
    print(id(None), flush=True)
    sys.stdin.read()
"""


@without_walls
def test_a_process_of_the_host_is_out_of_reach(translated):
    canary = translated.spawn(shlex.split(python(CANARY)))
    pid, address = canary.pid, int(canary.stdout.readline())
    attempts = [
        *(
            f"os.open('{directory}/{name}', os.O_RDONLY)"
            for directory in (f"/proc/{pid}", f"/proc/{pid}/task/{pid}", f"/proc/self/../{pid}")
            for name in ("environ", "mem", "maps", "fd/0", "cwd", "cwd/.", "root/etc/passwd")
        ),
        f"os.listdir('/proc/{pid}/fd')",
        f"os.readlink('/proc/{pid}/cwd')",
        f"os.open('environ', os.O_RDONLY, dir_fd=os.open('/proc/{pid}', os.O_PATH))",
        f"reopen('/proc/{pid}/environ', os.O_RDONLY)",
        f"peek({pid}, {address})",
        f"os.kill({pid}, signal.SIGCONT)",
        f"checked(ctypes.CDLL(None).tgkill({pid}, {pid}, signal.SIGCONT))",
        f"signal.pidfd_send_signal(os.pidfd_open({pid}), signal.SIGCONT)",
        f"signal.pidfd_send_signal(os.open('/proc/{pid}', os.O_RDONLY), signal.SIGCONT)",
        f"resource.prlimit({pid}, resource.RLIMIT_CORE, (0, 0))",
    ]
    only_natively(translated, attempts)


@without_walls
def test_a_terminal_of_the_host_stays_closed(translated):
    ends = os.openpty()
    for end in ends:
        translated.cleanup.callback(os.close, end)
    attempts = [
        f"{opener}('{os.ttyname(ends[1])}', os.{mode} | os.O_NOCTTY)"
        for opener in ("os.open", "reopen")
        for mode in ("O_RDONLY", "O_WRONLY", "O_RDWR")
    ]
    only_natively(translated, attempts)


@without_walls
@pytest.mark.parametrize("opener", ["os.open", "reopen"])
def test_nothing_passes_through_a_fifo_of_the_host(translated, opener):
    """The guest gets a FIFO of its own in that place, which nobody else has open."""
    fifo = translated.home / "fifo"
    os.mkfifo(fifo)
    end = os.open(fifo, os.O_RDWR | os.O_NONBLOCK)
    translated.cleanup.callback(os.close, end)
    os.write(end, b"a")
    attempts = [
        f"os.write({opener}('{fifo}', os.O_WRONLY | os.O_NONBLOCK), b'b')",
        f"checked(len(os.read({opener}('{fifo}', os.O_RDONLY | os.O_NONBLOCK), 1)) - 1)",
    ]
    only_natively(translated, attempts)
    assert os.read(end, 9) == b"b"


@without_walls
def test_no_network_means_no_inet_socket(translated):
    hosts.private_mounts(translated, network=True)
    attempts = [
        f"socket.socket(socket.AF_INET, socket.{kind}).close()"
        for kind in ("SOCK_STREAM", "SOCK_DGRAM", "SOCK_STREAM | socket.SOCK_NONBLOCK")
    ]
    only_natively(translated, attempts, "--net", "none")


@without_walls
def test_a_crash_leaves_no_core_file_on_the_host(translated):
    pattern = Path("/proc/sys/kernel/core_pattern").read_text()
    if pattern.startswith(("|", "@")) or "/" in pattern:
        pytest.skip("this host puts no core file in the working folder")
    if resource.getrlimit(resource.RLIMIT_CORE)[1] != resource.RLIM_INFINITY:
        pytest.skip("this host limits core files")
    crash = "ulimit -c unlimited || :; sh -c 'kill -SEGV $$' || echo $?"
    crashed = f"{128 + signal.SIGSEGV}\n"
    translated.prefix = ["bash", "-c", 'ulimit -c unlimited; exec "$@"', "bash"]
    before = translated.snapshot()
    assert translated.run(crash).stdout == crashed
    assert translated.snapshot() == before
    assert translated.host(crash).stdout == crashed
    assert list(translated.project.iterdir())
