"""`apply` and `undo`: their flags, and what they leave in the workspace."""

import json
import os

import pytest

from support.scratch import need
from support.workspaces import LINES, picture, read, refused, undo


@pytest.fixture
def clash(project):
    workspace = project.run("echo guest | tee a dir/b; rm -r dir/sub").id
    project.host("echo mine | tee a dir/sub/new")
    return workspace


def test_dry_run_lists_and_writes_nothing(project):
    workspace = project.run("echo guest > a; rm notes").id
    before = project.snapshot()

    done = project.apply(workspace, "--dry-run")

    assert done.stdout == f"M {project.project}/a\nD {project.project}/notes\n"
    assert "would apply: 1 modified, 1 deleted" in done.stderr
    assert project.snapshot() == before


def test_conflicts_are_all_named_and_stop_everything(project, clash):
    for flags in ([], ["--dry-run"]):
        words = refused(project, clash, *flags)
        assert f"{project.project}/a: changed on both sides" in words
        assert f"{project.project}/dir/sub: the host has added" in words
    assert "give one" in project.apply(clash, "--force", "--skip-conflicts", status=2).stderr


def test_skip_conflicts_keeps_them_in_the_workspace(project, clash):
    applied = json.loads(project.apply(clash, "--skip-conflicts", "--json").stdout)

    assert [change["path"] for change in applied] == [f"{project.project}/dir/b"]
    assert project.host("cat a dir/b dir/sub/new").stdout == "mine\nguest\nmine\n"
    assert project.diff(clash) == ["M a", "D dir/sub"]
    assert refused(project, clash).count("conflict: ") == 2


def test_force_overwrites_and_undo_brings_the_users_work_back(project, clash):
    before = picture(project.project)

    project.apply(clash, "--force")
    assert project.host("cat a; ls dir").stdout == "guest\nb\n"

    undo(project, clash)
    assert picture(project.project) == before


def test_force_still_merges_what_is_no_conflict(scratch):
    scratch.write({"file": "1\n2\n3\n4\n5\n"})
    workspace = scratch.run("sed -i s/1/guest/ file").id
    scratch.host("sed -i s/5/mine/ file")

    scratch.apply(workspace, "--force")

    assert (scratch.project / "file").read_text() == "guest\n2\n3\n4\nmine\n"


@pytest.mark.parametrize("instead", ["true", "echo file > dir", "ln -s .. dir"])
def test_force_makes_lost_directories_again(project, instead):
    workspace = project.run("echo guest | tee dir/sub/c dir/sub/new").id
    project.host(f"rm -r dir; {instead}")

    project.apply(workspace, "--force")

    assert sorted(picture(project.project / "dir")) == ["sub", "sub/c", "sub/new"]
    assert not (project.home / "sub").exists()


def test_scratch_caches_and_history_are_left_unless_asked_for(project):
    temporary = project.root / "scratch"
    script = f"""
        mkdir -p ~/.cache/tool .cache
        touch ~/.cache/tool/x .cache/x ~/.bash_history ~/kept {temporary}
    """
    workspace = project.run(script).id

    words = project.apply(workspace).stderr

    assert f"(~/kept, ~/.cache/tool/x, {temporary}, ~/.bash_history); a PATH or --all" in words
    assert sorted(os.listdir(project.home)) == [".local", "project"]
    assert (project.project / ".cache/x").exists()
    project.apply(workspace, "../kept")
    assert (project.home / "kept").exists()
    assert not (project.home / ".cache").exists()
    project.apply(workspace, "--all")
    assert (project.home / ".cache/tool/x").exists() and temporary.exists()


def test_paths_pick_and_bring_their_new_directories(project):
    workspace = project.run("mkdir -p x/y; touch x/y/one x/y/two ./-odd; rm -r dir").id

    project.apply(workspace, "x/y/one", "dir/sub", "--", "-odd")

    assert project.host("ls . dir x/y").stdout.split() == (
        ".: -odd a dir notes x dir: b x/y: one".split()
    )
    assert project.diff(workspace) == ["D dir", "A x/y/two"]
    assert "no change at" in project.apply(workspace, "typo", status=2).stderr
    assert "is empty" in project.apply(workspace, "", status=2).stderr
    project.apply(workspace)
    assert project.host("ls . x/y").stdout.split() == ".: -odd a notes x x/y: one two".split()


