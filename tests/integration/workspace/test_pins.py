"""A pinned workspace sees the project as it was, whatever the host does."""

import os

import pytest

from chimera import Sandbox
from chimera.errors import SetupError
from chimera.workspace.pins import pin_store, pinning
from support.workspaces import LINES

SEED = "git init -q -b main . && git add -A && git commit -qm first"
LOOK = """
    grep -r ^ . --exclude-dir=.git --exclude-dir=node_modules | sort
    git status -sb; git log --oneline; git show side:a
"""
MOVE_ON = """
    echo in-place >> a; git commit -qam later; git checkout -qb other; echo new > new; rm -r dir
    git add -A; git commit -qm other; git branch -qD main side
    git reflog expire --expire=now --all; git gc -q --prune=now
"""
MANY = "mkdir -p node_modules/x; (cd node_modules/x; touch $(seq 300))"


def seeded(scratch):
    scratch.write({"notes": LINES, "a": "a\n", "dir/b": "b\n", ".gitignore": "node_modules\n"})
    scratch.host(SEED)
    return scratch


def pins(scratch):
    return [path for path in scratch.state.glob("pins/*") if path.is_dir()]


def test_it_sees_files_references_and_objects_as_they_were(each_engine):
    scratch = seeded(each_engine)
    scratch.host(f"""
        git checkout -qb side; echo side > a; git commit -qam side; git checkout -q main
        echo uncommitted >> notes; echo staged > staged; git add staged; {MANY}
    """)
    before = scratch.host(LOOK).stdout
    guest = scratch.start("--pin")

    scratch.host(MOVE_ON + "touch node_modules/live")

    assert guest.ask(LOOK) == before
    assert guest.ask("cd dir; pwd -P; cat ../dir/b") == f"{scratch.project}/dir\nb\n"
    guest.finish()
    assert scratch.run(LOOK + "test -e node_modules/live", "-w", guest.id).stdout == before
    assert not list(pins(scratch)[0].glob("tree/**/node_modules/*"))
    assert scratch.run("cat new", "-w", guest.id, "--live").stdout == "new\n"


@pytest.mark.root
def test_roots_pin_keeps_owners_and_modes(each_engine):
    scratch = seeded(each_engine)
    scratch.host("chown -R 1234:1234 dir; chmod 2755 dir/b; chmod 0 a; ln -s a link; mkfifo fifo")
    look = "stat -c '%n %u %g %a %F' a dir dir/b link fifo; cat a"
    before, workspace = scratch.host(look).stdout, scratch.run("true", "--pin").id
    scratch.host("rm -r a dir")

    assert scratch.run(look, "-w", workspace).stdout == before


def test_git_knows_the_copies_without_reading_them(each_engine):
    scratch = seeded(each_engine)
    scratch.host("touch -d @7 a notes dir/b .gitignore; git status; echo A > a; touch -d @7 a")

    assert scratch.run("git diff-files --name-only", "--pin").stdout == "a\n"


def test_workspaces_share_a_pin_that_no_guest_changes(each_engine):
    scratch = seeded(each_engine)
    scratch.host(MANY)
    first = scratch.run("true", "--pin").id
    write = "echo x >> a; chmod 0 notes; touch -d @7 dir/b; mv dir moved; rm -r node_modules"
    second = scratch.run(write, "--pin").id

    assert len(pins(scratch)) == 1
    assert scratch.run("cat a dir/b; test -r notes", "-w", first).stdout == "a\nb\n"
    scratch.chimera("workspace", "rm", "--now", first)
    scratch.chimera("workspace", "rm", second)
    scratch.host("echo later > .gitignore")
    scratch.chimera("workspace", "restore", second)
    assert scratch.run("cat .gitignore", "-w", second).stdout == "node_modules\n"
    scratch.chimera("workspace", "rm", "--now", second)
    assert pins(scratch) == []


def test_a_host_edit_merges_and_the_guest_keeps_its_view(each_engine):
    scratch = each_engine
    scratch.write({"notes": LINES, "a": "a\n", "dir/b": "b\n"})
    workspace = scratch.run("true", "--pin").id
    scratch.host("sed -i 1ihost notes; echo later > a")
    scratch.run("echo guest >> notes; rm -r dir; mkdir made; echo 1 > made/c", "-w", workspace)

    scratch.apply(workspace)

    assert (scratch.project / "notes").read_text() == f"host\n{LINES}guest\n"
    look = "cat notes a made/c; test ! -e dir"
    assert scratch.run(look, "-w", workspace).stdout == f"{LINES}guest\na\n1\n"
    assert scratch.diff(workspace) == []
    scratch.chimera("workspace", "undo", workspace)
    assert scratch.run(look, "-w", workspace).stdout == f"{LINES}guest\na\n1\n"
    scratch.apply(workspace)
    scratch.run("echo again >> notes", "-w", workspace)
    scratch.apply(workspace)
    assert (scratch.project / "notes").read_text() == f"host\n{LINES}guest\nagain\n"


@pytest.mark.parametrize("later", ["git status", "echo 2 > dir/b; git commit -qam two"])
def test_the_guests_repository_is_sound_after_an_apply_and_its_undo(scratch, later):
    workspace = seeded(scratch).run("echo 1 > a; git commit -qam one").id
    scratch.host("echo host >> notes; git commit -qam host")
    scratch.apply(workspace)
    assert "host" in scratch.run(f"{later}; git log --format=%s", "-w", workspace).stdout

    scratch.chimera("workspace", "undo", workspace)

    look = "git rev-list --quiet --objects --all; git status -s; git log --format=%s"
    history = "one\nfirst\n" if later == "git status" else "two\none\nhost\nfirst\n"
    assert scratch.run(look, "-w", workspace).stdout == history


