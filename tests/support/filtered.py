"""filtered.py SECCOMP_NUMBER FLAGS PROGRAM COMMAND...: run a command under a seccomp filter."""

import binascii
import ctypes
import os
import struct
import sys
import zlib


def install(number, flags, packed):
    raw = zlib.decompress(binascii.a2b_base64(packed))
    code = ctypes.create_string_buffer(raw, len(raw))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    fd = libc.syscall(
        int(number), 1, int(flags), struct.pack("HP", len(raw) // 8, ctypes.addressof(code))
    )
    assert fd >= 0
    if fd:
        os.set_inheritable(fd, True)
        os.environ["SECCOMP_LISTENER"] = str(fd)


if __name__ == "__main__":
    install(*sys.argv[1:4])
    os.execvp(sys.argv[4], sys.argv[4:])
