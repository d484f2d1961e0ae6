"""Other kinds of host, made for one scratch host out of private namespaces and seccomp filters."""

import ctypes
import errno
import sys
from pathlib import Path

import pytest

from chimera.isolation import bpf
from chimera.linux import abi, host
from support import filters
from support.scratch import Guest, need

_NEW_LISTENER = 8
_ASK_VERSION = 1


def private_mounts(scratch, script="", *, network=False):
    """Move the scratch host into a user and mount namespace, where `script` may mount things.

    With `network` it gets a network namespace too, with loopback and no route out. Returns the
    privileged shell. The scratch host's own programs run as the same user as before, unprivileged.
    """
    kinds = ["--mount", *["--net"] * network]
    argv = [need("unshare"), "--map-current-user", "--keep-caps", *kinds, "bash"]
    admin = Guest(scratch.spawn(argv))
    if network:
        admin.ask(f"{need('ip')} link set lo up")
    admin.ask(script or ":")
    enter = [need("nsenter"), f"--target={admin.process.pid}", "--preserve-credentials", "--user"]
    scratch.prefix = [*enter, *kinds, "env", f"--chdir={scratch.project}"]
    return admin


def _filtered(scratch, table, flags=0):
    scratch.prefix += filters.under(table, flags)


def refusing(scratch, *calls, error=errno.EPERM):
    """A host that refuses these system calls."""
    _filtered(scratch, {name: [bpf.Case(bpf.ERRNO | error)] for name in calls})


def without_namespaces(scratch):
    """A host like a container with the usual seccomp profile."""
    scratch.prefix += filters.no_namespaces()


def without_user_namespaces(scratch):
    case = bpf.Case(bpf.ERRNO | errno.EPERM, ((0, abi.CLONE_NEWUSER, None),))
    _filtered(scratch, {"clone": [case], "unshare": [case]})


def with_outer_listener(scratch):
    """A host that is itself a sandbox, and holds the one seccomp listener."""
    _filtered(scratch, {"acct": [bpf.Case(bpf.NOTIFY)]}, _NEW_LISTENER)


def with_old_landlock_and_outer_listener(scratch, version):
    """The listener says that Landlock's ABI is `version`, unless it is older still."""
    create = abi.SYSCALLS["landlock_create_ruleset"]
    version = min(version, ctypes.CDLL(None).syscall(create, None, 0, _ASK_VERSION))
    asking = bpf.Case(bpf.NOTIFY, ((2, _ASK_VERSION, None),))
    _filtered(scratch, {"landlock_create_ruleset": [asking]}, _NEW_LISTENER)
    script = Path(__file__).with_name("old_landlock.py")
    scratch.prefix += [sys.executable, "-S", script, str(version)]


def small_state_directory(scratch, size):
    """A state directory that fills up soon. Returns the privileged shell, which can enlarge it."""
    if host.current().kernel < (6, 6):
        pytest.skip("before Linux 6.6 a tmpfs has no user xattrs, and so holds no workspace")
    scratch.state = scratch.root / "state"
    scratch.state.mkdir()
    scratch.env["CHIMERA_HOME"] = str(scratch.state)
    return private_mounts(scratch, f"mount -t tmpfs -o size={size},mode=700 tmpfs {scratch.state}")


def enlarge_state_directory(scratch, admin):
    admin.ask(f"mount -o remount,size=64m --options-mode=ignore {scratch.state}")
