"""Memory, processes and processors on a host that gives no cgroup.

A scratch host has no session bus, and shares its cgroup with pytest, so no host gives it one.
"""

import contextlib
import json
import os
import resource
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import chimera
from chimera.errors import SetupError
from chimera.isolation.limits import DEFAULT_PIDS, enforcer, guests
from chimera.linux import mounts
from chimera.policy.options import Policy
from support import hosts
from support.scratch import CHIMERA, NO_NAMESPACES, eventually, need, python

MB = 1 << 20
SLEEPERS = "echo kept > before; for i in $(seq 100); do sleep 60 & done"
COUNT_FORKS = """
    import os, time
    started = 0
    try:
        while started < 100:
            if not os.fork():
                time.sleep(60)
                os._exit(0)
            started += 1
    except BlockingIOError:
        print(started)
"""
# Waits until at most 49 of its children live, and prints how many do.
COUNT_SURVIVORS = """
    import os, time
    for _ in range(100):
        if not os.fork():
            time.sleep(60)
            os._exit(0)
    for _ in range(51):
        assert os.wait()[1] == 9
    time.sleep(0.2)
    print("49 live" if os.waitpid(-1, os.WNOHANG) == (0, 0) else "too many were killed")
"""


def test_sleepers_are_held_at_the_limit(each_engine, hits):
    scratch = each_engine
    is_watched = scratch.engine in NO_NAMESPACES
    program = python(COUNT_SURVIVORS if is_watched else COUNT_FORKS)
    done = scratch.run(f"echo kept > before; exec {program}", "--pids", "50")
    assert done.stdout == ("49 live\n" if is_watched else "49\n")
    assert "the process limit of 50 was reached (peak " in done.stderr
    assert "raise it with --pids" in done.stderr
    assert scratch.diff(done.id) == ["A before"]
    assert {(hit["limit"], hit["value"]) for hit in hits(scratch)} == {("pids", 50)}


def test_a_shell_that_gives_up_at_once_is_explained(scratch):
    done = scratch.chimera("run", "--pids", "50", need("dash"), "-c", SLEEPERS, status=2)
    assert "the process limit of 50 was reached (peak 50)" in done.stderr


def test_the_children_of_a_process_that_ends_during_a_census_are_counted(monkeypatch):
    keeper, init, shell, *sleepers = 10, 11, 99, 20, 21
    parents = {init: keeper, **dict.fromkeys(sleepers, shell)}

    def look_up(pid):
        parent = parents.get(pid)
        parents.update({pid: init} if pid in sleepers else {})
        return parent and guests.Guest(pid, parent, b"S", 1, 0, False)

    listed = [SimpleNamespace(name=str(pid), inode=int) for pid in (init, shell, *sleepers)]
    monkeypatch.setattr(guests, "look_up", look_up)
    with mock.patch("os.scandir", lambda _: contextlib.nullcontext(listed)):
        assert sorted(guest.pid for guest in guests.Census(keeper).take()) == sleepers


@pytest.mark.root
def test_root_is_held_too(scratch):
    done = scratch.run(f"exec {python(COUNT_SURVIVORS)}", "--pids", "50")
    assert done.stdout == "49 live\n"
    assert "raise it with --pids" in done.stderr
    assert (
        "would not enforce --pids" in scratch.run(":", "--pids=50", "--strict", status=125).stderr
    )


def test_threads_count_and_the_users_other_processes_do_not(each_engine, serve, hits):
    for _ in range(12):
        each_engine.spawn(["sleep", "60"])
    script = python("""
        import threading, time
        try:
            for _ in range(30):
                threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        except RuntimeError:
            print(threading.active_count(), flush=True)
        time.sleep(60)
    """)
    execute = serve(each_engine, "--pids", "8")
    assert execute("/bin/echo ran; :").stdout == "ran\n"
    if each_engine.engine in NO_NAMESPACES:
        assert "the process limit of 8 was reached" in execute(f"exec {script}", status=137).stderr
    else:
        client = each_engine.spawn([CHIMERA, "exec", execute.id, "sh", "-c", f"exec {script}"])
        assert client.stdout.readline() == "8\n"
        assert eventually(lambda: hits(each_engine))[0]["peak"] == 8


