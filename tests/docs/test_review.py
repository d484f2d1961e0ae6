"""The examples of review.md."""

import re
import sqlite3
import urllib.request
from contextlib import closing

import pytest

from support.terminal import Terminal

pytestmark = pytest.mark.isolated

COMMIT = "git init -q; git add -A; git commit -qm first --allow-empty"
WORK = "echo fixed > parser; git add parser; git commit -qm 'Fix the parser'"


def test_review_apply_and_undo(user):
    user.workspace("echo fresh-line > new")
    lines = user.read("review", "ID --stat")
    assert "new" in lines.next().stdout
    terminal = Terminal(user.scratch, ["/bin/bash", "-c", lines.take()])
    terminal.see("fresh-line")
    terminal.child.send("q")
    terminal.end()
    assert not user.has("new")
    lines.next()
    assert user.has("new")
    lines.next()
    assert not user.has("new")


def test_patches(user):
    user.scratch.write({"src/a": "old\n"})
    user.scratch.host(COMMIT)
    user.workspace("echo new > src/a")
    lines = user.read("review", "git apply")
    for directory in (".", "src"):
        lines.next(cwd=user.scratch.project / directory)
        assert user.file("src/a") == "new\n"
        user.scratch.write({"src/a": "old\n"})


@pytest.mark.slow
def test_the_review_page(user):
    made = user.workspace("touch new")
    user.scratch.env["BROWSER"] = "true"
    server = user.read("review", "--web").start()
    assert "the token is" in server.stderr.readline()
    address = re.search(rf"(http://\S+/)#workspace={made}", server.stderr.readline())[1]
    with urllib.request.urlopen(address) as page:
        assert b"Chimera" in page.read()
    server.terminate()
    server.wait()


@pytest.fixture
def repository(user):
    user.scratch.host("git init -qb main; echo old > docs; git add docs; git commit -qm first")


def test_both_sides_commit(user, repository):
    user.tool("claude", WORK)
    lines = user.read("review", "--name fix claude")
    lines.next(env={"ANTHROPIC_API_KEY": "sk-dummy-Zq83hT0vLm52XwRb7NcY"})
    user.scratch.write({"docs": "new\n"})
    lines.next()

    said = re.sub(r"commit \w{7} ", "commit a6c8bfc ", lines.next().stderr)

    assert said.splitlines()[:2] == [lines.take(), lines.take()]
    assert user.scratch.host("git log --format=%s").stdout.splitlines() == [
        "Fix the parser",
        "Update the docs",
        "first",
    ]


def test_a_new_branch_and_a_fetch(user, repository):
    workspace = user.workspace(WORK, "--name", "fix")

    lines = user.read("review", "--branch=parser")
    for branch in ("chimera/fix", "parser"):
        lines.next()
        assert user.scratch.host(f"git show {branch}:parser").stdout == "fixed\n"
        user.scratch.chimera("workspace", "undo", workspace)
    user.read("review", "git fetch").each()

    assert user.scratch.host("git show agent:parser").stdout == "fixed\n"
    assert not user.has("parser")


def test_checkpoints(user):
    user.tool("./migrate.sh", "touch migrated; echo done")
    served = user.sandbox()
    done = user.read("review", "saved=").script()
    assert re.match(r"done\n.*\b1\b", done.stdout, re.DOTALL)
    assert user.scratch.diff(served.id) == []


@pytest.fixture
def ann(user):
    """A workspace that was made in another directory, and a directory in place of the bucket."""
    app, bucket = user.scratch.root / "app", user.scratch.root / "bucket"
    for directory in (app, user.scratch.project):
        directory.mkdir(exist_ok=True)
        (directory / "login").write_text("broken\n")
    bucket.mkdir()
    made = user.scratch.run(r"echo fixed > login; printf 'test:\n\tcat login' > Makefile", cwd=app)
    user.placeholders |= {"1a2b3c4d": made.id, "/home/ann/app": app}
    user.placeholders["s3://bucket"] = f"file://{bucket}"
    return app


def test_agentfs(user, ann):
    lines = user.read("review", "agent.db")
    lines.next(cwd=ann)
    with closing(sqlite3.connect(ann / "agent.db")) as database:
        assert ("login",) in database.execute("select name from fs_dentry").fetchall()
    assert lines.next(cwd=ann).stdout.strip() in user.scratch.workspaces()
    assert lines.next(cwd=ann).stdout.endswith("fixed\n")


def test_push_and_pull(user, ann):
    assert "team/fix-login" in user.read("review", "workspace push").next().stdout
    elsewhere = {"CHIMERA_HOME": str(user.scratch.root / "other")}
    lines = user.read("review", "workspace list")
    assert "fix-login" in lines.next(env=elsewhere).stdout
    assert "+fixed\n" in lines.next(env=elsewhere, cwd=ann).stdout
    lines.each(env=elsewhere)
    assert user.file("login") == "fixed\n"
