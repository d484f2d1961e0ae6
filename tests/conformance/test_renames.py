"""Renaming directories that the host already had."""

import errno
import os

import pytest

from support.conformance import holds
from support.scratch import IN_PROCESS, NATIVE, python

RENAME = """
    import ctypes, os, sys
    libc = ctypes.CDLL(None, use_errno=True)
    old, new, flags = *map(os.fsencode, sys.argv[1:3]), int(sys.argv[3])
    if libc.renameat2(-100, old, -100, new, flags):
        sys.exit(ctypes.get_errno())
"""
NOREPLACE, EXCHANGE = 1, 2


def rename(old, new, flags=0):
    """Unlike `mv`, it never falls back to copying. Exits with the errno."""
    return python(RENAME, old, new, flags)


@pytest.fixture
def trees(engine_or_native):
    engine_or_native.write(
        {"a/one": "1", "a/b/two": "2", "a/b/c/three": "3", "z/last": "z", "file": "f"}
    )
    (engine_or_native.project / "empty").mkdir()
    return engine_or_native


@pytest.mark.core
def test_everything_about_the_tree_survives(trees):
    listing = "find . -printf '%p %y %m %T@ %l\\n' | sort; cat one b/two b/c/three"
    xattr = "import os; print(os.getxattr('b', 'user.note'), os.getxattr('one', 'user.note'))"
    for path in ("a/b", "a/one"):
        os.setxattr(trees.project / path, "user.note", b"kept")
    trees.host("cd a; ln -s ../file link; mkfifo pipe; mkdir bare; chmod 444 one; chmod 555 b/c b")
    describe = f"{listing}; {python(xattr)}"
    before = trees.host(f"cd a; {describe}").stdout

    after = trees.run(f"{rename('a', 'moved')}; test ! -e a; cd moved; {describe}").stdout

    assert after == before


def test_the_diff_lists_the_deletion_and_the_new_tree(trees):
    changes = holds(
        trees, python("import os; os.rename('z', 'y')"), "test ! -e z; grep -q z y/last"
    )
    assert changes in (None, ["A y", "A y/last", "D z"])


@pytest.mark.parametrize(
    ("work", "check"),
    [
        pytest.param(rename("a/b", "z/b"), "grep -q 3 z/b/c/three; test ! -e a/b", id="across"),
        pytest.param(rename("a/", "n/"), "grep -q 1 n/one; test ! -e a", id="slashes"),
        pytest.param(rename("a", "empty"), "grep -q 1 empty/one; test ! -e a", id="onto-empty"),
        pytest.param(rename("a", "../out"), "grep -q 1 ../out/one; test ! -e a", id="out-of-it"),
        pytest.param(rename("a", "a"), "grep -q 3 a/b/c/three", id="onto-itself"),
        pytest.param(
            f"{rename('a/b/c', 'a/b/d')}; {rename('a', 'n')}; {rename('n/b', 'm')}",
            "grep -q 3 m/d/three; test $(ls n) = one",
            id="inner-then-outer",
        ),
        pytest.param(
            f"echo changed > a/one; rm a/b/two; touch a/b/new; {rename('a', 'n')}",
            "grep -q changed n/one; test ! -e n/b/two; test -f n/b/new -a -f n/b/c/three",
            id="half-changed",
        ),
        pytest.param(
            f"rm z/last; {rename('a', 'z')}",
            "test ! -e z/last; grep -q 2 z/b/two",
            id="onto-emptied",
        ),
        pytest.param(
            f"{rename('a', 'n')}; mkdir a", 'test -z "$(ls a)"; test -f n/one', id="made-again"
        ),
        pytest.param(
            f"chmod 555 a/b/c a/b a; {rename('a', 'n')}",
            "test $(stat -c %a n n/b n/b/c | sort -u) = 555; test -f n/b/c/three",
            id="read-only",
        ),
        pytest.param(
            f"ln -s $PWD/a link; {rename('link/b', 'link/d')}",
            "grep -q 2 a/d/two; test ! -e a/b",
            id="through-a-link",
        ),
        pytest.param(
            f"ln -s a link; {rename('link', 'other')}",
            "test -L other -a -f a/one",
            id="a-link-to-it",
        ),
        pytest.param(
            python(
                "import os; a = os.open('a', 0); os.rename('b', 'd', src_dir_fd=a, dst_dir_fd=a)"
            ),
            "grep -q 2 a/d/two; test ! -e a/b",
            id="by-descriptor",
        ),
        pytest.param(
            python(
                "import ctypes, os; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); os.rename('a', 'n')"
            ),
            "grep -q 1 n/one; test ! -e a",
            id="undumpable",
        ),
        pytest.param(
            rename("a", "z", EXCHANGE),
            "grep -q 2 z/b/two; test $(ls a) = last; test ! -e z/last",
            id="exchange",
        ),
        pytest.param(
            rename("file", "a", EXCHANGE), "grep -q f a; grep -q 1 file/one", id="exchange-file"
        ),
    ],
)
def test_rename(trees, work, check):
    holds(trees, work, check)


