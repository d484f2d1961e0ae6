"""Commits come back as commits, and nothing of the user's is lost on the way."""

import functools
import os
import signal
import subprocess
import sys

import pytest

from support.workspaces import picture, refused, running, undo

COMMIT = "echo guest > a; git commit -qam second"
SUBMODULE = (
    "GIT_ALLOW_PROTOCOL=file git submodule -q add file://$HOME/library v1.2; git commit -qm x"
)
FSCK = "git fsck --strict --no-dangling"

MINE = "echo mine >> dir/b; git commit -qam mine"
PRUNE_SIDE = "git branch -qD side; git reflog expire --expire=now --all; git gc -q --prune=now"
EDIT_NOTES = "sed -i 's/line {0}/{1}/' notes"


def out(scratch, script):
    return scratch.host(script).stdout


def log(scratch, revision="HEAD"):
    return out(scratch, f"{FSCK} >&2 && git log --topo-order --format=%s {revision}").split()


def status(scratch):
    return out(scratch, "git status -s").splitlines()


def seen(scratch):
    """The files, and what git says of the repository."""
    files = {name: it for name, it in picture(scratch.project).items() if ".git" not in name}
    asked = "git for-each-ref; git ls-files -s; git stash list; cat .git/HEAD; ls .git/*.lock || :"
    return {name: {**it, "mtime": 0} for name, it in files.items()}, out(scratch, asked)


def round_trip(scratch, workspace, *arguments):
    """Applies, undoes and applies again. Returns what the first apply said."""
    before = seen(scratch)
    said = scratch.apply(workspace, *arguments).stderr
    after = seen(scratch)
    undo(scratch, workspace)
    assert seen(scratch) == before
    scratch.apply(workspace, *arguments)
    assert seen(scratch) == after
    return said


@pytest.mark.long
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
        "echo 1 > a; git add a; echo 2 >> a; git rm -q --cached notes; touch n; git add -N n",
        "git checkout -q --detach; rm -r dir; ln -s a dir; git add -A; git commit -qm link",
        "git branch -m trunk",
        f"git checkout -qb side; {COMMIT}; git checkout -q main; git merge -q --no-ff -m m side",
        "echo one > a; git stash -q; echo two > new; git stash -qu",
    ],
)
def test_ordinary_git_work_raises_no_alarm_and_holds_on_the_host(repository, work):
    repository.host("""
        git init -q ../library; cd ../library; mkdir .vscode; touch AGENTS.md .vscode/tasks.json
        git add -A; git commit -qm first
    """)
    look = "git --no-optional-locks status -s; git log --all --format='%H %d'"
    look += "; git stash list; git worktree list; git submodule status"
    before = seen(repository)
    done = repository.run(f"{work}; {look}", "--show", repository.home / "library")

    repository.apply(done.id, *(["--yes"] if work == SUBMODULE else []))  # It adds a remote.

    assert repository.host(f"{FSCK}; {look}").stdout == done.stdout
    undo(repository, done.id)
    assert seen(repository) == before


def test_a_switch_of_branch_is_told(repository):
    workspace = repository.run(f"git checkout -qb fix; {COMMIT}").id

    assert "switches from main to fix" in round_trip(repository, workspace)
    assert out(repository, "git checkout -q -; git branch --show-current") == "main\n"


@pytest.mark.parametrize("view", ["--pin", "--live"])
def test_commits_go_on_top_of_the_hosts(repository, view):
    edit = EDIT_NOTES.format(2, "guest")
    work = f"{COMMIT}; {edit}; git commit -qam third; git tag -am tag v1; echo x > dir/sub/c"
    workspace = repository.run(work, view).id
    repository.host(EDIT_NOTES.format(8, "host") + "; git commit -qam mine")

    round_trip(repository, workspace)

    assert log(repository) == log(repository, "v1") == ["third", "second", "mine", "first"]
    assert status(repository) == [" M dir/sub/c"]
    assert out(repository, "grep -v line notes") == "guest\nhost\n"


