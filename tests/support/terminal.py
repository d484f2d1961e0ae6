"""A real pseudo-terminal with an interactive shell on it."""

import os
import shlex

import pexpect

from support.scratch import eventually, need

PROMPT = "outer> "
SHELLS = {"bash": ["--norc", "--noediting", "-i"], "dash": ["-i"], "zsh": ["-f", "+Z", "-i"]}


class Terminal:
    def __init__(self, scratch, argv, env=None):
        self.child = pexpect.spawn(
            argv[0],
            argv[1:],
            cwd=scratch.project,
            env={**scratch.env, "PS1": PROMPT, **(env or {})},
            encoding="utf-8",
            codec_errors="replace",
            timeout=120,
            dimensions=(24, 200),
        )
        self.child.delaybeforesend = None
        self.child.ptyproc.delayafterclose = 0.01
        self.run = shlex.join(scratch.launcher("--rm"))
        """What to type before a command."""
        scratch.cleanup.callback(self._close)

    def _close(self):
        if self.child.isalive():
            self.child.kill(9)
            self.child.wait()
        self.child.close()

    @classmethod
    def with_shell(cls, scratch, shell="bash"):
        terminal = cls(scratch, [need(shell), *SHELLS[shell]])
        terminal.see(PROMPT)
        return terminal

    def type(self, line):
        self.child.sendline(line)

    def press(self, letter):
        self.child.sendcontrol(letter)

    def see(self, words):
        """Wait for these words. Returns what came before them."""
        self.child.expect_exact(words)
        return self.child.before

    def status(self):
        """Wait for the prompt, and ask for the last command's status."""
        self.see(PROMPT)
        self.type("echo status=$?.")
        self.child.expect(r"status=(\d+)\.")
        status = int(self.child.match[1])
        self.see(PROMPT)
        return status

    def wait_for_job(self):
        """Wait until the shell has given the terminal away."""
        eventually(lambda: os.tcgetpgrp(self.child.child_fd) != self.child.pid)

    def end(self):
        """The exit status of the program on the terminal."""
        self.child.expect(pexpect.EOF)
        self.child.wait()
        return self.child.exitstatus
