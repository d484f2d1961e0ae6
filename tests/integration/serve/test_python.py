"""`with Sandbox()` and `popen`."""

import gc
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

import pytest

from chimera import ChimeraError, Sandbox, SystemCalls
from integration.serve.shared import changes, said
from support import canaries
from support.scratch import ENGINES, NO_NAMESPACES, TRANSLATING, eventually

ALL_PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), PIPE)
pytestmark = pytest.mark.usefixtures("entered")
engines = pytest.mark.parametrize("engine", [e for e in ENGINES if e not in NO_NAMESPACES])


@engines
def test_commands_share_files_and_processes_until_the_block_ends(entered, engine):
    mark = canaries.marker()
    before = canaries.held()
    with Sandbox(engine=engine) as box:
        pid = said(box, f"echo one > made; sleep {mark} >/dev/null & echo $!")
        assert said(box, f"cat made; kill -0 {pid}") == "one\n"
        assert changes(box.workspace) == ["A made"]
        assert [event["kind"] for event in box.events("start")] == ["start", "start"]
    assert (canaries.sleepers(mark), os.listdir(), canaries.held() - before) == ([], [], set())
    assert said(box, "cat made") == "one\n"
    with box:
        said(box, "echo two >> made")
    box.workspace.apply()
    assert (entered.project / "made").read_text() == "one\ntwo\n"


@engines
def test_each_command_sees_what_the_user_has_done_meanwhile(entered, engine):
    entered.write({"swapped": "old", "gone": ""})
    with Sandbox(rm=True, engine=engine) as box:
        assert said(box, "cat swapped gone; test ! -e new") == "old"
        entered.host("printf new > new; cp new next; mv next swapped; rm gone")
        assert said(box, "cat swapped new; test ! -e gone") == "newnew"


@engines
def test_what_the_user_edits_between_commands_is_not_lost(entered, engine):
    entered.write(dict.fromkeys(("first", "read", "late"), "old\n"))
    with Sandbox(engine=engine) as box:
        entered.write({"first": "user\n"})
        remembered = said(box, "cat read")
        entered.write({"read": "user\n"})
        said(
            box, "echo guest >> first; echo guest > late; cat > read", input=remembered + "guest\n"
        )
        entered.write({"late": "user\n"})
    applied = box.workspace.apply(skip_conflicts=True)
    assert sorted(map(os.path.relpath, applied.conflicts)) == ["late", "read"]
    assert entered.host("cat first read late").stdout == "user\nguest\nuser\nuser\n"


@engines
def test_many_commands_at_once_keep_their_own_streams_places_and_variables(engine):
    def work(number):
        os.mkdir(str(number))
        script = "cat; basename $PWD; echo $N >&2; exit $N"
        options = {"input": f"{number} ", "cwd": str(number), "env": {"N": str(number)}}
        done = box.run(script, shell=True, capture_output=True, text=True, **options)
        return done.stdout, done.stderr, done.returncode

    with Sandbox(rm=True, engine=engine) as box, ThreadPoolExecutor(25) as threads:
        results = list(threads.map(work, range(100)))
    assert results == [(f"{n} {n}\n", f"{n}\n", n) for n in range(100)]


def test_a_time_out_ends_that_command_alone():
    mark = canaries.marker()
    with Sandbox(rm=True) as box, box.popen(["cat"], stdin=PIPE, stdout=PIPE) as other:
        with pytest.raises(subprocess.TimeoutExpired) as caught:
            said(box, f"trap '' TERM; echo so far; sleep {mark}; true", timeout=2)
        assert caught.value.stdout == "so far\n"
        eventually(lambda: not canaries.sleepers(mark))
        assert other.communicate(b"alive") == (b"alive", None)


@engines
def test_a_time_out_that_comes_before_the_process_still_sends_sigterm(engine):
    with Sandbox(engine=engine) as box:
        for _ in range(10):
            with pytest.raises(subprocess.TimeoutExpired):
                box.run(["sleep", "600"], timeout=1e-6)
        assert [event["status"] for event in box.events("exit")] == [-signal.SIGTERM] * 10


def test_a_background_flood_does_not_hold_a_command():
    with Sandbox(rm=True) as box:
        assert box.run("timeout 60 yes & exit 4", shell=True, stdout=PIPE).returncode == 4


def test_many_commands_leave_nothing_behind():
    with Sandbox(rm=True) as box:
        box.run(["true"], capture_output=True)
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(100):
            box.run(["true"], capture_output=True, timeout=60)
            with open(os.devnull, "w") as nothing, open("/etc/passwd") as given:
                box.popen(["true"], stdout=nothing, stdin=given).wait()
            with pytest.raises(FileNotFoundError):
                box.popen(["missing"], stdout=PIPE)
        assert len(os.listdir("/proc/self/fd")) < before + 5


