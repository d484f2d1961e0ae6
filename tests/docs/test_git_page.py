"""The examples of commits that come back."""

import pytest

pytestmark = pytest.mark.isolated


def test_git(user):
    world = user.world
    world.write({"parser": "a\n", "docs": "a\n"})
    world.host("git init -q -b main; git add -A; git commit -qm first")
    user.tool("claude", "echo b > parser; git commit -qam 'Fix the parser'")

    def subjects(revision):
        return world.host(f"git log --format=%s {revision} --").stdout.splitlines()

    lines = user.read("git", "--name fix claude")
    lines.next()

    branching = user.read("git", "--branch=parser")
    branching.next()
    branching.next()
    assert subjects("chimera/fix") == subjects("parser") == ["Fix the parser", "first"]
    world.host("git branch -qD chimera/fix parser")

    fetching = user.read("git", "main:agent")
    fetching.next()
    assert subjects("FETCH_HEAD") == ["Fix the parser", "first"]
    fetching.next()
    assert subjects("agent") == ["Fix the parser", "first"]

    world.write({"docs": "b\n"})
    lines.next()
    said = lines.next().stderr
    user.placeholders["a6c8bfc"] = world.host("git rev-parse HEAD").stdout[:7]
    assert said.splitlines()[:2] == [lines.take(), lines.take()]
    assert subjects("main") == ["Fix the parser", "Update the docs", "first"]