def test_paths_follow_the_hosts_symlinks_unless_the_guest_replaced_them(project):
    project.host("ln -s dir kept; ln -s dir replaced")
    workspace = project.run("rm replaced; mkdir replaced; touch replaced/{x,y} kept/{x,y}").id

    project.apply(workspace, "kept/x", "dir/../replaced/./y")

    assert project.diff(workspace) == ["A dir/y", "A replaced/x"]


def test_undo_of_part_of_a_remade_directory_keeps_its_deletions(project):
    workspace = project.run("rm -r dir; mkdir -p dir/sub; touch dir/new dir/sub/new").id
    changes = project.diff(workspace)

    project.apply(workspace, "dir/sub")
    undo(project, workspace)

    assert project.diff(workspace) == changes
    assert (
        project.run("find dir -type f | sort", "-w", workspace).stdout == "dir/new\ndir/sub/new\n"
    )


def test_applying_twice_changes_nothing_and_keeps_the_undo(project):
    before = picture(project.project)
    workspace = project.run("echo more >> a; rm -r dir; touch new").id
    project.apply(workspace)
    after = project.snapshot()

    assert "nothing to apply" in project.apply(workspace).stderr
    assert project.snapshot() == after
    undo(project, workspace)
    assert picture(project.project) == before
    assert "no apply to undo" in refused(project, workspace, command="undo")


def test_an_applied_workspace_shadows_nothing_and_can_go_on(project):
    workspace = project.run(
        "echo guest > a; touch notes; rm -r dir; mkdir dir; touch ~/.bash_history"
    ).id
    project.apply(workspace)
    project.host("echo mine | tee a notes dir/b")

    assert project.run("cat a notes dir/b; echo again >> a", "-w", workspace).stdout == "mine\n" * 3
    project.apply(workspace)
    assert read(project, "a") == "mine\nagain\n"


def test_undo_after_a_resume_keeps_both_runs_in_the_workspace(project):
    before = picture(project.project)
    workspace = project.run("echo one >> a; mkdir x; touch x/1 x/2; rm -r dir").id
    project.apply(workspace)
    project.run("echo two >> a; rm x/1; mkdir dir; touch dir/new", "-w", workspace)

    undo(project, workspace)

    assert picture(project.project) == before
    assert project.diff(workspace) == ["M a", "D dir/b", "A dir/new", "D dir/sub", "A x", "A x/2"]
    project.apply(workspace)
    assert project.host("cat a; ls dir x").stdout.split() == "a one two dir: new x: 2".split()


@pytest.mark.parametrize(
    "edit",
    [
        "echo mine > a",
        "rm a",
        "chmod 600 a",
        "touch x/mine",
        "echo mine > x/1",
        "touch notes",
        "chmod 750 dir",
    ],
)
def test_undo_refuses_where_the_host_has_moved_on(project, edit):
    workspace = project.run("echo guest > a; mkdir x; touch x/1; rm notes; chmod 700 dir").id
    project.apply(workspace)
    project.host(edit)

    assert "the host has moved on" in refused(project, workspace, command="undo")


def test_undo_minds_neither_a_touch_nor_other_work(project):
    workspace = project.run("echo guest > a").id
    project.apply(workspace)
    project.host("touch a; echo mine > dir/b")

    undo(project, workspace)

    assert project.host("cat a dir/b").stdout == "a\nmine\n"


def test_a_mode_from_one_side_and_content_from_the_other_are_merged(project):
    workspace = project.run("echo guest > a; chmod 755 dir/b").id
    project.host("chmod 600 a; echo mine > dir/b")

    project.apply(workspace)

    assert project.host("stat -c %a a dir/b; cat a dir/b").stdout == "600\n755\nguest\nmine\n"


def test_binary_files_are_not_merged(project):
    project.write({"data": "\0" + LINES})
    workspace = project.run("sed -i s/line.2/guest/ data").id
    project.host("sed -i s/line.9/user/ data")

    assert "changed on both sides" in refused(project, workspace)


