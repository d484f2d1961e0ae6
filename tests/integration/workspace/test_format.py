"""Workspaces written by earlier releases must open. Never rewrite the files in `stored`.

`format-1.tar.gz` is a home directory, /media/example/home, with a project and a state directory.
Its workspace `stored` was applied in part, so it has both changes and an undo record.
`archive-1.tar.gz` is the export of that workspace.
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


@pytest.fixture
def there(scratch):
    """Runs a script in the stored project, which a private mount puts where it once was."""
    example = scratch.root / "media/example"
    example.mkdir(parents=True)
    unpack = ["tar", "-xpf", STORED / "format-1.tar.gz", "--xattrs", "--xattrs-include=user.*"]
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
