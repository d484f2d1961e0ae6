"""Words that go before a command to start it under a seccomp filter."""

import base64
import errno
import functools
import sys
import zlib
from pathlib import Path

from chimera.linux import abi
from chimera.walls import bpf, seccomp


def under(table, flags=0):
    """Short enough to be typed on a terminal."""
    code = base64.b64encode(zlib.compress(seccomp.program(table))).decode()
    script = str(Path(__file__).with_name("filtered.py"))
    return [sys.executable, "-S", script, str(abi.SYSCALLS["seccomp"]), str(flags), code]


@functools.cache
def no_namespaces():
    """A container's usual profile."""
    refuse = bpf.ERRNO | errno.EPERM
    table = {name: [bpf.Case(refuse)] for name in ("unshare", "mount", "setns")}
    table["clone"] = [bpf.Case(refuse, ((0, abi.CLONE_NEWUSER | abi.CLONE_NEWNS, None),))]
    table["clone3"] = [bpf.Case(bpf.ERRNO | errno.ENOSYS)]
    return under(table)
