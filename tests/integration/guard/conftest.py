"""The daemon, which these tests start only in the test VM, since it loads eBPF."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from chimera.guard import build, guest_paths, protocol
from chimera.guard.daemon import programs
from support.scratch import CHIMERA, ScratchHost

UNIT = Path(build.__file__).with_name("chimera-guard.service")


def is_in_the_vm():
    is_named = "CHIMERA_TEST_VM_USER" in os.environ
    return is_named and Path("/proc/1/cmdline").read_bytes().endswith(b"\0/vm/init\0")


class Daemon:
    """It has only the capabilities that the systemd unit leaves it."""

    def start(self):
        """Returns the line that it says when it is ready."""
        assert is_in_the_vm(), "eBPF is loaded only in the test VM"
        kept = UNIT.read_text().partition("CapabilityBoundingSet=")[2].partition("\n")[0]
        bounds = "-all," + kept.lower().replace("cap_", "+").replace(" ", ",")
        self.process = subprocess.Popen(
            ["setpriv", "--nnp", "--bounding-set", bounds, CHIMERA, "guard", "serve"],
            stderr=subprocess.PIPE,
            text=True,
        )
        said = self.process.stderr.readline()
        assert "the guard is listening" in said, said + self.process.stderr.read()
        return said

    def crash(self):
        self.process.kill()
        self.process.communicate()


@contextlib.contextmanager
def dummy_shadow_files():
    """The VM's /etc is the host's. Everyone can read these, so only the guard stops a guest."""
    with tempfile.TemporaryDirectory(dir="/run") as temporary:
        upper, work = Path(temporary, "upper"), Path(temporary, "work")
        upper.mkdir()
        work.mkdir()
        for path in guest_paths.SHADOW_FILES:
            (upper / os.path.basename(path).decode()).write_text("dummy\n")
        layers = f"lowerdir=/etc,upperdir={upper},workdir={work}"
        subprocess.run(["mount", "-t", "overlay", "-o", layers, "overlay", "/etc"], check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", "/etc"], check=True)


@pytest.fixture(scope="module")
def daemon():
    if not is_in_the_vm():
        pytest.skip("only `make test-vm` loads eBPF")
    # `make test-vm` has compiled the programs outside, where that is quick.
    os.makedirs(build.CACHE, exist_ok=True)
    for built in Path(sys.prefix, "guard").glob("*.o"):
        shutil.copy(built, build.CACHE)
    with dummy_shadow_files():
        running = Daemon()
        running.start()
        yield running
        running.process.terminate()
        assert running.process.communicate()[1] == ""
    assert running.process.returncode == 0
    assert not os.listdir(programs.PINS)
    assert not os.path.exists(protocol.SOCKET)


@pytest.fixture
def user_host(daemon):
    """Makes a scratch host of the ordinary user, from an engine and its files."""
    uid, gid = os.environ["CHIMERA_TEST_VM_USER"].split(":")
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as cleanup:

        def make(engine, files):
            scratch = ScratchHost(temporary, engine)
            cleanup.enter_context(scratch.cleanup)
            scratch.write(files)
            subprocess.run(["chown", "-R", f"{uid}:{gid}", temporary], check=True)
            scratch.uid = int(uid)
            scratch.prefix = ["setpriv", "--reuid", uid, "--regid", gid, "--clear-groups"]
            return scratch

        yield make
