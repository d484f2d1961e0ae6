"""What is hard for an overlay in userspace. Each case passes natively too."""

import pytest

from support.scratch import python


@pytest.fixture
def place(in_process_or_native):
    in_process_or_native.write({"file": "old\n", "folder/inner": "old\n"})
    return in_process_or_native


def passes(scratch, code):
    assert scratch.run(python(code) + "; echo over").stdout == "over\n"


def test_an_inode_number_survives_copy_up_and_rename(place):
    passes(
        place,
        """
        import os
        def identity(path):
            return os.stat(path)[1:3]
        file, folder = identity("file"), identity("folder")
        early = os.open("file", os.O_RDONLY)
        with open("file", "a") as late:
            assert os.fstat(late.fileno())[1:3] == os.fstat(early)[1:3] == identity("file") == file
        open("folder/new", "w").close()
        assert identity("folder") == folder
        listed = {entry.name: entry.inode() for entry in os.scandir()}
        assert listed == {"file": file[0], "folder": folder[0]}
        os.rename("file", "moved")
        os.rename("folder", "other")
        assert (identity("moved"), identity("other")) == (file, folder)
        os.close(early)
        """,
    )


def test_a_listing_can_be_sought_in_and_survives_removal(place):
    place.write({f"many/host-{number:04}": "" for number in range(1500)})
    passes(
        place,
        """
        import ctypes, os
        libc = ctypes.CDLL(None)
        libc.opendir.restype = libc.readdir.restype = ctypes.c_void_p
        libc.telldir.restype = ctypes.c_long
        for number in range(700):
            open(f"many/guest-{number:04}", "w").close()
        for number in range(0, 1500, 50):
            os.unlink(f"many/host-{number:04}")
        listing = ctypes.c_void_p(libc.opendir(b"many"))
        seen = {}
        while True:
            position, entry = libc.telldir(listing), libc.readdir(listing)
            if not entry:
                break
            seen[position] = ctypes.string_at(entry + 19)
        assert len(seen) == len(set(seen.values())) == 2 + 700 + 1470
        for position in list(seen)[::-97]:
            libc.seekdir(listing, ctypes.c_long(position))
            assert ctypes.string_at(libc.readdir(listing) + 19) == seen[position]
        for entry in os.scandir("many"):
            os.unlink(entry)
        os.rmdir("many")
        """,
    )


RACE = """
        import os
        def race(attempt):
            start, go = os.pipe()
            children = []
            for number in range(8):
                if not (pid := os.fork()):
                    os.close(go)
                    os.read(start, 1)
                    try:
                        attempt(number)
                    except (FileExistsError, FileNotFoundError):
                        os._exit(1)
                    os._exit(0)
                children.append(pid)
            os.close(go)
            os.close(start)
            return [os.waitpid(pid, 0)[1] for pid in children].count(0)
"""


@pytest.mark.core
def test_of_processes_that_race_on_one_path_the_right_number_win(place):
    place.write({f"{kind}{number}": "" for kind in "abcd" for number in range(6)})
    passes(
        place,
        RACE
        + """
        for n in range(6):
            assert race(lambda _: os.write(os.open(f"a{n}", os.O_WRONLY | os.O_APPEND), b"x")) == 8
            assert os.stat(f"a{n}").st_size == 8
            assert race(lambda _: os.unlink(f"b{n}")) == 1
            assert race(lambda _: os.open(f"b{n}", os.O_CREAT | os.O_EXCL)) == 1
            assert race(lambda me: os.rename(f"c{n}", f"moved{n}-{me}")) == 1
            assert race(lambda _: os.mkdir(f"c{n}")) == 1
            os.unlink(f"d{n}")
            flags = os.O_CREAT | os.O_WRONLY | os.O_APPEND
            assert race(lambda _: os.write(os.open(f"d{n}", flags), b"x")) == 8
            assert os.stat(f"d{n}").st_size == 8
        """,
    )


def test_two_renames_onto_one_name_leave_neither_source(place):
    place.write({f"host{number}": "host" for number in range(150)})
    passes(
        place,
        """
        import os, time
        (asked, ask), (told, tell) = os.pipe(), os.pipe()
        if not os.fork():
            for n in range(150):
                open(f"own{n}", "w").close()
                os.write(tell, b"."), os.read(asked, 1), time.sleep(n * 1e-5)
                os.rename(f"own{n}", f"new{n}")
            os._exit(0)
        os.close(tell)
        for n in range(150):
            os.read(told, 1), os.write(ask, b".")
            os.rename(f"host{n}", f"new{n}")
        assert os.wait()[1] == 0
        assert set(os.listdir()) == {"file", "folder", *(f"new{n}" for n in range(150))}
        """,
    )


def test_a_last_dot_counts_even_before_a_slash(place):
    passes(
        place,
        """
        import errno, os
        os.makedirs("made/empty")
        os.chdir("made/empty")
        for number, call, *paths in (
            (errno.EINVAL, os.rmdir, "./"),
            (errno.EINVAL, os.rmdir, "../empty/.//"),
            (errno.EINVAL, os.rmdir, os.getcwd() + "/./"),
            (errno.EBUSY, os.rename, os.getcwd() + "/./", "../other"),
            (errno.ENOENT, os.mkdir, "new/./"),
        ):
            try:
                call(*paths)
                raise AssertionError(paths)
            except OSError as error:
                assert error.errno == number, paths
        """,
    )


