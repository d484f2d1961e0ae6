"""AgentFS databases, both ways, against its own SDK."""

import asyncio
import json
import os
import sqlite3
from contextlib import closing

import pytest
from agentfs_sdk import AgentFS, AgentFSOptions

from chimera import ChimeraError, Sandbox, Workspace
from chimera.remote.agentfs import calls
from chimera.workspace.tree.copying import copy_content
from integration.remote.shared import (
    CHANGES,
    WORK,
    check_that_everything_survives,
    moved,
    refused,
    workspace,
)
from support.workspaces import read


def with_sdk(path, use):
    async def run():
        async with await AgentFS.open(AgentFSOptions(path=str(path))) as agent:
            return await use(agent)

    return asyncio.run(run())


def sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def imported(scratch, *words):
    return workspace(scratch, "import", *words).stdout.strip()


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    """The content of a database in which the SDK wrote /f, which is inode 2."""
    path = tmp_path_factory.mktemp("blank") / "agent.db"
    with_sdk(path, lambda agent: agent.fs.write_file("/f", "data"))
    sql(path, "PRAGMA journal_mode = DELETE")
    return path.read_bytes()


@pytest.mark.slow
def test_a_round_trip_keeps_everything_that_apply_keeps(here, there):
    def carry(original):
        workspace(here, "export", original, here.root / "all.db")
        return imported(there, here.root / "all.db", *moved(here, there))

    check_that_everything_survives(here, there, carry)


def test_the_sdk_reads_an_export_and_its_edits_come_back(here):
    original = here.run(WORK + "; seq 9999 > long; ln -s long link", "--env", "A=dummy-value").id
    here.run("exit 3", "-w", original, status=3)
    file, top = here.home / "agent.db", here.project
    workspace(here, "export", original, file)
    assert b"dummy-value" not in file.read_bytes()
    with closing(sqlite3.connect(file)) as db:
        deleted = db.execute("SELECT path, parent_path FROM fs_whiteout ORDER BY 1").fetchall()
    names = [top / "a", top / "dir/b", top / "dir/sub"]
    assert deleted == [(str(path), str(path.parent)) for path in names]

    async def use(agent):
        assert await agent.fs.readdir(str(top)) == ["dir", "link", "long", "notes"]
        assert await agent.fs.read_file(f"{top}/long") == "".join(f"{n}\n" for n in range(1, 10000))
        assert (await agent.fs.stat(f"{top}/link")).is_symbolic_link()
        first, second = await agent.tools.get(1), await agent.tools.get(2)
        assert (first.name, first.status, first.result) == ("run", "success", {"status": 0})
        assert second.parameters["command"] == ["bash", "-ec", "exit 3"]
        assert (second.status, second.error) == ("error", "exit status 3")
        await agent.fs.write_file(f"{top}/more/sdk", "from the SDK")
        await agent.fs.unlink(f"{top}/long")
        await agent.kv.set("key", 1)
        await agent.tools.success(await agent.tools.start("edit", {"n": 1}))

    with_sdk(file, use)
    arrived = imported(here, file)

    assert here.diff(arrived) == [*CHANGES[:-1], "A link", "A more", "A more/sdk", "M notes"]
    log = here.chimera("events", arrived, "--json", "--kind", "start")
    assert [json.loads(line)["command"][0] for line in log.stdout.splitlines()] == [
        *("bash", "bash", "edit")
    ]
    assert log.stderr == ""
    here.host("sed -i s/line.9/user/ notes")
    here.apply(arrived)
    assert read(here, "notes").split("\n")[0:9:8] == ["guest", "user"]
    assert read(here, "more/sdk") == "from the SDK"


def test_what_the_sdk_made_lands_in_the_working_directory(here):
    async def use(agent):
        await agent.fs.write_file("/dir/made", os.urandom(5000).hex())
        await agent.fs.write_file("/notes", "replaced\n")
        await agent.kv.set("key", "value")
        return await agent.fs.read_file("/dir/made")

    here.host("chmod 700 dir")
    content = with_sdk(here.home / "agent.db", use)
    before = here.snapshot()

    done = here.run("cat dir/made dir/b notes", "--from", "../agent.db")

    assert done.stdout == content + "b\nreplaced\n"
    assert "what 1 change started from" in done.stderr
    assert "key-value store, which has 1 key" in done.stderr
    assert here.snapshot() == before
    assert here.diff(done.id) == ["A dir/made", "M notes"]
    assert f"conflict: {here.project}/notes" in refused(here, "apply", done.id)
    here.apply(done.id, "--force")
    assert (read(here, "notes"), read(here, "dir/made")) == ("replaced\n", content)


def test_an_overlay_lands_on_its_base_with_its_deletions(here, there, blank):
    file = here.home / "agent.db"
    file.write_bytes(blank)
    (here.home / "link").symlink_to(here.project)
    sql(
        file,
        f"""
        CREATE TABLE fs_overlay_config (key TEXT PRIMARY KEY, value TEXT NOT NULL);
        INSERT INTO fs_overlay_config VALUES ('base_path', '{here.home}/link');
        CREATE TABLE fs_whiteout (path TEXT PRIMARY KEY, created_at INTEGER NOT NULL);
        INSERT INTO fs_whiteout VALUES
            ('/a', 0), ('/dir/sub', 0), ('/dir/sub/c', 0), ('/f', 0), ('/never/there', 0);
        """,
    )
    changes = ["D a", "D dir/sub", "A f"]

    assert here.diff(workspace(here, "import", file, cwd="/").stdout.strip()) == changes
    assert there.diff(imported(there, file, "--map", f"{here.home}/link=.")) == changes
    done = here.run("ls . dir", "--from", "../agent.db")
    assert done.stdout.split() == [".:", "dir", "f", "notes", "dir:", "b"]


