"""`diff --stat` and the line that ends a run speak of commits, not of git's files."""

import re

import pytest

COMMIT = "echo more >> a; git commit -qam"


def ending(done):
    return done.stderr.splitlines()[-3].removeprefix("chimera: ")


def stat(scratch, workspace):
    return [
        re.sub(r"\b[0-9a-f]{7}\b", "ID", line) for line in scratch.diff(workspace, "--stat")[1:]
    ]


def test_commits_by_branch_and_the_switch(repository):
    done = repository.run(
        f"{COMMIT} One; git switch -qc fix; {COMMIT} Tow; git commit -q --amend -m Two\n"
        f"{COMMIT} Three; git tag v1; git config user.name Guest"
    )

    assert ending(done) == (
        '2 modified; 2 commits on fix ("Two", "Three"), 1 commit on main ("One"), new tag v1; '
        "apply switches from main to fix"
    )
    assert stat(repository, done.id) == [
        "  M a",
        "git: 1 commit on main, 2 commits on fix, new tag v1",
        "  on main:",
        "    ID One",
        "  on fix:",
        "    ID Two",
        "    ID Three",
        "  apply switches from main to fix",
        "git's files: 1 modified",
        "  M .git/config",
    ]
    assert repository.diff(done.id, "--stat", "a")[1:] == ["  M a"]
    repository.host("git switch -qc other")
    assert not any("switches" in line for line in stat(repository, done.id))


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("git branch new; git branch -qD old", "new branch new, branch old deleted"),
        ("rm -rf .git", "1 deleted (.git/)"),
        ("echo x > a; git stash -q", "a stash"),
        ("echo x > a; git add a", "1 modified; changes to git's index"),
        (f"{COMMIT} One; {COMMIT} Two; git reset -q HEAD~", "1 modified; new history on main"),
        (
            f"git switch -qd; {COMMIT} One",
            '1 modified; 1 commit on no branch ("One"); '
            "apply switches from main to a detached HEAD",
        ),
    ],
)
def test_the_line_that_ends_a_run(repository, script, said):
    repository.host("git branch old")

    assert ending(repository.run(script)) == said


def test_what_has_arrived_as_commits_is_not_listed_again(repository):
    workspace = repository.run(f"{COMMIT} One; echo x > loose").id
    repository.host("git switch -qc other")
    repository.apply(workspace)

    assert stat(repository, workspace) == ["  A loose"]


def test_subjects_and_branch_names_stay_text(repository):
    done = repository.run(rf"git switch -qc $'b\xe2\x80\xae\xff'; {COMMIT} $'\e[2J'$(seq -s. 999)")

    for said in (ending(done), *stat(repository, done.id)):
        assert said.isascii() and said.isprintable() and len(said) < 250
    assert r'on b\xe2\x80\xae\xff ("\x1b[2J1.2.' in ending(done)
