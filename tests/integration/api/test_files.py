"""Files as the guest sees them."""

import asyncio
import errno
import os

import pytest

from chimera import AsyncSandbox, ChimeraError, Sandbox
from chimera.api import files
from support.scratch import ENGINES, NO_NAMESPACES

pytestmark = pytest.mark.usefixtures("entered")
ODD = "-a $(b) .\n'\udcff"


def errno_of(work, *arguments):
    with pytest.raises(files.FileError) as failure:
        work(*arguments)
    return failure.value.errno


@pytest.mark.parametrize("engine", [e for e in ENGINES if e not in NO_NAMESPACES])
def test_the_view_and_the_policy_apply(entered, engine):
    entered.write({"gone": "", "fixed/a": "host", "../.aws/credentials": "dummy", "../out": ""})
    before, data = entered.snapshot(), bytes(range(256)) * 999
    with Sandbox(rm=True, engine=engine, ro="fixed") as box:
        script = "rm gone; ln -s ~/.aws/credentials key; ln -s ~/out out; mkfifo fifo"
        box.run(script, shell=True, check=True)
        box.write_file(f"{ODD}/new/file", data)
        box.write_file("out", b"through a link")
        assert box.read_file(entered.project / ODD / "new/file") == (data, False)
        assert box.read_file(f"{ODD}/new/file", offset=3, limit=2) == (b"\3\4", True)
        assert box.read_file("../out").data == b"through a link"
        assert [entry[:2] for entry in box.list_dir(".").entries] == [
            *[(ODD, "folder"), ("fifo", "other"), ("fixed", "folder")],
            *[("key", "link"), ("out", "link")],
        ]
        assert errno_of(box.read_file, "key") in (errno.EACCES, errno.ENOENT)
        assert errno_of(box.write_file, "fixed/a", b"") in (errno.EACCES, errno.EROFS)
        assert errno_of(box.read_file, "gone") == errno.ENOENT
    assert entered.snapshot() == before


def test_errors_and_bounds(entered, monkeypatch):
    entered.write(dict.fromkeys(("a", "b", "c"), ""))
    entered.host("mkfifo fifo; mkdir empty; mkdir -m 0 closed")
    with Sandbox(rm=True) as box:
        assert errno_of(box.read_file, "fifo") == errno.EINVAL
        assert errno_of(box.write_file, "/dev/null", b"") == errno.EINVAL
        assert errno_of(box.read_file, "empty") == errno.EISDIR
        assert errno_of(box.list_dir, "a") == errno.ENOTDIR
        assert errno_of(box.list_dir, "closed") == errno.EACCES
        assert errno_of(box.list_dir, "none") == errno.ENOENT
        assert box.list_dir("empty") == ([], False)
        for path in ("", "a\0", "a" * 5000):
            with pytest.raises(ChimeraError, match=r"a path has|NUL"):
                box.read_file(path)
        with pytest.raises(ChimeraError, match="up to 64 MiB"):
            box.write_file("big", bytes(files.MAX_FILE_SIZE + 1))
        monkeypatch.setattr(files, "MAX_ENTRIES", 2)
        listing = box.list_dir(".")
        assert (len(listing.entries), listing.more) == (2, True)
        done = box.capture(["seq", "100000"], limit=14, timeout=60)
        assert done.stdout == (b"1\n2\n3\n4", 588895 - 14, b"100000\n")
    with Sandbox(rm=True, allow_exec="/usr/bin/true") as box:
        assert errno_of(box.read_file, "a") == errno.ENOEXEC


def test_from_asyncio_in_a_cell(entered):
    async def main():
        async with AsyncSandbox(rm=True, profile="cell") as box:
            await box.write_file(entered.project / "a", b"text")
            assert (await box.read_file("a")).data == b"text"
            (entry,) = (await box.list_dir(entered.project)).entries
            assert entry[:4] == ("a", "file", 4, 0o644)

    asyncio.run(main())
    assert os.listdir() == []
