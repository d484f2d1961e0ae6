"""`rm` and `prune` keep unapplied work for seven days, and `restore` brings it back."""

import json
import os
import shutil
import time

import pytest

from chimera import ChimeraError, Workspace
from chimera.cli.commands import completion
from support.scratch import eventually
from support.workspaces import path_of, read, undo

DAY = 86400


def workspace(scratch, *words, **options):
    return scratch.chimera("workspace", *words, **options)


def trashed(scratch):
    return [row["id"] for row in json.loads(workspace(scratch, "restore", "--json").stdout)]


def age(scratch, workspace_id, days):
    (entry,) = scratch.state.glob(f"trash/{workspace_id}.*")
    then = time.time() - days * DAY
    entry.rename(entry.with_suffix(f".{int(then * 1e9)}"))
    os.utime(entry.parent, (then, then))


def test_it_comes_back_with_its_name_checkpoints_and_undo(project):
    job = project.run("echo guest | tee a new; rm -r dir", "--name", "job").id
    workspace(project, "checkpoint", job)
    project.apply(job, "a")
    before = project.diff(job)

    for reference in (job, job[:4], "job"):
        assert f"`chimera workspace restore {job}`" in workspace(project, "rm", "job").stderr
        assert project.workspaces() == [] and os.listdir(project.state / "names") == []
        assert "restore" in workspace(project, "diff", "job", status=1).stderr
        (row,) = workspace(project, "restore").stdout.splitlines()[1:]
        assert row.startswith(job) and row.endswith("[job]")
        workspace(project, "restore", reference)
        assert project.diff("job") == before and trashed(project) == []

    undo(project, "job")
    assert read(project, "a") == "a\n"
    workspace(project, "rollback", "job", "1")
    assert project.run("cat a new", "-w", "job").stdout == "guest\nguest\n"


def test_only_unapplied_work_is_kept(project):
    empty, applied, saved = (project.run(script).id for script in ("true", "rm a", "touch x"))
    outside, now = project.run("touch ~/x").id, project.run("touch y").id
    project.apply(applied)
    workspace(project, "checkpoint", saved)
    project.run("rm x", "-w", saved)

    workspace(project, "rm", empty, applied, saved, outside)
    assert workspace(project, "rm", "--now", now).stderr == ""

    assert trashed(project) == [saved, outside] and project.workspaces() == []
    assert "already" in workspace(project, "rm", saved, status=1).stderr
    workspace(project, "rm", "--now", saved)
    assert len(os.listdir(project.state / "trash")) == 1 and project.workspaces() == []
    assert "the trash has no" in workspace(project, "restore", saved, status=1).stderr


def test_prune(project):
    project.run("true")
    held = project.run("touch x").id

    assert f"restore {held}" in workspace(project, "prune", "--all").stderr
    project.run("touch y")
    workspace(project, "prune", "--all", "--now")
    assert workspace(project, "prune", "--trash", "--dry-run").stdout.split() == [held]
    assert trashed(project) == [held] and project.workspaces() == []
    workspace(project, "prune", "--trash")
    assert os.listdir(project.state / "trash") == []


def test_a_name_that_was_taken_meanwhile(project):
    first = project.run("touch first", "--name", "job").id
    workspace(project, "rm", "job")
    second = project.run("touch second", "--name", "job").id
    workspace(project, "rm", "job")

    assert "give the id" in workspace(project, "rm", "--now", "job", status=1).stderr
    workspace(project, "restore", "job")
    assert f"belongs to workspace {second}" in workspace(project, "restore", "job").stderr

    assert (project.diff(first), project.diff("job")) == (["A first"], ["A second"])
    workspace(project, "rm", first)
    assert project.diff("job") == ["A second"]


@pytest.mark.parametrize("command", [["run", "--rm", "true"], ["workspace", "prune"]])
def test_old_entries_go_by_themselves(project, command):
    old, young = (project.run("mkdir d; touch d/x; chmod 0 d").id for _ in range(2))
    workspace(project, "rm", old, young)
    age(project, young, 6.9)
    age(project, old, 7.1)

    project.chimera(*command)

    eventually(lambda: len(os.listdir(project.state / "trash")) == 1 and not project.workspaces())
    workspace(project, "restore", young)


@pytest.mark.parametrize(
    "damage",
    [
        "echo '[]' > manifest.json",
        "echo '[\"x\"]' >> bases.jsonl",
        "mv tree lost",
        "mv undo apply.undoing; echo '[\"x\"]' >> apply.undoing/bases.before",
        "mv undo apply.swapping; echo '[\"x\"]' > apply.swapping/journal.jsonl",
    ],
)
def test_a_damaged_workspace_can_be_removed(project, damage):
    job = project.run("echo guest | tee a new", "--name", "job").id
    project.apply(job, "a")
    project.host(damage, cwd=path_of(project, job))

    workspace(project, "rm", "job")
    assert trashed(project) == [job]
    workspace(project, "restore", job)
    workspace(project, "rm", "--now", job)

    assert project.workspaces() == trashed(project) == []
    project.run("true", "--name", "job")


def test_a_trash_that_cannot_be_written_loses_nothing(project):
    job = project.run("touch new", "--name", "job").id
    (project.state / "trash").mkdir(0o500)

    assert "--now" in workspace(project, "rm", job, status=1).stderr
    assert project.diff("job") == ["A new"]
    shutil.rmtree(project.state / "trash")


def test_no_guest_reaches_the_trash(each_engine):
    scratch = each_engine
    job = scratch.run("echo dummy-private > new").id
    workspace(scratch, "rm", job)
    (kept,) = scratch.state.glob("trash/*/tree/**/new")

    script = f"echo up; cat {kept} || true; rm -rf {scratch.state}/trash || true"
    done = scratch.run(script, "--show", scratch.home)
    scratch.apply(done.id, "--all", "--yes", "--skip-conflicts")

    assert done.stdout == "up\n" and kept.read_text() == "dummy-private\n"


def test_from_python_and_in_completion(project, entered):
    job = Workspace.open(project.run("touch new", "--name", "job").id)

    job.remove()
    assert list(completion.answer(["workspace", "restore", ""]).candidates) == [job.id, "job"]
    assert Workspace.restore("job").diff() == job.diff() != []
    job.remove()
    job.remove(now=True)

    with pytest.raises(ChimeraError, match="the trash has no"):
        Workspace.restore(job.id)


def test_what_force_overwrote_can_be_undone_after_rm(project):
    job = project.run("echo guest > a").id
    project.write({"a": "the user's only copy\n"})
    project.apply(job, "--force")
    workspace(project, "rm", job)
    workspace(project, "restore", job)
    undo(project, job)
    assert read(project, "a") == "the user's only copy\n"
