"""A pinned workspace sees the project as it was, whatever the host does."""

import os

import pytest

from chimera import Sandbox
from chimera.errors import SetupError
from chimera.workspace import pinning, pinstore
from workspace.shared import LINES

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


def seeded(world):
    world.write({"notes": LINES, "a": "a\n", "dir/b": "b\n", ".gitignore": "node_modules\n"})
    world.host(SEED)
    return world


def pins(world):
    return [path for path in world.state.glob("pins/*") if path.is_dir()]


def test_it_sees_files_references_and_objects_as_they_were(each_engine):
    world = seeded(each_engine)
    world.host(f"""
        git checkout -qb side; echo side > a; git commit -qam side; git checkout -q main
        echo uncommitted >> notes; echo staged > staged; git add staged; {MANY}
    """)
    before = world.host(LOOK).stdout
    guest = world.start("--pin")

    world.host(MOVE_ON + "touch node_modules/live")

    assert guest.ask(LOOK) == before
    assert guest.ask("cd dir; pwd -P; cat ../dir/b") == f"{world.project}/dir\nb\n"
    guest.finish()
    assert world.run(LOOK + "test -e node_modules/live", "-w", guest.id).stdout == before
    assert not list(pins(world)[0].glob("tree/**/node_modules/*"))
    assert world.run("cat new", "-w", guest.id, "--live").stdout == "new\n"


@pytest.mark.root
def test_roots_pin_keeps_owners_and_modes(each_engine):
    world = seeded(each_engine)
    world.host("chown -R 1234:1234 dir; chmod 2755 dir/b; chmod 0 a; ln -s a link; mkfifo fifo")
    look = "stat -c '%n %u %g %a %F' a dir dir/b link fifo; cat a"
    before, workspace = world.host(look).stdout, world.run("true", "--pin").id
    world.host("rm -r a dir")

    assert world.run(look, "-w", workspace).stdout == before


def test_git_knows_the_copies_without_reading_them(each_engine):
    world = seeded(each_engine)
    world.host("touch -d @7 a notes dir/b .gitignore; git status; echo A > a; touch -d @7 a")

    assert world.run("git diff-files --name-only", "--pin").stdout == "a\n"


def test_workspaces_share_a_pin_that_no_guest_changes(each_engine):
    world = seeded(each_engine)
    world.host(MANY)
    first = world.run("true", "--pin").id
    write = "echo x >> a; chmod 0 notes; touch -d @7 dir/b; mv dir moved; rm -r node_modules"
    second = world.run(write, "--pin").id

    assert len(pins(world)) == 1
    assert world.run("cat a dir/b; test -r notes", "-w", first).stdout == "a\nb\n"
    world.chimera("workspace", "rm", "--now", first)
    world.chimera("workspace", "rm", second)
    world.host("echo later > .gitignore")
    world.chimera("workspace", "restore", second)
    assert world.run("cat .gitignore", "-w", second).stdout == "node_modules\n"
    world.chimera("workspace", "rm", "--now", second)
    assert pins(world) == []


def test_a_host_edit_merges_and_the_guest_keeps_its_view(each_engine):
    world = each_engine
    world.write({"notes": LINES, "a": "a\n", "dir/b": "b\n"})
    workspace = world.run("true", "--pin").id
    world.host("sed -i 1ihost notes; echo later > a")
    world.run("echo guest >> notes; rm -r dir; mkdir made; echo 1 > made/c", "-w", workspace)

    world.apply(workspace)

    assert (world.project / "notes").read_text() == f"host\n{LINES}guest\n"
    look = "cat notes a made/c; test ! -e dir"
    assert world.run(look, "-w", workspace).stdout == f"{LINES}guest\na\n1\n"
    assert world.diff(workspace) == []
    world.chimera("workspace", "undo", workspace)
    assert world.run(look, "-w", workspace).stdout == f"{LINES}guest\na\n1\n"
    world.apply(workspace)
    world.run("echo again >> notes", "-w", workspace)
    world.apply(workspace)
    assert (world.project / "notes").read_text() == f"host\n{LINES}guest\nagain\n"


@pytest.mark.parametrize("later", ["git status", "echo 2 > dir/b; git commit -qam two"])
def test_the_guests_repository_is_sound_after_an_apply_and_its_undo(world, later):
    workspace = seeded(world).run("echo 1 > a; git commit -qam one").id
    world.host("echo host >> notes; git commit -qam host")
    world.apply(workspace)
    assert "host" in world.run(f"{later}; git log --format=%s", "-w", workspace).stdout

    world.chimera("workspace", "undo", workspace)

    look = "git rev-list --quiet --objects --all; git status -s; git log --format=%s"
    history = "one\nfirst\n" if later == "git status" else "two\none\nhost\nfirst\n"
    assert world.run(look, "-w", workspace).stdout == history


