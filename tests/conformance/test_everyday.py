"""Everyday work passes inside, leaves the host alone, and still holds after `apply`."""

import os
import shutil
import sys
import tarfile
import tempfile
import zipfile

import pytest

from support.cases import holds
from support.world import NATIVE, NO_NAMESPACES, need, python

CLEAN = 'test -z "$(git status --porcelain)"; git fsck --strict'


@pytest.fixture
def repository(anywhere):
    need("git")
    anywhere.write({"README": "one\n", "src/a.c": "a\n", "src/deep/b.c": "b\n"})
    anywhere.host("git init -q -b main --template= . && git add -A && git commit -qm first")
    return anywhere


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


def test_venv_with_a_wheel(anywhere):
    with zipfile.ZipFile(anywhere.project / "tiny-1-py3-none-any.whl", "w") as wheel:
        info = "tiny-1.dist-info"
        wheel.writestr("tiny.py", "def main():\n    print('tiny works')\n")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/entry_points.txt", "[console_scripts]\ntiny = tiny:main\n")
        wheel.writestr(f"{info}/RECORD", "")
    work = f"{sys.executable} -m venv env; env/bin/pip --isolated install -q --no-index *.whl"
    holds(anywhere, work, 'test "$(env/bin/tiny)" = "tiny works"')


def test_npm_install_of_a_tarball(anywhere):
    anywhere.env["PATH"] += ":" + os.path.dirname(need("npm"))
    anywhere.write(
        {
            "package.json": '{"name": "app", "version": "1.0.0"}',
            "package/package.json": '{"name": "tiny", "version": "1.0.0", "bin": "cli.js"}',
            "package/cli.js": "#!/usr/bin/env node\nconsole.log('tiny works')\n",
            "node_modules/stale/package.json": '{"name": "stale", "version": "1.0.0"}',
        }
    )
    with tarfile.open(anywhere.project / "tiny.tgz", "w:gz") as tarball:
        tarball.add(anywhere.project / "package", "package")
    work = "npm install --offline --no-audit --no-fund --no-update-notifier ./tiny.tgz"
    check = 'test "$(node_modules/.bin/tiny)" = "tiny works"; test ! -e node_modules/stale'
    holds(anywhere, work, check)


def test_make_finds_nothing_left_to_do(anywhere):
    need("make"), need("cc")
    anywhere.write(
        {
            "Makefile": "app: main.o part.o\n\t$(CC) -o $@ $^\n",
            "main.c": "int part(void);\nint main(void) { return part() != 7; }\n",
            "part.c": "int part(void) { return 7; }\n",
        }
    )
    holds(anywhere, "make -j2", "make -q; ./app")


def test_sqlite_in_wal_mode_from_two_processes(anywhere):
    connect = (
        "import os, sqlite3\ndef db(): return sqlite3.connect('db', 100, isolation_level=None)\n"
    )
    anywhere.host(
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
    holds(anywhere, python(connect + work), python(connect + check))


@pytest.mark.parametrize("first", [pytest.param("old", marks=pytest.mark.core), "edited", "new"])
def test_hard_link(anywhere, first):
    anywhere.write({"old": "text\n", "edited": ""})
    check = f"test {first} -ef second; test $(stat -c %h second) = 2; grep -qx text second"
    holds(anywhere, f"echo text | tee new edited; ln {first} second", check)


@pytest.mark.core
@pytest.mark.parametrize("address", ["'server'", "'\\0chimera-' + os.urandom(8).hex()"])
def test_unix_socket_server(anywhere, address):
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
    holds(anywhere, python(work), "grep -qx hello heard")


@pytest.mark.core
def test_socket_pairs_and_passing_descriptors(anywhere):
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
    assert anywhere.run(python(work)).stdout == "passed " * 6


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing(anywhere, method):
    work = f"""
        import multiprocessing
        with multiprocessing.get_context("{method}").Pool(2) as pool:
            print(sum(pool.map(abs, range(-10, 0))), file=open("sum", "w"), flush=True)
    """
    holds(anywhere, python(work), "grep -qx 55 sum")


def test_asyncio_without_a_network(anywhere):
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
    way = "path" if anywhere.engine in NO_NAMESPACES else "loopback"  # which takes a namespace
    holds(anywhere, python(work, way), "grep -qx hello heard", "--net", "none")


def test_git_clone_of_a_local_repository(anywhere):
    anywhere.write({"file": "old\n"})
    anywhere.host("git init -q . && git add -A && git commit -qm first")
    holds(anywhere, "git clone -q . ../copy", "git -C ../copy fsck && grep -qx old ../copy/file")


def test_mkdir_then_cd(anywhere):
    work = "mkdir -p a/b; cd a/b; /bin/pwd > here"
    holds(anywhere, work, f"grep -qx {anywhere.project}/a/b a/b/here")


def test_chmod_then_run(anywhere):
    anywhere.write({"script": "#!/bin/sh\necho ran\n"})
    holds(anywhere, "chmod +x script", "test $(./script) = ran")


def test_modes_times_links_and_attributes(anywhere):
    anywhere.write({"file": "text\n", "folder/inner": ""})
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
    holds(anywhere, work, check)


def test_copies_of_trees_are_faithful(anywhere):
    anywhere.write({"tree/a/b": "b", "tree/c": "c", os.fsdecode(b"tree/\xff\n"): "odd"})
    work = "echo d > tree/d; cp -a tree copy; mkdir out; tar -c tree | tar -x -C out"
    holds(anywhere, work, "diff -r tree copy; diff -r tree out/tree")


@pytest.mark.core
def test_writes_to_home_and_the_temporary_folders(anywhere):
    folders = [anywhere.home]
    for shared in ("/tmp", "/var/tmp"):
        folders.append(tempfile.mkdtemp(dir=shared))
        anywhere.cleanup.callback(shutil.rmtree, folders[-1])
    files = [f"{folder}/note" for folder in folders] + [f"{top}.note" for top in folders[1:]]
    anywhere.cleanup.callback(anywhere.call, ["rm", "-f", *files])
    check = "; ".join(f"grep -qx text {file}" for file in files)

    done = anywhere.run(f"echo text | tee {' '.join(files)}; {check}")

    if anywhere.engine != NATIVE:
        assert not any(map(os.path.exists, files))
        assert anywhere.diff(done.id) == sorted(f"A {file}" for file in files)
        anywhere.apply(done.id, "--yes", *files[:3])
        # Other tests change /tmp itself meanwhile, so nothing proves that these two were absent.
        anywhere.apply(done.id, "--yes", "--force", *files[3:])
    anywhere.host(check)


@pytest.mark.core
def test_ssh_reads_the_same_settings(anywhere):
    script = f"{need('ssh')} -G example.test </dev/null"
    assert anywhere.run(script).stdout == anywhere.host(script).stdout != ""


def test_arguments_arrive_as_they_were_given(anywhere):
    words = ["a;b c", "", "$HOME", "*", "--rm", "line\nbreak", os.fsdecode(b"\xff"), "x" * 100_000]
    done = anywhere.call([*anywhere.launcher(), "printf", "[%s]", *words])
    assert done.stdout == "".join(f"[{word}]" for word in words)
