"""Which files are synced, and that syncing hinders nobody. `make test-power` cuts the power."""

import os
import sys

import pytest

from chimera.workspace import durability
from support import hosts
from support.scratch import python

LOGGING_SYNCS = """
import os, sys
from chimera import cli
from chimera.linux import calls
log = os.open(sys.argv.pop(1), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
def logged(sync, name):
    def call(fd):
        os.write(log, f"{name} {os.readlink(f'/proc/self/fd/{fd}')}\\n".encode())
        sync(fd)
    return call
os.fsync, os.fdatasync = logged(os.fsync, "fsync"), logged(os.fdatasync, "fdatasync")
calls.syncfs = logged(calls.syncfs, "syncfs")
sys.exit(cli.main())
"""


def synced(scratch, script, *flags):
    """The supervisor's calls, each with the last name of its file."""
    log = scratch.root / "log"
    words = [*scratch.launcher(*flags)[1:], "sh", "-ec", script]
    scratch.call([sys.executable, "-c", LOGGING_SYNCS, log, *words])
    lines = [line.split(" ", 1) for line in log.read_text().splitlines()]
    return [f"{call} {os.path.basename(path)}" for call, path in lines]


def test_a_guests_syncs_reach_the_tree(kernel):
    kernel.write({"untouched": "", "edited": "old"})
    script = "echo > a; mv a b; echo >> edited; sync -d b edited untouched; rm b edited"
    calls = synced(kernel, script)
    assert [call for call in calls if "fdatasync" in call] == ["fdatasync b", "fdatasync edited"]
    assert not any("syncfs" in call for call in calls)
    assert synced(kernel, script, "--rm") == []


def test_a_file_that_may_yet_get_a_name_is_synced_with_the_file_system(kernel):
    if not kernel.run(python("import os; os.open('.', os.O_TMPFILE | 1)"), status=None).returncode:
        code = "import os; os.fsync(os.open('.', os.O_TMPFILE | os.O_WRONLY))"
    else:  # overlayfs has had O_TMPFILE since Linux 6.10.
        code = "import os; f = os.open('a', 65); os.link('a', 'b'); os.unlink('a'); os.fsync(f)"
    assert any(call.startswith("syncfs") for call in synced(kernel, python(code)))


def test_with_no_listener_overlayfs_does_the_syncing(kernel):
    assert "volatile" in kernel.run("findmnt -T . -no OPTIONS").stdout
    hosts.with_outer_listener(kernel)
    options = kernel.run("findmnt -T . -no OPTIONS", "--net", "none").stdout
    assert "upperdir=" in options and "volatile" not in options


ODD_SYNCS = """
    import errno, os, threading
    def outcome(fd):
        try:
            return os.fsync(fd) or "ok"
        except OSError as error:
            return errno.errorcode[error.errno]
    gone, closed = (os.open(name, os.O_WRONLY | os.O_CREAT, 0) for name in ("gone", "closed"))
    os.unlink("gone")
    os.mkfifo("fifo")
    fds = [gone, closed, os.open(".", os.O_RDONLY), os.open("closed", os.O_PATH), 999]
    print(*map(outcome, [*fds, os.pipe()[0], os.open("fifo", os.O_RDWR)]))
    os.unlink("closed")
    shared, results = os.open("shared", os.O_WRONLY | os.O_CREAT), set()
    threads = [threading.Thread(target=lambda: results.add(outcome(shared))) for _ in range(50)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    print(*results)
"""


def test_fsync_answers_as_it_does_natively(engine_or_native):
    assert (
        engine_or_native.run(python(ODD_SYNCS)).stdout == "ok ok ok EBADF EBADF EINVAL EINVAL\nok\n"
    )


def test_a_run_that_changes_nothing_syncs_no_tree(kernel):
    assert "fsync tree" not in synced(kernel, "true")


def test_the_end_of_a_run_syncs_what_it_changed(kernel):
    calls = synced(kernel, "mkdir new; echo > new/file")
    assert {"fsync file", "fsync new", "fsync project", "fsync tree", "fsync manifest.json"} <= set(
        calls
    )
    assert not any("syncfs" in call for call in calls)


@pytest.mark.slow
def test_a_large_run_leaves_the_rest_to_a_process_that_holds_nothing(kernel):
    """The process is stopped before its syncfs, for as long as the test needs."""
    gate = kernel.root / "gate"
    os.mkfifo(gate)
    wait = f"import os; os.fork() or open({str(gate)!r}).read()"
    code = f"from chimera.workspace import durability; durability._SYNCFS = {wait!r}\n"
    code += "import sys; from chimera import cli; sys.exit(cli.main())"
    script = f"seq {durability.MAX_ENTRIES} | split -l1 -a4"
    kernel.call([sys.executable, "-c", code, "run", "--name=job", "sh", "-c", script])
    try:
        assert kernel.run("cat xaaab; rm x*", "-w", "job").stdout == "2\n"
    finally:
        gate.write_text("")