def test_every_sandbox_has_a_cap_that_it_cannot_lift(each_engine):
    ours = resource.getrlimit(resource.RLIMIT_NPROC)[0] % (1 << 64)
    done = each_engine.run("ulimit -Su; ulimit -Hu; refused ulimit -u unlimited", "--rm")
    soft, hard = map(int, done.stdout.split())
    assert min(DEFAULT_PIDS, ours) <= soft == hard <= ours
    assert each_engine.engine in NO_NAMESPACES or hard <= DEFAULT_PIDS + 2
    assert "chimera:" not in done.stderr


@pytest.mark.parametrize("who", ["user", pytest.param("root", marks=pytest.mark.root)])
def test_hitting_the_default_cap_is_named(scratch, who):
    """With a cap small enough to be hit safely."""
    guest = "for i in $(seq 40); do sleep 60 & done 2>/dev/null; wait"
    done = scratch.host(
        python(f"""
            import sys
            sys.path[:0] = {[chimera.__path__[0] + "/..", *sys.path]}
            from chimera import cli
            from chimera.isolation import limits
            limits.DEFAULT_PIDS = 20
            cli.execute(["run", "--rm", "--timeout", "4", "bash", "-c", {guest!r}])
        """)
    )
    assert "the process limit of 20 was reached" in done.stderr


def test_a_lower_limit_of_the_users_own_stays(scratch):
    scratch.prefix = ["bash", "-c", 'ulimit -u 3000; exec "$@"', "bash"]
    assert scratch.run("ulimit -Hu", "--pids", "5000").stdout == "3000\n"


@pytest.mark.slow
def test_small_go_and_node_programs_run(each_engine, small_go):
    node = f"{need('node')} -e 'setTimeout(() => console.log(\"node\"), 100)'"
    done = each_engine.run(f"{small_go}; {node}", "--mem", "256M")
    assert done.stdout == "go\nnode\n"
    assert "was reached" not in done.stderr


@pytest.fixture(scope="session")
def small_go(tmp_path_factory):
    directory = tmp_path_factory.mktemp("go")
    (directory / "main.go").write_text(
        'package main\nimport "syscall"\n'
        "func main() { syscall.Nanosleep(&syscall.Timespec{Nsec: 1e8}, nil)\n"
        'syscall.Write(1, []byte("go\\n")) }'
    )
    env = {"PATH": os.environ["PATH"], "HOME": str(directory), "GOTOOLCHAIN": "local"}
    subprocess.run(
        [need("go"), "build", "-o", "small", "main.go"], cwd=directory, env=env, check=True
    )
    return directory / "small"


def test_real_use_is_stopped_with_the_reason(each_engine, hog, hits):
    done = each_engine.run(f"touch before; exec {hog} private 512 60", "--mem=256M", status=137)
    assert "the memory limit of 256M was reached (peak " in done.stderr
    assert "so a process was killed; raise it with --mem" in done.stderr
    (hit,) = hits(each_engine)
    assert 256 * MB == hit["value"] < hit["peak"] < 600 * MB
    assert each_engine.diff(done.id) == ["A before"]


def test_what_is_reserved_or_shared_is_not_counted_over(each_engine, hog):
    ways = ["reserved 4096", *(f"{how} 40" for how in ("forked", "vforked", "mapped-memfd"))]
    script = "; ".join(f"{hog} {way} 0.12" for way in [*ways, "mapped-shm 40"])
    assert each_engine.run(script, "--mem", "64M", "--rm").stdout == "held\n" * 5


def test_memory_outside_the_heap_counts(each_engine, hog):
    script = f"for how in shared memfd; do {hog} $how 96 60 || echo $?; done"
    done = each_engine.run(script, "--mem", "64M", "--rm")
    assert done.stdout == "137\n137\n"
    assert "a process was killed (2 times)" in done.stderr


