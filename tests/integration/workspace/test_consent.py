"""What the planner overwrites by consent, and what it leaves because git ignores it."""

import os

import pytest

from chimera.workspace import store, view
from chimera.workspace.apply import consent, planner
from chimera.workspace.progress import SILENT
from support.workspaces import LINES, read, refused


def plan(workspace, force=False):
    with store.Store().open(workspace) as stored, view.reading(stored) as it:
        return planner.plan(it.changes, it.changes.deltas, 0, SILENT, force=force)


def names(some):
    return sorted(os.path.relpath(os.fsdecode(path)) for path in some)


@pytest.mark.parametrize(
    ("later", "outdated"),
    [
        ("touch a dir/b", []),
        ("echo later > a", ["a"]),
        ("chmod 600 a", ["a"]),
        ("echo later > dir/sub/mine", ["dir"]),
        ("echo later > dir/sub/c", ["dir"]),
        ("echo later > notes", ["notes"]),
    ],
)
def test_consent_is_for_the_version_that_was_shown(project, entered, later, outdated):
    workspace = project.run("echo guest | tee a notes; rm -r dir").id
    project.host("echo mine | tee a dir/b dir/sub/mine")
    shown = plan(workspace).obstacles
    assert names(consent.lost(shown)) == ["a", "dir/b", "dir/sub/mine"]
    project.host(later)

    forced = plan(workspace, consent.versions(shown))

    assert names(forced.obstacles) == outdated
    assert names(forced.overridden) == sorted({"a", "dir"}.difference(outdated))
    assert names(swap.path for swap in forced.swaps) == sorted({"a", "dir", "notes"} - {*outdated})


def test_a_path_takes_no_deletion_along(project):
    workspace = project.run("rm a; mkdir a; echo new > a/new").id

    assert "replaces a file" in project.apply(workspace, "a/new", status=2).stderr
    assert read(project, "a") == "a\n"


def test_a_file_that_is_open_for_writing_is_a_conflict(project):
    workspace = project.run("echo guest > a; rm -r dir").id

    with open(project.project / "a", "a"), open(project.project / "dir/sub/c", "a"):
        assert refused(project, workspace).count("open for writing") == 2
    project.apply(workspace)


def test_what_git_ignores_never_blocks(repository):
    repository.write({".gitignore": "cache/\n*.log\n", "cache/both": LINES, "x.log": "old\n"})
    workspace = repository.run(
        "echo guest | tee a cache/new cache/own; sed -i s/1/guest/ cache/both; rm -r dir x.log"
    ).id
    repository.host("mkdir dir/sub/cache; echo mine | tee cache/new dir/sub/cache/x x.log")
    repository.host("sed -i s/9/mine/ cache/both")

    repository.apply(workspace)

    assert repository.host("cat a cache/own").stdout == "guest\n" * 2
    assert repository.host("cat cache/new x.log; find dir -type f").stdout == (
        "mine\nmine\ndir/sub/cache/x\n"
    )
    assert read(repository, "cache/both") == LINES.replace("9", "mine")
    assert repository.diff(workspace) == ["M cache/both", "A cache/new", "D x.log"]
    repository.apply(workspace, "--force")
    assert read(repository, "cache/new") == "mine\n"
