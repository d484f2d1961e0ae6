"""The Python `Workspace`."""

import pytest

from chimera import Applied, Change, ChimeraError, ConflictError, Workspace
from support.workspaces import path_of, read

pytestmark = pytest.mark.usefixtures("entered")


def test_diff_apply_and_undo(project):
    workspace = Workspace.open(project.run("echo guest > a; rm -r dir", "--name", "job").id[:5])
    edit = Change("M", f"{project.project}/a", "project", None)
    deletion = Change("D", f"{project.project}/dir", "project", None)

    assert workspace.name == "job"
    assert workspace.diff() == [edit, deletion]
    assert str(workspace.diff(b"dir")[0]) == f"D {project.project}/dir"
    assert workspace.apply(dry_run=True) == Applied([edit, deletion], [], {}, [])
    assert read(project, "a") == "a\n"
    assert workspace.apply(project.project / "a") == Applied([edit], [deletion], {}, [])
    assert read(project, "a") == "guest\n"
    workspace.undo()
    assert read(project, "a") == "a\n"


def test_conflicts_and_risks_raise(project):
    workspace = Workspace.open(project.run("echo guest | tee a AGENTS.md").id)
    project.write({"a": "mine\n"})

    with pytest.raises(ConflictError) as conflict:
        workspace.apply()
    with pytest.raises(ConflictError) as risk:
        workspace.apply(skip_conflicts=True)
    applied = workspace.apply(skip_conflicts=True, yes=True)

    assert (
        conflict.value.paths
        == applied.conflicts
        == {f"{project.project}/a": "changed on both sides"}
    )
    assert risk.value.paths == {f"{project.project}/AGENTS.md": "steers an agent"}
    assert project.host("cat a AGENTS.md").stdout == "mine\nguest\n"


def test_branch_export_import_and_remove(project):
    first = Workspace.open(project.run("rm a").id)
    second = first.branch(name="second")
    second.export("../work.tar")
    third = Workspace.import_("../work.tar", name="third")

    assert first.diff() == second.diff() == third.diff() != []
    second.remove()
    assert [each.id for each in Workspace.all()] == [first.id, third.id]
    with pytest.raises(ChimeraError, match="there is no workspace"):
        second.diff()


@pytest.mark.parametrize(
    "file", ["manifest.json", "bases.jsonl", "undo/journal.jsonl", "undo/bases.before"]
)
def test_a_damaged_workspace_is_named_and_can_be_removed(project, file):
    workspace = Workspace.open(project.run("rm a").id)
    workspace.apply()
    (path_of(project, workspace.id) / file).write_text('["what"]\n')

    with pytest.raises(ChimeraError, match="is damaged"):
        workspace.undo()
    workspace.remove()
    assert Workspace.all() == []
