"""When the machine runs out of memory, guests are killed first, and Chimera is not."""

import os
from pathlib import Path

import pytest

from support.scratch import python

HOLD = "import sys; held = b'x' * (int(sys.argv[1]) << 20); print(flush=True); sys.stdin.read()"


def score(pid):
    return Path(f"/proc/{pid}/oom_score_adj").read_text()


def test_only_guests_have_the_highest_score(each_engine):
    guest = each_engine.start()
    assert guest.ask("cat /proc/self/oom_score_adj") == "1000\n"
    supervisor = guest.process.pid
    (keeper,) = each_engine.call(["pgrep", "-P", str(supervisor)]).stdout.split()
    assert score(supervisor) == score(keeper) == score("self")


def test_a_warm_sandboxs_commands_have_it(each_engine, serve):
    assert serve(each_engine)("cat /proc/self/oom_score_adj").stdout == "1000\n"


@pytest.mark.root
def test_roots_guests_have_it(each_engine):
    assert each_engine.run("cat /proc/self/oom_score_adj").stdout == "1000\n"


@pytest.mark.core
def test_a_guest_is_killed_before_a_larger_process_of_the_hosts(scratch):
    if not Path("/proc/1/cmdline").read_bytes().endswith(b"\0/vm/init\0"):
        pytest.skip("only `make test-vm` runs out of memory")
    megabytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    hosts = scratch.spawn(["sh", "-c", "exec " + python(HOLD, megabytes * 3 // 5)])
    assert hosts.stdout.readline() == "\n"
    done = scratch.run(f"echo kept > before; exec {python(HOLD, megabytes // 2)}", status=137)
    assert hosts.poll() is None
    assert scratch.diff(done.id) == ["A before"]