def test_hidden_and_blanked_files_stay_out(each_engine):
    scratch = seeded(each_engine)
    scratch.write({"key": "dummy-1\n", "dir/x.pem": "dummy-3\n"})
    scratch.host("git remote add origin https://me:dummy-2-abcdefgh@r.test/x")
    grep = ["grep", "-rl", "-D", "skip", "dummy-[12]", scratch.state / "pins"]
    workspace = scratch.run(
        "refused cat key; git remote -v | grep -v dummy", "--pin", "--hide", "key"
    ).id
    scratch.call(grep, status=1)

    scratch.host("rm dir/x.pem")
    done = scratch.run("cat key dir/x.pem || true", "-w", workspace, "--hide", "**/*.pem")

    assert done.stdout == ""


@pytest.mark.parametrize("step", ["git add a", "git commit -qam one", "git checkout -qb agent"])
def test_using_git_pins_from_the_next_command(each_engine, step):
    scratch = seeded(each_engine)
    sandbox = scratch.serve()
    scratch.exec(sandbox, "git status")
    scratch.host("echo follows > dir/b")
    scratch.exec(sandbox, f"grep follows dir/b; echo 1 >> a; {step}")

    scratch.host("echo later > dir/b; git checkout -qb other")

    assert scratch.exec(sandbox, "cat dir/b; git branch --list other").stdout == "follows\n"


def test_a_run_that_commits_is_pinned_unless_it_is_live(scratch):
    seeded(scratch)
    commit = "echo 1 >> a; git commit -qam one"
    pinned, live = scratch.run(commit).id, scratch.run(commit, "--live").id
    scratch.host("echo later > dir/b")

    assert scratch.run("cat dir/b", "-w", pinned).stdout == "b\n"
    assert scratch.run("cat dir/b", "--from", pinned).stdout == "b\n"
    assert scratch.run("cat dir/b", "-w", live).stdout == "later\n"


@pytest.mark.parametrize(
    ("profile", "seen"),
    [("pin = true", "a"), ('agent = "aider"', "a"), ('agent = "aider"\nlive = true', "later")],
)
def test_profiles_and_agents(scratch, profile, seen):
    scratch.write({"a": "a\n", "../own.toml": profile})
    workspace = scratch.run("true", "--profile", "../own.toml").id
    scratch.host("echo later > a")

    assert scratch.run("cat a", "-w", workspace).stdout == seen + "\n"


def test_the_user_is_told_of_a_checkout_under_a_running_command(scratch):
    guest = seeded(scratch).start()
    guest.ask("echo 1 >> a; git commit -qam one")
    scratch.host("git checkout -qb other")

    assert "the host's checkout moved" in guest.finish()


def test_no_process_is_ended_for_a_pin(scratch):
    sandbox = seeded(scratch).serve()
    pid = scratch.exec(sandbox, "sleep 60 &>/dev/null & echo $!; git checkout -qb agent").stdout
    scratch.host("git checkout -qb other")

    assert "the host's checkout moved" in scratch.exec(sandbox, f"kill -0 {pid}").stderr


def test_a_linked_work_tree_has_its_references_pinned(each_engine):
    scratch = seeded(each_engine)
    scratch.host("git worktree add -q ../linked")
    there = {"cwd": scratch.home / "linked"}
    workspace = scratch.run("true", "--pin", **there).id
    scratch.host("echo later > a; git commit -qam later; git branch other", **there)

    done = scratch.run("git log --all --format=%s; git status -s", "-w", workspace, **there)

    assert done.stdout == "first\n"


def test_a_rollback_goes_back_to_the_pin_of_its_checkpoint(entered):
    entered.write({"a": "a\n"})
    with Sandbox(pin=True) as box:
        box.run(["true"], check=True)
        checkpoint = box.checkpoint()
        box.run(["sh", "-c", "echo guest > a"], check=True)
        box.workspace.apply()
        box.rollback(checkpoint)

        assert box.run(["cat", "a"], capture_output=True).stdout == b"a\n"


def test_a_large_pin_links_only_what_never_changes(entered, monkeypatch):
    monkeypatch.setattr(pin_store, "MAX_SMALL_ENTRIES", 0)
    scratch = seeded(entered)
    first, second = Sandbox(pin=True), Sandbox(pin=True)
    first.run(["true"], check=True)
    scratch.host("echo in-place >> a")
    second.run(["true"], check=True)
    scratch.host("echo in-place | tee -a a notes")

    assert first.run(["cat", "a", "notes"], capture_output=True).stdout.decode() == "a\n" + LINES
    assert second.run(["cat", "a"], capture_output=True).stdout == b"a\nin-place\n"
    assert os.path.samefile(*(next(pin.glob("tree/**/notes")) for pin in pins(scratch)))


def test_what_cannot_be_pinned_is_refused(entered, monkeypatch):
    scratch = seeded(entered)
    assert "cannot be pinned" in scratch.run("true", "--pin", cwd=scratch.home, status=125).stderr
    assert "give one" in scratch.run("true", "--pin", "--live", status=None).stderr
    monkeypatch.setattr(pinning, "MAX_ENTRIES", 3)

    with pytest.raises(SetupError, match=r"too large to pin.*--live"):
        Sandbox(pin=True).run(["true"])
    assert scratch.workspaces() == pins(scratch) == []
