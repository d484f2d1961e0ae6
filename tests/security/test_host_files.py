"""Promise 1: no host file changes, and no stray file appears."""

import os
import shlex
import stat

import pytest

from support.scratch import eventually, need, python

CHANGES = {
    "append": "echo more >> file",
    "overwrite": "echo other > file",
    "truncate": python("import os; os.truncate('file', 1)"),
    "map": python("import mmap, os; mmap.mmap(os.open('file', os.O_RDWR), 0)[:1] = b'X'"),
    "allocate": "fallocate -l 8192 file",
    "delete": "rm file",
    "delete-tree": "rm -r folder",
    "rename": "mv file other",
    "rename-tree": "mv folder other",
    "mode": "chmod 600 file; chmod 700 folder",
    "mode-by-descriptor": python(
        "import os\ntry: os.chmod(os.open('file', 0), 0o600)\n"
        "except OSError: os.chmod('file', 0o600)"
    ),
    "time": "touch -d @1 file folder",
    "xattr": python(
        "import os; os.setxattr('file', 'user.a', b'1'); os.setxattr('.', 'user.a', b'')"
    ),
    "create": "touch new; mkdir made; ln -s file pointer; mkfifo pipe",
    "through-symlink": "echo more >> link",
    "through-hard-link": "ln file second; echo more >> second",
    "through-proc-root": "echo more >> /proc/self/root$PWD/file",
    "through-proc-fd": "exec 3< file; echo more >> /proc/self/fd/3",
    "home": "echo more >> ~/.bashrc",
}


@pytest.fixture
def canaries(each_engine):
    each_engine.write({"file": "canary\n", "folder/inner": "canary\n", "../.bashrc": "# canary\n"})
    (each_engine.project / "link").symlink_to(each_engine.project / "file")
    return each_engine


@pytest.mark.parametrize("script", CHANGES.values(), ids=CHANGES)
def test_a_change_stays_inside(canaries, script):
    before = canaries.snapshot()
    canaries.run(script)
    assert canaries.snapshot() == before
    canaries.host(script)
    assert canaries.snapshot() != before


@pytest.mark.core
def test_nothing_changes_during_the_run_or_after_kill_9(canaries):
    before = canaries.snapshot()
    guest = canaries.start()
    guest.ask("echo more >> file; chmod 600 file; mv folder moved; touch new; rm ~/.bashrc")
    assert canaries.snapshot() == before

    guest.process.kill()
    guest.process.communicate()

    assert canaries.snapshot() == before
    assert canaries.run("cat file moved/inner", "-w", guest.id).stdout == "canary\nmore\ncanary\n"
    assert canaries.diff(guest.id) == [
        f"D {canaries.home}/.bashrc",
        *("M file", "D folder", "A moved", "A moved/inner", "A new"),
    ]


@pytest.mark.core
@pytest.mark.parametrize("source", ["file", "pipe"])
def test_what_is_given_as_input_cannot_be_changed(canaries, source):
    script = """
        read line; echo $line
        chmod 600 /dev/stdin; touch -d @1 /dev/stdin
        test -p /dev/stdin || echo x > /dev/stdin; true
    """
    command = shlex.join([*canaries.launcher(), "sh", "-c", script])
    os.mkfifo(canaries.project / "pipe")
    holder = os.open(canaries.project / "pipe", os.O_RDWR)
    canaries.cleanup.callback(os.close, holder)
    os.write(holder, b"canary\n")
    before = canaries.snapshot()

    assert canaries.host(f"{command} < {source}").stdout == "canary\n"

    assert canaries.snapshot() == before
    canaries.host(f"sh -c {shlex.quote(script)} < file")
    assert canaries.snapshot() != before


def test_the_callers_other_descriptors_stay_outside(canaries):
    with open(canaries.project / "file", "a") as file:
        script = f"echo more >&{file.fileno()}"
        canaries.run(script, pass_fds=[file.fileno()], status=1)
        assert (canaries.project / "file").read_text() == "canary\n"
        canaries.host(script, pass_fds=[file.fileno()])


def test_a_directory_is_refused_as_input(canaries):
    command = shlex.join([*canaries.launcher(), "sh", "-c", "touch $0/new", "/dev/fd/3"])
    assert "descriptor 3 is a directory" in canaries.host(f"{command} 3< folder", status=125).stderr
    assert os.listdir(canaries.project / "folder") == ["inner"]


@pytest.mark.core
def test_no_other_process_leads_to_the_hosts_files(canaries):
    canaries.spawn(["cat"])
    script = f"""
        for process in /proc/[0-9]*; do
            echo more >> $process/root{canaries.project}/file || true
        done
        grep -q more file
    """
    before = canaries.snapshot()
    canaries.run(script)
    assert canaries.snapshot() == before


def test_shared_memory_is_private(canaries):
    path = f"/dev/shm/chimera-test-{os.urandom(8).hex()}"
    canaries.cleanup.callback(canaries.call, ["rm", "-f", path])
    canaries.run(f"echo text > {path}; grep -q text {path}")
    assert not os.path.exists(path)


@pytest.mark.core
def test_the_state_directory_is_private_and_invisible(canaries):
    first = canaries.run("echo earlier-work > new").id
    assert stat.S_IMODE(canaries.state.stat().st_mode) == 0o700
    search = f"grep -rqs earlier-work {canaries.state}"
    canaries.host(search)

    canaries.run(f"if {search}; then exit 1; fi; rm -rf ~/.local || true")

    assert canaries.diff(first) == ["A new"]


@pytest.mark.parametrize("status", [0, 3])
def test_rm_leaves_nothing(canaries, status):
    before = canaries.snapshot()
    done = canaries.run(
        f"rm file; mkdir -p a/b; chmod 0 a/b a; exit {status}", "--rm", status=status
    )
    assert (done.id, canaries.workspaces(), canaries.snapshot()) == (None, [], before)


def test_an_edit_on_the_host_survives_apply(canaries):
    guest = canaries.start()
    guest.ask("echo guest > file")
    eventually(lambda: canaries.diff(guest.id) == ["M file"])
    canaries.write({"file": "host\n"})
    guest.finish()
    assert "file" in canaries.apply(guest.id, status=1).stderr
    assert (canaries.project / "file").read_text() == "host\n"


def test_a_directory_above_a_hidden_path_keeps_its_xattrs(each_engine):
    each_engine.host(f"mkdir ~/.config; {need('setfattr')} -n user.tag -v kept ~/.config")
    workspace = each_engine.run("touch ~/.config/new").id
    assert each_engine.diff(workspace) == [f"A {each_engine.home}/.config/new"]
    each_engine.apply(workspace)
    assert os.getxattr(each_engine.home / ".config", "user.tag") == b"kept"
