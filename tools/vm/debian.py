"""Packages of Debian 12 for the test VMs, for any architecture.

They come from this machine's own Debian mirror, through an apt state of their own, and are only
unpacked: no script of theirs runs, and the machine's own apt and dpkg learn nothing of them.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
import fetching

SUITE = "bookworm"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
UNREAD = ("doc", "info", "locale", "man")


def output(*argv: str | Path, cwd: Path | None = None) -> str:
    return fetching.run("the test VM's packages", *argv, cwd=cwd)


def mirror() -> str:
    found = output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not found:
        sys.exit("apt knows no Debian mirror; on Debian, run `apt-get update` first")
    return found[0]


class Archive:
    def __init__(self, scratch: Path, architecture: str | None = None) -> None:
        """The architecture is this machine's unless one is named."""
        sources = scratch / "sources.list"
        sources.write_text(f"deb [signed-by={KEYRING}] {mirror()} {SUITE} main\n")
        (scratch / "lists/partial").mkdir(parents=True)
        (scratch / "status").touch()
        self.scratch = scratch
        self.architecture = architecture or output("dpkg", "--print-architecture").strip()
        settings = {
            "Dir::Etc::SourceList": sources,
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": scratch / "lists",
            "Dir::State::Status": scratch / "status",
            "Dir::Cache": scratch,
            "Dir::Cache::pkgcache": "pkgcache.bin",  # Container images switch it off.
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
            "APT::Architecture": self.architecture,
            "APT::Architectures": self.architecture,
            "APT::Sandbox::User": "root",
        }
        self._options = [f"-o{name}={value}" for name, value in settings.items()]
        output("apt-get", *self._options, "-qq", "--error-on=any", "update")

    def first_dependency(self, package: str) -> str:
        listing = output("apt-cache", *self._options, "depends", package)
        return listing.partition("Depends:")[2].split()[0]

    def unpack(self, packages: list[str], root: Path) -> None:
        """Just these, without what they depend on. Symlinks to directories in `root` are kept."""
        root.mkdir(exist_ok=True)
        output("apt-get", *self._options, "-qq", "download", *packages, cwd=self.scratch)
        files = list(self.scratch.glob("*.deb"))
        tar = ["tar", "-xC", root, "--keep-directory-symlink", "--no-same-owner"]
        tar += [f"--exclude=./usr/share/{name}" for name in UNREAD]
        with ThreadPoolExecutor(2) as pool:
            for content in pool.map(_content, files):
                subprocess.run(tar, input=content, check=True)
        for file in files:
            file.unlink()


def _content(package: Path) -> bytes:
    return subprocess.check_output(["dpkg-deb", "--fsys-tarfile", package])
