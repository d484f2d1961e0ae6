"""With no --disk, a sandbox is ended before it fills the state directory's file system.

That is a small tmpfs in a private namespace. Each flood is bounded, and then waits to be ended.
"""

import pytest

from chimera.isolation.limits.reserve import BYTES, INODES, Gauge
from support import hosts
from support.scratch import python

MB, GB = 1 << 20, 1 << 30
ENDED = "so it was ended; free some space, set CHIMERA_HOME to a larger disk, or allow more with"
# The file system has 64M and 2,000 inodes, so the reserves are 16M and 500.
WRITE = """
    import os, sys, time
    def write(fd, megabytes):
        for _ in range(megabytes):
            os.write(fd, bytes(1 << 20))
            time.sleep(0.002)
    def create(name):
        return os.open(name, os.O_WRONLY | os.O_CREAT)
    exec(sys.argv[1])
    time.sleep(60)
"""
FLOODS = {
    "one file": "write(create('big'), 58)",
    "closed files": "for n in range(58): fd = create(f'f{n}'); write(fd, 1); os.close(fd)",
    "inodes": "for n in range(1700): os.close(create(f'f{n}'))",
    "deleted file": "fd = create('gone'); os.unlink('gone'); write(fd, 58)",
    "small fallocates": "for n in range(58): os.posix_fallocate(create(f'f{n}'), 0, 1 << 20)",
    "closed folder": "os.mkdir('d', 0o300)\n"
    "for n in range(58): fd = create(f'd/{n}'); write(fd, 1); os.close(fd)",
}


def small_disk(scratch):
    return hosts.small_state_directory(scratch, "64m,nr_inodes=2000")


def fill(admin, scratch, megabytes):
    admin.ask(f"head -c {megabytes}M /dev/zero >> {scratch.state}/somebody-elses")


def events(scratch, admin):
    return admin.ask(f"grep -h '\"limit\"' {scratch.state}/workspaces/*/events.jsonl").splitlines()


@pytest.mark.long
@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_is_ended_and_can_be_reviewed(each_engine, flood):
    admin = small_disk(each_engine)
    done = each_engine.run(f"echo kept > before; {python(WRITE, FLOODS[flood])}", status=137)
    assert ENDED in done.stderr
    (event,) = events(each_engine, admin)
    assert ("inode_reserve" if flood == "inodes" else "disk_reserve") in event
    assert each_engine.diff(done.id, "before") == ["A before"]


def test_a_flood_of_a_host_file_on_that_disk(scratch):
    admin = small_disk(scratch)
    script = python(WRITE, "write(1, 54); time.sleep(0.3); write(1, 7)")
    words = [*scratch.launcher(), "sh", "-c", script]
    done = scratch.call(["sh", "-c", f'"$@" > {scratch.state}/log', "-", *words], status=137)
    assert ENDED in done.stderr
    assert "disk_reserve" in events(scratch, admin)[0]


def test_fallocate_cannot_take_the_reserve(each_engine):
    small_disk(each_engine)
    script = f"""
        refused fallocate -l 60M huge
        for n in 1 2 3 4 5 6; do fallocate -l 10M f$n || break; done; echo $n
        fallocate -l 10M f1; fallocate -p -l 8G f1; fallocate -l 10M f7
        fallocate -l 32M {each_engine.home}/elsewhere/file
    """
    (each_engine.home / "elsewhere").mkdir()
    done = each_engine.run(script, "--rw", each_engine.home / "elsewhere")
    assert done.stdout == "5\n"
    assert "No space left on device" in done.stderr
    assert "allocating 10M would have left less than 16M" in done.stderr
    assert "so it was refused (2 times)" in done.stderr


def test_a_guest_is_not_ended_for_what_others_write(each_engine):
    admin = small_disk(each_engine)
    guest = each_engine.start()
    guest.ask("head -c 24M /dev/zero > earlier; sleep 0.2")
    for megabytes in (26, 8, 4):
        fill(admin, each_engine, megabytes)
        guest.ask("echo more >> small; sleep 0.1")
    assert "disk" not in guest.finish()


def test_a_disk_that_was_nearly_full_allows_small_work_but_no_flood(scratch):
    admin = small_disk(scratch)
    fill(admin, scratch, 50)
    assert "disk" not in scratch.run("head -c 3M /dev/zero > small; sleep 0.2").stderr
    assert ENDED in scratch.run(python(WRITE, "write(create('big'), 9)"), status=137).stderr


def test_the_hints(scratch):
    small_disk(scratch)
    ended = scratch.run(python(WRITE, FLOODS["one file"]), "--strict", status=137)
    assert ENDED in ended.stderr
    scratch.run("sleep 0.1; rm big", "-w", ended.id)
    allowed = scratch.run("fallocate -l 56M big; sleep 0.2", "--disk", "60M")
    assert scratch.diff(allowed.id) == ["A big"]


def test_a_warm_sandbox_adds_its_commands_up(scratch, serve):
    small_disk(scratch)
    execute = serve(scratch)
    assert execute("head -c 30M /dev/zero > a").stderr == ""
    assert ENDED in execute("head -c 26M /dev/zero > b; sleep 60", status=137).stderr
    assert ENDED in execute.server.communicate()[1]
    assert scratch.diff(execute.id) == ["A a", "A b"]


@pytest.mark.parametrize(
    ("total", "free", "reserve"),
    [
        (1000 * GB, 500 * GB, 2 * GB),
        (20 * GB, 10 * GB, GB),
        (2 * GB, 2 * GB, 256 * MB),
        (64 * MB, 64 * MB, 16 * MB),
        (1000 * GB, GB, 512 * MB),
        (0, 0, 0),
    ],
)
def test_the_size_of_the_reserve(total, free, reserve):
    assert Gauge(BYTES, total, free, 0, 0).reserve == reserve


def test_touching_a_large_file_is_not_filling_the_disk():
    gauge = Gauge(BYTES, 1000 * GB, 100 * GB, 0, 0)
    assert gauge.is_low(GB, 1)
    assert not gauge.blames(GB, used=5 * GB, recent=5 * GB)
    gauge.restart(GB, 5 * GB, 1)
    assert gauge.is_low(500 * MB, 2)
    assert not gauge.blames(500 * MB, used=5 * GB + MB, recent=5 * GB)
    assert gauge.blames(500 * MB, used=5 * GB + 400 * MB, recent=5 * GB)


def test_a_tree_too_large_to_count_is_judged_when_half_the_reserve_has_gone():
    gauge = Gauge(INODES, 16_000_000, 15_000_000, 0, 0)
    assert not gauge.blames(90_000, used=200_000, recent=1)
    assert not gauge.blames_unfinished(90_000, used=200_000, recent=1)
    assert not gauge.blames_unfinished(40_000, used=200_000, recent=0)
    assert gauge.blames_unfinished(40_000, used=200_000, recent=1)
