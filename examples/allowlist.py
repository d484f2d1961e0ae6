"""Seal a program in: it can load its libraries, compute, and use the streams that it was given.

usage: echo hello | python examples/allowlist.py tr a-z A-Z
"""

import errno
import os
import sys

from chimera import Sandbox, SystemCall, SystemCalls

ALLOWED = {
    *("read", "pread64", "readv", "write", "writev", "lseek", "fstat", "close"),
    *("brk", "mmap", "mprotect", "mremap", "munmap", "futex", "getrandom"),
    *("arch_prctl", "set_tid_address", "set_robust_list", "exit", "exit_group"),
    *("rt_sigaction", "rt_sigprocmask", "rt_sigreturn"),
}
READABLE = (b"/usr/", b"/lib/", b"/lib64/", b"/etc/ld.so.cache")


class Allowlist(SystemCalls):
    def handle(self, call: SystemCall) -> None:
        try:
            if not self.allows(call):
                call.set_result(-errno.EPERM)
        except OSError:
            call.set_result(-errno.EFAULT)

    def allows(self, call: SystemCall) -> bool:
        # The kernel is given the bytes that were checked. The guest could change its own meanwhile.
        if call.name == "openat":
            call.args[1] = path = os.path.realpath(call.read_string(call.args[1]))
            return path.startswith(READABLE) and (call.args[2] & ~os.O_CLOEXEC) == os.O_RDONLY
        if call.name == "newfstatat":  # Without a path, this is how the C library does fstat.
            call.args[1] = path = call.read_string(call.args[1])
            return not path
        return call.name in ALLOWED


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    sys.exit(Sandbox(system_calls=Allowlist(), rm=True).run(sys.argv[1:]).returncode)
