"""The guard's limits, and the bytes that it shares with the programs in native/bpf."""

import struct

VERSION = 1
"""Of the pinned maps and of the protocol. A daemon adopts only the pins of its own version."""

MAX_SANDBOXES, MAX_SANDBOXES_EACH = 512, 128
MAX_WATCHES = 4
MAX_NAMES = 2048
"""In one sandbox's rules. A directory that several paths share counts once."""
MAX_RULE_DEPTH = 64
MAX_STEPS = 4096
"""From a file to the root. One that lies deeper is denied."""
COMMAND_SIZE = 16384
AUDIT_RING, RULES_RING = 4 << 20, 64 << 10

EXEC, OPEN, CONNECT, REFUSED_CALL, REFUSED_PATH = range(5)
KINDS = ("exec", "open", "connect", "denied", "denied")
"""What the events log calls each of those."""
AT_ROOT, DETACHED = 2, 3
ANCESTOR, DENY, EXEMPT = range(3)
WATCH = 1 << 63

KEY = struct.Struct("Q")
SUBSCRIBER = struct.Struct(f"III12s{len(KINDS)}Q")
HEADER = struct.Struct("IIqQII")
BRANCH = struct.Struct("QQ256s")
NODE = struct.Struct("QQ")
