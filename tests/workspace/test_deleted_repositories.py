"""A guest's `rm -rf` must not take the user's commits away without a word."""

import pytest

COMMIT = "git init -q; git add .; git commit -qm one"


@pytest.mark.parametrize("script", ['rm -rf "$PWD"', 'mv "$PWD" "$PWD.old"', "rm -rf .git"])
def test_the_projects_own_is_never_deleted(world, script):
    world.write({"a": "a"})
    world.host(COMMIT)
    made = world.run(script).id
    assert "only you can do" in world.apply(made, "--force", "--yes", status=1).stderr
    assert world.host("git log --format=%s; cat a").stdout == "one\na"


def test_another_needs_a_yes(world):
    world.write({"libs/inner/a": "a"})
    world.host(f"cd libs/inner; {COMMIT}")
    made = world.run("rm -rf libs").id
    assert "deletes a git repository" in world.apply(made, status=1).stderr
    world.apply(made, "--yes")
    assert not (world.project / "libs").exists()
