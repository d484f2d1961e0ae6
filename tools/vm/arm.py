"""Cross-build Chimera for aarch64, and test it on Debian's arm64 Linux 6.1 in an emulated machine.

    python tools/vm/arm.py FOLDER [PYTEST_ARGUMENT...]

The machine has no network and sees nothing of this one. Its disk holds a few of Debian's packages,
Chimera as pip installs it, this Python's pytest and the tests, which run as an ordinary user.
FOLDER keeps the kernel and the packages for the next time.
"""

import compileall
import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boot
import debian
import kernel

TESTS = [
    "tests/integration/cli/test_main_job.py",
    "tests/integration/platforms/test_aarch64.py",
    "tests/security/test_system_calls.py",
    "tests/unit/test_seccomp.py",
]
FLAVOUR = "cloud-arm64"  # a third of the generic one's size, for want of drivers
# By name, since Debian's own dependencies would double the size with Perl, curl and dpkg.
PACKAGES = """
    bash coreutils dash diffutils findutils git grep libc-bin sed util-linux
    python3-minimal python3.11-minimal libpython3.11-minimal libpython3.11-stdlib
    libacl1 libattr1 libbz2-1.0 libc6 libcap-ng0 libexpat1 libffi8 libgcc-s1 libgmp10 liblzma5
    libpcre2-8-0 libselinux1 libssl3 libtinfo6 zlib1g
""".split()
PYTEST = ("pytest", "pytest-timeout", "iniconfig", "packaging", "pluggy", "pygments")
SITE = "usr/lib/python3/dist-packages"
FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/bash\ntester:x:1000:1000::/home/tester:/bin/bash\n",
    "etc/group": "root:x:0:\ntester:x:1000:\n",
    "etc/hosts": "127.0.0.1 localhost\n::1 localhost\n",
    "etc/resolv.conf": "",
}


def fetch(directory: Path) -> None:
    root, used = directory / "root", directory / "recipe"
    recipe = kernel.recipe() + Path(__file__).read_bytes() + sys.version.encode()
    if used.exists() and used.read_bytes() == recipe:
        return
    print("fetching Debian's Linux 6.1 and programs for arm64", flush=True)
    used.unlink(missing_ok=True)
    shutil.rmtree(root, ignore_errors=True)
    for name in ("bin", "lib", "sbin"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        archive = debian.Archive(Path(scratch), "arm64")
        kernel.fetch(archive, FLAVOUR, directory)
        archive.unpack(PACKAGES, root)
    for name in ("vm", "dev", "proc", "sys", "run", "tmp", "var/tmp", "root", "home/tester"):
        (root / name).mkdir(parents=True, exist_ok=True)
    for name, content in FILES.items():
        (root / name).write_text(content)
    (root / "usr/lib/python3.11/sitecustomize.py").unlink()  # a link that would lead to this /etc
    # Bytecode is the same on every machine. If this is not Python 3.11, the VM must make its own.
    compileall.compile_dir(root / "usr/lib/python3.11", stripdir=root, prependdir="/", quiet=2)
    used.write_bytes(recipe)


def cross_build(target: Path) -> None:
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_C_COMPILER": boot.find("aarch64-linux-gnu-gcc"),
    }
    argv = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    argv += ["--root-user-action=ignore", "--no-deps", "--target", target, boot.CHECKOUT]
    argv += [f"--config-settings=cmake.define.{name}={value}" for name, value in settings.items()]
    if subprocess.run(argv).returncode:
        sys.exit("cannot build Chimera for aarch64; pip's reason is above")


def furnish(root: Path, built: Path, arguments: list[str]) -> None:
    shutil.copytree(built, root / SITE, dirs_exist_ok=True, ignore=shutil.ignore_patterns("bin"))
    script = (built / "bin/chimera").read_text()
    (root / "usr/bin/chimera").write_text("#!/usr/bin/python3\n" + script[script.index("import") :])
    (root / "usr/bin/chimera").chmod(0o755)
    for file in (file for name in PYTEST for file in importlib.metadata.files(name)):
        if ".." not in file.parts and file.locate().exists():
            (root / SITE / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file.locate(), root / SITE / file)
    shutil.copytree(boot.CHECKOUT / "tests", root / "checkout/tests")
    shutil.copy(boot.CHECKOUT / "pyproject.toml", root / "checkout")
    compileall.compile_dir(root / "checkout/tests/support", stripdir=root, prependdir="/", quiet=2)
    names_tests = any(word.startswith("tests") for word in arguments)
    values = {
        "CI": shlex.quote(os.environ.get("CI", "")),
        "ARGUMENTS": shlex.join(arguments if names_tests else TESTS + arguments),
        "VERDICT": boot.VERDICT,
    }
    (root / "vm/init").write_text(boot.filled_in("arm-init.sh", values))


def main(directory: Path, arguments: list[str]) -> int:
    os.umask(0o022)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        built, root, disk = (Path(scratch, name) for name in ("built", "root", "disk"))
        argv = boot.qemu(directory, disk, [], "aarch64")
        with ThreadPoolExecutor() as pool:
            building = pool.submit(cross_build, built)
            fetch(directory)
            building.result()
        shutil.copytree(directory / "root", root, symlinks=True, copy_function=os.link)
        furnish(root, built, arguments)
        subprocess.run(["chmod", "-R", "a+rX", root], check=True)
        boot.format_disk(disk, root)
        return boot.run(argv)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
