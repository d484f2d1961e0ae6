"""Failures of comparable tools, each with its right result."""

import os

from support.workspaces import LINES, picture, read, refused


def test_edits_to_line_1_and_line_9_both_survive(each_engine):
    scratch = each_engine
    scratch.write({"notes": LINES})
    workspace = scratch.run("sed -i s/line.1/guest/ notes").id
    scratch.host("sed -i s/line.9/user/ notes")

    assert "merged with the host's edits: notes" in scratch.apply(workspace).stderr
    assert read(scratch, "notes") == LINES.replace("line 1", "guest").replace("line 9", "user")


def test_a_file_added_to_a_deleted_directory_survives(each_engine):
    scratch = each_engine
    scratch.write({"dir/old": ""})
    workspace = scratch.run("rm -r dir").id
    scratch.write({"dir/mine": "mine\n"})

    assert f"the host has added {scratch.project}/dir/mine" in refused(scratch, workspace)
    scratch.apply(workspace, "--skip-conflicts")
    assert read(scratch, "dir/mine") == "mine\n"


def test_a_renamed_directory(each_engine):
    scratch = each_engine
    scratch.write({"dir/b": "b\n", "dir/sub/c": "c\n"})
    inside = picture(scratch.project / "dir")
    workspace = scratch.run("mv dir new").id

    assert scratch.diff(workspace) == ["D dir", "A new", "A new/b", "A new/sub", "A new/sub/c"]
    scratch.apply(workspace)
    assert os.listdir(scratch.project) == ["new"]
    assert picture(scratch.project / "new") == inside


def test_a_directory_deleted_and_made_again_with_one_file(each_engine):
    scratch = each_engine
    scratch.write({"dir/b": "b\n", "dir/sub/c": "c\n"})
    workspace = scratch.run("rm -r dir; mkdir dir; echo one > dir/one").id

    assert scratch.diff(workspace) == ["D dir/b", "A dir/one", "D dir/sub"]
    scratch.apply(workspace)
    assert os.listdir(scratch.project / "dir") == ["one"]


def test_touched_read_only_git_objects(each_engine):
    scratch = each_engine
    scratch.write({"a": "a\n"})
    scratch.host("git init -q . && git add -A && git commit -qm first")
    script = "find .git/objects -type f -exec touch {} +; cp a b; git add b; git commit -qm second"

    scratch.apply(scratch.run(script).id)

    assert scratch.host("git fsck --strict; git log --format=%s").stdout == "second\nfirst\n"


def test_links_fifos_and_empty_and_private_directories(each_engine):
    scratch = each_engine
    scratch.write({"a": ""})
    script = (
        "ln -s a link; ln -s no dangling; mkfifo -m 640 fifo; mkdir -m 755 empty; mkdir -m 700 own"
    )
    workspace = scratch.run(script).id

    assert scratch.diff(workspace) == ["A dangling", "A empty", "A fifo", "A link", "A own"]
    scratch.apply(workspace)
    assert scratch.host("stat -c '%A %N' dangling empty fifo link own").stdout.splitlines() == [
        "lrwxrwxrwx 'dangling' -> 'no'",
        "drwxr-xr-x 'empty'",
        "prw-r----- 'fifo'",
        "lrwxrwxrwx 'link' -> 'a'",
        "drwx------ 'own'",
    ]


def test_one_of_three_targets_is_unwritable(each_engine):
    scratch = each_engine
    scratch.write({f"{name}/file": "old\n" for name in "abc"})
    workspace = scratch.run("echo new | tee */file").id
    scratch.host("chmod 555 b")

    for flags in ([], ["--force"]):
        assert f"cannot write: {scratch.project}/b/file" in refused(scratch, workspace, *flags)
    scratch.host("chmod 755 b")
    scratch.apply(workspace)
    assert scratch.host("cat */file").stdout == "new\n" * 3


def test_three_deletions_among_500_additions_are_shown(each_engine):
    scratch = each_engine
    scratch.write({"one": "", "src/two": "", "src/three": "", "src/stays": ""})

    done = scratch.run("mkdir out; touch out/{1..499}; rm one src/two src/three")

    assert "500 added, 3 deleted (one, src/three, src/two)" in done.stderr
    assert scratch.diff(done.id, "--stat")[1:] == [
        "  D one",
        "  D src/three",
        "  D src/two",
        "    out/  500 added",
    ]