def test_subdirectories_that_are_closed_to_their_owner(trees):
    trees.host("chmod 0 a/b/c; chmod 300 a/b")
    if trees.engine in IN_PROCESS:  # Only a user namespace can read past its owner's mode bits.
        trees.run(rename("a", "n"), status=errno.EXDEV)
        return
    work = f"{rename('a', 'n')}; stat -c %a n/b n/b/c; chmod 700 n/b n/b/c; cat n/b/c/three"
    assert trees.run(work).stdout == "300\n0\n3"


@pytest.mark.parametrize(
    ("old", "new", "flags", "error"),
    [
        ("a", "z", 0, errno.ENOTEMPTY),
        ("a", "file", 0, errno.ENOTDIR),
        ("file", "a", 0, errno.EISDIR),
        ("a", "a/b/inside", 0, errno.EINVAL),
        ("a/b", "a", 0, errno.ENOTEMPTY),
        ("a", "missing/n", 0, errno.ENOENT),
        ("missing", "n", 0, errno.ENOENT),
        ("a", "empty", NOREPLACE, errno.EEXIST),
        ("a", "missing", EXCHANGE, errno.ENOENT),
        ("a", "n" * 256, 0, errno.ENAMETOOLONG),
        ("a/b/c", "n", 0, errno.EACCES),
        ("a", "/dev/shm/chimera-test-missing/n", 0, errno.ENOENT),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_rename_that_fails_changes_nothing(trees, old, new, flags, error):
    trees.host("chmod 555 a/b")
    look = "find . -printf '%p %m %T@\\n' | sort"
    script = f"""
        before=$({look}); exec 3< a/one
        (cd a; (cd ..; {rename(old, new, flags)}) || echo $?; cat one)
        test "$({look})" = "$before"
    """
    done = trees.run(script)
    assert done.stdout == f"{error}\n1"
    assert trees.engine == NATIVE or trees.diff(done.id) == []


def test_a_file_that_is_open_for_writing_moves_along(trees):
    holds(trees, f"exec 3>> a/b/two; {rename('a', 'n')}; echo 2 >&3", "grep -qx 22 n/b/two")


def test_several_processes_rename_at_once(engine_or_native):
    engine_or_native.write({f"d{n}/sub/f{k}": str(n) for n in range(4) for k in range(20)})
    work = "".join(f"{rename(f'd{n}', f'e{n}')} & " for n in range(4)) + "wait"
    holds(engine_or_native, work, "test $(cat e?/sub/* | wc -c) = 80; test $(ls -A | wc -l) = 4")


def test_a_tree_deeper_than_a_path_can_be_long(engine_or_native):
    descend = "import os\nfor _ in range(30):\n    {}os.chdir('d' * 200)\n"
    engine_or_native.host(
        "mkdir a; cd a; " + python(descend.format("os.mkdir('d' * 200); ") + "open('f', 'w')")
    )
    if engine_or_native.engine in IN_PROCESS:  # The runtime works on whole paths.
        assert (
            "too long"
            in engine_or_native.run("cd a; " + python(descend.format("")), status=1).stderr
        )
        return
    engine_or_native.run(f"{rename('a', 'n')}; cd n; " + python(descend.format("") + "open('f')"))