@pytest.fixture(params=["subprocess", "alone", "warm"])
def popen(request, entered):
    """Each test of it passes with `subprocess` too."""
    if request.param == "subprocess":
        return subprocess.Popen
    box = Sandbox(rm=True)
    return (entered.cleanup.enter_context(box) if request.param == "warm" else box).popen


def test_a_conversation(popen):
    with popen(["sed", "-u", "s/^/> /"], stdin=PIPE, stdout=PIPE, text=True, bufsize=1) as process:
        for word in ("é", "two"):
            process.stdin.write(word + "\n")
            assert process.stdout.readline() == f"> {word}\n"
        assert (process.poll(), process.stderr) == (None, None)
        process.stdin.close()
        assert process.stdout.read() == ""
    assert process.returncode == 0


def test_communicate_loses_nothing_to_a_time_out(popen):
    process = popen("cat; echo late >&2; exec sleep 600", shell=True, **ALL_PIPES)

    def so_far(given=None, timeout=0.05):
        with pytest.raises(subprocess.TimeoutExpired) as caught:
            process.communicate(given, timeout=timeout)
        return caught.value.stderr

    so_far(b"early", 1)  # `subprocess` never sends input that its first call had no time for.
    eventually(so_far)
    process.kill()
    assert process.communicate() == (b"early", b"late\n")


def test_communicate(popen):
    given = b"x" * 3_000_000
    process = popen(["tee", "/dev/stderr"], stdin=PIPE, stdout=PIPE, stderr=PIPE)
    assert (process.communicate(given), process.returncode) == ((given, given), 0)
    assert popen(["true"], stdin=PIPE).communicate(given) == (None, None)
    process = popen(["printf", "a\\nb\\n"], stdout=PIPE, text=True)
    assert (process.stdout.readline(), process.communicate()) == ("a\n", ("b\n", None))


def test_signals_and_statuses(popen):
    mark = canaries.marker()
    process = popen(["sleep", mark])
    assert eventually(lambda: canaries.sleepers(mark)) == [process.pid]
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.01)
    with ThreadPoolExecutor(3) as threads:
        waits = [threads.submit(process.wait) for _ in range(3)]
        process.send_signal(signal.SIGUSR1)
    assert [each.result() for each in waits] == [-signal.SIGUSR1] * 3
    process.kill()
    with pytest.raises(FileNotFoundError):
        popen(["missing"], stdout=PIPE)


@engines
def test_a_pty_of_the_callers_becomes_the_commands_terminal(engine):
    master, slave = os.openpty()
    with Sandbox(rm=True, engine=engine) as box, open(master, "r+b", 0) as terminal:
        script = "echo READY > /dev/tty; exec sleep 600"
        process = box.popen(script, shell=True, stdin=slave, stdout=slave, stderr=slave)
        os.close(slave)
        assert terminal.readline() == b"READY\r\n"
        terminal.write(b"\x03")
        assert process.wait() == -signal.SIGINT


def test_without_a_block_the_sandbox_lasts_as_long_as_its_commands(entered):
    box, before = Sandbox(), canaries.held()
    with pytest.raises(FileNotFoundError):
        box.popen(["missing"])
    assert entered.workspaces() == []
    first, second = (box.popen(f"cat > {name}", shell=True, stdin=PIPE) for name in "ab")
    first.communicate(b"one")
    assert said(box, "cat a") == "one"
    second.communicate(b"two")
    assert (second.returncode, canaries.held() - before) == (0, set())
    assert (said(box, "cat a b"), entered.workspaces()) == ("onetwo", [box.id])


def test_a_dropped_process_goes_on_and_the_end_of_the_block_kills(capsys):
    mark = canaries.marker()
    with Sandbox(rm=True) as box:
        box.popen(["sleep", mark])
        gc.collect()
        kept = box.popen(["sleep", mark])
        eventually(lambda: len(canaries.sleepers(mark)) == 2)
    assert (canaries.sleepers(mark), kept.wait()) == ([], -signal.SIGKILL)
    assert "the sandbox ended while the command was running" in capsys.readouterr().err
    Sandbox(rm=True).popen(["true"]).wait()


