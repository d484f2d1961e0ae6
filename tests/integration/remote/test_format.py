"""The remote format: a stored sample must open for ever, and nothing in a revision is trusted."""

import gzip
import hashlib
import json
import os
import random
import stat
import struct
import tarfile
import zlib
from pathlib import Path

import pytest

from chimera import ChimeraError, Workspace
from chimera.remote import streams
from integration.remote.shared import CHANGES, pull
from support.workspaces import path_of, picture, read

STORED = Path(__file__).parent / "stored"


def check_sample(scratch, arrived):
    """Both samples were made in /tmp/sample/project, which held `START`."""
    added = ["link", "many", *(f"many/{n:04}" for n in range(1, 1001)), "sparse", "twin"]
    expected = [*CHANGES, *(f"A {name}" for name in added)]
    assert scratch.diff(arrived) == sorted(expected, key=lambda line: line[2:])
    manifest = json.loads((path_of(scratch, arrived) / "manifest.json").read_text())
    assert manifest["policy"] == {"net": "none"}
    assert "status=0" in scratch.chimera("events", arrived).stdout
    scratch.host("sed -i s/line.9/user/ notes")
    scratch.apply(arrived)
    assert read(scratch, "notes").split("\n")[0:9:8] == ["guest", "user"]
    assert read(scratch, "link") == "new\n"
    assert (scratch.project / "twin").samefile(scratch.project / "dir/new")
    assert os.getxattr(scratch.project / "twin", "user.note") == b"kept"
    assert (scratch.project / "twin").stat().st_mtime_ns == 981173106_123456789
    assert read(scratch, "sparse") == "\0" * 65536 + "end\n"


def test_format_1_opens(here, remote_dir):
    with tarfile.open(STORED / "remote-1.tar.gz") as sample:
        for member in filter(tarfile.TarInfo.isfile, sample):
            (remote_dir / member.name).parent.mkdir(parents=True, exist_ok=True)
            (remote_dir / member.name).write_bytes(sample.extractfile(member).read())

    check_sample(here, pull(here, f"file://{remote_dir}/sample", "--map", "/tmp/sample/project=."))


def test_an_agentfs_database_of_format_1_opens(here):
    (here.home / "x.db").write_bytes(gzip.decompress((STORED / "agentfs-1.db.gz").read_bytes()))

    done = here.chimera("workspace", "import", "../x.db", "--map", "/tmp/sample/project=.")

    check_sample(here, done.stdout.strip())


def sha(content):
    return hashlib.sha256(content).hexdigest()


def entry(path, kind="file", mode=0o644, size=0, target="", xattrs=None, parts=(), mtime=0):
    return [path, kind, mode, mtime, -1, -1, size, target, xattrs or {}, list(parts)]


def forge(directory, rows=(), *, chunks=(b"data",), bases=b"", workspace=None, **fields):
    """A revision, written from the manual alone."""
    listing = rows if isinstance(rows, bytes) else "".join(json.dumps(r) + "\n" for r in rows)
    listing = listing if isinstance(listing, bytes) else listing.encode()
    held = [each if isinstance(each, tuple) else (each, each) for each in (*chunks, listing, bases)]
    held = [each for each in held if each[0]]
    index = b"".join(
        struct.pack(">32sII", bytes.fromhex(sha(plain)), len(kept), len(plain))
        for plain, kept in held
    )
    name = f"{sha(index)}-{len(held)}"
    (directory / "_chimera/packs").mkdir(parents=True)
    (directory / "_chimera/packs" / name).write_bytes(index + b"".join(kept for _, kept in held))
    described = {"format": 1, "created": 0, "cwd": "/", "project": "/", "home": "/", "command": []}
    described |= {"policy": {}, "spelling": "overlay", "hidden": [], "boot": "", "suspect": False}
    described |= {"began": 0, "since": 0, "entries": 0, "size": 0, **(workspace or {})}
    revision = {"format": 1, "workspace": described, "packs": [name], "events": [0, []]}
    for key, content in (("entries", listing), ("bases", bases)):
        revision[key] = [0, [sha(content)] if content else []]
    (directory / "work").mkdir()
    (directory / "work/000001.revision").write_bytes(
        gzip.compress(json.dumps(revision | fields).encode())
    )
    return f"file://{directory}/work"