def test_a_merge_is_replayed_as_a_merge(repository):
    work = f"git checkout -qb side; {COMMIT}; git checkout -q main; git merge -q --no-ff -m m side"
    workspace = repository.run(work + "; git branch -d side").id
    repository.host(MINE)

    repository.apply(workspace)

    assert log(repository) == ["m", "second", "mine", "first"]
    assert log(repository, "--merges") == ["m"]
    assert status(repository) == []


def test_a_clash_changes_nothing_and_a_branch_takes_all_the_work(repository):
    ignoring = "echo '*.log' > .gitignore; echo x > run.log; echo new > new; rm -r dir/sub"
    workspace = repository.run(f"{COMMIT}; {ignoring}", "--name", "w").id
    repository.host("echo host > a; git commit -qam mine")

    assert "--branch" in refused(repository, workspace)
    before = seen(repository)
    repository.apply(workspace, "--branch")

    assert seen(repository)[0] == before[0]
    assert (log(repository), status(repository)) == (["mine", "first"], [])
    assert log(repository, "chimera/w~") == ["second", "first"]
    names = out(repository, "git ls-tree -r --name-only chimera/w").split()
    assert names == [".gitignore", "a", "dir/b", "new", "notes"]
    assert "exists" in repository.apply(workspace, "--branch=main", status=2).stderr
    assert "no valid name" in repository.apply(workspace, "--branch=a..b", status=2).stderr
    undo(repository, workspace)
    assert seen(repository) == before


def test_force_keeps_the_users_commit_in_the_log(repository):
    workspace = repository.run(COMMIT).id
    repository.host("echo host > a; git commit -qam mine")

    repository.apply(workspace, "--force")

    assert (log(repository), status(repository)) == (["second", "mine", "first"], [])


@pytest.mark.parametrize(
    "work",
    [
        "git reset -q --hard HEAD~",
        "git commit -q --amend -m other",
        "git checkout -qb new HEAD~; git branch -qD main",
        "rm -rf .git; git init -q -b main; git add -A; git commit -qm anew",
        "rm -rf .git",
    ],
)
@pytest.mark.parametrize("meanwhile", ["true", "git commit -q --allow-empty -m later"])
def test_no_flag_makes_a_commit_of_the_users_unreachable(repository, work, meanwhile):
    repository.host(MINE)
    workspace = repository.run(work).id
    mine = out(repository, f"{meanwhile}; git rev-list --all").split()

    repository.chimera("workspace", "apply", workspace, "--force", "--yes", "--all", status=None)

    assert set(mine) <= set(out(repository, f"{FSCK} && git rev-list --all").split())


def test_a_commit_that_the_user_dropped_stays_dropped(repository):
    repository.host(MINE)
    workspace = repository.run(COMMIT).id
    repository.host("git reset -q --hard HEAD~")

    repository.apply(workspace)

    assert (log(repository), status(repository)) == (["second", "first"], [])


def test_on_another_branch_the_checkout_is_left_and_uncommitted_work_waits(repository):
    workspace = repository.run(f"{COMMIT}; echo later > a; echo new > new").id
    repository.host(f"{MINE}; git checkout -qb other")
    files = seen(repository)[0]

    assert "waits there (a, new)" in round_trip(repository, workspace)

    assert seen(repository)[0] == files
    assert (log(repository), status(repository)) == (["mine", "first"], [])
    assert log(repository, "main") == ["second", "mine", "first"]
    assert "nothing to apply" in repository.apply(workspace).stderr
    repository.run("git commit -qm third a", "-w", workspace)
    repository.apply(workspace)
    assert log(repository, "main") == ["third", "second", "mine", "first"]
    repository.host("git checkout -q main")
    repository.apply(workspace)
    assert log(repository) == ["third", "second", "mine", "first"]
    assert status(repository) == ["?? new"]