def test_python_joins_a_sandbox_that_is_running_and_leaves_it_so(entered):
    served = entered.serve("--name", "up")
    assert said(Sandbox(workspace="up", env={"A": "b"}), "echo $A | tee made") == "b\n"
    with Sandbox(workspace=served.id) as box:
        assert said(box, "cat made") == "b\n"
    for keywords in ({"net": "none"}, {"ask": print}):
        with pytest.raises(ChimeraError, match="joining it cannot"):
            Sandbox(workspace="up", **keywords).run(["touch", "ran"])
    assert entered.exec(served, "ls").stdout == "made\n"


def test_a_sandbox_that_was_stopped_from_outside_says_so(entered):
    with Sandbox() as box:
        said(box, "touch made")
        entered.chimera("stop", box.id)
        with pytest.raises(ChimeraError, match="has ended"):
            box.run(["true"])
    assert changes(box.workspace) == ["A made"]


@pytest.mark.skipif(not TRANSLATING, reason="handlers need x86-64")
def test_what_a_handler_raises_comes_out_of_a_warm_run():
    class Fragile(SystemCalls):
        calls = frozenset({"mkdir"})

        def handle(self, call):
            raise KeyError("mine")

    with Sandbox(rm=True, system_calls=Fragile()) as box:
        assert said(box, "echo fine") == "fine\n"
        with pytest.raises(KeyError, match="mine"):
            box.run(["mkdir", "made"])


def test_a_program_that_ends_or_forks_inside_a_block(entered):
    mark = canaries.marker()
    program = f"""\
import chimera, os, sys, warnings
warnings.simplefilter("ignore")
box = chimera.Sandbox(rm=True).__enter__()
box.popen(["sleep", "{mark}"])
if not os.fork():
    sys.exit(box.run(["touch", "made"]).returncode)
assert os.wait()[1] == 0
box.run(["ls"])
"""
    done = entered.call([sys.executable, "-c", program])
    assert (done.stdout, canaries.sleepers(mark), entered.workspaces()) == ("made\n", [], [])


def test_an_interrupt_ends_the_command_and_not_the_sandbox(entered):
    mark = canaries.marker()
    program = f"""\
import chimera
with chimera.Sandbox(rm=True) as box:
    try:
        box.run("touch made; sleep {mark}; true", shell=True)
    except KeyboardInterrupt:
        box.run(["sh", "-c", "ls; cat"])
"""
    process = entered.spawn([sys.executable, "-c", program], start_new_session=True)
    eventually(lambda: canaries.sleepers(mark))
    os.killpg(process.pid, signal.SIGINT)
    assert process.stdout.readline() == "made\n"
    eventually(lambda: not canaries.sleepers(mark))
    assert (process.communicate(), process.returncode) == (("", ""), 0)


@pytest.mark.parametrize("warm", [False, True])
def test_a_function_answers_for_the_user(entered, warm):
    answers, asked = ["no", "once", "maybe"], []

    def ask(denial):
        asked.append((denial.kind, denial.subject))
        return answers.pop(0)

    box = Sandbox(rm=True, deny_syscall="mkdir,mkdirat", ask=ask)
    box = entered.cleanup.enter_context(box) if warm else box
    assert said(box, "mkdir a || echo refused; mkdir b; ls") == "refused\nb\n"
    with pytest.raises(ChimeraError, match="ask returned 'maybe'"):
        box.run(["mkdir", "c"])
    assert asked in ([("call", "mkdir")] * 3, [("call", "mkdirat")] * 3)


@pytest.mark.long
def test_the_most_commands_at_once_under_the_usual_limit_on_descriptors(entered):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096:
        pytest.skip("the hard limit on descriptors is below 4,096")
    program = """\
import chimera, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 4096))
with chimera.Sandbox(rm=True) as box:
    sleepers = [box.popen(["sleep", "600"]) for _ in range(1024)]
    try:
        box.run(["true"])
    except chimera.ChimeraError as error:
        print(error)
    for each in sleepers:
        each.kill()
    print({each.wait() for each in sleepers}, box.run(["true"]).returncode)
"""
    refusal, after = entered.call([sys.executable, "-c", program]).stdout.splitlines()
    assert "1,024 commands" in refusal
    assert after == "{-9} 0"


def test_another_run_in_the_workspace_does_not_loosen_a_sandbox(entered):
    box = Sandbox(net="none")
    box.run(["true"])
    entered.run("true", "-w", box.id, "--net", "host")
    assert said(box, "readlink /proc/self/ns/net").strip() != os.readlink("/proc/self/ns/net")


def test_the_function_that_answers_can_read_the_events():
    seen = []
    box = Sandbox(deny_syscall="mkdir,mkdirat", ask=lambda _: seen.extend(box.events()) or "no")
    assert box.run(["mkdir", "made"]).returncode == 1
    assert [event["kind"] for event in seen] == ["start"]
