"""Install SeaweedFS, the S3 server of the tests and the benchmark, and print the path of `weed`.

    python tools/seaweedfs.py

It comes from conda-forge, through micromamba. Root installs it in /var/cache/chimera-test, where
every user can run it, and anyone else in ~/.cache/chimera-test. If it is in either, or on the
PATH, nothing is fetched.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

VERSION = "4.18"
SHARED = Path("/var/cache/chimera-test", f"seaweedfs-{VERSION}")
OWN = Path.home() / ".cache/chimera-test" / SHARED.name


def find() -> str | None:
    return shutil.which("weed", path=f"{SHARED}:{OWN}:{os.environ.get('PATH', os.defpath)}")


def install(directory: Path) -> None:
    import fetching  # Those who only call `find` do not have this directory on their path.

    if not shutil.which("micromamba"):
        sys.exit("this needs micromamba; install it, or put SeaweedFS's `weed` on the PATH")
    os.umask(0o022)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        # `weed` needs no other file, and takes its place only once it is whole.
        create = ["micromamba", "create", "--quiet", "--yes", "--no-deps", "--always-copy"]
        create += ["--root-prefix", f"{scratch}/root", "--prefix", f"{scratch}/env"]
        create += ["--override-channels", "--channel", "conda-forge", f"seaweedfs={VERSION}"]
        fetching.run("SeaweedFS", *create)
        weed = Path(scratch, "env/bin/weed")
        weed.chmod(0o755)
        weed.rename(directory / "weed")


if __name__ == "__main__":
    if not find():
        install(OWN if os.geteuid() else SHARED)
    print(find())
