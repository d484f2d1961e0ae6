"""What fuzzing the runtime has found, in real sandboxes."""

import pytest

from fuzz.native import samples
from support.scratch import IN_PROCESS, NATIVE, python

pytestmark = pytest.mark.skipif(not IN_PROCESS, reason="the runtime needs x86-64")

RUN_EACH = """
    import errno, subprocess, sys
    for name in sys.argv[1:]:
        try:
            done = subprocess.run([f"./{name}"], capture_output=True)
            print(done.returncode, done.stdout)
        except OSError as error:
            print(errno.errorcode[error.errno])
"""


def outcomes(scratch, programs):
    scratch.write(programs)
    for name in programs:
        (scratch.project / name).chmod(0o755)
    return scratch.run(python(RUN_EACH, *programs)).stdout.splitlines()


def test_a_broken_program_is_refused(in_process):
    assert outcomes(in_process, samples.BROKEN_PROGRAMS) == ["ENOEXEC", "ENOEXEC"]


def test_a_segment_with_nothing_in_the_file_may_have_any_offset(in_process):
    exit_7 = bytes.fromhex("b83c000000 bf07000000 0f05")
    code, zeros = (samples.LOAD, 5, 0, 0, 188, 188), (samples.LOAD, 6, 0, 4100, 0, 8)
    program = samples.elf(code, zeros, entry=176, tail=exit_7)
    assert outcomes(in_process, {"program": program}) == ["7 b''"]


def test_a_first_line_is_read_as_linux_reads_it(in_process):
    scripts = {f"script-{number}": line for number, line in enumerate(samples.SCRIPT_LINES)}
    ours = outcomes(in_process, scripts)
    in_process.engine = NATIVE
    assert ours == outcomes(in_process, scripts)
    assert ours[0] == r"0 b'./script-0\n'"
