"""The Python `Workspace`."""

import pytest

from chimera import Change, ChimeraError, ConflictError, Workspace
from chimera.api import Reporter, Reviewer, Workspaces
from support.workspaces import path_of, read

pytestmark = pytest.mark.usefixtures("entered")


class Warnings(Reporter):
    def __init__(self):
        self.seen = []

    def warn(self, message):
        self.seen.append(message)


def outcome(applied):
    return applied.changes, applied.left, applied.conflicts, applied.merged, applied.commits


def test_diff_apply_and_undo(project):
    workspace = Workspace.open(project.run("echo guest > a; rm -r dir", "--name", "job").id[:5])
    edit = Change("M", f"{project.project}/a", "project", None)
    deletion = Change("D", f"{project.project}/dir", "project", None)

    assert workspace.name == "job"
    assert workspace.diff() == [edit, deletion]
    assert str(workspace.diff(b"dir")[0]) == f"D {project.project}/dir"
    assert outcome(workspace.apply(dry_run=True)) == ([edit, deletion], [], {}, [], [])
    assert read(project, "a") == "a\n"
    assert outcome(workspace.apply(project.project / "a")) == ([edit], [deletion], {}, [], [])
    assert read(project, "a") == "guest\n"
    assert workspace.undo().restored == [edit.path]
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


def test_a_reviewer_can_accept_risks_but_not_conflicts(project):
    class Lenient(Reviewer):
        def refuse(self, plan):
            pass

        def confirm(self, plan):
            asked.append(plan.risks)

    asked, workspace = [], Workspace.open(project.run("echo guest | tee a AGENTS.md").id)
    project.write({"a": "mine\n"})

    with pytest.raises(ConflictError, match="changed on both sides"):
        workspace.apply(reviewer=Lenient())
    assert not (project.project / "AGENTS.md").exists()
    workspace.apply(skip_conflicts=True, reviewer=Lenient())

    assert asked == [{f"{project.project}/AGENTS.md": "steers an agent"}]
    assert project.host("cat a AGENTS.md").stdout == "mine\nguest\n"


def test_patch_commits_and_both_sides_of_a_file(repository):
    repository.write({".gitignore": "*.log\n"})
    kept = repository.run("echo guest > a; git commit -qm edit a; echo noise > run.log").id
    warnings = Warnings()
    workspace = Workspaces(warnings).find(kept)

    patch = workspace.patch()
    with workspace.compare("a") as comparison:
        (file,) = comparison.patch().files
        sides = file.old.text(), b"".join(file.new.chunks())

    assert sides == ("a\n", b"guest\n")
    assert [commit.subject for commit in workspace.commits()] == ["edit"]
    assert "as ignored by git: 1 change (run.log)" in warnings.seen[0]
    assert b"run.log" not in patch
    assert b"+noise" in workspace.patch(ignored=True)
    (repository.home / "work.patch").write_bytes(patch)
    assert repository.host("git apply ~/work.patch; cat a").stdout == "guest\n"


def test_a_review_applies_only_what_was_seen(project):
    workspace = Workspace.open(project.run("echo guest | tee a AGENTS.md").id)
    review = workspace.review()
    risky, edit = review
    project.run("echo swapped > AGENTS.md", "-w", workspace.id)

    assert (risky.name, risky.risk, risky.is_default) == ("AGENTS.md", "steers an agent", False)
    with pytest.raises(ConflictError, match="not as it was reviewed"):
        review.apply([risky, edit])
    with pytest.raises(ChimeraError, match="from another review"):
        workspace.review().apply([risky])
    assert read(project, "a") == "a\n"
    assert [change.path for change in review.apply([edit]).left] == [risky.path]
    assert read(project, "a") == "guest\n"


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
