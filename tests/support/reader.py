"""Someone who reads the manual and types its examples, in a scratch world.

    lines = user.read("usage", "chimera run --name")   # the example that has these words
    first = lines.next()                               # run one line
    lines.parse("needs a GPU")                         # or only check it, and say why

A test fails if it leaves a line unused. `ID` stands for the workspace that `user.workspace` made.
"""

import importlib
import os
import re
import shlex
import subprocess
import sys

from chimera import cli
from chimera.cli import parser
from chimera.cli.commands import run, workspace
from chimera.policy import options
from support import documents


class Reader:
    def __init__(self, world):
        self.world, self.readings = world, []
        self.placeholders = {}
        self.tools = world.project / ".tools"
        """On PATH, and in the project so that the narrowest view has it."""
        self.tools.mkdir()
        world.env["PATH"] = f"{self.tools}:{world.env['PATH']}"
        world.env["CHIMERA_GUARD_SOCKET"] = str(world.root / "no-guard")

    def read(self, page, words):
        self.readings.append(Reading(self, documents.example(page, words)))
        return self.readings[-1]

    def tool(self, name, script):
        """A shell script that stands in for a program. `./NAME` lies in the project."""
        path = self.world.project / name if "/" in name else self.tools / name
        path.write_text(f"#!/bin/bash -e\n{script}\n")
        path.chmod(0o755)

    def workspace(self, script, *flags):
        return self._named(self.world.run(script, *flags).id)

    def sandbox(self, *flags):
        served = self.world.serve(*flags)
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
        return (self.world.project / name).read_text()

    def has(self, name):
        return (self.world.project / name).exists()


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
        return self._user.world.call(["bash", "-o", "pipefail", "-c", self.take()], **keywords)

    def each(self, **keywords):
        return [self.next(**keywords) for _ in list(self.left)]

    def start(self):
        """The next line, in the background."""
        return self._user.world.spawn(["bash", "-c", f"exec {self.take()}"])

    def script(self, after="", **keywords):
        return self._user.world.host(f"set -o pipefail\n{self.whole()}{after}", **keywords)

    def python(self, after="", **keywords):
        assert self._example.language == "python"
        return self._user.world.call([sys.executable, "-c", self.whole() + after], **keywords)

    def save(self):
        """A file whose first line is a comment with its path."""
        text = self.whole()
        path = self._user.world.home / text.partition("\n")[0].removeprefix("# ~/")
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
                _parse(words[words.index("chimera") + 1 :], self._user.world)
            elif words[0] == "make" and words[1] != "-C":
                makefile = (documents.ROOT / "Makefile").read_text()
                assert f"\n{words[1]}:" in makefile, line
            for word in words:
                assert not word.startswith("tools/") or (documents.ROOT / word).exists(), line


def _parse(words, world):
    name, *rest = words
    if name == "workspace":
        assert workspace.declare(rest[0])[0].read(rest[1:])
    elif name == "run":
        given, _ = run.parse(rest)
        options.parse(given, os.fsencode(world.project), os.fsencode(world.home))
    else:
        module, _, function = cli.COMMANDS[name].partition(".")
        main = getattr(
            importlib.import_module(f"chimera.cli.commands.{module}"), function or "main"
        )
        try:
            main(parser.DESCRIBE)
        except parser.Described as described:
            assert described.parser.read(rest)
        else:
            raise AssertionError(f"{name} has no Parser")
