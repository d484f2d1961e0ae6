"""Translated code does what it does natively. The programs check themselves, case by case."""

from pathlib import Path

import pytest

from support.scratch import NATIVE, TRANSLATING, need

CPU = Path("/proc/cpuinfo").read_text().split()

everywhere = pytest.mark.parametrize("translated", [NATIVE, *TRANSLATING], indirect=True)
with_vectors = pytest.mark.skipif(
    "avx2" not in CPU or "bmi2" not in CPU, reason="this CPU lacks AVX2 or BMI2"
)
any_address = pytest.mark.parametrize("linking", ["-pie", "-no-pie"])


def all_pass(scratch, script, **options):
    done = scratch.run(str(script), **options)
    outcomes = done.stdout.splitlines()
    assert outcomes
    failures = [line for line in outcomes if not line.endswith(" ok")]
    assert not failures, "\n".join([*failures, done.stderr])


@pytest.mark.core
@with_vectors
@everywhere
def test_registers_and_operands(translated, build):
    all_pass(translated, build("registers.c", "machine.S"))


@pytest.mark.core
@with_vectors
@everywhere
def test_faults(translated, build):
    all_pass(translated, build("faults.c", "machine.S"))


@with_vectors
@everywhere
def test_a_storm_of_signals(translated, build):
    all_pass(translated, build("storm.c", "machine.S"))


@everywhere
def test_code_that_changes(translated, build):
    libraries = {
        f"LIBRARY_{number}": str(build("number.c", "-shared", "-fPIC", f"-DNUMBER={number}"))
        for number in (0, 1)
    }
    all_pass(translated, build("changing.c"), env=libraries)


@everywhere
def test_a_full_cache(translated, build):
    """The cache takes a small share of the address space, here less than the program needs."""
    all_pass(translated, f"ulimit -v 250000; {build('crowded.c')}")


@everywhere
def test_a_shell_lowers_its_own_limits(translated):
    script = "(ulimit -v 60000; /bin/echo ran); (ulimit -d 1000; echo ran)"
    assert translated.run(script).stdout == "ran\n" * 2


@any_address
@everywhere
def test_detours(translated, build, linking):
    all_pass(translated, build("detours.c", linking, "-Wl,-z,execstack"))


@everywhere
def test_exceptions(translated, build):
    library = build("thrower.cc", "-shared", "-fPIC")
    all_pass(translated, build("exceptions.cc", "-fnon-call-exceptions", library))


@pytest.mark.parametrize("case", ["the_trap_flag", "the_alignment_flag"])
@everywhere
def test_oddities(translated, build, case):
    all_pass(translated, f"{build('oddities.c')} {case}")


HOT_LOOP = """
function step(sum, item) { return (Math.imul(sum, 31) + item.value) | 0; }
let sum = 0;
for (const shape of [{value: 1}, {other: 0, value: 2}, {value: 3.0001}, {value: true}])
    for (let i = 0; i < 3e6; i++) sum = step(sum, shape);
for (let i = 0; i < 200; i++) {
    const body = `for (let i = 0; i < 3e4; i++) x = (x * 3 + ${i}) | 0; return x`;
    sum = new Function("x", body)(sum);
}
console.log(sum, /(a+b)+c/.exec("aab".repeat(1000) + "c")[0].length);
"""


@pytest.mark.slow
def test_node_optimizes_and_deoptimizes(translated):
    translated.write({"hot.js": HOT_LOOP})
    command = f"{need('node')} hot.js"
    assert translated.run(command).stdout == translated.host(command).stdout != ""
