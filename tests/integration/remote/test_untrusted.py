"""What a workspace from elsewhere must not do here later, and what must not leave unannounced."""

import gzip
import json
import os
import signal
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from chimera import ChimeraError, ConflictError, Workspace
from chimera.remote import address, bucket
from integration.remote.shared import workspace
from integration.remote.test_format import DATA, MIB, entry, forge, sha
from support.workspaces import path_of, read


@pytest.mark.parametrize("carrier", ["url", "tar"])
def test_a_run_takes_no_base_from_the_host_for_what_came_without_one(entered, tmp_path, carrier):
    scratch, top = entered, entered.project
    scratch.write(
        {"diary": "unshared words\n", "gone/unshared-name": "x", "emptied/unshared-name": "x"}
    )
    rows = [entry(str(path), "folder", 0o755) for path in (*top.parents[:-1], top)]
    rows += [entry(f"{top}/diary", size=4, parts=[[0, DATA]]), entry(f"{top}/gone", "deleted")]
    rows += [entry(f"{top}/emptied", "opaque", 0o755)]
    arrived = Workspace.pull(forge(tmp_path, rows, workspace={"project": str(top)}))
    if carrier == "tar":
        (path_of(scratch, arrived.id) / "bases.jsonl").write_text("")
        arrived.export(tmp_path / "in.tar")
        arrived = Workspace.import_(tmp_path / "in.tar")

    scratch.run("true", "-w", arrived.id)

    arrived.export(tmp_path / "out.db")
    assert b"unshared" not in (tmp_path / "out.db").read_bytes()
    assert {f"{top}/diary", f"{top}/gone"} <= set(arrived.apply(dry_run=True).conflicts)
    assert read(scratch, "diary") == "unshared words\n"


def test_a_killed_pull_is_invisible_and_the_next_removes_it(entered, tmp_path):
    url = forge(tmp_path, [entry("/f", size=4, parts=[[0, DATA]])])
    code = (
        "import os, sys, chimera.remote.builder as it\n"
        "it.WorkspaceBuilder.finish = lambda *_: os.kill(os.getpid(), 19)\n"
        "from chimera import Workspace; Workspace.pull(sys.argv[1], name='mine')"
    )
    with subprocess.Popen([sys.executable, "-c", code, url]) as pulling:
        try:
            assert os.WSTOPSIG(os.waitpid(pulling.pid, os.WUNTRACED)[1]) == signal.SIGSTOP
            first = Workspace.pull(url).id
            assert len(os.listdir(entered.state / "workspaces")) == 2
        finally:
            pulling.kill()

    assert [row["id"] for row in json.loads(workspace(entered, "list", "--json").stdout)] == [first]
    second = Workspace.pull(url, name="mine").id
    assert sorted(os.listdir(entered.state / "workspaces")) == sorted([first, second])


@pytest.mark.slow
def test_a_listing_of_a_url_fetches_no_added_file(here, remote_dir):
    script = (
        "head -c 64K /dev/urandom > big; touch a; sed -i s/1/2/ notes; mkdir -p x/.git;"
        r"printf '[core]\npager = evil\n' > x/.git/config; echo 'gitdir: /elsewhere' > dir/.git"
    )
    original, url = here.run(script).id, f"file://{remote_dir}/work"
    workspace(here, "push", original, url)
    (pack,) = remote_dir.glob("_chimera/packs/*")
    big = (path_of(here, original) / f"tree{here.project}/big").read_bytes()
    pack.write_bytes(pack.read_bytes().replace(big, bytes(len(big))))

    there, local = (workspace(here, "diff", each, "--json").stdout for each in (url, original))

    assert there == local
    assert "core.pager" in there
    assert "is damaged" in workspace(here, "diff", url, "--patch", status=1).stderr
    assert os.listdir(here.state / "workspaces") == [original]


