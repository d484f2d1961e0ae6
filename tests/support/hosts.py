"""Other kinds of host, made for one world out of private namespaces and seccomp filters."""

import errno

import pytest

from chimera.linux import abi, host
from chimera.walls import bpf
from support import filters
from support.world import Guest, need

_NEW_LISTENER = 8


def private_mounts(world, script="", *, network=False):
    """Move the world into a user and mount namespace, where `script` may mount things.

    With `network` it gets a network namespace too, with loopback and no route out. Returns the
    privileged shell. The world's own programs run as the same user as before, unprivileged.
    """
    kinds = ["--mount", *["--net"] * network]
    argv = [need("unshare"), "--map-current-user", "--keep-caps", *kinds, "bash"]
    admin = Guest(world.spawn(argv))
    if network:
        admin.ask(f"{need('ip')} link set lo up")
    admin.ask(script or ":")
    enter = [need("nsenter"), f"--target={admin.process.pid}", "--preserve-credentials", "--user"]
    world.prefix = [*enter, *kinds, "env", f"--chdir={world.project}"]
    return admin


def _filtered(world, table, flags=0):
    world.prefix += filters.under(table, flags)


def refusing(world, *calls, error=errno.EPERM):
    """A host that refuses these system calls."""
    _filtered(world, {name: [bpf.Case(bpf.ERRNO | error)] for name in calls})


def without_namespaces(world):
    """A host like a container with the usual seccomp profile."""
    world.prefix += filters.no_namespaces()


def without_user_namespaces(world):
    case = bpf.Case(bpf.ERRNO | errno.EPERM, ((0, abi.CLONE_NEWUSER, None),))
    _filtered(world, {"clone": [case], "unshare": [case]})


def with_outer_listener(world):
    """A host that is itself a sandbox, and holds the one seccomp listener."""
    _filtered(world, {"acct": [bpf.Case(bpf.NOTIFY)]}, _NEW_LISTENER)


def small_state_folder(world, size):
    """A state folder that fills up soon. Returns the privileged shell, which can enlarge it."""
    if host.current().kernel < (6, 6):
        pytest.skip("before Linux 6.6 a tmpfs has no user xattrs, and so holds no workspace")
    world.state = world.root / "state"
    world.state.mkdir()
    world.env["CHIMERA_HOME"] = str(world.state)
    return private_mounts(world, f"mount -t tmpfs -o size={size},mode=700 tmpfs {world.state}")


def enlarge_state_folder(world, admin):
    admin.ask(f"mount -o remount,size=64m --options-mode=ignore {world.state}")
