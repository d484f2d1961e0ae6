"""Fetch Debian 12's Linux 6.1 for the test VM, and make an initramfs for it.

    python tools/vm/kernel.py FOLDER

FOLDER gets `vmlinuz` and `initramfs`; if it has them, nothing is fetched.
"""

import re
import shutil
import stat
import sys
import tempfile
from pathlib import Path

import debian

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


def fetch(archive: debian.Archive, flavour: str, directory: Path) -> None:
    unpacked = archive.scratch / "kernel"
    archive.unpack([archive.first_dependency(f"linux-image-{flavour}"), "busybox-static"], unpacked)
    modules = load_order(unpacked).items()
    files = {f"{index:02}-{name}.ko": code for index, (name, code) in enumerate(modules)}
    files |= {"init": INIT.encode(), "busybox": (unpacked / "bin/busybox").read_bytes()}
    (directory / "initramfs").write_bytes(cpio(files))
    shutil.copyfile(next(unpacked.glob("boot/vmlinuz-6.1.*")), directory / "vmlinuz")


def recipe() -> bytes:
    """What was fetched by another recipe is fetched again."""
    return Path(__file__).read_bytes() + Path(debian.__file__).read_bytes()


def main(directory: Path) -> None:
    used = directory / "recipe"
    if used.exists() and used.read_bytes() == recipe():
        return
    print("fetching Debian's Linux 6.1", flush=True)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        archive = debian.Archive(Path(scratch))
        fetch(archive, archive.architecture, directory)
    used.write_bytes(recipe())


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
