"""Someone who reads the manual and types its examples, on a scratch host.

    lines = user.read("review", "--branch=parser")     # the example that has these words
    first = lines.next()                               # run one line
    lines.parse("needs a GPU")                         # or only check it, and say why

A test fails if it leaves a line unused. `ID` stands for the workspace that `user.workspace` made.
"""

import json
import os
import re
import shlex
import subprocess
import sys

from chimera.cli import commands
from chimera.policy import parsing
from support import documents
from support.scratch import need


class Reader:
    def __init__(self, scratch):
        self.scratch, self.readings = scratch, []
        self.placeholders = {}
        self.tools = scratch.project / ".tools"
        """On PATH, and in the project so that the narrowest view has it."""
        self.tools.mkdir()
        scratch.env["PATH"] = f"{self.tools}:{scratch.env['PATH']}"
        scratch.env["CHIMERA_GUARD_SOCKET"] = str(scratch.root / "no-guard")

    def read(self, page, words):
        self.readings.append(Reading(self, documents.example(page, words)))
        return self.readings[-1]

    def tool(self, name, script):
        """A shell script that stands in for a program. `./NAME` lies in the project."""
        path = self.scratch.project / name if "/" in name else self.tools / name
        path.write_text(f"#!/bin/bash -e\n{script}\n")
        path.chmod(0o755)

    def workspace(self, script, *flags):
        return self._named(self.scratch.run(script, *flags).id)

    def sandbox(self, *flags):
        served = self.scratch.serve(*flags)
        self._named(served.id)
        return served

    def _named(self, made):
        self.placeholders |= {"ID": made, "1a2b3c4d": made}
        return made

    def fill(self, text):
        for placeholder, value in self.placeholders.items():
            text = re.sub(rf"(?<!\w){re.escape(placeholder)}(?!\w)", str(value), text)
        return text

    def file(self, name):
        return (self.scratch.project / name).read_text()

    def has(self, name):
        return (self.scratch.project / name).exists()


class Reading:
    def __init__(self, user, example):
        self._user, self._example = user, example
        joined = re.sub(r" *\\\n *", " ", example.text)
        # Two spaces set a remark off from its command.
        self.left = [re.sub(r"(?<=\S)  +\S.*", "", line) for line in joined.splitlines()]

    def take(self):
        """The next line, for the test to use in a way of its own."""
        return self._user.fill(self.left.pop(0).removeprefix("$ "))

    def whole(self):
        self.left = []
        return self._user.fill(self._example.text)

    def next(self, **keywords):
        return self._user.scratch.call(["bash", "-o", "pipefail", "-c", self.take()], **keywords)

    def each(self, **keywords):
        return [self.next(**keywords) for _ in list(self.left)]

    def transcript(self, **keywords):
        """Each line after a `$` must print just the lines that follow it."""
        while self.left:
            done = self.next(**keywords)
            for made in self._user.scratch.workspaces():
                self._user.placeholders["1a2b3c4d"] = made
            shown = []
            while self.left and not self.left[0].startswith("$ "):
                shown.append(self.take())
            assert (done.stdout + done.stderr).splitlines() == shown

    def start(self):
        """The next line, in the background."""
        return self._user.scratch.spawn(["bash", "-c", f"exec {self.take()}"])

    def script(self, after="", **keywords):
        return self._user.scratch.host(f"set -o pipefail\n{self.whole()}{after}", **keywords)

    def python(self, after="", **keywords):
        assert self._example.language == "python"
        return self._user.scratch.call([sys.executable, "-c", self.whole() + after], **keywords)

    def save(self):
        """A file whose first line is a comment with its path."""
        text = self.whole()
        path = self._user.scratch.home / text.partition("\n")[0].removeprefix("# ~/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def parse(self, reason, count=None):
        """Lines that cannot run here go through the shell's parser, and Chimera's."""
        assert reason
        for _ in range(count or len(self.left)):
            line = self.take()
            subprocess.run(["bash", "-nc", line], check=True)
            words = shlex.split(line)
            if "chimera" in words:
                _parse(words[words.index("chimera") + 1 :], self._user.scratch)
            elif words[0] == "make" and words[1] != "-C":
                makefile = (documents.ROOT / "Makefile").read_text()
                assert f"\n{words[1]}:" in makefile, line
            for word in words:
                assert not word.startswith("tools/") or (documents.ROOT / word).exists(), line


def parser_of(words):
    """The parser of the command that `words` start with, and the words that are left for it."""
    path, entry = commands.find(words)
    if isinstance(entry, commands.CommandGroup):
        return None, words[len(path) :]
    return commands.load(path, entry)[0], words[len(path) :]


def _parse(words, scratch):
    parser, rest = parser_of(words)
    given = parser.parse(rest).options
    parsing.parse(given, os.fsencode(scratch.project), os.fsencode(scratch.home))


def package(**scripts):
    """A package.json with these scripts."""
    need("npm")
    return json.dumps({"name": "app", "version": "1.0.0", "scripts": scripts})
