"""Mistakes that would otherwise lose work, hide nothing, or leave the user guessing."""

import shlex

import pytest

from chimera import AsyncSandbox, Sandbox


def test_what_is_said_and_that_nothing_is_lost(scratch):
    scratch.run("touch made", "--name", "job")
    before = scratch.snapshot()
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
        done = scratch.chimera(*shlex.split(line), status=status)
        (said,) = done.stderr.splitlines()
        assert (done.stdout, words in said) == ("", True), (line, said)
    assert (scratch.diff("job"), scratch.snapshot()) == (["A made"], before)


@pytest.mark.parametrize(
    ("hidden", "is_noted"),
    [
        *((each, True) for each in ("a,b", "*.{pem,key}", "a:b", "a b c", "a\nb")),
        *((each, False) for each in ("one,two", "one,two/later", "a b/later", "not yet")),
    ],
)
def test_a_list_given_to_hide(scratch, hidden, is_noted):
    scratch.write({"a": "", "b": "", "one,two/file": ""})
    if hidden.startswith("a b/"):
        (scratch.project / "a b").mkdir()
    said = scratch.run("true", "--rm", "--hide", hidden).stderr
    assert ("repeat the option" in said) == is_noted


@pytest.mark.parametrize(
    ("hidden", "is_noted"), [("$HOME/a", True), ("~no-such-user/a", True), ("$real/later", False)]
)
def test_what_no_shell_expanded_in_hide(scratch, hidden, is_noted):
    scratch.write({"$real/file": ""})
    said = scratch.run("true", "--rm", "--hide", hidden).stderr
    assert ("only a leading ~ is expanded" in said) == is_noted


def test_writes_that_reach_the_host_are_never_passed_over(scratch):
    scratch.write({"out/file": ""})
    out = scratch.project / "out"
    first = scratch.run("touch out/first", "--rw", "out")
    assert f"no changes, not counting what went straight to --rw {out}\n" in first.stderr
    warning = f"this workspace has --rw {out}, so"
    assert warning not in first.stderr
    assert warning in scratch.run("touch out/copy", "--from", first.id, "--rm").stderr
    assert warning not in scratch.run("true", "-w", first.id, "--rw", "out").stderr
    assert "--rw" not in scratch.run("rm out/file", "-w", first.id, "--cow", "out").stderr
    assert sorted(each.name for each in out.iterdir()) == ["copy", "file", "first"]


def test_a_program_that_only_leaves_out(scratch):
    said = scratch.chimera("run", "--rm", "--only", ".", "true", status=127).stderr
    assert "true: command not found (--only must show it and its loader" in said
    sandbox = scratch.serve("--only", ".").id
    assert "--only must show it" in scratch.chimera("exec", sandbox, "true", status=127).stderr


def test_a_program_that_another_root_lacks(kernel):
    kernel.write({"root/file": ""})
    said = kernel.chimera("run", "--rm", "--rootfs", "root", "/bin/sh", status=127).stderr
    assert f"must be in --rootfs {kernel.project}/root" in said


@pytest.mark.parametrize("kind", [Sandbox, AsyncSandbox])
def test_a_misspelt_keyword_names_the_class(kind):
    with pytest.raises(TypeError, match=r"^Sandbox\(\) .* 'memory'"):
        kind(memory="1G")