def test_a_file_made_while_its_directory_is_removed_or_replaced_is_not_lost(place):
    place.write({f"big/{number}": "" for number in range(500)})
    place.host("mkdir empty{0..99}")
    passes(
        place,
        RACE
        + """
        def make(path):
            os.makedirs(os.path.dirname(path), exist_ok=path.startswith("empty"))
            open(path, "w")
        def either(me, path, remove):
            try:
                make(path) if me == 0 else remove() if me == 1 else os._exit(1)
            except OSError:
                os._exit(1)
            os._exit(2 * (me == 1))
        for path, remove in [
            ("out/file", lambda: os.rename("big", "out")),
            *((f"empty{n}/file", lambda n=n: os.rmdir(f"empty{n}")) for n in range(100)),
        ]:
            assert race(lambda me: either(me, path, remove)) == os.path.exists(path), path
        """,
    )


def test_a_file_that_is_replaced_again_and_again_is_never_missing_or_stale(place):
    passes(
        place,
        """
        import os
        if not (pid := os.fork()):
            for number in range(1, 300):
                with open("draft", "w") as draft:
                    draft.write(str(number))
                os.rename("draft", "file")
            os._exit(0)
        last = 0
        while last < 299:
            now = int(open("file").read().replace("old", "0"))
            assert now >= last
            last = now
        """,
    )


def test_locks_and_shared_mappings_meet_on_one_file(place):
    passes(
        place,
        """
        import fcntl, mmap, os
        reader = os.open("file", os.O_RDONLY)
        fcntl.flock(reader, fcntl.LOCK_EX)
        writer = os.open("file", os.O_RDWR)
        try:
            fcntl.flock(writer, fcntl.LOCK_EX | fcntl.LOCK_NB)
            raise AssertionError
        except BlockingIOError:
            pass
        mmap.mmap(writer, 4)[:3] = b"new"
        assert open("file").read() == "new\\n"
        """,
    )


@pytest.mark.parametrize("locked", ["file", "folder"])
def test_the_shells_way_of_locking(place, locked):
    probe = f"flock -n {locked} echo free || echo held"
    script = f"exec 9< {locked}; flock -n 9; {probe}; touch file folder/new; {probe}; "
    script += f"exec 9<&-; {probe}"
    assert place.run(script).stdout.split() == ["held", "held", "free"]


def test_a_watcher_sees_edits_made_inside(place):
    passes(
        place,
        """
        import ctypes, os
        libc = ctypes.CDLL(None)
        for watched, name in ((b"folder", "folder/inner"), (b"file", "file")):
            events = libc.inotify_init1(os.O_NONBLOCK)
            assert libc.inotify_add_watch(events, watched, 2) > 0  # IN_MODIFY
            os.system(f"echo new >> {name}")
            assert len(os.read(events, 4096)) >= 16
        """,
    )


def test_proc_shows_the_guests_own_paths(place):
    script = """
        cp /bin/bash shell; ln -s shell link; mkdir new; cd new; exec 5> made
        ../link -c 'readlink /proc/$$/exe /proc/$$/cwd /dev/fd/5; cat /proc/$$/comm
            /proc/self/exe -c "echo again"; exec /proc/self/exe -c "ls /proc/\\$\\$/fd; :"'
    """
    paths = [f"{place.project}/{rest}" for rest in ("shell", "new", "new/made")]
    assert place.run(script).stdout.split() == [*paths, "link", "again", "0", "1", "2", "5"]


def test_new_calls_on_paths_that_only_the_workspace_has(place):
    passes(
        place,
        """
        import ctypes, errno, os
        syscall = ctypes.CDLL(None, use_errno=True).syscall
        os.mkdir("new")
        folder = os.open("new", os.O_PATH)
        how = (ctypes.c_uint64 * 3)(os.O_CREAT | os.O_WRONLY, 0o600, 8)
        assert syscall(437, folder, b"file", how, ctypes.c_long(24)) > 0  # openat2, beneath
        assert syscall(437, folder, b"../file", how, ctypes.c_long(24)) < 0
        assert ctypes.get_errno() == errno.EXDEV
        if syscall(452, folder, b"file", 0o751, 0x100) == 0:  # fchmodat2
            assert os.stat("new/file").st_mode & 0o777 == 0o751
        else:
            assert ctypes.get_errno() == errno.ENOSYS
        unnamed = os.open("folder", os.O_TMPFILE | os.O_WRONLY)
        os.link(f"/proc/self/fd/{unnamed}", "named", src_dir_fd=folder, follow_symlinks=True)
        assert os.stat("named").st_ino == os.fstat(unnamed).st_ino
        """,
    )


def test_scripts_and_programs_that_cannot_run(place):
    place.write({"one": "#!/bin/echo  two words \n", "nested": "#!./one\n", "lost": "#!/missing\n"})
    place.write({"plain": "echo by the shell\n", "loop": "#!./loop\n"})
    place.host("chmod +x one nested lost plain loop")
    code = """
        import errno, os
        for name in ("lost", "plain", "loop", "file", "folder", "missing", "file/x"):
            try:
                os.execv(name, [name])
            except OSError as error:
                print(errno.errorcode[error.errno], flush=True)
        os.execve(os.open("/bin/echo", os.O_RDONLY), ["echo", "by descriptor"], {})
    """
    assert place.run(f"./nested x; {python(code)}").stdout.splitlines() == [
        "two words ./one ./nested x",
        *"ENOENT ENOEXEC ELOOP EACCES EACCES ENOENT ENOTDIR".split(),
        "by descriptor",
    ]


def test_other_peoples_files(place):
    script = "for try in 'touch /usr/x' 'chmod 777 /usr' 'touch /etc/passwd' 'rm -f /etc/passwd' "
    script += "'mkdir /x' 'ln /etc/passwd here' 'chown 0 file'; do $try 2>&1 || true; done; "
    script += (
        "touch /var/tmp/chimera-test-$$; stat -c '%U %a' /var/tmp /var; rm /var/tmp/chimera-test-$$"
    )
    assert place.run(script).stdout == place.host(script).stdout
