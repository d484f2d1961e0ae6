"""The examples of running, reviewing, warm sandboxes and moving workspaces."""

import gzip
import json
import re
import socket
import sqlite3
import struct
import zlib
from contextlib import closing

import pytest

from support.documents import ROOT, prose
from support.terminal import Terminal
from support.world import need

pytestmark = pytest.mark.isolated

COMMIT = "git init -q; git add -A; git commit -qm first --allow-empty"


def package(**scripts):
    need("npm")
    return json.dumps({"name": "app", "version": "1.0.0", "scripts": scripts})


def test_the_readme(user):
    user.world.write({"a": "a", "b": "b"})
    user.tool("claude", "echo $ANTHROPIC_API_KEY")
    lines = user.read("README", "chimera run bash")
    made = re.search(r"-w (\w+)", lines.next(input="rm -rf *; exit\n").stderr)[1]
    user.placeholders["ID"] = made
    assert user.has("a")
    key = "sk-dummy-Zq83hT0vLm52XwRb7NcY"
    assert lines.next(env={"ANTHROPIC_API_KEY": key}).stdout.strip() not in ("", key)
    assert f"D {user.world.project}/a\n" in lines.next().stdout
    assert lines.next(input="ls; echo c > c\n").stdout == ""
    lines.next()
    assert [user.has(name) for name in "abc"] == [False, False, True]


def test_the_concepts(user):
    lines = user.read("concepts", "--name try")
    lines.next()
    assert lines.next().stdout == f"A {user.world.project}/greeting\n"
    assert not user.has("greeting")
    lines.next()
    assert user.file("greeting") == "hello\n"


def test_what_a_run_says(user):
    user.world.write({"src/a": "a"})
    lines = user.read("usage", "$ chimera run sh")
    said = lines.next().stderr
    (user.placeholders["1a2b3c4d"],) = user.world.workspaces()
    assert said.splitlines() == [lines.take() for _ in range(3)]


@pytest.mark.slow
def test_naming_resuming_and_copying(user):
    user.world.write({"package.json": package(test="cat package-lock.json; touch tested$$")})
    user.tool("git", 'test -S "$SSH_AUTH_SOCK"; nc=$(python -c "$CONNECT"); echo "$1 $nc"')
    connect = "import os, socket as s; print(s.socket(1).connect_ex(os.environ['SSH_AUTH_SOCK']))"
    address = str(user.world.root / "agent")
    with socket.create_server(address, family=socket.AF_UNIX):
        env = {"SSH_AUTH_SOCK": address, "CONNECT": connect, "npm_config_offline": "true"}
        _, tested, copy, fetched = user.read("usage", "--name upgrade").each(env=env)
    assert "lockfileVersion" in tested.stdout
    assert "lockfileVersion" in copy.stdout
    assert not user.has("package-lock.json")
    assert fetched.stdout == "fetch 0\n"


def test_usage_from_python(user):
    user.world.host(COMMIT)
    done = user.read("usage", "import Sandbox").python("print(done.stdout)")
    assert f"A {user.world.project}/greeting.txt\nOn branch" in done.stdout
    assert user.file("greeting.txt") == "hello\n"


def test_review_apply_and_undo(user):
    user.workspace("echo fresh-line > new")
    lines = user.read("review", "--stat")
    assert "new" in lines.next().stdout
    terminal = Terminal(user.world, ["/bin/bash", "-c", lines.take()])
    terminal.see("fresh-line")
    terminal.child.send("q")
    terminal.end()
    assert not user.has("new")
    lines.next()
    assert user.has("new")
    lines.next()
    assert not user.has("new")


def test_patches(user):
    user.world.write({"src/a": "old\n"})
    user.world.host(COMMIT)
    user.workspace("echo new > src/a")
    lines = user.read("review", "git apply")
    for directory in (".", "src"):
        lines.next(cwd=user.world.project / directory)
        assert user.file("src/a") == "new\n"
        user.world.write({"src/a": "old\n"})


def test_checkpoints(user):
    user.tool("./migrate.sh", "touch migrated; echo done")
    served = user.sandbox()
    done = user.read("review", "saved=").script()
    assert re.match(r"done\n.*\b1\b", done.stdout, re.DOTALL)
    assert user.world.diff(served.id) == []


def test_review_from_python(user):
    user.world.write({"src/a": "old\n"})
    user.workspace("echo new > src/a; touch other")
    user.world.write({"src/a": "mine\n"})
    assert f"{{'{user.world.project}/src/a': " in user.read("review", "import C").python().stdout
    user.world.write({"src/a": "old\n"})
    user.read("review", "import C").python()
    assert (user.file("src/a"), user.has("other")) == ("new\n", False)


