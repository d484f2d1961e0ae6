"""The examples of bringing commits back."""

import re

import pytest

pytestmark = pytest.mark.isolated

WORK = "echo fixed > parser; git add parser; git commit -qm 'Fix the parser'"


@pytest.fixture(autouse=True)
def repository(user):
    user.world.host("git init -qb main; echo old > docs; git add docs; git commit -qm first")


def test_both_sides_commit(user):
    user.tool("claude", WORK)
    lines = user.read("git", "--name fix claude")
    lines.next(env={"ANTHROPIC_API_KEY": "sk-dummy-Zq83hT0vLm52XwRb7NcY"})
    user.world.write({"docs": "new\n"})
    lines.next()

    said = re.sub(r"commit \w{7} ", "commit a6c8bfc ", lines.next().stderr)

    assert said.splitlines()[:2] == [lines.take(), lines.take()]
    assert user.world.host("git log --format=%s").stdout.splitlines() == [
        "Fix the parser",
        "Update the docs",
        "first",
    ]


def test_a_new_branch_and_a_fetch(user):
    workspace = user.workspace(WORK, "--name", "fix")

    lines = user.read("git", "--branch=parser")
    for branch in ("chimera/fix", "parser"):
        lines.next()
        assert user.world.host(f"git show {branch}:parser").stdout == "fixed\n"
        user.world.chimera("workspace", "undo", workspace)
    user.read("git", "git fetch").each()

    assert user.world.host("git show agent:parser").stdout == "fixed\n"
    assert not user.has("parser")
