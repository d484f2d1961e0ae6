"""ACLs survive a move and an apply, and access never widens."""

import pytest

from support.workspaces import undo

BEFORE = """
mkdir -p dir/inner shared; echo plain > plain; echo old > shared/old; echo over > over
for f in file edited kept dir/inner/file; do echo $f > $f; chmod 600 $f; done
setfacl -m g::-,u:1:rw file edited kept dir/inner/file
setfacl -m g::-,g:2:rx dir dir/inner; setfacl -dm u:1:r dir/inner; setfacl -dm u:3:rw shared
echo replaced > replaced; setfacl -m u:4:r replaced
"""
WORK = """
mv file moved; mv edited also-moved; echo more | tee -a also-moved kept shared/old
mv dir folder; echo new > folder/inner/new; mv plain shared; mv over replaced
mkdir shared/made; echo new | tee shared/new shared/made/new
"""
LIST = "find . -mindepth 1 | sort | xargs getfacl -n"


def test_they_end_as_they_would_natively(each_engine):
    scratch, native = each_engine, each_engine.root / "native"
    native.mkdir()
    scratch.host(BEFORE + WORK, cwd=native)
    before = scratch.host(BEFORE + LIST).stdout
    workspace = scratch.run(WORK).id

    scratch.apply(workspace)

    assert scratch.host(LIST).stdout == scratch.host(LIST, cwd=native).stdout
    undo(scratch, workspace)
    assert scratch.host(LIST).stdout == before


@pytest.mark.parametrize("edit", ["true", "echo more >> moved"])
@pytest.mark.parametrize(
    ("out", "back", "place"),
    [("export", "import", "work.tar"), ("export", "import", "work.db"), ("push", "pull", "a/work")],
)
def test_they_survive_a_transfer(scratch, edit, out, back, place):
    wanted = scratch.host(
        BEFORE + "chmod u-w file dir/inner; getfacl -cn file dir dir/inner"
    ).stdout
    work = f"mv file moved; chmod u+w moved; {edit}; chmod u-w moved; mv dir folder"
    (scratch.root / "a").mkdir()
    place = f"{'file://' if out == 'push' else ''}{scratch.root}/{place}"
    scratch.chimera("workspace", out, scratch.run(work).id, place)

    scratch.apply(scratch.chimera("workspace", back, place).stdout.strip())

    assert scratch.host("getfacl -cn moved folder folder/inner").stdout == wanted


def test_a_guest_gives_nobody_rights_that_a_review_would_not_show(each_engine):
    each_engine.host("echo old > old; chmod 600 old")
    script = "umask 77; echo new > new; mkdir dir; setfacl -m u:$(id -u):rw old new dir"

    each_engine.apply(each_engine.run(script + "; setfacl -dm u:$(id -u):rw dir").id)

    lines = each_engine.host("getfacl -cn old new dir").stdout.split()
    assert {line[-3:] for line in lines if "user::" not in line and "mask" not in line} == {"---"}
