"""Whatever the runtime remembers, it forgets in time. Each case passes natively too.

Memories last about a millisecond, so each case repeats, and looks often before every change.
"""

import pytest

from support import hosts
from support.scratch import IN_PROCESS, RESTRICTED, program, python

START = """
        import ctypes, errno, os
        from os.path import exists
        libc = ctypes.CDLL(None, use_errno=True)
        def learn(path, **where):
            for _ in range(4):
                os.access(path, os.F_OK, **where)
        def read(path, **where):
            try:
                with open(os.open(path, os.O_RDONLY, **where)) as file:
                    return file.read()
            except OSError as error:
                return errno.errorcode[error.errno]
        def write(path, text, **where):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, **where), "w") as file:
                file.write(text)
        def other(act):
            "Has a second process call act(n), and waits for that."
            (asked, ask), (told, tell) = os.pipe(), os.pipe()
            if not os.fork():
                os.close(ask)
                while number := os.read(asked, 1):
                    act(number[0])
                    os.write(tell, b".")
                os._exit(0)
            os.close(tell)
            return lambda n: (os.write(ask, bytes([n])), os.read(told, 1)[0])
"""


@pytest.fixture
def place(in_process_or_native):
    in_process_or_native.write({"a/name": "a", "b/name": "b"})
    return in_process_or_native


def passes(scratch, code):
    assert scratch.run(python(START + code) + "; echo over").stdout == "over\n"


def test_a_descriptor_or_working_directory_that_is_replaced(place):
    passes(
        place,
        """
        write("a/name", "A"), write("b/name", "B")
        a, b = os.open("a", os.O_RDONLY), os.open("b", os.O_RDONLY)
        ways = (
            lambda fd: (os.close(fd), libc.dup(b)),
            lambda fd: (libc.syscall(3, fd), libc.dup(b)),
            lambda fd: (os.closerange(fd, fd + 1), libc.dup(b)),
            lambda fd: os.dup2(b, fd),
            lambda fd: os.dup2(b, fd, inheritable=False),
        )
        for _ in range(50):
            for replace in ways:
                fd = os.dup(a)
                assert read("name", dir_fd=fd) == "A"
                replace(fd)
                assert read("name", dir_fd=fd) == "B"
                os.close(fd)
                assert read("name", dir_fd=fd) == "EBADF"
            os.fchdir(a)
            assert read("name") == "A"
            os.chdir("../b")
            assert read("name") == "B"
        """,
    )


def test_a_process_that_shares_descriptors_and_directory_but_not_memory(place):
    passes(
        place,
        """
        write("a/name", "A"), write("b/name", "B")
        folders = [os.open(name, os.O_RDONLY) for name in "ab"]
        fd, (asked, ask), (told, tell) = os.dup(folders[0]), os.pipe(), os.pipe()
        if not libc.syscall(56, 0x200 | 0x400 | 17, 0, 0, 0, 0):  # clone, with FS and FILES
            while True:
                folder = os.read(asked, 1)[0]
                os.dup2(folder, fd), os.fchdir(folder), os.write(tell, b".")
        for n in range(100):
            os.write(ask, bytes([folders[n % 2]])), os.read(told, 1)
            assert read("name") == read("name", dir_fd=fd) == "AB"[n % 2]
        os.kill(int(read(f"/proc/self/task/{os.getpid()}/children")), 9)
        """,
    )


def test_directories_that_another_guest_makes_moves_and_removes(place):
    passes(
        place,
        """
        steps = (
            lambda: (os.mkdir("a/new"), write("a/new/name", "new")),
            lambda: os.rename("a/new", "a/moved"),
            lambda: (os.unlink("a/moved/name"), os.rmdir("a/moved"), os.symlink("../b", "a/moved")),
            lambda: (os.unlink("a/moved"), os.mkdir("a/moved")),
            lambda: os.rmdir("a/moved"),
        )
        take = other(lambda n: steps[n]())
        write("b/name", "B")
        for _ in range(50):
            learn("a/new/name"), take(0)
            assert read("a/new/name") == "new"
            fd = os.open("a/new", os.O_RDONLY | os.O_DIRECTORY)
            learn("name", dir_fd=fd), take(1)
            assert (read("name", dir_fd=fd), read("a/new/name")) == ("new", "ENOENT")
            learn("a/moved/name"), learn("name", dir_fd=fd), take(2)
            write("a/moved/made", "")
            os.unlink("b/made")
            learn("name", dir_fd=fd), take(3)
            assert libc.mkdirat(fd, b"stray", 0o700) < 0 and not os.listdir("a/moved")
            take(4), os.close(fd)
        """,
    )


