"""Has a server echo $KEY, and then looks for a value, given masked, in itself and its sandbox."""

import contextlib
import glob
import os
import sys
import urllib.request

MASK = bytes((byte + 1) % 256 for byte in range(256))


def memory(process):
    with open(f"{process}/maps") as maps, open(f"{process}/mem", "rb", 0) as file:
        for span, mode, *_ in map(str.split, maps.readlines()):
            start, end = (int(each, 16) for each in span.split("-"))
            if mode.startswith("rw") and end - start < 32 << 20:
                with contextlib.suppress(OSError):
                    yield os.pread(file.fileno(), end - start, start)


def content(path):
    with open(path, "rb") as file:
        yield file.read()


def places(masked):
    """Itself, and the processes that it descends from as far as it can see them."""
    sources, pid = {path: content(path) for path in glob.glob("/dev/chimera/*")}, os.getpid()
    for _ in range(3):
        process = f"/proc/{pid}"
        sources |= {
            f"{process}/{name}": content(f"{process}/{name}") for name in ("environ", "cmdline")
        }
        sources[f"{process}/mem"] = memory(process)
        with contextlib.suppress(OSError), open(f"{process}/stat") as file:
            pid = int(file.read().rpartition(")")[2].split()[1])
    for name, pieces in sources.items():
        with contextlib.suppress(OSError):
            if any(masked in piece.translate(MASK) for piece in pieces):
                yield name


request = urllib.request.Request(sys.argv[1], headers={"X-Key": os.environ["KEY"]})
echo = urllib.request.urlopen(request).read()
planted = os.urandom(16)
found = list(places(bytes.fromhex(sys.argv[2])))
print(found or "found only the planted copy" * any(places(planted.translate(MASK))))
