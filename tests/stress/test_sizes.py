"""Huge sparse files, very many files, and very deep trees."""

import pytest

from stress.shared import IS_FULL_SIZE, PATIENCE, refusal, whole_life, workspace
from support.scratch import python

pytestmark = [pytest.mark.long, pytest.mark.timeout(4 * PATIENCE)]

SPARSE = 10 << 30
FILES = 500_000 if IS_FULL_SIZE else 400
LEVELS = 1000 if IS_FULL_SIZE else 40

STRETCHES = """
    import os
    for name in sorted(os.listdir()):
        fd, end = os.open(name, os.O_RDONLY), 0
        print(name, os.fstat(fd).st_size)
        while end < os.fstat(fd).st_size:
            try:
                start = os.lseek(fd, end, os.SEEK_DATA)
            except OSError:
                break
            end = os.lseek(fd, start, os.SEEK_HOLE)
            assert end - start < 1 << 24, f"{name} has lost its holes"
            if data := os.pread(fd, end - start, start).strip(b"\\0"):
                print(start >> 24, data)
"""


def test_sparse_files(each_engine):
    scratch = each_engine
    poke = "poke() { printf $2 | dd of=$1 bs=1M seek=$3 conv=notrunc status=none; }"
    scratch.host(f"""{poke}
        for name in edited renamed gone; do
            truncate -s {SPARSE} $name; poke $name $name 5000
        done
    """)
    script = f"""{poke}
        poke edited guest 9000; mv renamed moved; rm gone
        truncate -s {SPARSE} made; poke made new 7000
    """

    def takes_no_room():
        assert int(scratch.host(f"du -sm {scratch.root}").stdout.split()[0]) < 20

    changes = whole_life(scratch, script, python(STRETCHES), takes_no_room)
    assert changes == ["M edited", "D gone", "A made", "A moved", "D renamed"]


def test_the_holes_of_a_file_are_never_read(scratch):
    """Reading these would take hours."""
    scratch.host("truncate -s 900G touched; echo end >> touched")
    assert scratch.diff(scratch.run("touch touched; cp touched copy", "--name", "job").id) == [
        "A copy"
    ]
    assert "copy" in scratch.chimera("workspace", "diff", "job", "--patch").stdout
    workspace(scratch, "push", "job", f"file://{scratch.root}/bucket")
    assert "FILE.tar may do" in refusal(scratch, "workspace export job ../work.db")


def test_an_archive_keeps_the_largest_holes(scratch):
    """It has room for 16,384."""
    script = """
        import os
        fd = os.open("riddled", os.O_WRONLY | os.O_CREAT)
        for offset in (*range(0, 16400 << 13, 1 << 13), 10 << 30):
            os.pwrite(fd, b"%d" % offset, offset)
    """
    scratch.run(python(script), "--name", "job")
    workspace(scratch, "export", "job", "../work.tar")
    assert (scratch.home / "work.tar").stat().st_size < 70 << 20
    look = "head -c 130M riddled | cksum; tail -c 11 riddled"
    copy = workspace(scratch, "import", "../work.tar")
    assert scratch.run(look, "-w", copy).stdout == scratch.run(look, "-w", "job").stdout


FILL = """
    import os, sys
    for n in range(int(sys.argv[2])):
        folder = sys.argv[1] if n % 2 else f"{sys.argv[1]}/folder{n // 200}"
        if n % 200 == 0:
            os.makedirs(folder)
        with open(f"{folder}/{n}", "w") as file:
            file.write(str(n) * (n % 100 == 0))
"""


def test_many_files(each_engine):
    """Half of each lot is in one directory."""
    each_engine.host(python(FILL, "old", FILES // 10), timeout=PATIENCE)
    each_engine.host(python(FILL, "gone", FILES // 10), timeout=PATIENCE)
    script = f"mv old moved; rm -r gone; {python(FILL, 'made', FILES)}"
    look = "find . -type f -printf '%p %s\\n' | LC_ALL=C sort | cksum"
    changes = whole_life(each_engine, script, look)
    assert [line for line in changes if line[0] != "A"] == ["D gone", "D old"]
    assert len(changes) > FILES + FILES // 10


DIG = """
    import os, sys
    top, name, levels, text = sys.argv[1:]
    for each in [top, *[name] * int(levels)]:
        os.path.isdir(each) or os.mkdir(each)
        os.chdir(each)
    with open("file", "a") as file:
        file.write(text)
"""
DESCRIBE = "find . -type f -printf '%d %s %f\\n' | sort; find . | LC_ALL=C sort | cksum"


def _dig(top, name, text, levels=LEVELS):
    return python(DIG, top, name, levels, text)


def _deep_life(scratch, name):
    scratch.host("; ".join(_dig(top, name, "host") for top in ("edited", "old", "gone")))
    script = f"{_dig('edited', name, 'guest')}; {_dig('made', name, 'new')}"
    changes = whole_life(scratch, f"{script}; mv old moved; rm -r gone", DESCRIBE)
    bottom = f"/{name}" * LEVELS + "/file"
    assert [line for line in changes if line[0] != "A"] == [f"M edited{bottom}", "D gone", "D old"]
    assert {f"A made{bottom}", f"A moved{bottom}"} < set(changes)


def test_a_deep_tree(each_engine):
    _deep_life(each_engine, "d")


LONG = "n" * (6000 // LEVELS)


def test_a_tree_past_path_max(kernel):
    _deep_life(kernel, LONG)


def test_the_runtime_stops_at_path_max_and_loses_nothing(in_process):
    scratch = in_process
    scratch.host(_dig("old", LONG, "host"))
    script = f"echo work > kept; refused mv old moved; refused {_dig('made', LONG, 'new')}"
    done = scratch.run(script, timeout=PATIENCE)
    assert done.stderr.count("File name too long") == 2
    workspace(scratch, "apply", done.id)
    assert scratch.host("cat kept; find old -name file -execdir cat {} +").stdout == "work\nhost"


def test_more_levels_than_python_has_frames(scratch):
    changes = whole_life(scratch, _dig("made", "d", "new", 1010), DESCRIBE)
    assert len(changes) == 1012
