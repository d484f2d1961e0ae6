"""`chimera trace`, with strace and the kernel's headers as the oracles."""

import re
import signal
import subprocess
from types import SimpleNamespace

import pytest

from chimera.linux import syscalls_x86_64
from chimera.tracing import arguments, constants, selection
from chimera.tracing.signatures import SIGNATURES
from support import filters
from support.scratch import CHIMERA, TRANSLATING, eventually, need, program

pytestmark = pytest.mark.skipif(not TRANSLATING, reason="handlers need x86-64")


def trace(scratch, *words, **options):
    """The lines of a trace."""
    scratch.chimera("trace", "--rm", "-o", scratch.root / "trace", *words, **options)
    return (scratch.root / "trace").read_text().splitlines()


def strace(scratch, *words, **options):
    scratch.call([need("strace"), "-qq", "-a0", "-o", scratch.root / "strace", *words], **options)
    return (scratch.root / "strace").read_text().splitlines()


def names(lines):
    return [found[1] for line in lines if (found := re.match(r"(?:\[pid \d+\] )?(\w+)\(", line))]


@pytest.mark.parametrize("engine", ["translate", "dispatch"])
@pytest.mark.parametrize("flags", [["-static"], []], ids=["static", "dynamic"])
def test_strace_lists_the_same_calls(scratch, flags, engine):
    """But for the first execve, which no handler sees. In a sandbox, rseq and clone3 get ENOSYS."""
    built = program(scratch, "integration/cli/programs/traced.c", "-w", *flags)
    ours, theirs = (
        trace(scratch, "--engine", engine, built, status=7),
        strace(scratch, built, status=7),
    )
    assert ["execve", *names(ours)] == names(theirs)
    assert all("= -1 ENOSYS" in line for line in ours if line.startswith(("rseq", "clone3")))

    def own_part(lines):
        whole = re.sub(r" <unfinished \.\.\.>\n<\.\.\. \w+ resumed>", "", "\n".join(lines))
        own = whole[whole.index('access("begin"') :].replace(" (Timeout)", "")
        return re.sub(r" \(flags \w+\)|(?<=,) ", "", own).splitlines()

    assert own_part(ours) == own_part(theirs)


@pytest.fixture(scope="module")
def every_call(tmp_path_factory):
    """What strace prints, with these options, for each call that it knows."""
    directory = tmp_path_factory.mktemp("calls")
    built = program(SimpleNamespace(root=directory), "integration/cli/programs/every_call.c")

    def shown(*options):
        argv = [need("strace"), "-e", "raw=all", *options, built]
        said = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
        found = re.findall(r"^(\w+)\((.*)\) += -1 EDOM", said, re.MULTILINE)
        return {name: words for name, words in found if name in SIGNATURES}

    return shown


def test_every_call_has_a_signature_with_as_many_arguments_as_in_strace(every_call):
    assert set(SIGNATURES) == set(syscalls_x86_64.NUMBERS)
    assert {kind.lstrip(">") for s in SIGNATURES.values() for kind in s.kinds} <= arguments.KINDS
    theirs = {name: len(words.split()) for name, words in every_call().items()}
    assert len(theirs) > 350
    assert {name: len(SIGNATURES[name].kinds) for name in theirs} == theirs


@pytest.mark.parametrize("name", selection.CALL_CLASSES)
def test_a_class_has_the_calls_that_it_has_in_strace(every_call, name):
    assert selection.CALL_CLASSES[name] & set(every_call()) == set(every_call("-e", name))


def test_constants_have_the_values_in_the_headers(scratch):
    headers = (
        "fcntl.h poll.h sched.h signal.h stdio.h time.h unistd.h asm/prctl.h linux/fs.h "
        "linux/futex.h netinet/tcp.h netinet/udp.h netinet/in.h sys/epoll.h sys/file.h sys/ioctl.h "
        "sys/mman.h sys/prctl.h sys/random.h sys/resource.h sys/socket.h sys/stat.h sys/wait.h"
    )
    known = {
        name: value
        for each in constants.NAMES.values()
        for name, value in [*each.flags, *((n, v) for v, n in each.choices.items())]
    }
    del known["O_LARGEFILE"]  # The C library makes it 0 where the kernel sets it anyway.
    source = "".join(f"#include <{header}>\n" for header in headers.split())
    source += "".join(f'_Static_assert({n} == {v}u, "{n}");\n' for n, v in known.items())
    done = scratch.call([need("cc"), "-D_GNU_SOURCE", "-fsyntax-only", "-xc", "-"], input=source)
    assert done.stderr == ""


def test_filters_combine():
    everything, network = set(SIGNATURES), selection.CALL_CLASSES["%network"]
    assert selection.select_calls([]) is selection.select_calls(["all"]) is None
    assert selection.select_calls(["none"]) == set()
    assert selection.select_calls(["trace=read,write", "close"]) == {"read", "write", "close"}
    assert selection.select_calls(["trace=!read,%net"]) == everything - network - {"read"}
    assert selection.select_calls(["!bind", "network"]) == network - {"bind"}


