"""A file that exists only in Python, and is written anew each time that it is opened.

usage: python examples/virtual_file.py cat /greeting /greeting
"""

import itertools
import os
import sys
import tempfile

from chimera import Sandbox, SystemCall, SystemCalls


class Greeting(SystemCalls):
    calls = frozenset({"open", "openat"})

    def __init__(self) -> None:
        self.visitors = itertools.count(1)

    def handle(self, call: SystemCall) -> None:
        path, flags = call.args[:2] if call.name == "open" else call.args[1:3]
        try:
            if call.read_string(path) != b"/greeting":
                return
            with tempfile.TemporaryFile("w+") as file:
                file.write(f"Hello from Python, visitor {next(self.visitors)}\n")
                file.seek(0)
                call.set_result(call.give(file.fileno(), inheritable=not flags & os.O_CLOEXEC))
        except OSError as error:  # a bad pointer, or a guest with no descriptor to spare
            call.set_result(-error.errno)


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    sys.exit(Sandbox(system_calls=Greeting(), rm=True).run(sys.argv[1:]).returncode)
