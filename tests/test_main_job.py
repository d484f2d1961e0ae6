"""The main job, as a new user does it."""

import pytest


@pytest.mark.core
def test_deleting_everything_is_kept_in_the_workspace(each_engine):
    world = each_engine
    world.write({"README.md": "hello\n", "src/main.c": "int main;\n"})
    world.host("git init -q . && git add -A && git commit -qm first")
    before = world.snapshot()

    workspace = world.run("rm -rf *").id

    assert world.snapshot() == before
    assert world.diff(workspace) == ["D README.md", "D src"]
    assert world.run("ls -A", "-w", workspace).stdout == ".git\n"
    world.apply(workspace)
    assert [path.name for path in world.project.iterdir()] == [".git"]
