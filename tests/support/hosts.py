"""Other kinds of host, made for one world out of private namespaces and seccomp filters."""

import errno
import sys

import pytest

from chimera.linux import abi, host
from chimera.walls import bpf, seccomp
from support.world import Guest, need

_UNDER_FILTER = """\
import ctypes, os, struct, sys
number, flags, code, *argv = sys.argv[1:]
code = ctypes.create_string_buffer(bytes.fromhex(code), len(code) // 2)
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0
program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
fd = libc.syscall(int(number), 1, int(flags), program)
assert fd >= 0
if fd:
    os.set_inheritable(fd, True)
os.execvp(argv[0], argv)
"""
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
    code = seccomp.program(table).hex()
    number = str(abi.SYSCALLS["seccomp"])
    world.prefix += [sys.executable, "-S", "-c", _UNDER_FILTER, number, str(flags), code]


def refusing(world, *calls, error=errno.EPERM):
    """A host that refuses these system calls."""
    _filtered(world, {name: [bpf.Case(bpf.ERRNO | error)] for name in calls})


def without_namespaces(world):
    """A host like a container with the usual seccomp profile."""
    refuse = bpf.ERRNO | errno.EPERM
    table = {name: [bpf.Case(refuse)] for name in ("unshare", "mount", "setns")}
    table["clone"] = [bpf.Case(refuse, ((0, abi.CLONE_NEWUSER | abi.CLONE_NEWNS, None),))]
    table["clone3"] = [bpf.Case(bpf.ERRNO | errno.ENOSYS)]
    _filtered(world, table)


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
