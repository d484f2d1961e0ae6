"""Copies of a workspace: `branch`, `run --from`, and archives, which are untrusted."""

import gzip
import io
import json
import os
import random
import tarfile

import pytest

from chimera import ChimeraError, Workspace
from chimera.workspace.archive import reader
from support.scratch import snapshot
from support.workspaces import path_of, read, refused

WORK = "sed -i s/line.1/guest/ notes; rm -r a dir; mkdir dir; touch dir/new"
CHANGES = ["D a", "D dir/b", "A dir/new", "D dir/sub", "M notes"]


def test_a_branch_and_a_run_from_leave_the_original_alone(project):
    original = project.run(WORK, "--hide", "secret").id
    before = snapshot(path_of(project, original))

    branch = project.chimera("workspace", "branch", original, "--name", "try").stdout.strip()
    project.run("echo more >> dir/new; rm notes", "-w", "try")
    done = project.run("ls . dir; touch other", "--from", original)

    assert done.stdout.split() == [".:", "dir", "notes", "dir:", "new"]
    assert project.diff(done.id) == [*CHANGES, "A other"]
    assert project.diff(branch) == [*CHANGES[:-1], "D notes"]
    assert snapshot(path_of(project, original)) == before
    assert "is taken" in refused(project, original, "--name", "try", command="branch")
    assert len(os.listdir(project.state / "workspaces")) == 3


@pytest.mark.parametrize("packer", ["cat", "gzip", "xz"])
def test_an_archive_carries_bases_and_restrictions_but_no_grants(project, packer):
    (project.home / "common").mkdir()
    flags = ["--rw", "../common", "--env", "TOKEN=dummy-value", "--net", "none"]
    project.chimera("workspace", "export", project.run(WORK, *flags).id, "../work.tar")
    assert b"dummy-value" not in (project.home / "work.tar").read_bytes()
    assert "manifest.json" in project.host("tar tf ../work.tar").stdout

    workspace = project.host(
        f"{packer} < ../work.tar | chimera workspace import /dev/stdin"
    ).stdout.strip()

    assert project.diff(workspace) == CHANGES
    script = "ls dir; grep -c : /proc/net/dev; touch ../common/x"
    done = project.run(script, "-w", workspace, "--show", "../common")
    assert done.stdout == "new\n1\n"
    assert os.listdir(project.home / "common") == []
    project.host("sed -i s/line.9/user/ notes")
    project.apply(workspace)
    assert read(project, "notes").split("\n")[0:9:8] == ["guest", "user"]


@pytest.mark.parametrize(("name", "kind"), [("a.tar.gz", "gz"), ("a.TBZ2", "bz2"), ("a.txz", "xz")])
def test_an_archive_is_compressed_as_its_name_says(project, name, kind):
    project.chimera("workspace", "export", project.run(WORK).id, f"../{name}")
    with tarfile.open(project.home / name, f"r:{kind}") as archive:
        assert "manifest.json" in archive.getnames()
    copy = project.chimera("workspace", "import", f"../{name}").stdout.strip()
    assert project.diff(copy) == CHANGES


def test_export_overwrites_nothing(project):
    workspace = project.run(WORK).id

    assert "exists" in project.chimera("workspace", "export", workspace, "a", status=2).stderr
    assert read(project, "a") == "a\n"


def member(name, kind=tarfile.REGTYPE, content=b"", **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode = kind, len(content), 0o755
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf(tarfile.PAX_FORMAT) + content + bytes(-len(content) % 512)


def manifest(**changes):
    fields = {"format": 1, "created": 0, "cwd": "/", "project": "/", "home": "/", "command": []}
    fields |= {"policy": {}, "spelling": "overlay", "hidden": [], "boot": "", "suspect": False}
    fields |= {"began": 0, "since": 0, "entries": 0, "size": 0, **changes}
    return member("manifest.json", content=json.dumps(fields).encode())


def whole(*members, **changes):
    return manifest(**changes) + b"".join(members) + member("end") + bytes(1024)


def directories_to(path):
    return [member(f"tree{p}", tarfile.DIRTYPE) for p in [path, *path.parents][-2::-1]]


def sparse(size, stretches, content=b""):
    headers = {"GNU.sparse.size": str(size), "GNU.sparse.map": stretches}
    return member("tree/f", content=content, pax_headers=headers)


def sparse_1_0(content):
    headers = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}
    return member("tree/f", content=content, pax_headers=headers)


def xattrs(spelled):
    return member("tree/f", pax_headers={"CHIMERA.xattrs": spelled})


