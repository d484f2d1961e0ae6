"""Going back through several applies, and undo records that are damaged."""

import pytest

from chimera import ChimeraError, Workspace
from chimera.workspace import state, undo_records
from support.workspaces import path_of, picture, read, refused

ROUNDS = ["echo one >> a; mkdir x; touch x/1", "echo two >> a; rm -r dir x/1", "mv x dir; rm a"]

pytestmark = pytest.mark.usefixtures("entered")


def test_undo_goes_back_through_each_apply(project):
    workspace, pictures = Workspace.open(project.run("touch first").id), []
    for script in ROUNDS:
        project.run(script, "-w", workspace.id)
        pictures.append(picture(project.project))
        workspace.apply()
    last = project.host("find . | sort").stdout

    for before in reversed(pictures):
        workspace.undo()
        assert picture(project.project) == before

    assert "no apply to undo" in refused(project, workspace.id, command="undo")
    workspace.apply()
    assert project.host("find . | sort").stdout == last


def test_only_the_newest_records_are_kept(unsynced, monkeypatch):
    monkeypatch.setattr(undo_records, "MAX_RECORDS", 3)
    workspace = Workspace.open(unsynced.run("touch 1 2 3 4 5").id)
    for name in "12345":
        workspace.apply(unsynced.project / name)
    for _ in range(3):
        workspace.undo()

    with pytest.raises(ChimeraError, match="no apply to undo"):
        workspace.undo()
    assert unsynced.host("ls").stdout.split() == ["1", "2"]


def test_a_checkpoint_keeps_the_work_of_several_applies_that_are_undone(project):
    workspace = Workspace.open(project.run("echo one >> a; touch one").id)
    workspace.apply()
    project.run("echo two >> a; touch two", "-w", workspace.id)
    workspace.apply()
    checkpoint = workspace.checkpoint()
    workspace.undo()
    workspace.undo()
    project.run("rm one two; echo spoilt > a", "-w", workspace.id)

    workspace.rollback(checkpoint)

    assert project.diff(workspace.id) == ["M a", "A one", "A two"]
    workspace.apply()
    assert read(project, "a") == "a\none\ntwo\n"


@pytest.mark.parametrize(
    "damage",
    [
        "echo '[\"x\"]' >> bases.before",
        "sed -i '2,$d' journal.jsonl",
        "rm journal.jsonl",
        "rm old/*",
        "mv kept/0 lost",
        "rm -r old; touch old",
    ],
)
def test_a_damaged_record_changes_nothing_and_blocks_nothing(project, damage):
    workspace = project.run("echo guest > a").id
    project.apply(workspace)
    project.host(damage, cwd=path_of(project, workspace) / "undo")

    assert "is damaged" in refused(project, workspace, command="undo")
    project.run("echo again > a", "-w", workspace)
    project.apply(workspace)
    project.chimera("workspace", "rm", workspace)


def test_a_record_without_the_newer_lines_is_undone(project):
    before = picture(project.project)
    workspace = project.run("echo guest > a; rm -r dir").id
    project.apply(workspace)
    project.host("sed -i '/^..parent/d' journal.jsonl", cwd=path_of(project, workspace) / "undo")

    Workspace.open(workspace).undo()

    assert picture(project.project) == before


def test_undo_reads_a_file_once_however_many_names_it_has(unsynced, monkeypatch):
    workspace = Workspace.open(unsynced.run("echo x > a; for n in {1..50}; do ln a $n; done").id)
    workspace.apply()
    hash_open_file, reads = state.hash_open_file, []
    monkeypatch.setattr(
        state, "hash_open_file", lambda *given: reads.append(given) or hash_open_file(*given)
    )

    workspace.undo()

    assert len(reads) == 1
    assert unsynced.host("ls -A").stdout == ""
