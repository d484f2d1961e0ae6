"""Rules of pid and user namespaces, and of the /proc that shows them."""

import signal

import pytest

from support.scratch import RESTRICTED, Guest, need, python


def in_own_pid_namespace(*flags):
    return [need("unshare"), "--map-current-user", "--pid", "--fork", "--kill-child", *flags]


def test_the_proc_of_another_pid_namespace_is_refused(scratch):
    """There, a guest's pid names a stranger."""
    scratch.prefix = in_own_pid_namespace()
    assert "--mount-proc" in scratch.run("touch ran", status=125).stderr
    assert scratch.workspaces() == []
    scratch.prefix = in_own_pid_namespace("--mount-proc")
    assert scratch.diff(scratch.run("touch ran").id) == ["A ran"]


@pytest.mark.parametrize("in_process", [RESTRICTED], indirect=True)
def test_an_orphan_that_hidepid_hides_is_ended(in_process):
    """It hides even a user's own process, once that is not dumpable, as ssh-agent is not."""
    hiding = 'mount -t proc -o hidepid=2 proc /proc; orphan=$("$@"); kill -0 $orphan'
    in_process.prefix = [
        *in_own_pid_namespace("--mount", "--keep-caps"),
        *("bash", "-ec", hiding, "-"),
        *(need("setpriv"), "--inh-caps=-all", "--ambient-caps=-all"),
    ]
    code = """
        import ctypes, os, signal
        ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE
        print(os.fork() or signal.pause())
    """
    assert "No such process" in in_process.run(python(code), status=1).stderr


@pytest.mark.root
def test_a_user_namespace_that_maps_every_id_still_has_locked_mounts(kernel):
    """Its maps read just like the first namespace's. systemd makes one for PrivateUsers=full."""
    holder = Guest(kernel.spawn([need("unshare"), "--user", "bash"]))
    for name in ("uid_map", "gid_map"):
        kernel.host(f"echo 0 0 4294967295 > /proc/{holder.process.pid}/{name}")
    kernel.prefix = [need("nsenter"), f"--target={holder.process.pid}", "--user"]
    assert kernel.diff(kernel.run("touch ran").id) == ["A ran"]


def test_namespaces_that_nest_too_deeply_are_named_as_a_cause(kernel):
    """The errno is ENOSPC, as it is for too many."""
    deeper = 'unshare -c true 2> /dev/null && exec unshare -c bash -c "$0" "$0" "$@"; exec "$@"'
    kernel.prefix = ["bash", "-c", deeper, deeper]
    assert "32 are nested" in kernel.run("touch ran", status=125).stderr


def test_a_guest_does_not_inherit_the_signals_that_posix_spawn_ignores(kernel):
    ignored = int(kernel.run("grep SigIgn /proc/self/status").stdout.split()[1], 16)
    assert [number for number in range(32, signal.SIGRTMIN) if ignored >> number - 1 & 1] == []
