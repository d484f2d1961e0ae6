"""A look into a directory of the user's that its mode closes, where that mode cannot be changed.

In a user namespace of its own, a process may read whatever its user owns.
"""

import os
import subprocess
import sys

from chimera.linux import abi

_LOOK = f"""
import ctypes, os, sys
user, group = "0 %d 1" % os.geteuid(), "0 %d 1" % os.getegid()
if ctypes.CDLL(None).unshare({abi.CLONE_NEWUSER}):
    sys.exit(1)
for name, line in ("setgroups", "deny"), ("uid_map", user), ("gid_map", group):
    os.write(os.open("/proc/self/" + name, os.O_WRONLY), line.encode())
print(len(os.listdir("/proc/self/fd/" + sys.argv[1])))
"""


def is_known_empty(above: int, name: bytes) -> bool:
    """False also where there is no way to look."""
    fd = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=above)
    try:
        look = [sys.executable, "-ISc", _LOOK, str(fd)]
        done = subprocess.run(look, input=b"", capture_output=True, pass_fds=[fd], check=False)
    except OSError:
        return False
    finally:
        os.close(fd)
    return done.stdout == b"0\n"
