"""Cut the power of an emulated machine, boot it again, and see what its disks have kept.

    python tools/vm/power.py FOLDER [PYTEST_ARGUMENT...]

FOLDER is kernel.py's. The test is in tests/integration/workspace/power_cut.py. Each of its
cases has an ext4 disk of its own, since one sync commits the journal for a whole file system.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import boot

DISKS = 12
# Nothing reaches a disk unless it is asked to: no periodic writeback, and no periodic commit.
TESTS = """
echo 0 >/proc/sys/vm/dirty_writeback_centisecs
echo 90 >/proc/sys/vm/dirty_background_ratio
echo 95 >/proc/sys/vm/dirty_ratio
for disk in /dev/vd[b-z]; do
    mkdir -p /disks/${disk#/dev/}
    mount -t ext4 -o commit=3600 $disk /disks/${disk#/dev/}
    chown $owner /disks/${disk#/dev/}
done
tests as_tester python -m pytest tests/integration/workspace/power_cut.py::@TEST@
"""


def main(directory: Path, arguments: list[str]) -> int:
    os.umask(0o022)
    shared = boot.shared_directories()
    with tempfile.TemporaryDirectory(prefix="chimera-vm-") as scratch:
        drives = []
        for index in range(DISKS):
            disk = Path(scratch, f"disk{index}")
            disk.touch()
            options = ["-q", "-t", "ext4", "-b", "4096", "-E", "lazy_itable_init=0"]
            subprocess.run([boot.find("mkfs.ext4"), *options, disk, "64M"], check=True)
            drives += ["-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"]
        for half in ("before", "after"):
            tests = TESTS.replace("@TEST@", f"test_{half}_the_cut")
            init = boot.init_script(shared, "1/1", arguments, tests)
            Path(scratch, half).mkdir()
            root = boot.make_disk(Path(scratch, half), shared, init)
            argv = boot.qemu(directory, root, shared, os.uname().machine)
            if status := boot.run(argv + drives, f"{half} the cut: "):
                return status
    return 0


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
