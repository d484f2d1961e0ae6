"""The terminal behaves as it does outside. Everything here goes through a real pty."""

import re
import shlex
import signal
import sys
import termios

import pytest

from support.scratch import ENGINES, NATIVE, need
from support.terminal import PROMPT, SHELLS, Terminal

# Typed lines are echoed, so programs print words that no typed line holds.
PROGRAMS = {
    # Python's own handler misses a signal that comes just before the sleep.
    "sleeper": """\
import signal, time
signal.signal(signal.SIGINT, signal.SIG_DFL)
print("READY", flush=True)
time.sleep(600)
""",
    "shouter": """\
import sys
print("READY", flush=True)
for line in sys.stdin:
    print(line.upper(), end="", flush=True)
""",
    "resumer": """\
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
print("READY", flush=True)
signal.sigwait([signal.SIGCONT])
print("CONTINUED", flush=True)
raise SystemExit(7)
""",
    "counter": """\
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGQUIT])
print("READY", flush=True)
while signal.sigwait([signal.SIGINT, signal.SIGQUIT]) == signal.SIGINT:
    print("INTERRUPT", flush=True)
""",
    "measurer": """\
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
while True:
    size = os.get_terminal_size(2)
    print("SIZE %dx%d" % tuple(size), flush=True)
    if size.columns == 132:
        break
    signal.sigwait([signal.SIGWINCH])
""",
    "asker": "import getpass\nprint(getpass.getpass('WORD: ').upper())",
}


@pytest.fixture
def place(run_or_exec):
    run_or_exec.write({name: f"#!{sys.executable} -S\n{code}" for name, code in PROGRAMS.items()})
    run_or_exec.host("chmod +x *")
    return run_or_exec


@pytest.fixture
def terminal(place):
    return Terminal.with_shell(place)


def start(terminal, line):
    terminal.type(line.replace("RUN", terminal.run))


def converse(terminal, word):
    terminal.type(word)
    terminal.see(word.upper())


def test_the_streams_are_the_terminal(terminal):
    start(terminal, "RUN sh -c 'test -t 0 -a -t 1 -a -t 2 && echo x > $(tty) && : < /dev/tty'")
    assert terminal.status() == 0


@pytest.mark.core
def test_ctrl_c_at_a_python_prompt(terminal):
    start(terminal, f"PYTHON_BASIC_REPL=1 RUN {sys.executable} -S -q")
    terminal.see(">>> ")
    terminal.type("import time; print('ready'.upper()); [time.sleep(0.01) for _ in range(60000)]")
    terminal.see("READY")
    terminal.press("c")
    terminal.see("KeyboardInterrupt")
    terminal.see(">>> ")
    terminal.type("raise SystemExit(3)")
    assert terminal.status() == 3


@pytest.mark.parametrize(
    "line", ["RUN ./sleeper", "RUN ./sleeper </dev/null", "cat | RUN ./sleeper"]
)
def test_ctrl_c_ends_a_command(terminal, line):
    start(terminal, line)
    terminal.see("READY")
    terminal.press("c")
    assert terminal.status() == 130


@pytest.mark.parametrize("line", ["RUN ./counter", "RUN ./counter </dev/null"])
def test_ctrl_c_arrives_once(terminal, line):
    start(terminal, line)
    terminal.see("READY")
    terminal.press("c")
    terminal.see("INTERRUPT")
    terminal.press("\\")
    assert "INTERRUPT" not in terminal.see(PROMPT)


@pytest.mark.parametrize(
    "line",
    [
        "bash -c 'RUN ./sleeper; touch went-on'",
        "dash -c 'RUN ./sleeper; touch went-on'",
        "bash -c 'RUN ./sleeper </dev/null; touch went-on'",
        "for n in 1; do RUN ./sleeper; touch went-on; done",
    ],
    ids=["bash", "dash", "redirected", "typed-loop"],
)
def test_a_script_stops_at_ctrl_c(place, terminal, line):
    start(terminal, line)
    terminal.see("READY")
    terminal.press("c")
    assert terminal.status() == 130
    assert not (place.project / "went-on").exists()


def test_a_script_goes_on_if_the_command_handles_ctrl_c(terminal):
    start(terminal, "bash -c 'RUN ./counter; exit 9'")
    terminal.see("READY")
    terminal.press("c")
    terminal.see("INTERRUPT")
    terminal.press("\\")
    assert terminal.status() == 9


def test_a_script_has_the_terminal_back_afterwards(terminal):
    start(terminal, "bash -c 'RUN true; ./shouter'")
    terminal.see("READY")
    converse(terminal, "mine")


@pytest.mark.parametrize("shell", [pytest.param("bash", marks=pytest.mark.core), "dash", "zsh"])
@pytest.mark.parametrize("line", ["RUN ./shouter", "RUN ./shouter | cat"])
def test_ctrl_z_and_fg(place, shell, line):
    terminal = Terminal.with_shell(place, shell)
    start(terminal, line)
    terminal.see("READY")
    for word in ("first", "second"):
        converse(terminal, word)
        terminal.press("z")
        assert terminal.status() == 128 + signal.SIGTSTP
        terminal.type("fg")
        terminal.wait_for_job()
    converse(terminal, "third")
    terminal.press("d")
    assert terminal.status() == 0


@pytest.mark.parametrize(
    "line", ["RUN ./resumer", "RUN ./resumer </dev/null", "sh -c 'RUN ./resumer; exit'"]
)
def test_ctrl_z_and_bg(terminal, line):
    start(terminal, line)
    terminal.see("READY")
    terminal.press("z")
    assert "CONTINUED" not in terminal.see("Stopped")
    terminal.see(PROMPT)
    terminal.type("bg; wait %1")
    terminal.see("CONTINUED")
    assert terminal.status() == 7


