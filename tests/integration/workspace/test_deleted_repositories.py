"""A guest's `rm -rf` must not take the user's commits away without a word."""

import pytest

COMMIT = "git init -q; git add .; git commit -qm one"


@pytest.mark.parametrize("script", ['rm -rf "$PWD"', 'mv "$PWD" "$PWD.old"', "rm -rf .git"])
def test_the_projects_own_is_never_deleted(scratch, script):
    scratch.write({"a": "a"})
    scratch.host(COMMIT)
    made = scratch.run(script).id
    assert "only you can do" in scratch.apply(made, "--force", "--yes", status=1).stderr
    assert scratch.host("git log --format=%s; cat a").stdout == "one\na"


def test_another_needs_a_yes(scratch):
    scratch.write({"libs/inner/a": "a"})
    scratch.host(f"cd libs/inner; {COMMIT}")
    made = scratch.run("rm -rf libs").id
    assert "deletes a git repository" in scratch.apply(made, status=1).stderr
    scratch.apply(made, "--yes")
    assert not (scratch.project / "libs").exists()