def test_files_in_memory_count(kernel):
    done = kernel.run("head -c 96M /dev/zero > /dev/shm/a; sleep 60", "--mem=64M", status=137)
    assert "the memory limit of 64M was reached" in done.stderr


def test_a_private_tmp_counts(kernel):
    script = "head -c 96M /dev/zero > /var/tmp/a || :; sleep 60"
    done = kernel.run(script, "--mem=64M", "--tmpfs", "/var/tmp", status=137)
    assert "the memory limit of 64M was reached" in done.stderr


def test_a_warm_sandbox_is_limited_as_a_whole(each_engine, hog, serve):
    execute = serve(each_engine, "--mem", "64M")
    said = [execute(f"exec {hog} private 96 60", status=137).stderr for _ in range(2)]
    assert all("the memory limit of 64M was reached" in each for each in said)
    assert execute("true").stderr == ""
    # Either would fit alone. The one that the first command leaves behind is the larger.
    execute(f"({hog} private 50 60; echo $? > status) >/dev/null 2>&1 &")
    wait = "until [ -s status ]; do sleep 0.02; done; cat status"
    assert execute(f"{hog} private 25 60 >/dev/null 2>&1 & {wait}").stdout == "137\n"


def test_processors_are_given_whole_and_taken_back(each_engine):
    script = python("""
        import os, time
        print(len(os.sched_getaffinity(0)))
        os.sched_setaffinity(0, range(os.cpu_count()))
        while len(os.sched_getaffinity(0)) > 1:
            time.sleep(0.01)
    """)
    done = each_engine.run(script, "--cpu", "1.5", "--rm")
    assert done.stdout == "1\n"
    assert "--cpu 1.5 counts as 1" in done.stderr
    assert "Chimera pins the sandbox" in done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--io-rbps 1M", "only a cgroup can enforce --io-rbps, but "),
        ("--io-wbps 1M", "only a cgroup can enforce --io-wbps, but "),
        ("--cpu 0.5", "give --cpu 1"),
        ("--strict --mem 1G", "the kernel would not enforce --mem: "),
        ("--strict --cpu 1", "the kernel would not enforce --cpu: "),
        ("--strict --disk 1G", "the kernel does not enforce --disk"),
    ],
)
def test_what_cannot_be_enforced_is_refused(scratch, flags, words):
    done = scratch.run("echo ran", *flags.split(), status=125)
    assert words in done.stderr
    assert (done.stdout, scratch.workspaces()) == ("", [])


def test_strict_accepts_a_limit_that_the_kernel_holds(scratch):
    done = scratch.run("echo ran", "--strict", "--pids", "50", "--rm")
    assert (done.stdout, done.stderr) == ("ran\n", "")


def test_doctor_says_how_each_limit_is_enforced(scratch):
    def limits():
        found = json.loads(scratch.chimera("doctor", "--json", status=None).stdout)
        assert [each["verdict"] for each in found if each["name"] == "cgroup"] == ["no"]
        return "\n".join(each["detail"] for each in found if each["name"] == "limits")

    assert "RLIMIT_NPROC enforces --pids\nChimera watches --mem, --disk" in limits()
    hosts.without_namespaces(scratch)
    assert "Chimera watches --mem, --pids, --disk" in limits()


def test_a_grant_that_shows_the_cgroups_is_refused():
    def check(point, granted):
        table = mounts.parse(b"1 0 0:1 / %s rw - cgroup2 cgroup2 rw\n" % point)
        enforcer.check_out_of_reach(SimpleNamespace(policy=Policy(rw=(granted,)), mounts=table))

    check(b"/sys/fs/cgroup", b"/")
    check(b"/mnt/groups", b"/mnt/other")
    for granted in (b"/mnt", b"/mnt/groups/user"):
        with pytest.raises(SetupError, match="would let guests lift their limits"):
            check(b"/mnt/groups", granted)
