"""The kernel's numbers for this machine."""

import os
import sys

from chimera.errors import SetupError

MACHINE = os.uname().machine

if MACHINE == "x86_64":
    from chimera.linux.syscalls_x86_64 import NUMBERS

    AUDIT_ARCH = 0xC000003E
elif MACHINE == "aarch64":
    from chimera.linux.syscalls_aarch64 import NUMBERS

    AUDIT_ARCH = 0xC00000B7
else:
    raise SetupError(f"Chimera runs on x86-64 and aarch64 Linux, and this machine is {MACHINE}")

# As on a Raspberry Pi OS of 32 bits, whose kernel has 64. These numbers would mean other calls.
if sys.maxsize < 1 << 32:
    raise SetupError(f"Chimera needs a 64-bit Python, and {sys.executable} is a 32-bit one")

SYSCALLS = NUMBERS

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW = 0x100
AT_REMOVEDIR = 0x200
AT_SYMLINK_FOLLOW = 0x400
AT_EMPTY_PATH = 0x1000
AT_RECURSIVE = 0x8000

CLONE_NEWTIME = 0x80
CLONE_NEWNS = 0x20000
CLONE_NEWCGROUP = 0x2000000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_NOATIME = 0x400
MS_NODIRATIME = 0x800
MS_BIND = 0x1000
MS_MOVE = 0x2000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MS_STRICTATIME = 0x1000000
MNT_DETACH = 2
OPEN_TREE_CLONE = 1

RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

CAP_CHOWN = 0
CAP_DAC_OVERRIDE = 1
CAP_DAC_READ_SEARCH = 2
CAP_FOWNER = 3
CAP_FSETID = 4
CAP_SETGID = 6
CAP_SETUID = 7
CAP_SYS_ADMIN = 21
CAP_SETFCAP = 31

AF_UNIX = 1
AF_INET = 2
AF_INET6 = 10
INTERNET = (AF_INET, AF_INET6)
AF_NETLINK = 16
AF_VSOCK = 40
SOCK_STREAM = 1
SOCK_DGRAM = 2
SOCK_RAW = 3

MFD_CLOEXEC = 1
MFD_ALLOW_SEALING = 2
F_ADD_SEALS = 1033
F_SEAL_SEAL = 1
F_SEAL_SHRINK = 2
F_SEAL_GROW = 4
F_SEAL_FUTURE_WRITE = 0x10

FICLONE = 0x40049409
NAME_MAX = 255
PATH_MAX = 4096


def words(*values: int, size: int = 8) -> bytes:
    """A C struct or array of integers, each `size` bytes wide."""
    return b"".join(value.to_bytes(size, "little", signed=value < 0) for value in values)