OUT = member("tree/out", tarfile.SYMTYPE, linkname="../../../../../../project")
MALFORMED = {
    "empty": (b"", "cannot be imported"),
    "no tar": (b"hello\n" * 200, "cannot be imported"),
    "no manifest": (member("tree/f") + bytes(1024), "start with a manifest"),
    "bad manifest": (member("manifest.json", content=b"[" * 99999), "not JSON"),
    "newer": (whole(format=2), "upgrade chimera-sandbox"),
    "relative project": (whole(project="x"), "no absolute path"),
    "no end": (manifest() + member("tree/f"), "cut short"),
    "cut in a file": (manifest() + member("tree/f", content=bytes(2000))[:1500], "cut short"),
    "bad checksum": (gzip.compress(whole())[:-8] + bytes(8), "cannot be unpacked"),
    "dots": (whole(member("tree/../../x")), "has no place"),
    "absolute": (whole(member("/x")), "has no place"),
    "a journal": (whole(member("undo", tarfile.DIRTYPE)), "has no place"),
    "escapes in a name": (whole(member("\x1b[2J")), "\\x1b[2J"),
    "through a symlink": (whole(OUT, member("tree/out/x")), "not in a directory"),
    "over a symlink": (whole(OUT, member("tree/out")), "comes twice"),
    "link out": (whole(member("tree/f", tarfile.LNKTYPE, linkname="../x")), "has no place"),
    "link through": (
        whole(OUT, member("tree/f", tarfile.LNKTYPE, linkname="tree/out/a")),
        "no file",
    ),
    "bases as a symlink": (whole(member("bases.jsonl", tarfile.SYMTYPE, linkname="x")), "no file"),
    "bad bases": (whole(member("bases.jsonl", content=b"[1]\n")), "wrong form"),
    "device": (whole(member("tree/f", tarfile.CHRTYPE, devmajor=1, devminor=3)), "a device"),
    "capability": (whole(xattrs('{"security.capability": ""}')), "forbidden xattr"),
    "redirect": (whole(xattrs('{"user.overlay.redirect": ""}')), "forbidden xattr"),
    "huge header": (whole(xattrs(" " * (2 << 20))), "header is larger"),
    "huge name": (whole(member("x", tarfile.GNUTYPE_LONGNAME, bytes(2 << 20))), "header is larger"),
    "huge first header": (xattrs(" " * (2 << 20)), "header is larger"),
    "many headers": (whole(member("x", tarfile.XHDTYPE, bytes(1 << 19)) * 3), "header is larger"),
    "huge sparse map": (whole(sparse_1_0(b"999999\n" + b"0\n" * (1 << 20))), "header is larger"),
    "sparse 1.0": (whole(sparse_1_0(b"1\n0\n0\n")), "of a kind"),
    "old sparse": (whole(member("tree/f", tarfile.GNUTYPE_SPARSE)), "of a kind"),
    "unknown kind": (whole(member("tree/f", b"V")), "of a kind"),
    "global header": (whole(member("x", tarfile.XGLTYPE, b"6 a=b\n")), "of a kind"),
    "huge file": (whole(member("tree/f", size=65 << 30)), "more than 64 GiB"),
    "huge hole": (whole(sparse(1 << 41, "0,0")), "larger than"),
    "overlapping holes": (whole(sparse(9, "4,2,0,2", b"abcd")), "make no sense"),
    "unclaimed data": (whole(sparse(9, "0,1", bytes(4096))), "make no sense"),
    "long path": (whole(member("tree/" + "a/" * 40000 + "a")), "has no place"),
}


def _import(scratch, content):
    (scratch.root / "in.tar").write_bytes(content)
    return Workspace.import_(scratch.root / "in.tar")


@pytest.mark.parametrize("flaw", MALFORMED)
def test_a_malformed_archive_is_refused_and_leaves_nothing(project, entered, flaw):
    content, words = MALFORMED[flaw]
    before = snapshot(project.project)

    with pytest.raises(ChimeraError) as refusal:
        _import(project, content)

    assert words in str(refusal.value) and str(refusal.value).isprintable()
    assert os.listdir(project.state / "workspaces") == []
    assert snapshot(project.project) == before


def test_the_limits_count_over_the_whole_archive(entered, monkeypatch):
    content = whole(*(member(f"tree/{n}", content=bytes(1000)) for n in range(8)))
    assert len(_import(entered, content).diff()) == 8

    for limit, value, words in (
        ("MAX_BYTES", 7000, "holds more"),
        ("MAX_ENTRIES", 7, "7 entries"),
    ):
        with monkeypatch.context() as patch, pytest.raises(ChimeraError, match=words):
            patch.setattr(reader, limit, value)
            _import(entered, content)


def test_random_damage_gives_a_workspace_or_a_clear_error(project, entered):
    Workspace.open(project.run(WORK + "; truncate -s 1M s").id).export(project.home / "work.tar")
    good, rng, refusals = (project.home / "work.tar").read_bytes(), random.Random(0), 0
    places = [place for place, byte in enumerate(good) if byte]
    for _ in range(150):
        damaged = io.BytesIO(good)
        damaged.seek(rng.choice(places))
        damaged.write(bytes([rng.choice(b'\0\xff-9"[/. ')]))
        try:
            _import(project, damaged.getvalue()).apply(dry_run=True)
        except ChimeraError:
            refusals += 1
    assert 20 < refusals < 150


def test_an_archive_brings_no_setuid_bit_and_reaches_no_secret(project, entered):
    key = project.home / ".ssh/id_ed25519"
    project.write({key: "dummy key\n"})
    forged = [
        member(f"tree{key}", content=b"planted\n"),
        member(f"tree{project.home}/tool", mode=0o6755),
        *directories_to(project.state)[-3:],
        member(f"tree{project.state}/planted"),
    ]
    workspace = _import(project, whole(*directories_to(key.parent), *forged)).id

    assert "dummy key" not in "".join(project.diff(workspace, "--patch", "/"))
    project.apply(workspace, key, "../tool", project.state, "--force", "--yes")

    assert key.read_text() == "dummy key\n"
    assert not (project.state / "planted").exists()
    assert (project.home / "tool").stat().st_mode & 0o7777 == 0o755
