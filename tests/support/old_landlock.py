"""old_landlock.py ABI COMMAND...: run a command on a host whose Landlock is older.

filtered.py has made a listener that gets each question for the version. A child answers them.
"""

import ctypes
import fcntl
import os
import signal
import struct
import sys

NOTIF_RECV, NOTIF_SEND, PR_SET_PDEATHSIG = 0xC0502100, 0xC0182101, 1

abi, *argv = sys.argv[1:]
listener = int(os.environ.pop("SECCOMP_LISTENER"))
if os.fork():
    os.close(listener)
    os.execvp(argv[0], argv)
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
os.closerange(0, 3)
while True:
    question = fcntl.ioctl(listener, NOTIF_RECV, bytes(80))
    fcntl.ioctl(listener, NOTIF_SEND, question[:8] + struct.pack("qiI", int(abi), 0, 0))