def test_hidden_paths_and_the_state_directory_outlive_their_directories(project):
    project.write({"dir/sub/secret": "dummy\n"})
    workspace = project.run("echo guest > a", "--hide", "dir/sub/secret").id
    # No engine lets a guest do this, but a workspace is untrusted.
    tree = project.state / "workspaces" / workspace / "tree"
    for directory in (project.project / "dir", project.home / ".local"):
        os.mknod(tree / directory.relative_to("/"), 0o20000)
    secret = project.project / "dir/sub/secret"
    os.utime(secret, (0, 1))
    before = secret.stat()

    assert "dummy" not in "".join(project.diff(workspace, "--patch", "dir/sub/secret", "dir"))
    project.apply(workspace, "--force", "--all", "--yes")

    assert project.host("find dir -type f").stdout == "dir/sub/secret\n"
    assert (secret.stat().st_atime, secret.stat().st_ctime_ns) == (0, before.st_ctime_ns)
    undo(project, workspace)
    assert read(project, "dir/b") == "b\n"


def test_a_path_that_became_secret_since_is_not_written(project):
    workspace = project.run("echo guest | tee a dir/b; rm -r dir/sub").id
    project.run("true", "-w", workspace, "--hide", "a")

    assert "hidden paths are never written: a" in project.apply(workspace, "--force").stderr
    assert project.host("cat a dir/b").stdout == "a\nguest\n"


def _with_mounts(scratch, script, *arguments):
    """The script may mount things in a namespace of its own. Chimera runs as the user."""
    as_user = f'unshare --map-user={os.getuid()} --map-group={os.getgid()} chimera "$@"'
    script = f"chimera() {{ {as_user}; }}; {script}"
    return scratch.call([need("unshare"), "-Urm", "bash", "-ec", script, *arguments])


def test_the_state_directory_on_another_file_system(project):
    project.host("setfattr -n user.k -v old a; ln -s a link; mkfifo dir/fifo; chmod 555 dir/sub")
    (project.root / "memory").mkdir()
    before = picture(project.project)
    work = (
        "echo guest > a; chmod 755 dir/sub; rm -r dir link; truncate -s 1G sparse; ln sparse twin"
    )
    workspace = project.run(work).id
    project.chimera("workspace", "export", workspace, "../work.tar")
    script = """
        mount -t tmpfs none ../../memory
        export CHIMERA_HOME=$PWD/../../memory/state
        id=$(chimera workspace import ../work.tar)
        chimera workspace apply $id
        ls -A; cat a; stat -c '%b %h' sparse
        chimera workspace undo $id
    """

    done = _with_mounts(project, script)

    assert done.stdout.split() == ["a", "notes", "sparse", "twin", "guest", "0", "2"]
    assert picture(project.project) == before


def test_a_state_directory_without_xattrs_costs_the_host_none(project):
    workspace = project.run("echo g > a; touch notes dir/b").id
    project.chimera("workspace", "export", workspace, "../work.tar")
    project.host("setfattr -n user.k -v kept a notes dir; mkdir ../../memory")
    script = """
        mount -t ramfs none ../../memory
        export CHIMERA_HOME=$PWD/../../memory/state
        chimera workspace apply $(chimera workspace import ../work.tar)
        cat a; getfattr --only-values -n user.k a notes dir
    """

    assert _with_mounts(project, script).stdout == "g\nkeptkeptkept"


def test_a_disk_that_is_really_full(project):
    script = """
        mount -t tmpfs -o size=1m none dir; echo old > dir/a
        chimera workspace apply $0 && exit 9
        ls -A dir; cat a
        umount dir
        chimera workspace apply $0; stat -c %s dir/big
    """
    workspace = project.run("echo guest > a; head -c 2M /dev/zero > dir/big").id

    done = _with_mounts(project, script, workspace)

    assert "No space left" in done.stderr and "the host is as it was" in done.stderr
    assert done.stdout.split() == ["a", "a", str(2 << 20)]


def test_prune_takes_only_what_is_empty_or_applied(project):
    empty, applied, pending = (project.run(s).id for s in ("touch a", "rm notes", "rm a"))
    project.apply(applied)

    assert set(project.chimera("workspace", "prune").stdout.split()) == {empty, applied}
    listed = json.loads(project.chimera("workspace", "list", "--json").stdout)
    assert [row["id"] for row in listed] == [pending]
