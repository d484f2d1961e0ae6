"""Print each file that a command opens, and what came of it.

usage: python examples/tracer.py cat /etc/passwd
"""

import os
import sys

from chimera import Sandbox, SystemCall, SystemCalls, host_syscall


class Tracer(SystemCalls):
    calls = frozenset({"open", "openat"})  # All others stay in the guest, at full speed.

    def handle(self, call: SystemCall) -> None:
        try:
            path = call.read_string(call.args[0 if call.name == "open" else 1])
        except OSError:
            return  # A bad pointer. The call goes ahead, and fails by itself.
        result = host_syscall(call)
        if result is not None:
            outcome = os.strerror(-result) if result < 0 else f"descriptor {result}"
            sys.stderr.write(f"{call.pid} opens {os.fsdecode(path)!r}: {outcome}\n")


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    sys.exit(Sandbox(system_calls=Tracer(), rm=True).run(sys.argv[1:]).returncode)
