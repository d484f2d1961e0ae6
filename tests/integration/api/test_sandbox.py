"""`Sandbox.run` follows `subprocess.run`."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

import pytest

import chimera
from chimera import ChimeraError, Sandbox, Workspace
from support import canaries
from support.scratch import eventually

pytestmark = pytest.mark.usefixtures("entered")
BOTH = ["sh", "-c", "echo out; echo err >&2"]


def test_the_public_surface():
    names = {"Applied", "Change", "ChimeraError", "ConflictError", "Sandbox", "Workspace"}
    names |= {"SystemCall", "SystemCalls", "host_syscall"}
    names |= {"AsyncProcess", "AsyncSandbox", "Denial", "Pool", "Process"}
    assert set(chimera.__all__) == names
    assert all(getattr(chimera, name).__doc__ for name in names)
    assert issubclass(chimera.ConflictError, ChimeraError)
    assert not hasattr(chimera, "Session")


SAME = {
    "bytes": (BOTH, {"capture_output": True}),
    "text": (["printf", "é\\r\\n"], {"stdout": PIPE, "text": True}),
    "encoding": (["cat"], {"input": "é", "stdout": PIPE, "encoding": "utf-16"}),
    "errors": (["printf", "\\377"], {"stdout": PIPE, "errors": "replace"}),
    "merged": (BOTH, {"stdout": PIPE, "stderr": STDOUT}),
    "dropped": (BOTH, {"stdout": DEVNULL, "stderr": PIPE}),
    "large": (["tee", "/dev/stderr"], {"input": b"x" * 3_000_000, "capture_output": True}),
    "unread-input": (["true"], {"input": b"x" * 3_000_000}),
    "empty-input": (["cat"], {"input": b"", "stdout": PIPE}),
    "stdin-pipe": (["cat"], {"stdin": PIPE, "stdout": PIPE}),
    "status": (["sh", "-c", "exit 3"], {}),
    "signal": (["sh", "-c", "kill -TERM $$"], {}),
    "sigpipe": (["sh", "-c", "yes | true"], {"stderr": PIPE}),
    "shell": ("echo $0 $HOME", {"shell": True, "stdout": PIPE}),
    "shell-list": (["echo $0 $1", "a", "b"], {"shell": True, "stdout": PIPE}),
    "path": (Path("/bin/pwd"), {"cwd": Path("/usr"), "stdout": PIPE}),
    "relative": (["./bin/env", "pwd"], {"cwd": "/usr", "stdout": PIPE}),
    "env": (["sh", "-c", "echo $A ${HOME-none}"], {"env": {"A": "b"}, "stdout": PIPE}),
}


def run_alone(args, **options):
    return Sandbox(rm=True).run(args, **options)


def run_warm(args, **options):
    with Sandbox(rm=True) as box:
        return box.run(args, **options)


def run_async(args, **options):
    return asyncio.run(chimera.AsyncSandbox(rm=True).run(args, **options))


@pytest.fixture(params=[run_alone, run_warm, run_async])
def run(request):
    return request.param


@pytest.mark.parametrize(("args", "options"), SAME.values(), ids=SAME)
def test_the_result_is_that_of_subprocess(run, args, options):
    assert vars(run(args, **options)) == vars(subprocess.run(args, **options))


@pytest.mark.parametrize(
    ("args", "options", "error"),
    [
        (["false"], {"check": True}, subprocess.CalledProcessError),
        (["sleep", "600"], {"timeout": 0.1}, subprocess.TimeoutExpired),
        (["sleep", "600"], {"timeout": 0}, subprocess.TimeoutExpired),
        (["no-such-program"], {}, FileNotFoundError),
        (["/etc/passwd"], {}, PermissionError),
        (["true"], {"cwd": "missing"}, FileNotFoundError),
        (["true"], {"cwd": "/etc/passwd"}, NotADirectoryError),
        (["true", "x" * 200_000], {}, OSError),
        (["a\0b"], {}, ValueError),
        (["true"], {"input": b"", "stdin": PIPE}, ValueError),
        (["true"], {"capture_output": True, "stdout": PIPE}, ValueError),
        (["true"], {"env": {"a=b": "c"}}, ValueError),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_errors_are_those_of_subprocess_and_chimeras_own(entered, run, args, options, error):
    with pytest.raises(error):
        subprocess.run(args, **options)
    with pytest.raises(error) as caught:
        run(args, **options)
    assert isinstance(caught.value, ChimeraError)
    assert entered.workspaces() == []


@pytest.mark.parametrize(
    "keywords",
    [{"net": "wifi"}, {"hide": 3}, {"hide": [3]}, {"timeout": -1}, {"rm": True, "workspace": "a"}],
)
def test_wrong_keywords(keywords):
    with pytest.raises(ChimeraError):
        Sandbox(**keywords)


@pytest.mark.parametrize("timeout", ["soon", float("nan")])
def test_a_wrong_timeout_starts_nothing(entered, timeout):
    with pytest.raises(ChimeraError, match="timeout"):
        Sandbox().run(["true"], timeout=timeout)
    assert entered.workspaces() == []


def test_files_and_extra_descriptors(entered, run):
    entered.write({"in": "text"})
    with open("in") as given, open("out", "w") as taken, open("extra", "w") as extra:
        script = f"cat; echo more >&{extra.fileno()}"
        run(["bash", "-c", script], stdin=given, stdout=taken, pass_fds=[extra.fileno()])
    assert (Path("out").read_text(), Path("extra").read_text()) == ("text", "more\n")


def test_a_working_directory_that_only_the_workspace_has(entered):
    box = Sandbox()
    box.run(["mkdir", "-p", "made/here"], check=True)
    assert box.run(["pwd"], cwd="made/here", stdout=PIPE, text=True).stdout == (
        f"{entered.project}/made/here\n"
    )


def test_a_background_child_does_not_hold_the_output(run):
    mark = canaries.marker()
    done = run(f"sleep {mark} & echo done", shell=True, stdout=PIPE)
    assert (done.stdout, canaries.sleepers(mark)) == (b"done\n", [])


@pytest.mark.core
def test_runs_share_a_workspace_that_can_be_applied(entered):
    entered.write({"gone": "", "token": "dummy"})
    box = Sandbox(name="job", hide="token", env={"WORD": "text"})
    box.run("rm gone", shell=True, check=True)
    box.run("test -e gone || cat token || echo $WORD > new", shell=True, check=True)
    changes = [(change.kind, change.path) for change in Workspace.open("job").diff()]
    assert changes == [("D", os.path.abspath("gone")), ("A", os.path.abspath("new"))]
    assert sorted(os.listdir()) == ["gone", "token"]
    box.workspace.apply()
    assert (sorted(os.listdir()), Path("new").read_text()) == (["new", "token"], "text\n")


def test_a_copy_of_the_environment_carries_no_secret_along(monkeypatch, run):
    monkeypatch.setenv("HOST_TOKEN", "dummy")
    env = {**os.environ, "OWN_TOKEN": "given"}
    done = run("echo $HOST_TOKEN/$OWN_TOKEN", shell=True, env=env, stdout=PIPE)
    assert done.stdout == b"/given\n"


def test_threads(entered):
    apart, shared = Sandbox(rm=True), Sandbox()

    def work(number):
        shared.run(f"echo {number} >> log", shell=True, check=True)
        script = "test ! -e own && cat > own && cat own"
        return int(apart.run(script, shell=True, input=b"%d" % number, stdout=PIPE).stdout)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(18))) == list(range(18))
    assert sorted(map(int, shared.run(["cat", "log"], stdout=PIPE).stdout.split())) == list(
        range(18)
    )
    assert entered.workspaces() == [shared.workspace.id]


def test_no_descriptor_child_or_thread_is_left(entered):
    entered.write({"folder/file": ""})
    entered.host("git init -q; git add -A")
    before = canaries.held()
    for box in (Sandbox(), Sandbox(rm=True, net="none")):
        with open("folder/file") as given:
            box.run("mv folder moved; sleep 1.2", shell=True, stdin=given, capture_output=True)
        with pytest.raises(FileNotFoundError):
            box.run(["missing"], capture_output=True)
        with pytest.raises(subprocess.TimeoutExpired):
            box.run(["sleep", "600"], timeout=0.05, input=b"x" * 200_000)
    for keywords in ({"rw": "/proc"}, {"hide": "."}, {"workspace": "nobody"}):
        with pytest.raises(ChimeraError):
            Sandbox(**keywords).run(["true"], capture_output=True)
    assert canaries.held() <= before


def test_an_interrupt_ends_the_guests_and_keeps_their_work(entered):
    mark = canaries.marker()
    program = f"""\
import chimera
box = chimera.Sandbox()
try:
    box.run("touch made; exec sleep {mark}", shell=True)
except KeyboardInterrupt:
    print(*box.workspace.diff())
"""
    process = entered.spawn([sys.executable, "-c", program])
    eventually(lambda: canaries.sleepers(mark))
    process.send_signal(signal.SIGINT)
    assert process.communicate() == (f"A {entered.project}/made\n", "")
    assert canaries.sleepers(mark) == []


@pytest.mark.parametrize(
    "habit",
    [
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "socket.setdefaulttimeout(1e-6)",
        "os.close(0); os.close(2)",
        "os.umask(0o077)",
        "held = [os.open('/dev/null', 0) for _ in range(300)]",
    ],
)
def test_a_host_program_with_habits_of_its_own(entered, habit):
    program = f"""\
import chimera, os, signal, socket
{habit}
box = chimera.Sandbox()
print(box.run("touch made; exit 3", shell=True).returncode, len(box.workspace.diff()))
"""
    assert entered.call([sys.executable, "-c", program]).stdout == "3 1\n"