def test_the_hosts_branch_is_checked_out_anew_if_the_guest_moved_it_and_left(repository):
    workspace = repository.run(f"{COMMIT}; git checkout -qb side; git rm -qr dir").id
    repository.host("echo edit >> notes; echo mine > a")

    assert "would overwrite your a" in refused(repository, workspace)
    repository.host("git checkout -q a")
    round_trip(repository, workspace)

    assert (log(repository), status(repository)) == (["second", "first"], [" M notes"])
    assert out(repository, "cat a dir/b") == "guest\nb\n"


def test_the_users_uncommitted_staged_and_stashed_work_stays_as_it_is(repository):
    work = (
        f"echo s > a; git stash push -qm guests; {COMMIT}; echo new > new; git add new; echo u > u"
    )
    workspace = repository.run(work).id
    repository.host("""
        echo stashed > notes; git stash push -qm users
        echo staged > dir/b; git add dir/b; echo edited > dir/b; echo edited > dir/sub/c
    """)

    round_trip(repository, workspace)

    assert status(repository) == ["MM dir/b", " M dir/sub/c", "A  new", "?? u"]
    assert out(repository, "git show :dir/b") == "staged\n"
    assert out(repository, "git stash list --format=%s") == "On main: guests\nOn main: users\n"
    assert log(repository) == ["second", "first"]


def test_an_edit_that_the_guest_committed_and_the_user_stashed_is_checked_out(repository):
    repository.host("echo mine > notes")
    workspace = repository.run(COMMIT).id
    repository.host("git stash -q")

    round_trip(repository, workspace)

    assert (status(repository), out(repository, "cat notes")) == ([], "mine\n")


@pytest.mark.parametrize("packed", ["true", "git pack-refs --all"])
def test_deleted_references_stay_deleted(repository, packed):
    repository.host(f"git branch old; git tag v0; echo x > a; git stash -q; {packed}")
    workspace = repository.run(f"{COMMIT}; git gc -q", "--live").id
    repository.host("git branch -qD old; git tag -d v0; git stash drop -q; git gc -q --prune=now")

    repository.apply(workspace)

    assert out(repository, "git for-each-ref --format='%(refname)'") == "refs/heads/main\n"
    assert log(repository) == ["second", "first"]


def test_commits_on_what_the_host_has_pruned_leave_it_sound(repository):
    repository.host(f"git checkout -qb side; {MINE}; git checkout -q main")
    workspace = repository.run("git branch new $(git commit-tree -p side -m work side^{tree})").id
    repository.host(PRUNE_SIDE)

    done = repository.chimera("workspace", "apply", workspace, status=None)

    assert log(repository, "--all") == (["first"] if done.returncode else ["work", "mine", "first"])


def test_only_branches_new_tags_and_stashes_arrive(repository):
    repository.host("git tag v0")
    others = "git notes add -m n; git update-ref refs/remotes/o/main HEAD; git replace HEAD~ HEAD"
    workspace = repository.run(f"{COMMIT}; git tag -f v0; git tag v1; {others}").id

    assert "only branches, new tags and stashes" in repository.apply(workspace).stderr

    listed = out(repository, "git for-each-ref --format='%(refname:short) %(subject)'")
    assert listed == "main second\nv0 first\nv1 second\n"


@pytest.mark.parametrize(
    "then", ["git rm -q .envrc; git commit -qm gone", "git branch x; git reset -q --hard HEAD~"]
)
def test_a_risky_file_in_any_commit_needs_a_yes(repository, then):
    workspace = repository.run(f"echo x > .envrc; git add .envrc; git commit -qm add; {then}").id

    assert ".envrc" in refused(repository, workspace)
    repository.apply(workspace, "--yes")


def test_a_rejected_change_reaches_no_commit(repository):
    work = """
        echo unwanted > bad; echo guest > a; git add -A; git commit -qm both; git tag -am tag v1
        echo unwanted >> notes; git commit -qam only; git branch side
        echo unwanted too >> bad; git add bad; echo stashed > a; git stash -q; git stash apply -q
        git checkout -q a
    """
    workspace = repository.run(work).id

    assert "rewritten without bad, notes" in round_trip(repository, workspace, "a", ".git")

    assert log(repository) == log(repository, "side") == log(repository, "v1") == ["both", "first"]
    assert "unwanted" not in out(
        repository, "git cat-file --batch-all-objects --batch | tr -cd a-z"
    )
    repository.apply(workspace)
    assert out(repository, "cat bad") == "unwanted\nunwanted too\n"


