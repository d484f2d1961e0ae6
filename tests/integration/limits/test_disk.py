"""--disk. Each flood is bounded, and waits afterwards to be ended."""

import pytest

from support.scratch import BARE, python

MB = 1 << 20
ENDED = "so the sandbox was ended; raise it with --disk"
FLOODS = {
    "one write": python("import os; os.write(os.open('big', 65), bytes(24 << 20))") + " || :",
    "small files": "mkdir d; cd d; for i in $(seq 1200); do : > $i; done",
    "deleted files": "for n in 3 4 5; do eval exec $n'>f'; rm f; head -c 2M /dev/zero >&$n; done",
    "closed folder": "mkdir -m 300 d; "
    "while [ $((i += 1)) -lt 200 ]; do head -c 1M /dev/zero > d/$i; sleep 0.01; done",
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_ends_the_sandbox_and_keeps_the_workspace(each_engine, hits, flood):
    script = f"echo kept > before; {FLOODS[flood]}; sleep 60"
    done = each_engine.run(script, "--disk", "4M", status=137)
    assert "the disk limit of 4M was reached (peak " in done.stderr
    assert ENDED in done.stderr
    (hit,) = hits(each_engine)
    assert hit["peak"] > hit["value"] == 4 * MB
    assert each_engine.diff(done.id, "before") == ["A before"]


def test_one_huge_fallocate_is_refused(each_engine):
    script = "fallocate -l 1M small; refused fallocate -l 64M big; stat -c %b big"
    if each_engine.engine != BARE:  # which has only RLIMIT_FSIZE
        script += (
            "; refused fallocate --keep-size -l 64M big; stat -c %b big; fallocate -p -l 8G small"
        )
    done = each_engine.run(script, "--disk", "4M")
    assert set(done.stdout.split()) == {"0"}


def test_only_what_the_workspace_stores_counts(each_engine):
    shared = each_engine.home / "shared"
    shared.mkdir()
    script = f"""
        truncate -s 1G sparse; head -c 2M /dev/zero > a; ln a b; ln a c
        exec 3> {shared}/gone; rm {shared}/gone; head -c 6M /dev/zero >&3
        head -c 6M /dev/zero > {shared}/big; sleep 0.2; rm sparse
    """
    done = each_engine.run(script, "--disk", "4M", "--rw", shared)
    assert "--disk" not in done.stderr
    assert (shared / "big").stat().st_size == 6 * MB


def test_a_full_workspace_can_be_tidied_but_not_grown(scratch):
    full = scratch.run("head -c 6M /dev/zero > big").id
    grow = "head -c 1M /dev/zero > more; sleep 60"
    assert ENDED in scratch.run(grow, "-w", full, "--disk", "4M", status=137).stderr
    assert ENDED not in scratch.run("sleep 0.1; rm big more; echo a > small", "-w", full).stderr
    assert scratch.diff(full) == ["A small"]


def test_a_warm_sandbox_adds_its_commands_up(scratch, serve):
    execute = serve(scratch, "--disk", "4M")
    assert execute("head -c 3M /dev/zero > a").stderr == ""
    assert ENDED in execute("head -c 3M /dev/zero > b; sleep 60", status=137).stderr
    assert ENDED in execute.server.communicate()[1]
    assert scratch.diff(execute.id) == ["A a", "A b"]
