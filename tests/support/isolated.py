"""Gives tests that are marked `isolated` a network of their own, with no route out.

They run in a pass of their own, since a process cannot leave a user namespace. Each worker has its
own network and mount namespaces, so every port is free, 80 and 443 too. Besides loopback it has
PUBLIC and PUBLIC6, which count as addresses on the internet, LAN for the local network, and OWN for
the host itself. All exist only here. Names come from `support.name_server`.
"""

import ctypes
import os
import struct
import subprocess
import tempfile
import time
from pathlib import Path

from chimera.linux import abi

PUBLIC = [f"93.184.216.{n}" for n in range(1, 9)]
PUBLIC6 = "2606:2800:220:1::1"
LAN = ["192.168.77.1", "192.168.77.2"]
OWN = ["93.184.217.1", "192.168.78.1"]
NAMESERVER = "127.0.0.53"

_INSIDE = "CHIMERA_TESTS_ISOLATED"
_FILES = {
    "/etc/resolv.conf": f"nameserver {NAMESERVER}\noptions timeout:2 attempts:1\n",
    "/etc/hosts": f"127.0.0.1 localhost\n::1 localhost\n{PUBLIC[0]} listed.example.test\n",
}
_AMBIENT, _RAISE, _NET_ADMIN, _SYS_ADMIN = 47, 2, 12, 21
_libc = ctypes.CDLL(None, use_errno=True)


def is_inside():
    return _INSIDE in os.environ


def is_wanted(config):
    """By `-m isolated`, or by naming only files and directories that have such tests."""
    if "isolated" in config.option.markexpr.split():
        return True
    named = [Path(each.partition("::")[0]) for each in config.option.file_or_dir]
    files = [[path] if path.is_file() else path.glob("test_*.py") for path in named]
    return bool(named) and all(any("mark.isolated" in f.read_text() for f in fs) for fs in files)


def enter(config):
    if not is_inside():
        uid, gid = os.geteuid(), os.getegid()
        _check(_libc.unshare(abi.CLONE_NEWUSER))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
        _keep_capabilities(1 << _NET_ADMIN | 1 << _SYS_ADMIN)
        for capability in (_NET_ADMIN, _SYS_ADMIN):
            _check(_libc.prctl(_AMBIENT, _RAISE, capability, 0, 0))
        os.environ[_INSIDE] = "1"
    if hasattr(config, "workerinput") or not config.getoption("numprocesses", None):
        _furnish()
        _keep_capabilities(0)


def _furnish():
    _check(_libc.unshare(abi.CLONE_NEWNET | abi.CLONE_NEWNS))
    _check(_libc.mount(None, b"/", None, abi.MS_REC | abi.MS_PRIVATE, None))
    others = (*PUBLIC, PUBLIC6, *LAN)
    _ip("link set lo up", *(f"address add {each} dev lo" for each in (*others, *OWN)))
    while PUBLIC6 not in _ip("route show table all type local"):  # It comes a moment later.
        time.sleep(0.01)
    # The kernel's local table says which addresses are the host's own.
    _ip(*(f"route del local {each} dev lo table local" for each in others))
    _ip(*(f"route add local {each} dev lo table main metric 1" for each in others))
    Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("0")  # of this namespace
    Path("/proc/sys/net/ipv4/ping_group_range").write_text(f"{os.getegid()} {os.getegid()}")
    directory = tempfile.mkdtemp()
    _check(_libc.mount(b"tmpfs", directory.encode(), b"tmpfs", 0, None))
    for target, content in _FILES.items():
        source = Path(directory, Path(target).name)
        source.write_text(content)
        _check(_libc.mount(bytes(source), target.encode(), None, abi.MS_BIND, None))
    _check(_libc.umount2(directory.encode(), abi.MNT_DETACH))
    os.rmdir(directory)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]


def _ip(*lines):
    path = {"PATH": "/usr/bin:/bin:/usr/sbin:/sbin"}
    return subprocess.check_output(
        ["ip", "-batch", "-"], input="\n".join(lines), text=True, env=path
    )


def _keep_capabilities(mask):
    header = struct.pack("Ii", 0x20080522, 0)
    _check(_libc.capset(header, struct.pack("6I", mask, mask, mask, 0, 0, 0)))


def _check(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
