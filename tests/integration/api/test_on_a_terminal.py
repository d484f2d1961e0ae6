"""A Python program that runs a command on its own terminal, beside one that uses subprocess."""

import os
import signal
import subprocess
import sys

import pytest

from support.scratch import eventually
from support.terminal import Terminal

PROGRAM = """\
import subprocess, sys, chimera
run = subprocess.run if sys.argv[1] == "subprocess" else chimera.Sandbox(rm=True).run
try:
    stdin = subprocess.DEVNULL if sys.argv[2] == "detached" else None
    run(["sh", "-c", "echo READY; exec " + sys.argv[3]], stdin=stdin)
except KeyboardInterrupt:
    print("CAUGHT")
print(input("AGAIN? ").upper())
"""


@pytest.fixture(params=["subprocess", "chimera"])
def start(request, scratch):
    def start(arguments):
        scratch.write({"program.py": PROGRAM})
        terminal = Terminal.with_shell(scratch)
        terminal.type(f"{sys.executable} program.py {request.param} {arguments}")
        terminal.see("READY")
        return terminal

    return start


def assert_has_the_terminal_back(terminal):
    terminal.see("AGAIN? ")
    terminal.type("mine")
    terminal.see("MINE")
    assert terminal.status() == 0


@pytest.mark.parametrize("stdin", ["attached", "detached"])
def test_ctrl_c_raises_keyboard_interrupt(start, stdin):
    terminal = start(f"{stdin} 'sleep 600'")
    terminal.press("c")
    terminal.see("CAUGHT")
    assert_has_the_terminal_back(terminal)


def test_ctrl_z_stops_both_and_fg_resumes_both(start):
    terminal = start("attached 'tr a-z A-Z'")
    group = str(os.tcgetpgrp(terminal.child.child_fd))
    terminal.press("z")
    # The shell waits only for Python, and a child that has yet to stop would read the next line.
    stopped = ["pgrep", "--pgroup", group, "--runstates", "T", "^(sh|tr)$"]
    eventually(lambda: subprocess.run(stopped, capture_output=True).stdout, "the child's stop")
    assert terminal.status() == 128 + signal.SIGTSTP
    terminal.type("fg")
    terminal.wait_for_job()
    terminal.type("word")
    terminal.press("d")
    terminal.see("WORD")
    assert_has_the_terminal_back(terminal)
