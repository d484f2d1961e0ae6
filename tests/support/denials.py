"""What the tests of denials, questions and events share."""

import json

from chimera.linux import abi
from support.scratch import python

_CALL = """
    import ctypes, errno, sys
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    for call in sys.argv[1:]:
        args = [int(word) for word in call.split(",")] + [-1] * 6
        failed = syscall(*map(ctypes.c_long, args[:7])) == -1
        print("got", errno.errorcode[ctypes.get_errno()] if failed else "OK", flush=True)
"""


def calling(*calls):
    """A command that prints how each call ends. A call is a name, or that and its first arguments.

    The other arguments are invalid, so a call that is let in fails harmlessly, and not with EPERM.
    """
    calls = [(call,) if isinstance(call, str) else call for call in calls]
    return python(_CALL, *(",".join(map(str, (abi.SYSCALLS[c[0]], *c[1:]))) for c in calls))


def results(output):
    return [line.split()[1] for line in output.splitlines() if line.startswith("got ")]


def events(scratch, workspace, kinds=None):
    flags = ["--kind", kinds] if kinds else []
    listing = scratch.chimera("events", workspace, "--json", *flags).stdout
    return list(map(json.loads, listing.splitlines()))
