"""A copy that the guest never changed does not shadow the host's later edits."""

import pytest

from chimera import Sandbox
from support.workspaces import LINES, read, refused, running

WATCH = (
    "python3 -Sc 'import ctypes; c = ctypes.CDLL(None); "
    'c.inotify_add_watch(c.inotify_init(), b"watched", 2)\''
)
NAMES = ("watched", "touched", "opened", "rewritten", "deleted", "dir/deleted")
COPY = f"{WATCH}; touch touched deleted dir/deleted; : >> opened; sed -i '' rewritten"
EDIT = "for f in watched touched opened rewritten; do echo later >> $f; done; rm -r deleted dir"
LOOK = "cat watched touched opened rewritten; test ! -e deleted"
SEEN = "old\nlater\n" * 4


def test_in_a_later_run(each_engine):
    scratch = each_engine
    scratch.write(dict.fromkeys((*NAMES, "stamp", "edited"), "old\n"))
    workspace = scratch.run(COPY + "; touch -d @7 stamp; echo new > edited").id
    scratch.host(EDIT + "; echo host > edited")

    later = scratch.run(LOOK + "; test ! -e dir; stat -c %Y stamp; cat edited", "-w", workspace)

    assert later.stdout == SEEN + "7\nnew\n"
    scratch.run("echo guest > touched", "-w", workspace)
    scratch.apply(workspace, "touched")
    assert read(scratch, "touched") == "guest\n"


@pytest.mark.parametrize("rm", [False, True])
@pytest.mark.parametrize("engine", ["kernel", "dispatch"])
def test_in_a_later_command(entered, engine, rm):
    entered.write(dict.fromkeys(NAMES, "old\n"))
    with Sandbox(engine=engine, rm=rm) as box:
        box.run(["sh", "-ec", COPY], check=True)
        entered.host(EDIT)

        assert box.run(["sh", "-ec", LOOK], capture_output=True, check=True).stdout == SEEN.encode()
        assert box.workspace.diff() == []
        box.run(["sh", "-c", "echo guest >> touched"], check=True)
        box.workspace.apply()
    assert read(entered, "touched") == "old\nlater\nguest\n"


def test_within_a_command(each_engine):
    each_engine.write({"notes": LINES, "held": "old\n"})
    with running(each_engine) as guest:
        guest.do("touch notes; seen=$(cat notes); exec 5>> held")
        guest.wait_for_base("notes")
        each_engine.host("echo mine | tee -a held notes")

        guest.do("timeout 20 sh -c 'until grep -q mine notes; do sleep 0.05; done'")
        assert each_engine.diff(guest.id) == []
        guest.do('echo guest >&5; echo "$seen guest" > notes')

    assert refused(each_engine, guest.id).count("conflict: ") == 2


def test_a_guest_that_puts_the_old_content_back_keeps_it(each_engine):
    each_engine.write({"a": "old\n", "b": "old\n"})
    with running(each_engine) as guest:
        guest.wait_for_survey()
        guest.do("touch b")
        each_engine.host("echo mine > a; sleep 0.02")
        guest.do("echo old > a")
        each_engine.host("echo mine > b")
        guest.do("timeout 20 sh -c 'until grep -q mine b; do sleep 0.05; done'; grep old a")


@pytest.mark.parametrize("when", ["run", "command", "beside a hidden file"])
def test_an_index_that_git_status_refreshed(each_engine, when):
    scratch = each_engine
    scratch.write(dict.fromkeys(("mine", "theirs", "hidden"), "0\n"))
    scratch.host("git init -q . && git add -A && git commit -qm0 && touch -d '1 minute ago' theirs")
    fix = "echo fix > mine; git commit -qam fix"
    if when == "run":
        workspace = scratch.run("git status").id
        scratch.host(fix)
        assert scratch.run("git show :mine", "-w", workspace).stdout == "fix\n"
    else:
        with running(scratch, *([] if when == "command" else ["--hide", "hidden"])) as guest:
            guest.do("git status")
            scratch.host(fix)
            guest.do("git show :mine | grep fix || (sleep 2; git show :mine | grep fix)")
            guest.do('test -z "$(git status -s hidden)"')
        assert scratch.diff(guest.id) == []