@pytest.mark.parametrize("arguments", [["a", "dir", ".git"], ["a", "dir", "--branch=look"], []])
def test_a_file_of_intermediate_commits_arrives_only_if_picked(repository, arguments):
    work = """
        echo unwanted > bad; echo x > a; echo x > dir/draft; git add -A; git commit -qm both
        git tag v1; git mv bad renamed; git rm -q dir/draft; git commit -qm move
        mv renamed last
    """
    repository.apply(repository.run(work, "--pin").id, *arguments)

    names = set(out(repository, "git log --all --format= --name-only --no-renames").split())
    assert "dir/draft" in names
    assert names & {"bad", "renamed"} == (set() if arguments else {"bad", "renamed"})


def test_a_rejected_change_reaches_no_later_branch_either(repository):
    workspace = repository.run(
        "echo unwanted > bad; echo x > a; git add -A; git commit -qm both"
    ).id
    repository.host(MINE)
    repository.apply(workspace, "a", ".git")
    repository.run("echo y > a; git commit -qm more a; git branch side", "-w", workspace)

    repository.apply(workspace, "a", ".git")

    assert log(repository) == ["more", "both", "mine", "first"]
    assert (out(repository, "git log --all -- bad"), status(repository)) == ("", [])


def test_a_guest_cannot_pass_its_commits_off_as_applied(repository):
    work = """
        echo unwanted > bad; echo x > a; git add -A; git commit -qm both
        printf '{"refs": {"refs/heads/other": "%s"}}' $(git rev-parse HEAD) > .git/chimera-applied
    """
    repository.apply(repository.run(work).id, "a", ".git")

    assert (log(repository), out(repository, "git log --all -- bad")) == (["both", "first"], "")


def test_with_no_pin_the_guests_branch_is_known_by_its_reflog(repository):
    workspace = repository.run(f"{COMMIT}; echo later > a", "--live").id
    repository.host(f"{MINE}; git checkout -qb other")

    assert "waits there (a)" in repository.apply(workspace).stderr
    repository.host("git checkout -q main")
    repository.apply(workspace)

    assert (log(repository), status(repository)) == (["second", "mine", "first"], [" M a"])


def test_a_change_can_be_rejected_after_a_fetch(repository):
    workspace = repository.run(
        "echo unwanted > bad; echo x > a; git add -A; git commit -qm both"
    ).id
    repository.apply(workspace, "--branch=look")

    repository.apply(workspace, "a", ".git")

    assert (log(repository), out(repository, "git log -- bad")) == (["both", "first"], "")


def test_a_workspace_whose_commits_have_all_arrived_is_empty_and_stays_on_its_branch(repository):
    work = (
        "git checkout -qb fix; mkdir new; echo 1 > new/n; rm -r dir; git add -A; git commit -qm 1"
    )
    workspace = repository.run(work).id
    repository.host(MINE)

    round_trip(repository, workspace)

    assert not repository.diff(workspace)
    repository.run(
        "test ! -e dir; echo 2 >> new/n; git commit -qam 2; echo 3 >> new/n", "-w", workspace
    )
    repository.apply(workspace)
    assert log(repository, "fix") == ["2", "1", "first"]
    assert (log(repository), status(repository)) == (["mine", "first"], [])
    repository.host("git checkout -q fix")
    repository.apply(workspace)
    assert out(repository, "git status -s; cat new/n") == " M new/n\n1\n2\n3\n"


