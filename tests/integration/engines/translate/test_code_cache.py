"""Later runs of a program start from the translations of earlier ones, where that is right."""

import errno
import fcntl
import shutil
import time

import pytest

from chimera.engines.inprocess import wire
from support.scratch import python

pytestmark = pytest.mark.slow

SETTLING_SECONDS = 3

# `shelve COMMAND` runs a command that has whence.c until it starts from the shelf.
SHELVE = """
shelve() {
    for _ in $(seq 50); do
        "$@" >/dev/null 2>whence
        grep -qx shelved whence && return
    done
    echo "never shelved: $*" >&2
    return 1
}
"""


@pytest.fixture(scope="module")
def programs(build):
    made = {
        "loads": build("loads.c", "whence.c"),
        "fixed": build("loads.c", "whence.c", "-no-pie"),
        "patches": build("patches.c", "whence.c"),
        "registers": build("registers.c", "machine.S", "whence.c"),
        "faults": build("faults.c", "machine.S", "whence.c"),
        "detours": build("detours.c", "whence.c", "-Wl,-z,execstack"),
        **{f"lib{n}": build("number.c", "-shared", "-fPIC", f"-DNUMBER={n}") for n in (0, 1)},
    }
    time.sleep(SETTLING_SECONDS)
    return {name: str(path) for name, path in made.items()}


def run(scratch, programs, script, *flags, **options):
    return scratch.run(SHELVE + script, "--rm", *flags, env=programs, **options)


@pytest.mark.core
@pytest.mark.parametrize("program", ["$loads", "$fixed"])
def test_libraries_come_in_any_order_and_go(translated, programs, program):
    script = f"""
        shelve {program} $lib0 $lib1
        {program} $lib1 $lib0; {program} $lib1; {program} -$lib0 -$lib1 $lib0
    """
    done = run(translated, programs, script)
    assert (done.stdout.split(), done.stderr.split()) == (["10", "1", "010"], ["shelved"] * 3)


@pytest.mark.parametrize("program", ["$registers", "$faults", "$detours"])
def test_shelved_code_is_as_faithful(translated, programs, program):
    natively = translated.host(program, env=programs).stdout
    done = run(translated, programs, f"shelve {program}; {program}")
    assert (done.stdout, done.stderr.split()[0]) == (natively, "shelved")
    assert " ok" in natively


def test_a_library_that_changes_in_place_is_translated_anew(translated, programs):
    library = translated.project / "library"
    shutil.copy(programs["lib0"], library)
    before = library.stat()
    time.sleep(SETTLING_SECONDS)
    script = f"""
        shelve $loads ./library
        touch -r library times; cat $lib1 > library; touch -r times library
        $loads ./library; sleep {SETTLING_SECONDS}; $loads ./library
    """
    done = run(translated, programs, script, "--rw", ".")
    assert (done.stdout.split(), done.stderr.split()[-2:]) == (["1", "1"], ["shelved"] * 2)
    after = library.stat()
    assert all(getattr(before, f) == getattr(after, f) for f in ("st_ino", "st_size", "st_mtime"))


@pytest.mark.parametrize("way", ["mprotect", "madvise"])
def test_code_that_a_process_has_patched_stays_its_own(translated, programs, way):
    script = f"""
        for _ in 1 2 3 4; do $patches $lib0 {way}; done
        shelve $patches $lib0; $patches $lib0
    """
    assert run(translated, programs, script).stdout.split() == ["7"] * 4 + ["0"]


def test_a_shelved_cache_can_be_emptied(translated, programs):
    script = """
        is_shelved='while read line; do [[ $line = *rwxp*memfd:chimera* ]] && echo shelved; done'
        shelve bash -c "$is_shelved < /proc/self/maps >&2; true"
        bash -c "$is_shelved < /proc/self/maps | uniq; ulimit -v 250000; echo \\$((6 * 7))"
    """
    assert run(translated, programs, script).stdout == "shelved\n42\n"


@pytest.mark.parametrize(
    ("flags", "limit"), [([], "ulimit -f 1"), (["--deny-syscall", "memfd_create"], "")]
)
def test_what_forbids_an_offer_does_no_harm(translated, programs, flags, limit):
    script = f"{limit}\nfor _ in 1 2 3 4 5; do $loads $lib1; done"
    done = run(translated, programs, script, *flags)
    assert (done.stdout.split(), done.stderr.split()) == (["1"] * 5, ["anew"] * 5)


FORGER = f"""
import ctypes, fcntl, os, socket, struct
own = min(os.sysconf("SC_OPEN_MAX"), 1024) - {wire.OWN_COUNT}
def index():
    return os.pread(own, {16 * wire.SHARED_CACHE_SLOTS}, {wire.SEED_OFFSET + 16})
key, offset = next(pair for pair in struct.iter_unpack("QQ", index()) if pair[0])
forged = os.memfd_create("chimera", os.MFD_ALLOW_SEALING)
os.write(forged, struct.pack("Q", 1234) + os.pread(own, 4088, offset + 8))
fcntl.fcntl(forged, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE)
libc = ctypes.CDLL(None, use_errno=True)
for high in (0, 1 << 32):
    words = [{fcntl.F_SETSIG} + high, {wire.SHARED_CACHE_SIGNAL} + high]
    print(libc.syscall(72, forged, *map(ctypes.c_long, words)), ctypes.get_errno())
broker = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, own + 3)
for fd in (forged, os.open("/", os.O_PATH)):
    socket.send_fds(broker, [struct.pack("II32x", {wire.TELL_TRANSLATIONS}, 0)], [fd])
broker.detach()
os.chmod("file", 0o600)  # The supervisor has answered this, and so has seen the forgery.
print(1234 in struct.unpack("{2 * wire.SHARED_CACHE_SLOTS}Q", index()))
try:
    os.pwrite(own, b"x", offset + 4096)
except OSError:
    print("sealed")
"""


def test_a_guest_cannot_shelve_code_of_its_own(translated, programs):
    translated.write({"file": ""})
    done = run(translated, programs, f"shelve $loads $lib0; {python(FORGER)}")
    assert done.stdout.splitlines() == [f"-1 {errno.EINVAL}"] * 2 + ["False", "sealed"]