def test_whatever_leaves_is_searched_for_credentials(entered, tmp_path, capsys, monkeypatch):
    scratch = entered
    scratch.write({"plans": "secret plans\n", "old": "dummy-old-value\n"})
    script = "touch plans; echo A_KEY=x > +; ln + .env; echo $MY_TOKEN | tee leak old; echo x > ok"
    flags = ["--env", "MY_TOKEN=dummy-old-value"]
    original = Workspace.open(scratch.run(script, *flags).id)
    scratch.run(": psql postgres://me:dummy@db/x", "-w", original.id, "--hide", "plans")
    monkeypatch.setenv("MY_TOKEN", "dummy-old-value")  # The workspace has stored only the name.
    expected = {".env", "leak", "old", "plans", "the commands that were run"}

    with pytest.raises(ConflictError) as refusal:
        original.push(f"file://{tmp_path}/work")

    assert {Path(path).name for path in refusal.value.paths} == expected
    for name in ("out.db", "out.tar"):
        original.export(tmp_path / name)
        lines = capsys.readouterr().err.splitlines()
        assert {Path(line.split(": ")[2]).name for line in lines} == expected


def test_an_archive_has_no_copy_that_no_base_needs(entered, tmp_path):
    entered.write({"done": "dummy secret\n", "open": "old\n"})
    original = Workspace.open(entered.run("echo new | tee done open").id)
    original.apply("done")

    original.export(tmp_path / "out.tar")

    with tarfile.open(tmp_path / "out.tar") as archive:
        assert archive.extractfile("copies").read() == b"old\n"


def test_a_default_value_cannot_make_a_small_database_large(entered, tmp_path):
    with closing(sqlite3.connect(tmp_path / "x.db")) as db:
        db.executescript(
            "CREATE TABLE fs_inode (ino); CREATE TABLE fs_dentry (ino); CREATE TABLE fs_data (ino);"
            "CREATE TABLE chimera_xattr (ino, name);"
            "WITH n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n LIMIT 999) "
            "INSERT INTO chimera_xattr SELECT i, 'user.x' FROM n;"
            f"ALTER TABLE chimera_xattr ADD value DEFAULT x'{'00' * 99999}'"
        )

    with pytest.raises(ChimeraError, match="more than the file can hold"):
        Workspace.import_(tmp_path / "x.db")


def test_a_base_of_endless_length_is_not_read(entered, tmp_path):
    url = forge(tmp_path, chunks=[MIB])
    revision = tmp_path / "work/000001.revision"
    fields = json.loads(gzip.decompress(revision.read_bytes())) | {"bases": [0, [sha(MIB)] * 9]}
    revision.write_bytes(gzip.compress(json.dumps(fields).encode()))

    with pytest.raises(ChimeraError, match="a base is too long"):
        Workspace.pull(url)


def test_a_pack_that_is_no_file_is_not_waited_for(here, remote_dir):
    url = forge(remote_dir)
    (pack,) = remote_dir.glob("_chimera/packs/*")
    pack.unlink()
    os.mkfifo(pack)

    assert "is missing" in workspace(here, "pull", url, status=1, timeout=10).stderr


@pytest.mark.parametrize(
    ("new", "cause"), [("/", "cannot be the root directory"), ("/no-such/x", "is no directory")]
)
def test_a_map_loses_no_entry(entered, tmp_path, new, cause):
    url = forge(tmp_path, [entry("/f"), entry("/no-such")])

    with pytest.raises(ChimeraError, match=f"^--map.*{cause}"):
        Workspace.pull(url, map={"/f": new})


def test_many_deep_paths_are_refused(entered, tmp_path):
    with closing(sqlite3.connect(tmp_path / "x.db")) as db, db:
        for table in ("fs_inode", "fs_dentry", "fs_data", "fs_whiteout"):
            db.execute(f"CREATE TABLE {table} (path)")
        rows = [(f"/{n}" + "/a" * 32000,) for n in range(20)]
        db.executemany("INSERT INTO fs_whiteout VALUES (?)", rows)

    with pytest.raises(ChimeraError, match="nested too deeply"):
        Workspace.import_(tmp_path / "x.db")


def test_a_project_that_holds_the_home_directory_is_mentioned(entered, tmp_path, capsys):
    Workspace.pull(forge(tmp_path, workspace={"project": "/"}))

    assert "its project is all of /," in capsys.readouterr().err


def test_obstores_own_variables_reach_it(monkeypatch):
    monkeypatch.setenv("GOOGLE_PROXY_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("GOOGLE_TIMEOUT", "7s")
    monkeypatch.setattr("obstore.store.GCSStore", lambda _, **settings: settings)

    given = bucket._connect(address.parse("gs://b/x"), None)["client_options"]

    assert (given["proxy_url"], given["timeout"]) == ("http://127.0.0.1:1", "7s")
