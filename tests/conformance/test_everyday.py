"""Everyday work passes inside, leaves the host alone, and still holds after `apply`."""

import os
import shutil
import sys
import tarfile
import tempfile
import zipfile

import pytest

from support.conformance import holds
from support.scratch import NATIVE, NO_NAMESPACES, need, python

CLEAN = 'test -z "$(git status --porcelain)"; git fsck --strict'


@pytest.fixture
def repository(engine_or_native):
    need("git")
    engine_or_native.write({"README": "one\n", "src/a.c": "a\n", "src/deep/b.c": "b\n"})
    engine_or_native.host("git init -q -b main --template= . && git add -A && git commit -qm first")
    return engine_or_native


def test_git_commit(repository):
    work = "echo two >> README; echo new > new; git add -A; git commit -qm second"
    holds(repository, work, f'test "$(git log -1 --format=%s)" = second; {CLEAN}')


@pytest.mark.core
def test_git_mv_of_an_existing_directory(repository):
    check = f"test ! -e src; grep -qx b lib/deep/b.c; {CLEAN}"
    holds(repository, "git mv src lib; git commit -qm moved", check)


def test_git_gc(repository):
    """How the guest has packed its objects is not applied."""
    work = "git gc -q --prune=now; git count-objects | grep -q '^0 objects'"
    holds(repository, work, f"git show HEAD:README | grep -qx one; {CLEAN}")


def test_git_worktree_add(repository):
    check = f"cd ../other; test $(git branch --show-current) = side; test -f src/a.c; {CLEAN}"
    holds(repository, "git worktree add -q -b side ../other", check)


def test_git_checkout_stash_and_merge(repository):
    work = """
        git checkout -qb side; git rm -qr src; git commit -qm gone; git checkout -q main
        test -f src/deep/b.c; echo two >> README; git stash -q; git merge -q side; git stash pop -q
        git commit -qam both
    """
    holds(repository, work, f"test ! -e src; grep -qx two README; {CLEAN}")


def test_git_add_finds_no_stray_file(repository):
    (repository.home / ".netrc").write_text("dummy")
    flags = ("--hide", ".env", "--hide", "src/missing/deeper")
    holds(repository, "mv src/deep src/x; mv src/x src/deep; git add -A", CLEAN, *flags)


def test_venv_with_a_wheel(engine_or_native):
    with zipfile.ZipFile(engine_or_native.project / "tiny-1-py3-none-any.whl", "w") as wheel:
        info = "tiny-1.dist-info"
        wheel.writestr("tiny.py", "def main():\n    print('tiny works')\n")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/entry_points.txt", "[console_scripts]\ntiny = tiny:main\n")
        wheel.writestr(f"{info}/RECORD", "")
    work = f"""
        {sys.executable} -m venv --without-pip env
        {sys.executable} -m pip --python env --isolated install -q --no-index *.whl
    """
    holds(engine_or_native, work, 'test "$(env/bin/tiny)" = "tiny works"')


@pytest.mark.long
def test_npm_install_of_a_tarball(engine_or_native):
    engine_or_native.env["PATH"] += ":" + os.path.dirname(need("npm"))
    engine_or_native.write(
        {
            "package.json": '{"name": "app", "version": "1.0.0"}',
            "package/package.json": '{"name": "tiny", "version": "1.0.0", "bin": "cli.js"}',
            "package/cli.js": "#!/usr/bin/env node\nconsole.log('tiny works')\n",
            "node_modules/stale/package.json": '{"name": "stale", "version": "1.0.0"}',
        }
    )
    with tarfile.open(engine_or_native.project / "tiny.tgz", "w:gz") as tarball:
        tarball.add(engine_or_native.project / "package", "package")
    work = "npm install --offline --no-audit --no-fund --no-update-notifier ./tiny.tgz"
    check = 'test "$(node_modules/.bin/tiny)" = "tiny works"; test ! -e node_modules/stale'
    holds(engine_or_native, work, check)