def test_edits_in_a_pinned_project_wait_for_their_branch(repository):
    workspace = repository.run("echo guest > a", "--pin").id
    repository.host("git checkout -qb other")

    assert "waits there (a)" in repository.apply(workspace).stderr
    assert status(repository) == []
    repository.host("git checkout -q main")
    repository.apply(workspace)
    assert status(repository) == [" M a"]


def test_a_pin_has_the_commits_that_the_host_has_pruned(repository):
    repository.host(f"git checkout -qb side; {MINE}; git checkout -q main")
    workspace = repository.run(f"git checkout -qb new side; {COMMIT}", "--pin").id
    repository.host(PRUNE_SIDE)

    repository.apply(workspace)

    assert log(repository, "--all") == ["second", "mine", "first"]


def test_commits_stay_with_a_file_that_conflicts(repository):
    workspace = repository.run(f"{COMMIT}; echo new > new").id
    repository.host("echo mine > a")

    repository.apply(workspace, "--skip-conflicts")

    assert (log(repository), status(repository)) == (["first"], [" M a", "?? new"])
    repository.host("git checkout -q a")
    repository.apply(workspace)
    assert (log(repository), status(repository)) == (["second", "first"], ["?? new"])


def test_nothing_of_the_guests_settings_runs_on_the_host(repository):
    ran = repository.home / "ran"
    work = f"""
        echo '* filter=x' > .gitattributes; git add -A; {COMMIT}
        printf '#!/bin/sh\\ntouch {ran}; cat\\n' > run; chmod +x run
        for hook in reference-transaction post-index-change; do cp run .git/hooks/$hook; done
        for key in core.fsmonitor uploadpack.packObjectsHook filter.x.clean filter.x.smudge \\
            core.alternateRefsCommand; do git config $key $PWD/run; done
    """
    workspace = repository.run(work).id

    assert ".git/config" in refused(repository, workspace)
    repository.apply(workspace, "--yes")

    assert not ran.exists()
    assert log(repository) == ["second", "first"]


@pytest.mark.parametrize(
    "damage",
    [
        "t=$(printf '100644 blob %s\\t.git\\n' $(git rev-parse :a) | git mktree); "
        "git branch bad $(git commit-tree -m bad $t)",
        f"{COMMIT}; rm -f .git/objects/$(git rev-parse :a | sed 's|..|&/|')",
        f"echo {'1' * 40} > .git/refs/heads/bad",
        "echo rubbish > .git/index",
    ],
)
def test_a_damaged_repository_is_refused(repository, damage):
    workspace = repository.run(damage).id

    assert "nothing was applied" in refused(repository, workspace, "--force")


def test_a_dry_run_and_a_listing_write_nothing(repository):
    workspace = repository.run(f"{COMMIT}; echo new > new").id
    repository.host(MINE)
    before = repository.snapshot()

    assert "second" in repository.apply(workspace, "--dry-run").stderr
    assert "new branch" in repository.apply(workspace, "--dry-run", "--branch").stderr
    repository.chimera("workspace", "diff", workspace, "--stat")

    assert repository.snapshot() == before


def test_git_fetches_from_a_workspace(repository):
    workspace = repository.run(f"git checkout -qb fix; {COMMIT}; git tag v1").id

    repository.host(f"git fetch -q chimera::{workspace}")
    assert log(repository, "FETCH_HEAD") == ["second", "first"]
    repository.host(f"git fetch -q chimera::{workspace} fix:theirs")

    assert log(repository, "theirs") == log(repository, "v1") == ["second", "first"]
    assert log(repository) == ["first"]
    assert "only fetch" in out(repository, f"refused git push chimera::{workspace} main 2>&1")


def test_a_workspace_goes_on_after_each_apply(repository):
    workspace = repository.run(COMMIT).id
    for number in range(2):
        repository.host(MINE)
        repository.apply(workspace)
        repository.run(f"echo {number} > a; git commit -qm {number} a", "-w", workspace)
    repository.apply(workspace)

    assert log(repository) == ["1", "0", "mine", "second", "mine", "first"]
    assert status(repository) == []


