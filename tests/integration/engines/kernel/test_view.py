"""The namespaces and mounts of the kernel engine, and the hosts that it cannot serve."""

import errno
import json
import os
import sys

import pytest

from support import hosts
from support.scratch import CHIMERA, python

KINDS = ("user", "mnt", "pid", "ipc", "uts", "cgroup", "net")


@pytest.mark.parametrize(("net", "shared"), [("host", ["net"]), ("none", [])])
def test_the_namespaces_are_new(kernel, net, shared):
    script = "cd /proc/self/ns; readlink " + " ".join(KINDS)
    inside, outside = kernel.run(script, "--net", net).stdout, kernel.host(script).stdout
    assert [link.partition(":")[0] for link in inside.split() if link in outside] == shared


def test_proc_shows_only_the_sandbox(kernel):
    assert kernel.run("cd /proc; echo [0-9]* $$").stdout == "1 2 2\n"


def test_dev_is_minimal(kernel):
    names = "chimera fd full null ptmx pts random shm stderr stdin stdout tty urandom zero"
    assert kernel.run("ls /dev").stdout.split() == names.split()


def test_the_launchers_descriptors_do_not_reach_the_guest(kernel):
    assert kernel.run("ls /proc/$$/fd; ls /proc/1/fd || echo closed").stdout == "0\n1\n2\nclosed\n"


@pytest.mark.core
def test_the_host_shows_at_its_real_paths(kernel):
    script = "ls -A / /usr /usr/lib /etc /var; cksum /etc/passwd /bin/sh"
    assert kernel.run(script).stdout == kernel.host(script).stdout


def test_a_run_that_writes_nothing_keeps_an_empty_tree(kernel):
    directory = kernel.state / "workspaces" / kernel.run("ls /tmp /var/tmp ~ > /dev/null").id
    assert os.listdir(directory / "tree") == []
    assert not (directory / "work").exists()


def test_no_mount_is_left_on_the_host(kernel):
    guest = kernel.start()
    assert str(kernel.state) in guest.ask("cat /proc/self/mountinfo")
    assert str(kernel.state) not in kernel.host("cat /proc/self/mountinfo").stdout


def test_a_path_that_vanishes_during_set_up(kernel):
    program = """\
import os, shutil
from chimera import cli
from chimera.engines.kernel import layout

def survey(*arguments, real=layout.survey):
    shape = real(*arguments)
    doomed = sorted(name for name in os.listdir() if name.startswith("doomed"))
    for name in doomed[:1]:
        (shutil.rmtree if os.path.isdir(name) else os.unlink)(name)
    return shape

layout.survey = survey
cli.main()
"""
    kernel.write({"doomed1": "", "doomed2/file": ""})
    hosts.private_mounts(kernel, "mkdir disk; mount -t tmpfs tmpfs disk")
    done = kernel.call([sys.executable, "-c", program, *kernel.launcher()[1:], "ls"])
    assert done.stdout == "disk\n"


def test_a_later_run_of_one_program_sees_what_has_become_writable(kernel):
    program = """\
import os, subprocess
from chimera import Sandbox

def run(script):
    done = Sandbox(rm=True, engine="kernel").run(script, shell=True, stderr=subprocess.DEVNULL)
    print(done.returncode, flush=True)

os.mkdir("/srv/closed", 0o555)
os.chmod("/srv", 0o555)
for mode in (0o555, 0o755, 0o555):
    os.chmod("/srv/closed", mode)
    run("touch /srv/closed/new")
print(os.listdir("/srv/closed"))
"""
    hosts.private_mounts(kernel, "mount -t tmpfs tmpfs /srv")
    assert kernel.call([sys.executable, "-c", program]).stdout.split() == ["1", "0", "1", "[]"]


def test_many_links_to_host_files(kernel):
    kernel.write({f"old/{n}": str(n) for n in range(300)})
    done = kernel.run("cp -al old new; diff -r old new; stat -c %h old/* new/* | sort -u")
    assert done.stdout == "2\n"


def _state_on_an_overlay(scratch):
    layers = "lowerdir=lower,upperdir=upper,workdir=work,userxattr"
    script = (
        f"cd ../..; mkdir lower upper work; mount -t overlay -o {layers} overlay {scratch.state}"
    )
    hosts.private_mounts(scratch, script)


@pytest.mark.parametrize(
    ("restrict", "reason"),
    [
        (hosts.without_namespaces, "unshare"),
        (lambda scratch: hosts.refusing(scratch, "mount"), "mount"),
        (lambda scratch: hosts.refusing(scratch, "pivot_root"), "pivot_root"),
        (lambda scratch: hosts.refusing(scratch, "seccomp", error=errno.EINVAL), "seccomp"),
        (lambda scratch: hosts.refusing(scratch, "landlock_restrict_self"), "landlock"),
        (lambda scratch: hosts.private_mounts(scratch, "mount -t tmpfs tmpfs /proc/sys"), "/proc"),
        (_state_on_an_overlay, "CHIMERA_HOME"),
        (
            lambda scratch: hosts.private_mounts(scratch, f"mount -t ramfs r {scratch.state}"),
            "ramfs",
        ),
    ],
    ids="namespaces mount pivot_root seccomp landlock proc overlay xattrs".split(),
)
def test_a_host_that_cannot_give_the_sandbox_never_starts_the_command(kernel, restrict, reason):
    restrict(kernel)
    done = kernel.run("echo started; touch started", status=125)
    (line,) = done.stderr.splitlines()
    assert reason in line
    assert (done.stdout, os.listdir(kernel.project)) == ("", [])
    assert json.loads(kernel.chimera("workspace", "list", "--json").stdout) == []


def test_a_sandbox_inside_a_sandbox_is_refused_with_the_reason(kernel):
    inner = f"CHIMERA_HOME=~/inner {CHIMERA} run --engine kernel {python('print(1)')}"
    done = kernel.run(inner, status=125)
    assert (done.stdout, "this host refuses" in done.stderr) == ("", True)
