"""The main job, as a new user does it."""

import pytest


@pytest.mark.core
def test_deleting_everything_is_kept_in_the_workspace(each_engine):
    scratch = each_engine
    scratch.write({"README.md": "hello\n", "src/main.c": "int main;\n"})
    scratch.host("git init -q . && git add -A && git commit -qm first")
    before = scratch.snapshot()

    workspace = scratch.run("rm -rf *").id

    assert scratch.snapshot() == before
    assert scratch.diff(workspace) == ["D README.md", "D src"]
    assert scratch.run("ls -A", "-w", workspace).stdout == ".git\n"
    scratch.apply(workspace)
    assert [path.name for path in scratch.project.iterdir()] == [".git"]