@pytest.mark.parametrize("work", [COMMIT, "echo guest > a"])
def test_a_locked_index_stops_an_apply_in_that_work_tree_alone(repository, work):
    repository.host("git worktree add -q ../linked")
    linked = repository.home / "linked"
    workspace = repository.run(work, cwd=linked).id
    repository.host("touch .git/worktrees/linked/index.lock")

    assert "index.lock" in repository.apply(workspace, "--force", status=1).stderr
    assert (linked / "a").read_text() == "a\n"
    repository.host("mv .git/worktrees/linked/index.lock .git")
    repository.apply(workspace)
    assert (linked / "a").read_text() == "guest\n"


def test_a_branch_that_another_work_tree_has_is_not_moved(repository):
    workspace = repository.run(COMMIT).id
    repository.host("git checkout -qb other; git worktree add -q ../linked main")

    assert "is checked out in" in refused(repository, workspace)


@pytest.mark.long
@pytest.mark.parametrize(
    "clone",
    [
        "git clone -q --depth 1 $from copy",
        "git clone -q --sparse $from copy",
        "git clone -q --sparse $from copy; git -C copy sparse-checkout set --sparse-index",
        "git clone -q --sparse --filter=blob:none $from copy",
        "git clone -q $from copy; git -C copy update-index --split-index --index-version 4",
        "git -C project worktree add -q ../copy",
        "git init -q --object-format=sha256 copy; cd copy; cp -r ../project/* .; git add -A; "
        "git commit -qm latest",
    ],
)
def test_each_kind_of_clone(repository, clone):
    repository.host(f"""
        git commit -q --allow-empty -m latest; git config uploadpack.allowFilter true
        from=file://$PWD; cd ..; {clone}
    """)
    copy = repository.home / "copy"
    workspace = repository.run(f"{COMMIT}; echo new > new; git add new", cwd=copy).id
    before = out(repository, "cd ../copy; echo mine >> notes; git commit -qam mine; ls")

    repository.apply(workspace)

    look = "cd ../copy; git gc -q && git log -3 --format=%s; git status -s"
    assert out(repository, look) == "second\nmine\nlatest\nA  new\n"
    assert set(out(repository, "ls ../copy").split()) == {*before.split(), "new"}
    undo(repository, workspace)
    assert out(repository, look + " | wc -l").endswith("\n0\n")


@pytest.mark.parametrize(
    ("view", "meanwhile", "applies"),
    [("--live", ":", 1), ("--pin", MINE, 2), ("--pin", f"{MINE}; git checkout -qb other", 1)],
)
def test_undone_commits_arrive_again_with_later_ones(repository, view, meanwhile, applies):
    workspace = repository.run(COMMIT, view).id
    repository.host(meanwhile)
    before = log(repository, "main")
    repository.apply(workspace)
    repository.run("echo more >> a; git commit -qam third", "-w", workspace)
    if applies == 2:
        repository.apply(workspace)
    for _ in range(applies):
        undo(repository, workspace)

    repository.apply(workspace)

    assert (log(repository, "main"), status(repository)) == (["third", "second", *before], [])


@pytest.mark.parametrize("syncs", [False, True])
def test_an_undo_does_not_make_the_users_commit_the_guests(repository, syncs):
    workspace = repository.run(COMMIT, "--pin").id
    repository.host(MINE)
    repository.apply(workspace)
    repository.run("echo more >> notes; git commit -qam third", "-w", workspace)
    undo(repository, workspace)
    repository.host("git reset -q --hard HEAD~")
    if syncs:
        repository.chimera("workspace", "sync", workspace)

    repository.apply(workspace)

    assert (log(repository), status(repository)) == (["third", "second", "first"], [])


