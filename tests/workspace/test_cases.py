"""Failures of comparable tools, each with its right result."""

import os

from workspace.shared import LINES, picture, read, refused


def test_edits_to_line_1_and_line_9_both_survive(each_engine):
    world = each_engine
    world.write({"notes": LINES})
    workspace = world.run("sed -i s/line.1/guest/ notes").id
    world.host("sed -i s/line.9/user/ notes")

    assert "merged with the host's edits: notes" in world.apply(workspace).stderr
    assert read(world, "notes") == LINES.replace("line 1", "guest").replace("line 9", "user")


def test_a_file_added_to_a_deleted_folder_survives(each_engine):
    world = each_engine
    world.write({"dir/old": ""})
    workspace = world.run("rm -r dir").id
    world.write({"dir/mine": "mine\n"})

    assert f"the host has added {world.project}/dir/mine" in refused(world, workspace)
    world.apply(workspace, "--skip-conflicts")
    assert read(world, "dir/mine") == "mine\n"


def test_a_renamed_folder(each_engine):
    world = each_engine
    world.write({"dir/b": "b\n", "dir/sub/c": "c\n"})
    inside = picture(world.project / "dir")
    workspace = world.run("mv dir new").id

    assert world.diff(workspace) == ["D dir", "A new", "A new/b", "A new/sub", "A new/sub/c"]
    world.apply(workspace)
    assert os.listdir(world.project) == ["new"]
    assert picture(world.project / "new") == inside


def test_a_folder_deleted_and_made_again_with_one_file(each_engine):
    world = each_engine
    world.write({"dir/b": "b\n", "dir/sub/c": "c\n"})
    workspace = world.run("rm -r dir; mkdir dir; echo one > dir/one").id

    assert world.diff(workspace) == ["D dir/b", "A dir/one", "D dir/sub"]
    world.apply(workspace)
    assert os.listdir(world.project / "dir") == ["one"]


def test_touched_read_only_git_objects(each_engine):
    world = each_engine
    world.write({"a": "a\n"})
    world.host("git init -q . && git add -A && git commit -qm first")
    script = "find .git/objects -type f -exec touch {} +; cp a b; git add b; git commit -qm second"

    world.apply(world.run(script).id)

    assert world.host("git fsck --strict; git log --format=%s").stdout == "second\nfirst\n"


def test_links_fifos_and_empty_and_private_folders(each_engine):
    world = each_engine
    world.write({"a": ""})
    script = (
        "ln -s a link; ln -s no dangling; mkfifo -m 640 fifo; mkdir -m 755 empty; mkdir -m 700 own"
    )
    workspace = world.run(script).id

    assert world.diff(workspace) == ["A dangling", "A empty", "A fifo", "A link", "A own"]
    world.apply(workspace)
    assert world.host("stat -c '%A %N' dangling empty fifo link own").stdout.splitlines() == [
        "lrwxrwxrwx 'dangling' -> 'no'",
        "drwxr-xr-x 'empty'",
        "prw-r----- 'fifo'",
        "lrwxrwxrwx 'link' -> 'a'",
        "drwx------ 'own'",
    ]


def test_one_of_three_targets_is_unwritable(each_engine):
    world = each_engine
    world.write({f"{name}/file": "old\n" for name in "abc"})
    workspace = world.run("echo new | tee */file").id
    world.host("chmod 555 b")

    for flags in ([], ["--force"]):
        assert f"cannot write: {world.project}/b/file" in refused(world, workspace, *flags)
    world.host("chmod 755 b")
    world.apply(workspace)
    assert world.host("cat */file").stdout == "new\n" * 3


def test_three_deletions_among_500_additions_are_shown(each_engine):
    world = each_engine
    world.write({"one": "", "src/two": "", "src/three": "", "src/stays": ""})

    done = world.run("mkdir out; touch out/{1..499}; rm one src/two src/three")

    assert "500 added, 3 deleted (one, src/three, src/two)" in done.stderr
    assert world.diff(done.id, "--stat")[1:] == [
        "  D one",
        "  D src/three",
        "  D src/two",
        "    out/  500 added",
    ]