def test_python_and_what_from_takes(entered):
    with Sandbox(name="work.db") as box:
        box.run(["touch", "first"], check=True)
    for name in ("work.db", "work.tar"):
        box.workspace.export(name)
    with pytest.raises(ChimeraError, match="exists"):
        box.workspace.export("work.db")
    box.run(["touch", "second"], check=True)

    def seen(source):
        done = Sandbox(from_=source, rm=True).run(["ls"], capture_output=True, text=True)
        return done.stdout.split()[:-2]

    assert seen("work.db") == ["first", "second"]
    assert seen("./work.db") == seen("work.tar") == seen(entered.project / "work.db") == ["first"]
    assert [change.kind for change in Workspace.import_("work.db").diff()] == ["A"]


def test_a_database_that_is_open_imports_unless_it_is_being_written(entered, monkeypatch):
    file = entered.home / "agent.db"

    async def use(agent):
        await agent.fs.write_file("/made", "so far")
        return Workspace.import_(file)

    assert entered.diff(with_sdk(file, use).id) == ["A made"]

    def copy_while_it_grows(*arguments):
        copy_content(*arguments)
        os.truncate(file, file.stat().st_size + 4096)

    monkeypatch.setattr("chimera.remote.agentfs.database.copy_content", copy_while_it_grows)
    with pytest.raises(ChimeraError, match="is being written"):
        Workspace.import_(file)
    assert len(entered.workspaces()) == 1


ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT i FROM n"
DIRECTORY = "UPDATE fs_inode SET mode = 16877, size = 0;"
MALFORMED = {
    "other tables": ("DROP TABLE fs_dentry", "lacks AgentFS's tables"),
    "newer": ("UPDATE fs_config SET value = '0.9' WHERE key = 'schema_version'", "upgrade"),
    "no chunk size": ("UPDATE fs_config SET value = '0' WHERE key = 'chunk_size'", "not positive"),
    "a view": (f"DROP TABLE fs_data; CREATE VIEW FS_DATA AS {ENDLESS}", "no plain table"),
    "computed": ("CREATE TABLE fs_whiteout (a, path AS (zeroblob(1e9)))", "no plain table"),
    "dots": ("UPDATE fs_dentry SET name = '..'", "makes no sense"),
    "slash": ("UPDATE fs_dentry SET name = '../../x'", "makes no sense"),
    "nul": ("UPDATE fs_dentry SET name = x'610062'", "has no place"),
    "no inode": ("UPDATE fs_dentry SET ino = 99", "makes no sense"),
    "loop": (DIRECTORY + "INSERT INTO fs_dentry VALUES (9, 'again', 2, 2)", "holds itself"),
    "device": ("UPDATE fs_inode SET mode = 8630 WHERE ino = 2", "is a device"),
    "link to nothing": ("UPDATE fs_inode SET mode = 41471 WHERE ino = 2", "impossible target"),
    "text for a number": ("UPDATE fs_inode SET size = 'x'", "wrong form"),
    "huge": ("UPDATE fs_inode SET size = 1 << 60", "larger than"),
    "past the end": ("UPDATE fs_data SET chunk_index = 7", "does not fit"),
    "whiteout outside": (
        "CREATE TABLE fs_whiteout (path); INSERT INTO fs_whiteout VALUES ('/../x')",
        "has no place",
    ),
    "capability": (
        "CREATE TABLE chimera_xattr (ino, name, value);"
        "INSERT INTO chimera_xattr VALUES (2, 'security.capability', x'00')",
        "forbidden xattr",
    ),
    "cut short": (None, "cannot be imported"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_database_is_refused_and_leaves_nothing(entered, blank, case):
    script, cause = MALFORMED[case]
    file = entered.home / "agent.db"
    file.write_bytes(blank if script else blank[:9000])
    if script:
        sql(file, script)
    before = entered.snapshot()

    with pytest.raises(ChimeraError, match=cause):
        Workspace.import_(file)

    assert entered.workspaces() == []
    assert entered.snapshot() == before


@pytest.mark.parametrize(
    ("log", "statuses"),
    [
        ("start 0 start 3", "success error"),
        ("start start 0", "pending success"),
        ("start start 0+ 0+", "success success"),
        ("start start 0+ 3+ start 0+", "pending pending success"),
        ("0 start", "pending"),
    ],
)
def test_a_command_gets_no_outcome_that_may_be_anothers(log, statuses):
    """A + marks the exit of a command in a warm sandbox."""
    events = [
        {"time": 1, "kind": "start"}
        if word == "start"
        else {"time": 2, "kind": "exit", "status": int(word[0])}
        | dict.fromkeys(["pid"] * ("+" in word))
        for word in log.split()
    ]
    assert [call.status for call in calls.of_events(events)] == statuses.split()