@pytest.mark.parametrize("syncs", [False, True])
def test_work_that_was_applied_and_then_committed_does_not_clash(repository, syncs):
    workspace = repository.run("echo 1 >> notes; echo 1 > new; echo 1 >> a", "--pin").id
    repository.apply(workspace)
    repository.host("git add -A; git commit -qm mine")
    work = "echo 2 >> notes; echo 2 >> new; rm a; git add -A; git commit -qm second"
    repository.run(work, "-w", workspace)
    if syncs:
        repository.chimera("workspace", "sync", workspace)

    repository.apply(workspace)

    assert (log(repository), status(repository)) == (["second", "mine", "first"], [])
    assert out(repository, "test ! -e a && grep -hv line notes new") == "1\n2\n1\n2\n"


@pytest.mark.parametrize("view", ["--pin", "--live"])
def test_an_edit_of_the_users_that_both_sides_committed_does_not_clash(repository, view):
    repository.host("echo 1 >> notes")
    workspace = repository.run(COMMIT, view).id
    repository.host("git commit -qam mine; echo 2 >> notes; git commit -qam more")

    repository.apply(workspace)

    assert (log(repository), status(repository)) == (["second", "more", "mine", "first"], [])
    assert out(repository, "grep -v line notes") == "1\n2\n"


def test_a_root_commit_goes_on_top_of_another(project):
    project.host("git init -q -b main")
    work = "echo {0} > {0}; git add {0}; git commit -qm {0}"
    one, two = (project.run(work.format(name), "--pin").id for name in ("one", "two"))
    project.apply(one)

    round_trip(project, two)

    assert log(project) == ["two", "one"]
    assert out(project, "git status -s -uno; git ls-files") == "one\ntwo\n"


def test_a_file_that_arrived_in_a_commit_is_not_counted_again(repository):
    workspace = repository.run(f"{COMMIT}; echo later >> notes").id
    repository.host("git checkout -qb other")
    repository.apply(workspace)
    repository.host("git checkout -q main")

    assert "applied: 1 modified" in repository.apply(workspace).stderr
    assert status(repository) == [" M notes"]


def test_the_first_commit_of_a_repository(project):
    project.host("git init -q -b main")
    workspace = project.run("git add -A; git commit -qm first").id

    round_trip(project, workspace)

    assert (log(project), status(project)) == (["first"], [])


def test_a_submodules_commits_are_replayed_and_its_parent_follows(repository):
    repository.host(f"git clone -q . ../library; {SUBMODULE}")
    workspace = repository.run(f"(cd v1.2; {COMMIT}); git commit -qam bump").id
    repository.host(f"cd v1.2; {MINE}")

    repository.apply(workspace)

    assert out(repository, "git -C v1.2 log --format=%s").split() == ["second", "mine", "first"]
    assert (log(repository), status(repository)) == (["bump", "x", "first"], [])


def test_lfs_objects_arrive_if_they_match_their_names(repository):
    work = f"""
        put() {{ d=.git/lfs/objects/$(echo $1 | cut -c1-2)/$(echo $1 | cut -c3-4); mkdir -p $d
            echo large > $d/$1; }}
        put $(echo large | sha256sum | cut -c1-64); put {"a" * 64}; {COMMIT}
    """
    workspace = repository.run(work).id

    repository.apply(workspace)

    name = out(repository, "echo large | sha256sum | cut -c1-64")
    assert out(repository, "find .git/lfs -type f -printf '%f\\n'") == name


STOPPED_REBASE = "GIT_SEQUENCE_EDITOR='sed -i 1s/pick/edit/' git rebase -qi HEAD~"


def test_a_rebase_of_the_guests_is_left_to_finish(repository):
    workspace = repository.run(f"{COMMIT}; {STOPPED_REBASE}").id

    assert "middle of a rebase" in refused(repository, workspace, "--force")
    repository.run("git rebase --continue", "-w", workspace)
    repository.apply(workspace)

    assert (log(repository), status(repository)) == (["second", "first"], [])


def test_a_rebase_of_the_users_is_left_to_finish(repository):
    workspace = repository.run(COMMIT).id
    repository.host(f"{MINE}; {STOPPED_REBASE}")

    assert "middle of a rebase" in refused(repository, workspace, "--force")
    repository.host("git commit -q --amend -m amended; git rebase --continue")
    repository.apply(workspace)

    assert (log(repository), status(repository)) == (["second", "amended", "first"], [])