def test_processes_and_their_arguments(scratch):
    lines = trace(scratch, "-e", "%process", "sh", "-c", "/bin/echo 'a b' ''; exit 3", status=3)
    whole = "\n".join(lines)
    assert set(names(lines)) <= selection.CALL_CLASSES["%process"]
    assert not lines[0].startswith("[pid") or "<unfinished" in lines[0]
    call = r'\[pid (\d+)\] execve\("/bin/echo", \["/bin/echo", "a b", ""\], 0x\w+ /\* \d+ vars \*/'
    child = re.search(call, whole)[1]
    ends = rf"^\[pid {child}\] (execve\(.*|<\.\.\. execve resumed>)\) = 0$"
    assert re.search(ends, whole, re.MULTILINE)
    assert f"[{{WIFEXITED(s) && WEXITSTATUS(s) == 0}}], 0, NULL) = {child}" in whole
    assert re.fullmatch(r"\[pid \d+\] exit_group\(3\) = \?", lines[-1])


def test_a_blocked_call_is_shown_while_it_blocks(scratch):
    log = scratch.root / "trace"
    log.touch()
    process = scratch.spawn([CHIMERA, "trace", "--rm", "-eread", f"--output={log}", "cat"])
    eventually(lambda: log.read_text().endswith("read(0, <unfinished ...>\n"))
    process.stdin.write("hi\n")
    process.stdin.flush()
    eventually(lambda: '<... read resumed>"hi\\n", ' in log.read_text())
    eventually(lambda: log.read_text().endswith("read(0, <unfinished ...>\n"))
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert " = ?" in log.read_text().splitlines()[-1]


def test_guest_text_cannot_reach_the_terminal(scratch):
    name = "\x1b[2J\x9b\u202e\n\udcff"
    done = scratch.chimera("trace", "--rm", "sh", "-c", 'exec test -e "$0"', name, status=1)
    said = done.stderr.replace("\n", "")
    assert said.isascii() and said.isprintable()
    assert r'"\033[2J\302\233\342\200\256\n\377"' in said


def test_long_arguments_are_cut(scratch):
    lines = trace(scratch, "-e", "execve", "env", "/bin/true", "x" * 5000, *map(str, range(100)))
    assert f'["/bin/true", "{"x" * 4096}"..., "0", ' in lines[0]
    assert '"29", ...], ' in lines[0]


def test_the_summary_counts_calls_and_errors(scratch):
    scratch.write({"a": ""})
    lines = trace(scratch, "-c", "-e", "mkdir,exit_group", "mkdir", "a", "b", "c", status=1)
    assert lines[0].split() == ["%", "time", "seconds", "usecs/call", "calls", "errors", "syscall"]
    rows = {row[-1]: row[3:-1] for row in map(str.split, lines[1:]) if row[0][0] != "-"}
    assert rows == {"mkdir": ["3", "1"], "exit_group": ["1"], "total": ["4", "1"]}


def test_it_is_otherwise_a_run(scratch):
    done = scratch.chimera(
        "trace", "-e", "mkdir", "--env", "A=made", "sh", "-c", "mkdir $A; echo ok"
    )
    (kept,) = scratch.workspaces()
    assert done.stdout == "ok\n"
    assert done.stderr.startswith('mkdir("made", 0777')
    assert f"  chimera run -w {kept} sh -c" in done.stderr
    assert not (scratch.project / "made").exists()
    assert [line.rstrip("/") for line in scratch.diff(kept)] == ["A made"]
    scratch.chimera("trace", "--rm", "no-such-program", status=127)
    assert "time is up" in (
        scratch.chimera("trace", "--rm", "--timeout", "0.2", "sleep", "100", status=124).stderr
    )
    assert scratch.workspaces() == [kept]
    assert "--timeout" in scratch.chimera("trace", "--help").stdout


def test_it_needs_no_kernel_feature(scratch):
    scratch.prefix = filters.no_features()
    assert names(trace(scratch, "-e", "write,execve", "env", "/bin/echo")) == ["execve", "write"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-e", "opnat"], "no system call opnat; did you mean openat?"),
        (["-e", "%fiel"], "did you mean %file?"),
        (["-e", "read,"], "lacks a name"),
        (["-e", "read,!write"], "negates a whole filter"),
        (["-e", "signal=all"], "only trace= chooses calls"),
        (["-o", "absent/log"], "cannot write the trace to absent/log: No such file"),
        (["-o", ""], "empty path"),
        (["--engine", "kernel"], "use translate, dispatch or auto"),
        (["--net", "some"], "--net takes host or none"),
        (["-Z"], "`chimera trace --help` lists them"),
    ],
)
def test_bad_input_stops_it_before_anything_happens(scratch, words, message):
    scratch.write({"log": "precious"})
    done = scratch.chimera("trace", "-o", "log", *words, "echo", "ran", status=125)
    assert message in done.stderr
    assert (done.stdout, done.stderr.count("\n"), scratch.workspaces()) == ("", 1, [])
    assert (scratch.project / "log").read_text() == "precious"


def test_a_command_is_needed(scratch):
    assert "no command to trace" in scratch.chimera("trace", "-c", status=125).stderr


def test_a_trace_that_cannot_be_written_leaves_the_command_alone(scratch):
    done = scratch.chimera("trace", "--rm", "-o", "/dev/full", "echo", "ran", status=125)
    assert done.stdout == "ran\n"
    assert "cannot write the trace to /dev/full: No space left" in done.stderr
    script = "exec 3>&1; set -o pipefail; chimera trace --rm echo ran 2>&1 >&3 | true"
    assert scratch.host(script).stdout == "ran\n"
