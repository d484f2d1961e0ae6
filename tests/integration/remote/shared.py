"""What several of these tests need."""

import os

from integration.workspace import test_fidelity
from support.workspaces import picture, undo

START = (
    "seq -f 'line %g' 9 > notes; echo a > a; mkdir -p dir/sub; echo b > dir/b; echo c > dir/sub/c"
)
WORK = "sed -i s/line.1/guest/ notes; rm -r a dir; mkdir dir; echo new > dir/new"
CHANGES = ["D a", "D dir/b", "A dir/new", "D dir/sub", "M notes"]


def workspace(scratch, *words, **options):
    return scratch.chimera("workspace", *words, **options)


def push(scratch, source, url, *flags, **options):
    return workspace(scratch, "push", source, url, *flags, **options)


def pull(scratch, url, *flags, **options):
    return workspace(scratch, "pull", url, *flags, **options).stdout.strip()


def moved(source, target):
    return "--map", f"{source.project}={target.project}"


def refused(scratch, *words, status=1, **options):
    """The words of a command that must fail, and leave no workspace and no change behind."""
    before = os.listdir(scratch.state / "workspaces") if scratch.workspaces() else []
    files = picture(scratch.project)
    said = workspace(scratch, *words, status=status, **options).stderr
    assert scratch.workspaces() == sorted(before)
    assert picture(scratch.project) == files
    return said


def check_that_everything_survives(source, target, carry):
    """`carry` takes a workspace of `source` to `target`, and returns its id there."""
    native = source.root / "native"
    native.mkdir()
    # Elsewhere only its content identifies a file, so the host's must be readable.
    before = test_fidelity.BEFORE + "chmod 400 unreadable; touch -d @5 plain"
    for place in (source.project, target.project, native):
        source.host(f"rm -rf a dir notes; {before}", cwd=place)
    source.host(test_fidelity.WORK, cwd=native)
    at_first = picture(target.project)

    arrived = carry(source.run(test_fidelity.WORK).id)
    target.apply(arrived)

    assert picture(target.project) == picture(native)
    assert (target.project / "sparse").stat().st_blocks < 100
    undo(target, arrived)
    assert picture(target.project) == at_first