@pytest.mark.parametrize("work", [COMMIT, "rm -rf .git", "cd; rm -rf project/*  project/.git"])
def test_part_of_a_repository_is_refused(repository, work):
    workspace = repository.run(work).id

    assert "whole or not at all" in repository.apply(workspace, ".git/refs", status=2).stderr


@pytest.mark.parametrize("since", ["git commit -q --allow-empty -m mine", "git checkout -qb mine"])
def test_undo_is_refused_when_the_user_has_gone_on(repository, since):
    workspace = repository.run(COMMIT).id
    repository.apply(workspace)
    repository.host(since)

    assert "moved on" in refused(repository, workspace, command="undo")


def test_undo_keeps_objects_that_a_new_branch_needs(repository):
    workspace = repository.run(COMMIT).id
    repository.apply(workspace)
    repository.host("git branch mine")

    undo(repository, workspace)

    assert (log(repository), status(repository)) == (["first"], [])
    assert out(repository, "git show mine:a") == "guest\n"
    repository.apply(workspace)
    assert log(repository) == ["second", "first"]


KILLED = """
import os, sys
from chimera import Workspace
from chimera.workspace.git.command import GitRunner
run = GitRunner.run
def run_and_die(self, *arguments, **options):
    done = run(self, *arguments, **options)
    if sys.argv[2] in arguments and b"quarantine" not in self.env[b"GIT_DIR"]:
        os.kill(os.getpid(), 9)
    return done
GitRunner.run = run_and_die
Workspace.open(sys.argv[1]).apply()
"""


@pytest.mark.long
@pytest.mark.parametrize(
    "after", ["config", "update-ref", "symbolic-ref", "--index-info", "--refresh"]
)
def test_an_apply_that_is_killed_is_made_good(repository, after):
    workspace = repository.run(f"echo s > a; git stash -q; git checkout -qb fix; {COMMIT}").id
    killed = subprocess.run([sys.executable, "-c", KILLED, workspace, after], env=repository.env)
    assert killed.returncode == -signal.SIGKILL

    repository.apply(workspace)

    assert (log(repository), status(repository)) == (["second", "first"], [])
    assert out(repository, "git branch --show-current; git stash list | wc -l") == "fix\n1\n"
    assert not [name for name in os.listdir(repository.project / ".git") if "index." in name]


@pytest.mark.long
@pytest.mark.parametrize("order", ["xyz", "yzx", "zyx"])
def test_three_agents_and_the_user_come_together_in_any_order(repository, order):
    def commit(name):
        return f"echo {name} > {name}; git add {name}; git commit -qm {name}"

    agent = functools.partial(running, repository, "--pin")
    with agent() as x, agent() as y, agent() as z:
        x.do(commit("x1"))
        y.do(commit("y1"))
        z.do(f"git checkout -qb feature; {commit('z1')}")
        repository.host(f"{MINE}; echo stashed > a; git stash -q")
        x.do(EDIT_NOTES.format(2, "x") + "; git commit -qm x2 notes")
        repository.host(f"git checkout -qb other; {commit('u')}; echo edited > a")
        y.do(EDIT_NOTES.format(8, "y") + "; git commit -qm y2 notes")
        z.do(commit("z2"))
    agents = {"x": x, "y": y, "z": z}

    for name in order:
        repository.apply(agents[name].id)

    theirs = [f"{name}{n}" for name in reversed(order) if name != "z" for n in (2, 1)]
    assert log(repository, "main") == [*theirs, "mine", "first"]
    assert log(repository, "feature") == ["z2", "z1", "first"]
    assert (log(repository), status(repository)) == (["u", "mine", "first"], [" M a"])
    assert (
        out(repository, "git show main:notes | grep -v line; git show stash:a") == "x\ny\nstashed\n"
    )
    assert out(repository, "git diff --name-only main other").split() == ["notes", "u", "x1", "y1"]
