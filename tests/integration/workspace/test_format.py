"""Workspaces written by earlier releases must open. Never rewrite the files in `stored`.

`format-1.tar.gz` is a home directory, /media/example/home, with a project and a state directory.
Its workspace `stored` was applied in part, so it has both changes and an undo record.
`archive-1.tar.gz` is the export of that workspace.

`cff6a97.tar.gz` is the same home as `make-cff6a97.sh` left it, with one of each thing that the code
of that commit could store. The tests that take `home` use it.
"""

import os
from pathlib import Path

import pytest

from support.scratch import need

STORED = Path(__file__).parent / "stored"
HOME = "/media/example/home"
PENDING = "A fifo,D gone,A link,M notes,M remade,A remade/new,D remade/old,A twin,A \\xff".split(
    ","
)
CHANGES = [*PENDING[:7], "A sparse", *PENDING[7:]]
each_format = pytest.mark.parametrize("name", ["overlay", "portable"])


def unpacked(scratch, sample):
    """What runs a script in the stored project, which a private mount puts where it once was."""
    example = scratch.root / "media/example"
    example.mkdir(parents=True)
    unpack = ["tar", "-xpf", STORED / sample, "--xattrs", "--xattrs-include=user.*"]
    scratch.call(unpack, cwd=example)
    enter = (
        f"mount --bind {example.parent} /media; cd {HOME}/project; "
        f'exec unshare --map-user={os.getuid()} --map-group={os.getgid()} bash -ec "$0"'
    )

    def run(script):
        done = scratch.call(
            [need("unshare"), "-Urm", "bash", "-ec", enter, script], env={"HOME": HOME}
        )
        return done.stdout.replace(f"{HOME}/project/", "").splitlines()

    return run


@pytest.fixture
def there(scratch):
    return unpacked(scratch, "format-1.tar.gz")


@pytest.fixture
def home(scratch):
    return unpacked(scratch, "cff6a97.tar.gz")


def test_it_is_listed_and_resumed(there):
    assert there("chimera workspace list")[1].endswith("[stored]")
    assert there("chimera workspace diff stored") == PENDING
    script = "ls remade; head -1 notes; test ! -e gone; grep -c : /proc/net/dev"
    assert there(f"chimera run -w stored bash -ec '{script}'") == ["new", "guest", "1"]


def test_its_apply_is_undone(there):
    assert there("chimera workspace undo stored; cat applied dropped; ls") == (
        "old old applied dropped gone notes remade".split()
    )
    assert there("chimera workspace diff stored") == ["A added", "M applied", "D dropped", *PENDING]


@pytest.mark.parametrize(
    "which",
    ["stored", f"$(chimera workspace import {STORED}/archive-1.tar.gz)"],
    ids=["folder", "archive"],
)
def test_it_is_merged_and_applied(there, which):
    script = f"""
        sed -i s/9/user/ notes; chimera workspace apply {which}
        sed -n '1p;9p' link; ls remade; test ! -e gone -a -p fifo -a twin -ef remade/new
        cat $'\\xff'; stat -c %a remade; getfattr --only-values -n user.tag twin
    """

    assert there(script) == ["guest", "user", "new", "odd", "700", "kept"]


@each_format
@pytest.mark.parametrize(
    "source",
    [
        "echo {}",
        "chimera workspace import ../{}.tar",
        "chimera workspace import ../{}.db",
        "chimera workspace pull file://$HOME/remote/{}",
    ],
    ids=["directory", "archive", "agentfs", "remote"],
)
def test_its_changes_are_listed_merged_and_applied(home, name, source):
    script = f"""
        id=$({source.format(name)}); chimera workspace diff $id
        sed -i s/9/user/ notes; chimera workspace apply $id
        sed -n '1p;9p' link; ls remade; test ! -e gone -a -p fifo -a twin -ef remade/new
        cat $'\\xff'; stat -c %a remade; stat -c %.9Y twin; stat -c %s sparse
        getfattr --only-values -n user.tag twin
    """

    applied = ["guest", "user", "new", "odd", "700", "981173106.123456789", "65540", "kept"]
    assert home(script) == CHANGES + applied


@each_format
def test_its_undo_record_is_used(home, name):
    script = f"chimera workspace undo {name}; cat {name}-*; chimera workspace diff {name}"

    undone = [f"A {name}-added", f"D {name}-dropped", f"M {name}-edited"]
    assert home(script) == ["old", "old", *CHANGES[:4], *undone, *CHANGES[4:]]


@each_format
def test_its_checkpoints_are_rolled_back_to(home, name):
    def back_to(number):
        return home(f"chimera workspace rollback {name} {number}; chimera workspace diff {name}")

    assert back_to(2) == [*CHANGES[:4], f"A {name}-undone", *CHANGES[4:]]
    assert back_to(1) == CHANGES
    assert back_to(3) == CHANGES


@each_format
def test_it_is_resumed_with_its_policy_and_pushed_on_top_of_its_revision(home, name):
    script = f"""
        chimera run -w {name} sh -ec 'ls remade; test ! -e gone; grep -c : /proc/net/dev; >more'
        chimera workspace push {name} file://$HOME/remote/{name}; ls ../remote/{name}
    """

    url = f"file://{HOME}/remote/{name}"
    assert home(script) == ["new", "1", url, "000001.revision", "000002.revision"]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("chimera workspace diff rolling", ["A first"]),
        ("chimera run -w rolling sh -c 'cat first; test ! -e second'", ["first"]),
        ("chimera workspace apply rolling; cat first; test ! -e second", ["first"]),
        ("chimera workspace export rolling ../x.tar; tar tf ../x.tar | grep -c /first", ["1"]),
        ("chimera run --from rolling cat first", ["first"]),
        ("chimera workspace apply closing; chimera workspace diff closing; cat c*", ["closing"]),
        ("chimera workspace diff killed", ["A killed"]),
        ("chimera workspace diff served", ["A served"]),
    ],
)
def test_work_that_was_cut_short_is_finished(home, script, expected):
    assert home(script) == expected
