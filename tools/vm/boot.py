"""Run the tests marked `core` on the kernel that kernel.py fetched, in emulated machines.

    python tools/vm/boot.py FOLDER [PYTEST_ARGUMENT...]

Each machine has one processor and a share of the tests. With two processors, QEMU 7.2 can freeze
for good when the kernel patches its own code, as it does when a cgroup first gets a CPU limit.

A machine has no network. It sees this one's programs, this Python and the checkout read-only
over 9p, and writes only to a scratch ext4 disk, since workspaces need user xattrs. The tests run
as an ordinary user, and then those marked `root` as root.
"""

import os
import select
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
MAX_MACHINES = 4
MAX_SILENCE = 300  # seconds; longer than a test may take
VERDICT = "vm: the tests ended with status "
# Hardening that doubles the time that an emulated aarch64 takes.
SOFTER = "nokaslr kpti=0 rodata=off init_on_alloc=0 cryptomgr.notests"
MACHINES = {
    "x86_64": ("ttyS0", ["-machine", "q35", "-cpu", "qemu64"]),
    # Later models have pointer authentication, which is slow to emulate.
    "aarch64": (f"ttyAMA0 {SOFTER}", ["-machine", "virt", "-cpu", "cortex-a72"]),
}
SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64")
CORE = """
tests as_tester python -m pytest -m core
tests env HOME=/root python -m pytest -m core tests/security/test_root.py \
    tests/integration/limits tests/integration/guard
"""


def shared_directories() -> list[Path]:
    wanted = [Path(path) for path in SYSTEM if os.path.isdir(path) and not os.path.islink(path)]
    wanted += [Path(path).resolve() for path in (sys.prefix, sys.base_prefix, CHECKOUT)]
    return sorted({path for path in wanted if not set(path.parents) & set(wanted)})


def init_script(shared: list[Path], share: str, arguments: list[str], tests: str) -> str:
    options = "ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000"
    values = {
        "MOUNTS": "\n".join(
            f"mount -t 9p -o {options} share{index} {shlex.quote(str(path))}"
            for index, path in enumerate(shared)
        ),
        "OWNER": f"{os.getuid() or 1000}:{os.getgid() or 1000}",
        "CHECKOUT": shlex.quote(str(CHECKOUT)),
        "BIN": shlex.quote(os.path.dirname(sys.executable)),
        "CI": shlex.quote(os.environ.get("CI", "")),
        "SAMPLE": shlex.quote(os.environ.get("CHIMERA_TEST_SAMPLE", "")),
        "SHARE": share,
        "ARGUMENTS": shlex.join(arguments),
        "VERDICT": VERDICT,
        "TESTS": tests,
    }
    return filled_in("init.sh", values)


def filled_in(template: str, values: dict[str, str]) -> str:
    script = Path(__file__).with_name(template).read_text()
    for name, value in values.items():
        script = script.replace(f"@{name}@", value)
    return script


def find(tool: str) -> str:
    path = shutil.which(tool, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    return path or sys.exit(f"the test VM needs {tool}; .ci/run lists the packages to install")


def make_disk(scratch: Path, shared: list[Path], init: str) -> Path:
    root, disk = scratch / "root", scratch / "disk"
    for path in ("/vm", "/dev", "/proc", "/sys", "/run", "/tmp", "/var/tmp", "/root", *shared):
        Path(f"{root}{path}").mkdir(parents=True, exist_ok=True)
    for path in filter(os.path.islink, SYSTEM):
        Path(f"{root}{path}").symlink_to(os.readlink(path))
    (root / "vm/init").write_text(init)
    format_disk(disk, root)
    return disk


def format_disk(disk: Path, root: Path) -> None:
    disk.touch()
    subprocess.run(
        [find("mkfs.ext4"), "-q", "-O", "^has_journal", "-d", root, disk, "2G"], check=True
    )


def qemu(directory: Path, disk: Path, shared: list[Path], machine: str) -> list[str]:
    console, board = MACHINES[machine]
    argv = [find(f"qemu-system-{machine}"), *board, "-accel", "tcg", "-smp", "1", "-m", "2G"]
    argv += ["-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"]
    argv += ["-kernel", f"{directory}/vmlinuz", "-initrd", f"{directory}/initramfs"]
    argv += ["-append", f"console={console} quiet loglevel=3 panic=-1 mitigations=off norandmaps"]
    argv += ["-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"]
    for index, path in enumerate(shared):
        share = f"local,path={str(path).replace(',', ',,')},mount_tag=share{index}"
        argv += ["-virtfs", f"{share},security_model=none,readonly=on,multidevs=remap"]
    return argv


def run(argv: list[str], label: str = "") -> int:
    """Show the machine's console until its tests give their status, and then kill it."""
    status, rest = None, b""
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as machine:
        try:
            while status is None:
                if not (is_heard := select.select([machine.stdout], [], [], MAX_SILENCE)[0]):
                    break
                if not (chunk := os.read(machine.stdout.fileno(), 65536)):
                    break
                *lines, rest = (rest + chunk.replace(b"\r", b"")).split(b"\n")
                for line in (each.decode(errors="replace") for each in lines):
                    print(f"{label}{line}\n", end="", flush=True)
                    if line.startswith(VERDICT):
                        status = int(line.removeprefix(VERDICT).split()[0])
        finally:
            machine.kill()
    if status is None:
        fate = "stopped" if is_heard else f"was silent for {MAX_SILENCE} s"
        print(f"{label}{rest.decode(errors='replace')}", flush=True)
        sys.exit(f"{label}the test VM {fate} before its tests had ended")
    return status


def main(directory: Path, arguments: list[str]) -> int:
    os.umask(0o022)
    shared = shared_directories()
    count = min(len(os.sched_getaffinity(0)), MAX_MACHINES)

    def run_share(index: int) -> int:
        share = f"{index + 1}/{count}"
        with tempfile.TemporaryDirectory(prefix="chimera-vm-") as scratch:
            disk = make_disk(Path(scratch), shared, init_script(shared, share, arguments, CORE))
            return run(qemu(directory, disk, shared, os.uname().machine), f"{share}: ")

    with ThreadPoolExecutor(count) as pool:
        return max(pool.map(run_share, range(count)))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
