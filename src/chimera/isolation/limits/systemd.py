"""Asks the user's systemd for a delegated scope."""

from __future__ import annotations

import os

from chimera import text
from chimera.isolation.limits.cgroup import UnavailableError

# Not by PATH, which may lead into a project that an agent has written to.
_BUSCTL = ("/usr/bin/busctl", "/bin/busctl", "/run/current-system/sw/bin/busctl")


def start_scope(unit: bytes, pid: int) -> None:
    """On return systemd has the job. It moves the process a moment later."""
    busctl = next(filter(os.path.exists, _BUSCTL), None)
    bus = os.path.join(os.environ.get("XDG_RUNTIME_DIR") or "/dev/null", "bus")
    if not busctl or not (os.path.exists(bus) or os.environ.get("DBUS_SESSION_BUS_ADDRESS")):
        raise UnavailableError("there is no systemd user session to ask for one")
    import subprocess

    properties = (
        ("PIDs", "au", "1", str(pid)),
        ("Delegate", "b", "true"),
        ("CollectMode", "s", "inactive-or-failed"),
        ("Description", "s", "Chimera sandbox"),
    )
    argv = [busctl, "--user", "--timeout=10", "call", "org.freedesktop.systemd1"]
    argv += ["/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"]
    argv += ["StartTransientUnit", "ssa(sv)a(sa(sv))", unit.decode(), "fail", str(len(properties))]
    argv += [*(word for each in properties for word in each), "0"]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        raise UnavailableError(f"systemd gave no scope ({text.show(done.stderr.strip())})")
