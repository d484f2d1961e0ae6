"""Files as the guest sees them, for the front doors."""

import asyncio
import errno
import os

import pytest

from chimera import AsyncSandbox, ChimeraError, Sandbox
from chimera.api import capture, files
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
        files.write(box, f"{ODD}/new/file", data)
        files.write(box, "out", b"through a link")
        assert files.read(box, entered.project / ODD / "new/file") == (data, False)
        assert files.read(box, f"{ODD}/new/file", offset=3, most=2) == (b"\3\4", True)
        assert files.read(box, "../out").data == b"through a link"
        assert [entry[:2] for entry in files.listing(box, ".").entries] == [
            *[(ODD, "folder"), ("fifo", "other"), ("fixed", "folder")],
            *[("key", "link"), ("out", "link")],
        ]
        assert errno_of(files.read, box, "key") in (errno.EACCES, errno.ENOENT)
        assert errno_of(files.write, box, "fixed/a", b"") in (errno.EACCES, errno.EROFS)
        assert errno_of(files.read, box, "gone") == errno.ENOENT
    assert entered.snapshot() == before


def test_errors_and_bounds(entered, monkeypatch):
    entered.write(dict.fromkeys(("a", "b", "c"), ""))
    entered.host("mkfifo fifo; mkdir empty; mkdir -m 0 closed")
    with Sandbox(rm=True) as box:
        assert errno_of(files.read, box, "fifo") == errno.EINVAL
        assert errno_of(files.write, box, "/dev/null", b"") == errno.EINVAL
        assert errno_of(files.read, box, "empty") == errno.EISDIR
        assert errno_of(files.listing, box, "a") == errno.ENOTDIR
        assert errno_of(files.listing, box, "closed") == errno.EACCES
        assert errno_of(files.listing, box, "none") == errno.ENOENT
        assert files.listing(box, "empty") == ([], False)
        for path in ("", "a\0", "a" * 5000):
            with pytest.raises(ChimeraError, match=r"a path has|NUL"):
                files.read(box, path)
        with pytest.raises(ChimeraError, match="up to 64 MiB"):
            files.write(box, "big", bytes(files.MAX_BYTES + 1))
        monkeypatch.setattr(files, "MAX_ENTRIES", 2)
        listing = files.listing(box, ".")
        assert (len(listing.entries), listing.more) == (2, True)
        done = capture.run(box, capture.CaptureRequest(["seq", "100000"], most=14, timeout=60))
        assert done.stdout == (b"1\n2\n3\n4", 588895 - 14, b"100000\n")
    with Sandbox(rm=True, allow_exec="/usr/bin/true") as box:
        assert errno_of(files.read, box, "a") == errno.ENOEXEC


def test_from_asyncio_in_a_cell(entered):
    async def main():
        async with AsyncSandbox(rm=True, profile="cell") as box:
            await files.write_async(box, entered.project / "a", b"text")
            assert (await files.read_async(box, "a")).data == b"text"
            (entry,) = (await files.listing_async(box, entered.project)).entries
            assert entry[:4] == ("a", "file", 4, 0o644)

    asyncio.run(main())
    assert os.listdir() == []
