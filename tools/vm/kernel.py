"""Fetch Debian 12's Linux 6.1 for the test VM, and make an initramfs for it.

    python tools/vm/kernel.py FOLDER

The packages come from this machine's own Debian mirror, through an apt state of their own, and
are only unpacked. FOLDER gets `vmlinuz` and `initramfs`; if it has them, nothing is fetched.
"""

import re
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

SUITE = "bookworm"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
MODULES = ("virtio_pci", "virtio_blk", "9pnet_virtio", "9p", "crc32c_generic", "ext4", "overlay")

INIT = """\
#!/busybox sh
set -e
for module in /*.ko; do /busybox insmod "$module"; done
/busybox mkdir -p /dev /disk
/busybox mount -t devtmpfs devtmpfs /dev
/busybox mount -t ext4 /dev/vda /disk
/busybox mount --move /dev /disk/dev
/busybox cp /busybox /disk/vm/busybox
exec /busybox switch_root /disk /vm/busybox sh /vm/init
"""


def output(*argv: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(argv, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def mirror() -> str:
    found = output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not found:
        sys.exit("apt knows no Debian mirror; on Debian, run `apt-get update` first")
    return found[0]


def unpack_packages(scratch: Path) -> Path:
    (scratch / "lists/partial").mkdir(parents=True)
    (scratch / "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror()} {SUITE} main\n")
    (scratch / "status").touch()
    settings = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": scratch / "lists",
        "Dir::State::Status": scratch / "status",
        "Dir::Cache": scratch,
        "Acquire::Languages": "none",
        "Acquire::Retries": 3,
        "APT::Sandbox::User": "root",
    }
    options = [f"-o{name}={value}" for name, value in settings.items()]
    output("apt-get", *options, "-qq", "update")
    newest = "linux-image-" + output("dpkg", "--print-architecture").strip()
    image = output("apt-cache", *options, "depends", newest).partition("Depends:")[2].split()[0]
    output("apt-get", *options, "-qq", "download", image, "busybox-static", cwd=scratch)
    for package in scratch.glob("*.deb"):
        output("dpkg-deb", "--extract", package, scratch / "unpacked")
    return scratch / "unpacked"


def load_order(unpacked: Path) -> dict[str, bytes]:
    """Each module after those that it depends on. One that has no file is built in."""
    files = {path.stem.replace("-", "_"): path for path in unpacked.rglob("*.ko")}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in files and name not in ordered:
            content = files[name].read_bytes()
            needs = re.search(rb"\0depends=([^\0]*)", content)
            for other in needs[1].decode().split(",") if needs else ():
                add(other.replace("-", "_"))
            ordered[name] = content

    for name in MODULES:
        add(name)
    return ordered


def cpio(files: dict[str, bytes]) -> bytes:
    """An archive in the `newc` format, which is the one that the kernel unpacks."""
    archive = bytearray()
    for inode, (name, content) in enumerate({**files, "TRAILER!!!": b""}.items(), 1):
        fields = (inode, stat.S_IFREG | 0o755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1)
        header = b"070701" + b"".join(b"%08x" % field for field in (*fields, 0))
        for part in (header + name.encode() + b"\0", content):
            archive += part + bytes(-len(part) % 4)
    return bytes(archive)


def main(folder: Path) -> None:
    recipe, used = Path(__file__).read_bytes(), folder / "recipe"
    if used.exists() and used.read_bytes() == recipe:
        return
    if not shutil.which("apt-get"):
        sys.exit("the test VM's kernel is fetched with apt-get, which this machine lacks")
    print("fetching Debian's Linux 6.1", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        unpacked = unpack_packages(Path(scratch))
        modules = load_order(unpacked).items()
        files = {f"{index:02}-{name}.ko": code for index, (name, code) in enumerate(modules)}
        files |= {"init": INIT.encode(), "busybox": (unpacked / "bin/busybox").read_bytes()}
        (folder / "initramfs").write_bytes(cpio(files))
        shutil.copyfile(next(unpacked.glob("boot/vmlinuz-6.1.*")), folder / "vmlinuz")
    used.write_bytes(recipe)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