def test_hidden_and_blanked_files_stay_out(each_engine):
    world = seeded(each_engine)
    world.write({"key": "dummy-1\n", "dir/x.pem": "dummy-3\n"})
    world.host("git remote add origin https://me:dummy-2-abcdefgh@r.test/x")
    grep = ["grep", "-rl", "-D", "skip", "dummy-[12]", world.state / "pins"]
    workspace = world.run("! cat key && git remote -v | grep -v dummy", "--pin", "--hide", "key").id
    world.call(grep, status=1)

    world.host("rm dir/x.pem")
    done = world.run("cat key dir/x.pem || true", "-w", workspace, "--hide", "**/*.pem")

    assert done.stdout == ""


@pytest.mark.parametrize("step", ["git add a", "git commit -qam one", "git checkout -qb agent"])
def test_using_git_pins_from_the_next_command(each_engine, step):
    world = seeded(each_engine)
    sandbox = world.serve()
    world.exec(sandbox, "git status")
    world.host("echo follows > dir/b")
    world.exec(sandbox, f"grep follows dir/b; echo 1 >> a; {step}")

    world.host("echo later > dir/b; git checkout -qb other")

    assert world.exec(sandbox, "cat dir/b; git branch --list other").stdout == "follows\n"


def test_a_run_that_commits_is_pinned_unless_it_is_live(world):
    seeded(world)
    commit = "echo 1 >> a; git commit -qam one"
    pinned, live = world.run(commit).id, world.run(commit, "--live").id
    world.host("echo later > dir/b")

    assert world.run("cat dir/b", "-w", pinned).stdout == "b\n"
    assert world.run("cat dir/b", "--from", pinned).stdout == "b\n"
    assert world.run("cat dir/b", "-w", live).stdout == "later\n"


@pytest.mark.parametrize(
    ("profile", "seen"),
    [("pin = true", "a"), ('agent = "aider"', "a"), ('agent = "aider"\nlive = true', "later")],
)
def test_profiles_and_agents(world, profile, seen):
    world.write({"a": "a\n", "../own.toml": profile})
    workspace = world.run("true", "--profile", "../own.toml").id
    world.host("echo later > a")

    assert world.run("cat a", "-w", workspace).stdout == seen + "\n"


def test_the_user_is_told_of_a_checkout_under_a_running_command(world):
    guest = seeded(world).start()
    guest.ask("echo 1 >> a; git commit -qam one")
    world.host("git checkout -qb other")

    assert "the host's checkout moved" in guest.finish()


def test_no_process_is_ended_for_a_pin(world):
    sandbox = seeded(world).serve()
    pid = world.exec(sandbox, "sleep 60 &>/dev/null & echo $!; git checkout -qb agent").stdout
    world.host("git checkout -qb other")

    assert "the host's checkout moved" in world.exec(sandbox, f"kill -0 {pid}").stderr


def test_a_linked_work_tree_has_its_references_pinned(each_engine):
    world = seeded(each_engine)
    world.host("git worktree add -q ../linked")
    there = {"cwd": world.home / "linked"}
    workspace = world.run("true", "--pin", **there).id
    world.host("echo later > a; git commit -qam later; git branch other", **there)

    done = world.run("git log --all --format=%s; git status -s", "-w", workspace, **there)

    assert done.stdout == "first\n"


def test_a_rollback_goes_back_to_the_pin_of_its_checkpoint(inhabited):
    inhabited.write({"a": "a\n"})
    with Sandbox(pin=True) as box:
        box.run(["true"], check=True)
        checkpoint = box.checkpoint()
        box.run(["sh", "-c", "echo guest > a"], check=True)
        box.workspace.apply()
        box.rollback(checkpoint)

        assert box.run(["cat", "a"], capture_output=True).stdout == b"a\n"


def test_a_large_pin_links_only_what_never_changes(inhabited, monkeypatch):
    monkeypatch.setattr(pinstore, "MAX_SMALL_ENTRIES", 0)
    world = seeded(inhabited)
    first, second = Sandbox(pin=True), Sandbox(pin=True)
    first.run(["true"], check=True)
    world.host("echo in-place >> a")
    second.run(["true"], check=True)
    world.host("echo in-place | tee -a a notes")

    assert first.run(["cat", "a", "notes"], capture_output=True).stdout.decode() == "a\n" + LINES
    assert second.run(["cat", "a"], capture_output=True).stdout == b"a\nin-place\n"
    assert os.path.samefile(*(next(pin.glob("tree/**/notes")) for pin in pins(world)))


def test_what_cannot_be_pinned_is_refused(inhabited, monkeypatch):
    world = seeded(inhabited)
    assert "cannot be pinned" in world.run("true", "--pin", cwd=world.home, status=125).stderr
    assert "give one" in world.run("true", "--pin", "--live", status=None).stderr
    monkeypatch.setattr(pinning, "MAX_ENTRIES", 3)

    with pytest.raises(SetupError, match=r"too large to pin.*--live"):
        Sandbox(pin=True).run(["true"])
    assert world.workspaces() == pins(world) == []