DATA, MIB = sha(b"data"), bytes(1 << 20)
OUT = entry("/out", "link", target="../../../../../../project")
LEVEL = f"{sha(MIB)}\n".encode() * 2000
MALFORMED = {
    "newer": ({"format": 2}, "remote format 2, which is newer"),
    "newer workspace": ({"workspace": {"format": 2}}, "upgrade chimera-sandbox"),
    "unknown rule": ({"workspace": {"policy": {"later": 1}}}, "not understood"),
    "pack outside": ({"packs": ["../../x"]}, "list of packs"),
    "no pack": ({"packs": [], "rows": [OUT]}, "none of its packs has"),
    "too many chunks": ({"packs": [f"{n:064}-65536" for n in range(99)]}, "more than 4,000,000"),
    "deep stream": ({"entries": [99, []]}, "makes no sense"),
    "stream of no hashes": ({"entries": [1, [DATA]]}, "is damaged"),
    "stream bomb": ({"chunks": [MIB, LEVEL], "entries": [1, [sha(LEVEL)]]}, "larger than 1.0G"),
    "zlib bomb": (
        {"chunks": [(b"x" * 9999, zlib.compress(MIB))], "events": [0, [sha(b"x" * 9999)]]},
        "does not match its hash",
    ),
    "content bomb": (
        {
            "chunks": [MIB],
            "rows": [entry(f"/{n}", parts=[[0, sha(MIB)]] * 1000) for n in range(14)],
        },
        "does not fit|more than is free",
    ),
    "no json": ({"rows": b"[" * 99999}, "is damaged"),
    "wrong form": ({"rows": [["/f"]]}, "wrong form"),
    "wrong part": ({"rows": [entry("/f", parts=[[0.5, DATA]])]}, "wrong form"),
    "device": ({"rows": [entry("/f", "device")]}, "wrong form"),
    "dots": ({"rows": [entry("/../../x")]}, "has no place"),
    "relative": ({"rows": [entry("x")]}, "has no place"),
    "root": ({"rows": [entry("/", "folder")]}, "has no place"),
    "twice": ({"rows": [OUT, entry("/out")]}, "comes twice"),
    "through a link": ({"rows": [OUT, entry("/out/x")]}, "is not in a directory"),
    "twin outside": ({"rows": [OUT, entry("/t", "twin", target="/out/a")]}, "link to no file"),
    "twin of a link": ({"rows": [OUT, entry("/t", "twin", target="/out")]}, "link to no file"),
    "content in a link": ({"rows": [[*OUT[:6], 4, *OUT[7:9], [[0, DATA]]]]}, "does not fit"),
    "past the end": ({"rows": [entry("/f", size=4, parts=[[1, DATA]])]}, "does not fit"),
    "huge": ({"rows": [entry("/f", size=1 << 50)]}, "larger than"),
    "time": ({"rows": [entry("/f", mtime=1 << 99)]}, "impossible time"),
    "capability": ({"rows": [entry("/f", xattrs={"security.capability": ""})]}, "forbidden"),
    "redirect": ({"rows": [entry("/f", xattrs={"user.overlay.redirect": ""})]}, "forbidden"),
    "long name": ({"rows": [entry("/" + "x" * 300)]}, "too long"),
    "escape": ({"rows": [entry("/\x1b[2J/x")]}, r"\\x1b\[2J"),
    "bad base": ({"bases": b"[1]\n"}, "wrong form"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_revision_is_refused_and_leaves_nothing(entered, tmp_path, case):
    fields, cause = MALFORMED[case]
    entered.write({"a": "a\n"})
    before = entered.snapshot()

    with pytest.raises(ChimeraError, match=cause):
        Workspace.pull(forge(tmp_path, **fields))

    assert entered.workspaces() == []
    assert entered.snapshot() == before


def test_grants_and_setuid_bits_do_not_come_in(entered, tmp_path):
    policy = {"rw": ["/"], "env": ["A=1"], "socket": ["/s"], "show": ["/"], "hide": ["/h"]}
    rows = [entry("/f", mode=0o6755, size=4, parts=[[0, DATA]])]

    arrived = Workspace.pull(forge(tmp_path, rows, workspace={"policy": policy, "name": "mine"}))

    directory = path_of(entered, arrived.id)
    assert json.loads((directory / "manifest.json").read_text())["policy"] == {"hide": ["/h"]}
    assert stat.S_IMODE((directory / "tree/f").stat().st_mode) == 0o755
    assert (directory / "tree/f").read_text() == "data"
    assert arrived.name is None


def test_no_damage_gets_through_and_a_push_mends_a_pack_that_is_cut(entered, tmp_path):
    original = Workspace.open(entered.run("seq 999 > f; echo g > g").id)
    url = original.push(f"file://{tmp_path}/work")
    (pack,) = tmp_path.glob("_chimera/packs/*")
    chance, refusals = random.Random(0), []
    expected = picture(path_of(entered, original.id) / "tree" / str(entered.project)[1:])
    for file in (tmp_path / "work/000001.revision", pack):
        whole = file.read_bytes()
        for place in chance.sample(range(10, len(whole) - 10), 12):
            file.write_bytes(whole[:place])
            with pytest.raises(ChimeraError, match="is damaged"):
                Workspace.pull(url)
            file.write_bytes(whole[:place] + b"\xff\0\xff" + whole[place + 3 :])
            try:
                arrived = Workspace.pull(url)
            except ChimeraError as error:
                refusals.append(str(error))
            else:  # The hash covers a chunk's content, which a blow to zlib's trailer spares.
                tree = path_of(entered, arrived.id) / "tree"
                assert picture(tree / str(entered.project)[1:]) == expected
                assert arrived.diff() == original.diff()
                entered.chimera("workspace", "rm", arrived.id)
        file.write_bytes(whole)
    assert len(refusals) >= 18
    assert all("is damaged" in each for each in refusals), refusals
    assert entered.workspaces() == [original.id]

    pack.write_bytes(whole[:-1])
    assert len(Workspace.pull(original.push(f"file://{tmp_path}/work")).diff()) == 2


def test_a_line_that_is_put_in_changes_few_chunks():
    lines = [b"%d\n" % number for number in range(20_000)] + [bytes(3 << 20)]
    before = list(streams.cut(lines))
    after = list(streams.cut([*lines[:5000], b"new\n", *lines[5000:]]))

    assert b"".join(before) == b"".join(lines)
    assert max(map(len, before)) == 1 << 20
    assert len(before) > 200
    assert len(set(after) - set(before)) <= 2
