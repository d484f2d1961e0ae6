"""A repository is whole before, during and after an apply."""

import pytest

from chimera import Workspace
from chimera.linux import calls
from workspace.shared import picture, refused, undo

COMMIT = "echo guest > a; git commit -qam second"
SUBMODULE = (
    "GIT_ALLOW_PROTOCOL=file git submodule -q add file://$HOME/library v1.2; git commit -qm x"
)
FSCK = "git fsck --strict --no-dangling"


@pytest.mark.parametrize(
    "work",
    [
        COMMIT,
        f"git checkout -qb objects/ab; {COMMIT}; git tag -am tag v1; git branch hooks/config",
        f"{COMMIT}; git gc -q --prune=now",
        "git mv dir moved; git commit -qm second",
        "echo guest > a; git stash -q",
        "git worktree add -q linked",
        "git clone -q file://$HOME/library copy; git clone -q --bare file://$PWD bare.git",
        SUBMODULE,
        "git config user.name Other; git checkout -q --track -b other main",
        "git init -q inner",
    ],
)
def test_ordinary_git_work_raises_no_alarm_and_holds_on_the_host(repository, work):
    repository.host("""
        git init -q ../library; cd ../library; mkdir .vscode; touch AGENTS.md .vscode/tasks.json
        git add -A; git commit -qm first
    """)
    look = "git --no-optional-locks status -s; git log --all --format='%H %d'"
    look += "; git worktree list; git submodule status"
    before = picture(repository.project)
    done = repository.run(f"{work}; {look}", "--show", repository.home / "library")

    repository.apply(done.id, *(["--yes"] if work == SUBMODULE else []))  # It adds a remote.

    assert repository.host(f"{FSCK}; {look}").stdout == done.stdout
    undo(repository, done.id)
    assert picture(repository.project) == before


def test_a_repository_is_sound_after_every_rename(repository, unsynced, monkeypatch):
    repository.host("git gc -q; echo more > notes; git commit -qam loose")
    workspace = Workspace.open(
        repository.run(f"{COMMIT}; git gc -q; git commit -qm third --allow-empty").id
    )
    rename, checked = calls.renameat2, []

    def rename_and_check(*arguments):
        rename(*arguments)
        checked.append(
            repository.host("git rev-list --objects --all --reflog --indexed-objects HEAD")
        )

    monkeypatch.setattr(calls, "renameat2", rename_and_check)
    workspace.apply()
    workspace.undo()

    assert len(checked) > 20


def test_commits_on_both_sides_leave_the_hosts_repository_untouched(repository):
    workspace = repository.run(COMMIT).id
    repository.host("echo mine > notes; git commit -qam mine")
    before = picture(repository.project / ".git")

    assert ".git/refs/heads/main: changed on both sides" in refused(repository, workspace)
    repository.apply(workspace, "--skip-conflicts")

    assert picture(repository.project / ".git") == before
    assert repository.host("git status -s").stdout == " M a\n"


@pytest.mark.parametrize("work", [COMMIT, "rm -rf .git", "cd; rm -rf project/*  project/.git"])
def test_part_of_a_repository_is_refused(repository, work):
    workspace = repository.run(work).id

    assert "whole or not at all" in repository.apply(workspace, ".git/refs", status=2).stderr


def test_a_repository_in_which_git_is_at_work_is_left(repository):
    workspace = repository.run(COMMIT).id
    repository.host("touch .git/index.lock")

    assert "index.lock" in refused(repository, workspace)


def test_objects_that_the_guest_pruned_stay_if_the_host_has_new_references(repository):
    repository.host(
        "git checkout -qb side; echo side > a; git commit -qam side; git checkout -q main"
    )
    prune = "git branch -qD side; git reflog expire --expire=now --all; git gc -q --prune=now"
    workspace = repository.run(prune).id
    repository.host("git branch mine side")

    assert "git objects that the guest pruned stay" in repository.apply(workspace).stderr
    assert repository.host(f"{FSCK}; git show mine:a").stdout == "side\n"


def test_undo_keeps_objects_that_a_new_branch_needs(repository):
    workspace = repository.run(COMMIT).id
    repository.apply(workspace)
    repository.host("git branch mine")

    undo(repository, workspace)

    assert repository.host(f"{FSCK}; git log --format=%s; git status -s").stdout == "first\n"
    assert repository.host("git show mine:a").stdout == "guest\n"
    repository.apply(workspace)
    assert repository.host(f"{FSCK}; git log --format=%s").stdout == "second\nfirst\n"