@pytest.mark.slow
def test_a_warm_sandbox(user):
    app = package(test="cat ../../package-lock.json")
    user.world.write({"package.json": package(), "packages/app/package.json": app})
    try:
        done = user.read("warm", "serve -d").script(env={"npm_config_offline": "true"})
    finally:
        user.world.chimera("stop", *user.world.workspaces(), status=None)
    assert "lockfileVersion" in done.stdout
    assert f"A {user.world.project}/package-lock.json\n" in done.stdout


def test_warm_sandboxes_from_python(user):
    done = user.read("warm", "import PIPE").python()
    assert done.stdout == f"1\n2\n3\n4\n\nA {user.world.project}/numbers\n"
    user.read("warm", "import Pool").python()
    assert len(user.world.workspaces()) == 1


def test_the_client_in_c(user):
    user.world.write({"Makefile": "test:\n\t@echo passed"})
    user.placeholders = {"examples": ROOT / "examples", "~/.local/state/chimera": user.world.state}
    need("cc")
    try:
        done = user.read("protocol", "client.c").script()
    finally:
        user.world.chimera("stop", *user.world.workspaces(), status=None)
    assert done.stdout == "passed\n"


def test_looking_at_a_workspace(user):
    user.workspace("touch new")
    user.placeholders["~/.local/state/chimera"] = user.world.state
    entries = user.read("format", "ls ~").next().stdout.split()
    assert {"manifest.json", "tree"} <= set(entries)
    assert [name for name in entries if f"`{name}" not in prose("format")] == []


def test_moving_to_another_disk(user):
    user.workspace("touch new")
    big = user.placeholders["/mnt/big"] = user.world.root / "big"
    big.mkdir()
    _, imported = user.read("extremes", "workspace export").each()
    there = {"CHIMERA_HOME": str(big / "chimera")}
    listed = user.world.chimera("workspace", "diff", imported.stdout.strip(), env=there)
    assert listed.stdout == f"A {user.world.project}/new\n"


@pytest.fixture
def ann(user):
    """A workspace that was made in another folder, and a folder in place of the bucket."""
    app, bucket = user.world.root / "app", user.world.root / "bucket"
    for directory in (app, user.world.project):
        directory.mkdir(exist_ok=True)
        (directory / "login").write_text("broken\n")
    bucket.mkdir()
    made = user.world.run(r"echo fixed > login; printf 'test:\n\tcat login' > Makefile", cwd=app)
    user.placeholders |= {"1a2b3c4d": made.id, "/home/ann/app": app}
    user.placeholders["s3://bucket"] = f"file://{bucket}"
    return app


def test_push_and_pull(user, ann):
    assert "team/fix-login" in user.read("remote", "workspace push").next().stdout
    elsewhere = {"CHIMERA_HOME": str(user.world.root / "other")}
    lines = user.read("remote", "workspace list")
    assert "fix-login" in lines.next(env=elsewhere).stdout
    assert "+fixed\n" in lines.next(env=elsewhere, cwd=ann).stdout
    lines.each(env=elsewhere)
    assert user.file("login") == "fixed\n"


def test_push_and_pull_from_python(user, ann):
    done = user.read("remote", "import Sandbox").python("print(url, copy.name)", cwd=ann)
    assert re.search(r"fixed\n.*/fix-login@1 fix\n", done.stdout)


def test_agentfs(user, ann):
    user.placeholders |= {"[--name NAME]": "--name copy", "[--map OLD=NEW]": f"--map {ann}=."}
    lines = user.read("remote", "agent.db")
    lines.next(cwd=ann)
    with closing(sqlite3.connect(ann / "agent.db")) as database:
        assert ("login",) in database.execute("select name from fs_dentry").fetchall()
    assert lines.next(cwd=ann).stdout.strip() in user.world.workspaces()
    assert lines.next(cwd=ann).stdout.endswith("fixed\n")


def test_a_pushed_entry_has_the_fields_that_are_listed(user, ann):
    listed = re.sub(r"\[\[.*\]\]", "chunks]", user.read("remote", "[path, kind").whole())
    bucket = user.world.root / "bucket"
    user.world.chimera("workspace", "push", user.fill("1a2b3c4d"), f"file://{bucket}/a")
    revision = json.loads(gzip.decompress((bucket / "a/000001.revision").read_bytes()))
    depth, wanted = revision["entries"]
    chunks = {}
    for name in revision["packs"]:
        pack = (bucket / "_chimera/packs" / name).read_bytes()
        at = end = 40 * int(name.rpartition("-")[2])
        for digest, stored, real in struct.iter_unpack(">32sII", pack[:end]):
            data, at = pack[at : at + stored], at + stored
            chunks[digest.hex()] = data if stored == real else zlib.decompress(data)
    entries = b"".join(chunks[digest] for digest in wanted)
    lengths = {len(json.loads(line)) for line in entries.splitlines()}
    assert (depth, lengths) == (0, {len(listed.split(","))})
