"""Limits under cgroup v2. These make cgroups, so they run only in the test VM."""

import os
import shlex
from pathlib import Path

import pytest

from support.scratch import BARE, IN_PROCESS, RESTRICTED, eventually, need

DELEGATED = os.environ.get("CHIMERA_TEST_CGROUP")
pytestmark = [
    pytest.mark.core,
    pytest.mark.skipif(not DELEGATED, reason="only `make test-vm` has cgroups to spare"),
]

MB = 1 << 20
HOG = "exec dd if=/dev/zero of=/dev/null bs=512M count=1"
# dash exits when it cannot fork, so it does that in a subshell, which is one of the 50.
SLEEPERS = "(for i in $(seq 100); do sleep 600 >/dev/null 2>&1 & echo; done) | wc -l"


def below(directory):
    return sorted(path.name for path in directory.iterdir() if path.is_dir())


def enter(directory):
    return ["sh", "-c", f'echo $$ > {directory}/cgroup.procs && exec "$@"', "sh"]


def delegate(scratch):
    """Every program of the scratch host starts in a cgroup that is the test's own."""
    directory = Path(DELEGATED) / os.urandom(4).hex()
    directory.mkdir()
    scratch.prefix = enter(directory)
    return directory


def counter(path, key):
    words = path.read_text().split()
    return int(words[words.index(key) + 1])


def as_found(directory):
    return not below(directory) and not (directory / "cgroup.subtree_control").read_text().strip()


def test_the_kernel_holds_a_warm_sandbox_to_every_limit(kernel, serve, hits):
    own = delegate(kernel)
    limits = "--mem 64M --pids 50 --cpu 0.5 --io-rbps 256K --io-wbps 256K --strict"
    execute = serve(kernel, *limits.split())
    kernel.prefix = []
    (guests,) = own.glob("*/guests")

    done = execute(f"echo kept > before; {HOG}", status=137)
    assert "the memory limit of 64M was reached (peak 64M)" in done.stderr
    assert (guests / "memory.swap.max").read_text() == "0\n"
    assert (guests / "cpu.max").read_text() == "50000 100000\n"
    assert counter(guests / "cpu.stat", "nr_throttled") > 0

    direct = "dd bs=16k count=48 status=none"
    done = execute(
        f"{direct} if=/dev/zero of=data oflag=direct; {direct} if=data of=/dev/null iflag=direct"
    )
    assert "rbps=262144 wbps=262144" in (guests / "io.max").read_text()
    assert "the disk writing limit of 256K/s was reached" in done.stderr
    assert "memory" not in done.stderr

    done = execute(SLEEPERS)
    assert done.stdout == "47\n"  # and two shells, and wc
    assert "the process limit of 50 was reached (peak 50)" in done.stderr

    kernel.chimera("stop", execute.id)
    execute.server.wait()
    peaks = {hit["limit"]: hit["peak"] for hit in hits(kernel)}
    assert set(peaks) == {"mem", "pids", "cpu", "io_rbps", "io_wbps"}
    assert max(peaks["io_rbps"], peaks["io_wbps"]) < 400 * 1024  # of 768K, if not held back
    assert kernel.diff(execute.id) == ["A before", "A data"]
    assert as_found(own)


@pytest.mark.parametrize("kind", ["engine=kernel", *(f"engine={e}" for e in (RESTRICTED, BARE))])
def test_a_guest_can_neither_leave_nor_edit_its_cgroup(scratch, kind):
    scratch.engine = kind.partition("=")[2]  # spelled so that the VM spares none of them
    if scratch.engine not in ("kernel", *IN_PROCESS):
        pytest.skip("this engine needs x86-64")
    own = delegate(scratch)
    script = f"""
        cd {own}/chimera-*-*/guests; read limit < memory.max; echo $limit
        if echo max > memory.max; then exit 1; fi
        if echo $$ > ../keeper/cgroup.procs; then exit 1; fi
        if echo -memory > ../cgroup.subtree_control; then exit 1; fi
        {HOG}
    """
    done = scratch.call([*scratch.launcher("--mem", "64M"), "sh", "-c", script], status=137)
    assert done.stdout == f"{64 * MB}\n"
    assert "the memory limit of 64M was reached" in done.stderr
    assert "watches" not in done.stderr
    assert as_found(own)


def test_no_cgroup_outlives_a_killed_supervisor(kernel):
    own = delegate(kernel)
    (own / "chimera-4194305-0badc0de/guests").mkdir(parents=True)  # of a pid that cannot exist
    guest = kernel.start("--pids", "50")
    assert [name.split("-")[1] for name in below(own)] == [str(guest.process.pid), "supervisor"]
    guest.process.kill()
    eventually(lambda: as_found(own), "the removal of the cgroups")


def test_a_systemd_user_scope_serves_where_the_cgroup_is_shared(kernel):
    managed, runtime, units = delegate(kernel), kernel.root / "run", kernel.root / "units"
    runtime.mkdir(0o700)
    units.mkdir()
    bus = f"{need('dbus-daemon')} --session --address=systemd: --nofork --systemd-activation"
    plain = "[Unit]\nDefaultDependencies=no\n"
    (units / "dbus.socket").write_text(f"{plain}[Socket]\nListenStream=%t/bus\n")
    (units / "dbus.service").write_text(
        f"{plain}Requires=dbus.socket\n[Service]\nExecStart={bus}\n"
    )
    kernel.env["XDG_RUNTIME_DIR"] = str(runtime)
    directories = ("UNIT", "GENERATOR", "ENVIRONMENT_GENERATOR")
    env = {**kernel.env, **{f"SYSTEMD_{each}_PATH": str(runtime) for each in directories}}
    argv = [need("/lib/systemd/systemd"), "--user", "--unit=dbus.service"]
    manager = kernel.spawn(argv, env={**env, "SYSTEMD_UNIT_PATH": str(units)})
    kernel.cleanup.callback((managed / "cgroup.kill").write_text, "1")
    kernel.prefix = []
    asking = shlex.split("busctl --user status org.freedesktop.systemd1")

    def is_up():
        assert manager.poll() is None, manager.stderr.read()
        return kernel.call(asking, status=None).returncode == 0

    eventually(is_up, "the user's systemd")
    script = f"ls -d {managed}/*/chimera-*.scope/guests || ls -d {managed}/chimera-*/guests; {HOG}"
    done = kernel.run(script, "--mem", "64M", "--strict", status=137)
    assert "the memory limit of 64M was reached (peak 64M)" in done.stderr
    scope = Path(done.stdout.strip()).parent
    assert scope.suffix == ".scope"
    eventually(lambda: not scope.exists(), "the removal of the scope")


@pytest.mark.root
def test_root_is_held_below_its_own_cgroup(kernel):
    top = Path(DELEGATED).parent
    before, kernel.prefix = below(top), enter(top)
    script = f"""
        for each in {top}/chimera-*/guests; do if echo max > $each/pids.max; then exit 1; fi; done
        {SLEEPERS}
    """
    done = kernel.chimera("run", "--pids", "50", "--strict", "sh", "-c", script)
    assert done.stdout == "47\n"
    assert "the process limit of 50 was reached" in done.stderr
    assert below(top) == before