def test_host_directories_that_another_guest_writes_in_or_closes(place):
    place.write({f"{kind}{n}/deep/name": "old" for kind in "cde" for n in range(30)})
    passes(
        place,
        """
        edit = other(lambda n: write(f"c{n}/deep/name", "new"))
        remove = other(lambda n: os.unlink(f"d{n}/deep/name"))
        close = other(lambda n: os.chmod(f"e{n}", 0))
        for n in range(30):
            learn(f"c{n}/deep/name"), edit(n)
            assert read(f"c{n}/deep/name") == "new"
            fd = os.open(f"d{n}/deep", os.O_RDONLY | os.O_DIRECTORY)
            learn("name", dir_fd=fd), remove(n)
            assert not os.listdir(fd) and not exists(f"d{n}/deep/name")
            os.chmod(f"e{n}", 0o700), learn(f"e{n}/deep/name"), close(n)
            assert read(f"e{n}/deep/name") == "EACCES"
        """,
    )


def test_the_hosts_edits_reach_a_guest_that_keeps_looking(place):
    code = """
        fd = os.open("a", os.O_RDONLY | os.O_DIRECTORY)
        os.mkdir("mine"), write("mine/own", ""), write("a/own", "")
        for step, is_seen in enumerate((
            lambda: read("b/fresh") == "fresh",
            lambda: sorted(os.listdir("mine")) == ["own", "theirs"],
            lambda: read("b/name") == "c",
            lambda: read("fresh", dir_fd=fd) == "moved",
        )):
            assert not is_seen()
            print(step, flush=True)
            while not is_seen():
                pass
    """
    guest = place.spawn([*place.launcher(), "sh", "-c", python(START + code)])
    for edit in (
        "printf fresh > b/fresh",
        "mkdir -p mine; touch mine/theirs",
        "mkdir c; printf c > c/name; mv b gone; ln -s c b",
        "mv a elsewhere; printf moved > elsewhere/fresh",
    ):
        assert guest.stdout.readline(), guest.stderr.read()
        place.host(edit)
    assert guest.wait(timeout=120) == 0, guest.stderr.read()


def test_a_resumed_workspace_is_seen_from_its_first_lookup(in_process):
    done = in_process.run("echo kept > /var/tmp/chimera-test-kept; echo kept > here")
    again = in_process.run("cat /var/tmp/chimera-test-kept here", "-w", done.id)
    assert again.stdout == "kept\nkept\n"


def test_a_hosts_fifo_stays_shut_among_files_that_are_opened_at_once(in_process):
    in_process.write({"a/name": "a"})
    in_process.host("mkfifo a/fifo")
    writer = in_process.spawn(["sh", "-c", "echo waits; echo secret > a/fifo"])
    assert writer.stdout.readline() == "waits\n"
    passes(
        in_process,
        """
        learn("a/name")
        assert read("a/name") == "a"
        assert os.read(os.open("a/fifo", os.O_RDONLY | os.O_NONBLOCK), 9) == b""
        """,
    )
    assert in_process.host("cat a/fifo").stdout == "secret\n"


@pytest.mark.long
@pytest.mark.parametrize("linking", ["-pie", "-static"])
def test_memory_that_goes_and_signals_amid_patched_calls(place, linking):
    built = program(place, "conformance/programs/patched.c", linking)
    assert place.run(f"{built} && {built}").stdout == "ok\nok\n"


@pytest.mark.skipif(not IN_PROCESS, reason="the path is that of x86-64")
def test_a_loader_that_is_not_the_one_whose_calls_were_noted(place):
    """Each copy is another file, and the second is longer too."""
    loader = "/lib64/ld-linux-x86-64.so.2"
    built = program(place, "conformance/programs/patched.c", "-Wl,--dynamic-linker=./loader")
    script = f"cp {loader} loader; {built} quick; {built} quick; echo >> loader; {built} quick"
    assert place.run(script).stdout == "ok\n" * 3


def test_a_lookup_that_overtakes_a_dup2_is_not_remembered(place):
    built = program(place, "conformance/programs/overtaken.c")
    assert place.run(f"touch a/made b/made; {built} a b name").stdout == "ok\n"


def test_a_swapped_descriptor_does_not_lead_to_a_hidden_file(translated):
    translated.write({"a/name": "a", "b/name": "secret"})
    built = program(translated, "conformance/programs/swapped.c")
    assert translated.run(f"{built} a b name", "--hide", "b/name").stdout == "ok\n"


@pytest.mark.skipif(not IN_PROCESS, reason="the runtime needs x86-64")
def test_no_signal_is_lost_where_the_runtime_may_not_send_one(scratch):
    """That is so before Landlock's ABI 6, with no pid namespace and no listener."""
    scratch.engine = RESTRICTED
    hosts.with_old_landlock_and_outer_listener(scratch, 5)
    built = program(scratch, "conformance/programs/patched.c")
    assert scratch.run(f"{built} single").stdout == "ok\n"
