"""--ask: the questions, and the prompt on a real terminal."""

import os
import shlex

import pytest

from chimera.supervisor import asking
from chimera.supervisor.asking import Denial
from support.denials import calling, events, results
from support.scratch import CHIMERA, NO_NAMESPACES, eventually, python
from support.terminal import PROMPT, Terminal

QUESTION = "[k]ill: "
ASK = ("--ask", "--deny-syscall", "getitimer", "--deny-syscall", "mkdirat", "--name", "asked")


def start(scratch, script, *flags):
    return Terminal(scratch, [*scratch.launcher(*ASK, *flags), "bash", "-c", script])


def answer(terminal, key):
    before = terminal.see(QUESTION)
    terminal.child.send(key)
    return before


@pytest.mark.core
def test_once_no_always_and_kill(each_engine):
    """mkdirat is one that a runtime refuses by itself, and syslog is refused by default."""
    names = ["getitimer", "getitimer", "mkdirat", "mkdirat", "keyctl", "syslog"]
    terminal = start(each_engine, f"{calling(*names)}; echo went on")
    assert "wants the system call getitimer" in answer(terminal, "o")
    assert results(answer(terminal, "n")) == ["EINVAL"]
    assert results(answer(terminal, "a")) == ["EPERM"]
    assert results(answer(terminal, "k")) == ["EFAULT", "EFAULT", "EPERM"]
    assert results(terminal.see("killed the sandbox for the system call syslog")) == []
    assert terminal.end() == 137
    logged = events(each_engine, "asked", "allowed,denied")
    assert [(event["call"], event.get("answer")) for event in logged] == [
        *(("getitimer", "once"), ("getitimer", None), ("mkdirat", "always")),
        *(("keyctl", None), ("syslog", None)),
    ]


@pytest.mark.parametrize("each_engine", ["kernel", *NO_NAMESPACES[1:]], indirect=True)
def test_a_yes_leaves_the_other_walls(each_engine):
    each_engine.write({"secret": "dummy", "folder/file": ""})
    before = each_engine.snapshot()
    flags = ("--hide", "secret", "--deny-syscall", "renameat2")
    terminal = start(each_engine, "mv folder moved; mv secret out; ls -d mov* out; exit 0", *flags)
    answer(terminal, "a")
    assert terminal.end() == 0
    assert each_engine.diff("asked") == ["D folder", "A moved", "A moved/file"]
    assert each_engine.snapshot() == before


def test_no_terminal_means_no(each_engine):
    done = each_engine.run(calling(*["getitimer"] * 10), *ASK, start_new_session=True)
    assert results(done.stdout) == ["EPERM"] * 10
    assert "getitimer 10 times" in done.stderr


@pytest.mark.parametrize("each_engine", ["kernel", *NO_NAMESPACES], indirect=True)
def test_the_guest_goes_on_but_can_neither_answer_nor_draw(each_engine):
    scratch = each_engine
    scratch.write({"shared/keep": ""})
    meddler = """
        import fcntl, glob, os, sys, termios, time
        while not os.path.exists("shared/asked"):
            time.sleep(0.01)
        print("DRAWN", flush=True)
        for path in ("/dev/tty", "/dev/stdout", open("shared/asked").read()):
            try:
                fd = os.open(path, os.O_RDWR | os.O_NOCTTY)
                os.write(fd, b"DRAWN a\\n")
                fcntl.ioctl(fd, termios.TIOCSTI, b"a")
            except OSError:
                pass
        open("shared/tried", "w").close()
    """
    script = f"{python(meddler)} & {calling('getitimer')}; wait"
    terminal = start(scratch, script, "--rw", "shared")
    terminal.see(QUESTION)
    scratch.write({"shared/next": os.readlink(f"/proc/{terminal.child.pid}/fd/0")})
    (scratch.project / "shared/next").rename(scratch.project / "shared/asked")
    eventually((scratch.project / "shared/tried").exists)
    terminal.child.send("n")
    assert terminal.see("no") == ""
    assert "DRAWN" in terminal.see("getitimer once")
    assert events(scratch, "asked", "allowed") == []


def test_keys_that_were_typed_ahead_and_a_terminals_replies_are_no_answer(scratch):
    scratch.write({"shared/keep": ""})
    script = f"echo ready; until [ -e shared/go ]; do sleep 0.01; done; {calling('getitimer')}"
    terminal = start(scratch, script, "--rw", "shared")
    terminal.see("ready")
    terminal.child.send("a")
    terminal.see("a")
    scratch.write({"shared/go": ""})
    terminal.see(QUESTION)
    terminal.child.send("\x1b]11;rgb:aaaa/0000/0000\x1b\\")
    terminal.press("c")
    terminal.see("got EPERM")


def test_a_program_cannot_name_itself_into_the_prompt(scratch):
    rename = "import ctypes; ctypes.CDLL(None).prctl(15, b'\\x1b[2J\\rok'); "
    terminal = start(scratch, python(rename + "ctypes.CDLL(None).getitimer(-1, 0)"))
    assert "$'\\x1b[2J\\rok' wants" in answer(terminal, "n")


def test_a_client_of_a_warm_sandbox_is_asked_and_gets_its_terminal_back(scratch):
    served = scratch.serve(*ASK)
    terminal = Terminal.with_shell(scratch)
    terminal.type(shlex.join([CHIMERA, "exec", served.id, "sh", "-c", calling("getitimer")]))
    answer(terminal, "o")
    terminal.see("got EINVAL")
    assert terminal.status() == 0
    terminal.type("stty -a | grep -c ' icanon .* echo '")
    assert "1\r\n" in terminal.see(PROMPT)


class Asked:
    def __init__(self):
        self.open, self.settled = [], []
        self.questions = asking.QuestionQueue(
            lambda _, done: self.open.append(done), lambda *_: None
        )

    def put(self, subject, *, is_waiting=True):
        denial = Denial("call", subject)
        self.questions.put(asking.Waiter(denial, lambda: is_waiting, self.settled.append))


def test_a_flood_of_questions_is_bounded(monkeypatch):
    asked = Asked()
    for _ in range(1000):
        asked.put("ptrace")
    assert (len(asked.open), len(asked.settled)) == (1, 1000 - asking.MAX_WAITING)
    asked.open.pop()("once")
    assert asked.settled.count("once") == 1
    noes = 0
    while asked.open:
        asked.open.pop()("no")
        asked.put("ptrace")
        noes += 1
    assert (noes, len(asked.settled)) == (asking.MAX_NOES, 1000 + noes)
    asked.put("syslog", is_waiting=False)
    assert not asked.open
    monkeypatch.setattr(asking, "QUIET_SECONDS", 0)
    asked.put("ptrace")
    assert len(asked.open) == 1
