"""Mistakes that would otherwise lose work, hide nothing, or leave the user guessing."""

import shlex

import pytest


def test_what_is_said_and_that_nothing_is_lost(world):
    world.run("touch made", "--name", "job")
    before = world.snapshot()
    for line, status, words in [
        ("workspace prune --older-than 0.000001", 2, "with a unit"),
        ("workspace export job -", 2, "name of a new file"),
        ("workspace export job work.zip", 2, "no .zip file"),
        ("workspace export job work.patch", 2, "diff ID --patch"),
        ("workspace export job file:///shelf/job", 2, "workspace push"),
        ("workspace import file:///shelf/job", 2, "workspace pull"),
        ("workspace import -", 2, "/dev/stdin"),
        ("workspace diff job mdae", 0, "mdae on the host, and no change there"),
        ("stop job", 1, "none was stopped"),
        ("bash", 2, "`chimera run bash`"),
        ("workspaces", 2, "did you mean workspace?"),
        ("mcp --ask", 2, "an option of run, but not of mcp"),
        ("exec --net none job true", 125, "an option of run, but not of exec"),
        ("run --rm 'ls -l'", 127, "`sh -c`"),
        ("run --rm cd /", 127, "`sh -c`"),
        ("run --rm A=1 true", 127, "--env NAME=VALUE"),
    ]:
        done = world.chimera(*shlex.split(line), status=status)
        (said,) = done.stderr.splitlines()
        assert (done.stdout, words in said) == ("", True), (line, said)
    assert (world.diff("job"), world.snapshot()) == (["A made"], before)


@pytest.mark.parametrize(
    ("hidden", "is_noted"),
    [("a,b", True), ("*.{pem,key}", True), ("one,two", False), ("one,two/later", False)],
)
def test_a_list_given_to_hide(world, hidden, is_noted):
    world.write({"a": "", "b": "", "one,two/file": ""})
    said = world.run("true", "--rm", "--hide", hidden).stderr
    assert ("repeat the option" in said) == is_noted