@pytest.mark.parametrize("run_or_exec", [NATIVE, *ENGINES], indirect=True)
def test_a_background_job_stops_when_it_reads(terminal):
    start(terminal, "RUN ./shouter & wait %1")
    terminal.see("READY")
    assert terminal.status() == 128 + signal.SIGTTIN
    terminal.type("fg")
    terminal.wait_for_job()
    converse(terminal, "awake")


def test_a_command_that_suspends_itself(terminal):
    start(terminal, "RUN sh -c 'kill -TSTP 0; exit 6'")
    assert terminal.status() == 128 + signal.SIGTSTP
    terminal.type("fg")
    assert terminal.status() == 6


def test_a_background_job_leaves_the_terminal_to_the_shell(terminal):
    start(terminal, "RUN ./sleeper &")
    terminal.see("READY")
    terminal.type("kill %1; wait %1; echo ended=$?")
    terminal.see("ended=143")


def test_a_stopped_job_can_be_killed(terminal):
    start(terminal, "RUN ./sleeper")
    terminal.see("READY")
    terminal.press("z")
    terminal.see(PROMPT)
    terminal.type("job=$(jobs -p); kill %1; while kill -0 $job; do sleep 0.02; done")
    assert terminal.status() == 0


@pytest.mark.parametrize("line", ["RUN ./measurer", "RUN ./measurer | cat"])
def test_resize(terminal, line):
    start(terminal, line)
    terminal.see("SIZE 200x24")
    terminal.child.setwinsize(50, 132)
    terminal.see("SIZE 132x50")
    assert terminal.status() == 0


@pytest.mark.parametrize(
    "line", ["RUN seq 100000 | less", "seq 100000 | RUN less", "RUN seq 100000 | RUN less"]
)
def test_a_pager_on_either_side_of_a_pipe(terminal, line):
    need("less")
    start(terminal, line)
    terminal.see("\n23\r")
    terminal.child.send(" ")
    terminal.see("\n46\r")
    terminal.child.send("q")
    assert terminal.status() == 0


@pytest.mark.parametrize("run_or_exec", [NATIVE, *ENGINES], indirect=True)
def test_a_password_prompt_inside_a_pipeline(terminal):
    start(terminal, "echo | RUN ./asker | cat")
    terminal.see("WORD: ")
    terminal.type("quiet")
    assert "quiet" not in terminal.see("QUIET")
    assert terminal.status() == 0


@pytest.mark.parametrize("shell", SHELLS)
def test_an_interactive_shell_has_job_control(terminal, shell):
    start(terminal, f"PS1=inner$((1+1)) RUN {need(shell)} {shlex.join(SHELLS[shell])}")
    assert "job control" not in terminal.see("inner2")
    terminal.type("./shouter")
    terminal.see("READY")
    terminal.press("z")
    terminal.see("inner2")
    terminal.type("fg")
    terminal.see("./shouter")
    converse(terminal, "back")
    terminal.press("c")
    terminal.see("inner2")
    terminal.type("exit 5")
    assert not re.search("(?i)can'?(no)?t|error|no such", terminal.see(PROMPT))
    terminal.type("")
    assert terminal.status() == 5


def test_closing_the_terminal_hangs_the_command_up(place):
    guest = "trap 'echo hung up > $0; exit' HUP; echo READY; while sleep 0.05; do :; done; sleep 99"
    reader = place.spawn(["sh", "-c", "mkfifo told; echo; cat told"])
    reader.stdout.readline()
    terminal = Terminal.with_shell(place)
    start(terminal, f"RUN sh -c {shlex.quote(guest)} /dev/fd/3 3> told")
    terminal.see("READY\r")
    terminal.child.ptyproc.fileobj.close()
    # The kernel and the shell may each send the signal.
    assert set(reader.stdout.read().splitlines()) == {"hung up"}


def test_a_killed_command_leaves_the_terminal_usable(each_engine):
    script = shlex.join([*each_engine.launcher(), "sh", "-c", "stty raw -echo; kill -9 $$"])
    terminal = Terminal(each_engine, ["sh", "-c", f"{script}; echo OVER; read line"])
    terminal.see("OVER")
    wanted = termios.ECHO | termios.ICANON
    assert termios.tcgetattr(terminal.child.child_fd)[3] & wanted == wanted


def test_ctrl_c_keeps_the_workspace(each_engine):
    script = "touch made; echo READY; exec sleep 600"
    terminal = Terminal(each_engine, [*each_engine.launcher(), "sh", "-c", script])
    terminal.see("READY")
    terminal.press("c")
    terminal.see("workspace kept")
    assert terminal.end() == 130
    assert each_engine.diff(*each_engine.workspaces()) == ["A made"]


@pytest.mark.parametrize(
    ("shell", "settings", "content"),
    [
        ("bash", ".bashrc", "PS1='own> '"),
        ("zsh", ".zshrc", "PS1='own> '"),
        ("fish", ".config/fish/config.fish", "function fish_prompt; printf 'own> '; end"),
        ("dash", ".profile", ""),
    ],
)
def test_the_default_shells_prompt_shows_the_id(each_engine, shell, settings, content):
    each_engine.write(
        {f"../{settings}": content, "file": "", "../.local/share/fish/generated_completions/x": ""}
    )
    env = {"SHELL": need(shell), "PS1": "own> ", "TERM": "dumb"}
    terminal = Terminal(each_engine, each_engine.launcher(), env)
    terminal.child.expect(r"\(chimera ([0-9a-f]{8})\) own>")
    workspace = terminal.child.match[1]
    terminal.type("rm file; exit 4")
    terminal.see(f"chimera run -w {workspace}\r\n")
    assert terminal.end() == 4
    assert "D file" in each_engine.diff(workspace)
