"""Words that go before a command to start it under a seccomp filter."""

import base64
import errno
import functools
import sys
import zlib
from pathlib import Path

from chimera.isolation import bpf, seccomp
from chimera.linux import abi

_SET_SECCOMP, _SET_SYSCALL_USER_DISPATCH = 22, 59


def under(table, flags=0):
    """Short enough to be typed on a terminal."""
    code = base64.b64encode(zlib.compress(seccomp.program(table))).decode()
    script = str(Path(__file__).with_name("filtered.py"))
    return [sys.executable, "-S", script, str(abi.SYSCALLS["seccomp"]), str(flags), code]


def _refusing_namespaces():
    refuse = bpf.ERRNO | errno.EPERM
    table = {name: [bpf.Case(refuse)] for name in ("unshare", "mount", "setns")}
    table["clone"] = [bpf.Case(refuse, ((0, abi.CLONE_NEWUSER | abi.CLONE_NEWNS, None),))]
    table["clone3"] = [bpf.Case(bpf.ERRNO | errno.ENOSYS)]
    return table


@functools.cache
def no_namespaces():
    """A container's usual profile, which also refuses the calls that Linux never had."""
    return under({**_refusing_namespaces(), "security": [bpf.Case(bpf.ERRNO | errno.EPERM)]})


@functools.cache
def no_features():
    """No namespaces, Landlock, seccomp, ptrace or Syscall User Dispatch."""
    absent = [bpf.Case(bpf.ERRNO | errno.ENOSYS)]
    landlock = ("landlock_create_ruleset", "landlock_add_rule", "landlock_restrict_self")
    table = {**_refusing_namespaces(), **dict.fromkeys((*landlock, "seccomp", "ptrace"), absent)}
    options = (0, 0xFFFFFFFF, (_SET_SECCOMP, _SET_SYSCALL_USER_DISPATCH))
    return under({**table, "prctl": [bpf.Case(bpf.ERRNO | errno.EINVAL, (options,))]})
