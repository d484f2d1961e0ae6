"""What is different on aarch64. `make test-arm` runs these from any machine."""

import json
import signal
import struct

import pytest

from chimera.linux import abi
from support import hosts
from support.scratch import python

pytestmark = pytest.mark.skipif(abi.MACHINE != "aarch64", reason="`make test-arm` runs these")


def test_doctor_finds_the_kernel_engine(scratch):
    found = json.loads(scratch.chimera("doctor", "--json").stdout)
    said = {(each["name"], each["verdict"]): each["detail"] for each in found}
    assert " on aarch64" in said["system", "ok"]
    assert said["seccomp", "ok"] == "filters, with a listener"
    assert said["engines", "partly"].startswith("only kernel")
    assert said["run", "ok"].endswith("gets the kernel engine")


def test_what_needs_x86_64_says_so_and_touches_nothing(scratch):
    scratch.write({"log": "kept"})
    before = scratch.snapshot()
    for words in (("run", "--engine", "dispatch"), ("trace", "-o", "log")):
        assert "x86-64 alone" in scratch.chimera(*words, "touch", "ran", status=125).stderr
    assert (scratch.workspaces(), scratch.snapshot()) == ([], before)


def test_auto_has_no_other_engine_to_try(scratch):
    hosts.without_namespaces(scratch)
    said = scratch.run("touch ran", status=125).stderr
    assert "this host refuses" in said
    assert "dispatch" not in said


def test_the_supervisor_follows_tagged_pointers(kernel):
    """Allocators may use a pointer's top byte. Without the supervisor this rename gets EXDEV."""
    code = """
        import ctypes
        libc = ctypes.CDLL(None, use_errno=True)
        SET_TAGGED_ADDR_CTRL = 55
        assert libc.prctl(SET_TAGGED_ADDR_CTRL, 1, 0, 0, 0) == 0
        names = [ctypes.create_string_buffer(name) for name in (b"old", b"new")]
        tagged = [ctypes.c_void_p(ctypes.addressof(name) | 0xAB << 56) for name in names]
        assert libc.rename(*tagged) == 0, ctypes.get_errno()
    """
    kernel.write({"old/file": "kept"})
    assert kernel.run(python(code) + "; cat new/file").stdout == "kept"
    assert [path.name for path in kernel.project.iterdir()] == ["old"]


def test_a_32_bit_program_is_killed(kernel):
    """Its calls have other numbers, which the filter would take for harmless ones."""
    start, size = 0x10000, 96
    header = struct.pack(
        "<16sHHIIIIIHHH6x", b"\x7fELF\1\1\1", 2, 40, 1, start + 84, 52, 0, 0x5000000, 52, 32, 1
    )
    segment = struct.pack("<8I", 1, 0, start, start, size, size, 5, 0x10000)
    exit_42 = struct.pack("<3I", 0xE3A0002A, 0xE3A07001, 0xEF000000)  # r0 = 42; r7 = 1; svc 0
    kernel.write({"arm": header + segment + exit_42})
    if kernel.host("chmod +x arm; ./arm", status=None).returncode != 42:
        pytest.skip("this processor or kernel runs no 32-bit programs")
    kernel.run("ulimit -c 0; exec ./arm", status=128 + signal.SIGSYS)