def test_make_finds_nothing_left_to_do(engine_or_native):
    need("make"), need("cc")
    engine_or_native.write(
        {
            "Makefile": "app: main.o part.o\n\t$(CC) -o $@ $^\n",
            "main.c": "int part(void);\nint main(void) { return part() != 7; }\n",
            "part.c": "int part(void) { return 7; }\n",
        }
    )
    holds(engine_or_native, "make -j2", "make -q; ./app")


def test_sqlite_in_wal_mode_from_two_processes(engine_or_native):
    connect = (
        "import os, sqlite3\ndef db(): return sqlite3.connect('db', 100, isolation_level=None)\n"
    )
    engine_or_native.host(
        python(connect + "db().executescript('pragma journal_mode=wal; create table t(n)')")
    )
    work = (
        "child = os.fork()\n"
        "own = db()\n"
        "for n in range(50): own.execute('insert into t values (?)', (n,))\n"
        "assert not child or os.wait()[1] == 0\n"
    )
    check = (
        "assert db().execute('select count(*) from t').fetchone() == (100,)\n"
        "assert db().execute('pragma integrity_check').fetchone() == ('ok',)\n"
    )
    holds(engine_or_native, python(connect + work), python(connect + check))


@pytest.mark.parametrize("first", [pytest.param("old", marks=pytest.mark.core), "edited", "new"])
def test_hard_link(engine_or_native, first):
    engine_or_native.write({"old": "text\n", "edited": ""})
    check = f"test {first} -ef second; test $(stat -c %h second) = 2; grep -qx text second"
    holds(engine_or_native, f"echo text | tee new edited; ln {first} second", check)


@pytest.mark.core
@pytest.mark.parametrize("address", ["'server'", "'\\0chimera-' + os.urandom(8).hex()"])
def test_unix_socket_server(engine_or_native, address):
    work = f"""
        import os, socket
        address = {address}
        server = socket.socket(socket.AF_UNIX)
        server.bind(address)
        server.listen()
        if os.fork() == 0:
            client = socket.socket(socket.AF_UNIX)
            client.connect(address)
            client.sendall(b"hello")
            os._exit(0)
        open("heard", "wb").write(server.accept()[0].recv(5))
    """
    holds(engine_or_native, python(work), "grep -qx hello heard")


@pytest.mark.core
def test_socket_pairs_and_passing_descriptors(engine_or_native):
    work = """
        import ctypes, os, socket
        for dumpable in (1, 0):
            ctypes.CDLL(None).prctl(4, dumpable, 0, 0, 0)
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM, socket.SOCK_SEQPACKET):
                left, right = socket.socketpair(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
                assert not os.get_blocking(left.fileno()) and not right.get_inheritable()
                socket.send_fds(left, [b"x"], [1])
                os.write(socket.recv_fds(right, 1, 1)[1][0], b"passed ")
    """
    assert engine_or_native.run(python(work)).stdout == "passed " * 6


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing(engine_or_native, method):
    work = f"""
        import multiprocessing
        with multiprocessing.get_context("{method}").Pool(2) as pool:
            print(sum(pool.map(abs, range(-10, 0))), file=open("sum", "w"), flush=True)
    """
    holds(engine_or_native, python(work), "grep -qx 55 sum")


def test_asyncio_without_a_network(engine_or_native):
    work = """
        import asyncio, sys
        async def greet(_, writer):
            writer.write(b"hello")
            writer.close()
        async def main():
            if sys.argv[1] == "loopback":
                server = await asyncio.start_server(greet, "127.0.0.1", 0)
                reader, _ = await asyncio.open_connection(*server.sockets[0].getsockname())
            else:
                server = await asyncio.start_unix_server(greet, "socket")
                reader, _ = await asyncio.open_unix_connection("socket")
            child = await asyncio.create_subprocess_exec("tee", "heard", stdin=-1)
            await child.communicate(await reader.read())
        asyncio.run(main())
    """
    way = (
        "path" if engine_or_native.engine in NO_NAMESPACES else "loopback"
    )  # which takes a namespace
    holds(engine_or_native, python(work, way), "grep -qx hello heard", "--net", "none")


def test_git_clone_of_a_local_repository(engine_or_native):
    engine_or_native.write({"file": "old\n"})
    engine_or_native.host("git init -q . && git add -A && git commit -qm first")
    holds(
        engine_or_native,
        "git clone -q . ../copy",
        "git -C ../copy fsck && grep -qx old ../copy/file",
    )


def test_mkdir_then_cd(engine_or_native):
    work = "mkdir -p a/b; cd a/b; /bin/pwd > here"
    holds(engine_or_native, work, f"grep -qx {engine_or_native.project}/a/b a/b/here")


def test_chmod_then_run(engine_or_native):
    engine_or_native.write({"script": "#!/bin/sh\necho ran\n"})
    holds(engine_or_native, "chmod +x script", "test $(./script) = ran")


def test_modes_times_links_and_attributes(engine_or_native):
    engine_or_native.write({"file": "text\n", "folder/inner": ""})
    work = f"""
        touch -d @1000000000 file; chmod 640 file; chmod 750 folder; mkfifo pipe
        ln -s missing dangling; echo more >> file; touch -d @1000000000 file
        {python("import os; os.setxattr('file', 'user.note', b'kept')")}
    """
    check = f"""
        test "$(stat -c '%a %Y %s' file)" = '640 1000000000 10'; test $(stat -c %a folder) = 750
        test -p pipe; test $(readlink dangling) = missing
        {python("import os; assert os.getxattr('file', 'user.note') == b'kept'")}
    """
    holds(engine_or_native, work, check)


def test_copies_of_trees_are_faithful(engine_or_native):
    engine_or_native.write({"tree/a/b": "b", "tree/c": "c", os.fsdecode(b"tree/\xff\n"): "odd"})
    work = "echo d > tree/d; cp -a tree copy; mkdir out; tar -c tree | tar -x -C out"
    holds(engine_or_native, work, "diff -r tree copy; diff -r tree out/tree")


@pytest.mark.core
def test_writes_to_home_and_the_temporary_directories(engine_or_native):
    directories = [engine_or_native.home]
    for shared in ("/tmp", "/var/tmp"):
        directories.append(tempfile.mkdtemp(dir=shared))
        engine_or_native.cleanup.callback(shutil.rmtree, directories[-1])
    files = [f"{directory}/note" for directory in directories] + [
        f"{top}.note" for top in directories[1:]
    ]
    engine_or_native.cleanup.callback(engine_or_native.call, ["rm", "-f", *files])
    check = "; ".join(f"grep -qx text {file}" for file in files)

    done = engine_or_native.run(f"echo text | tee {' '.join(files)}; {check}")

    if engine_or_native.engine != NATIVE:
        assert not any(map(os.path.exists, files))
        assert engine_or_native.diff(done.id) == sorted(f"A {file}" for file in files)
        engine_or_native.apply(done.id, "--yes", *files[:3])
        # Other tests change /tmp itself meanwhile, so nothing proves that these two were absent.
        engine_or_native.apply(done.id, "--yes", "--force", *files[3:])
    engine_or_native.host(check)


@pytest.mark.core
def test_ssh_reads_the_same_settings(engine_or_native):
    script = f"{need('ssh')} -G example.test </dev/null"
    assert engine_or_native.run(script).stdout == engine_or_native.host(script).stdout != ""


def test_arguments_arrive_as_they_were_given(engine_or_native):
    words = ["a;b c", "", "$HOME", "*", "--rm", "line\nbreak", os.fsdecode(b"\xff"), "x" * 100_000]
    done = engine_or_native.call([*engine_or_native.launcher(), "printf", "[%s]", *words])
    assert done.stdout == "".join(f"[{word}]" for word in words)
