"""Looks into a cluster's nodes, and holds up or kills their work."""

import os
import signal
import subprocess

from support import canaries
from support.scratch import eventually


def held(nodes, directory):
    return [path for state in nodes.states.values() for path in state.glob(f"{directory}/*")]


def kill_worker(nodes, workspace_id):
    """It holds the workspace's lease, and is a child of one of this cluster's raylets."""
    (lease,) = [path for path in held(nodes, "cluster/leases") if path.name == workspace_id]
    raylets = [
        node.all_processes["raylet"][0].process.pid for node in nodes.cluster.list_all_nodes()
    ]
    workers = [pid for raylet in raylets for pid in canaries.children(raylet)]
    (worker,) = [pid for pid in workers if str(lease) in opened_by(pid)]
    os.kill(worker, signal.SIGKILL)


def opened_by(pid):
    try:
        return canaries.descriptors(pid)
    except (FileNotFoundError, ProcessLookupError, PermissionError):  # Ray ends idle workers.
        return []


class Waiter:
    """A command that notes its workspace and waits for `release`. Its processes hold a lock."""

    def __init__(self, here):
        self._shared = here.shared
        self.script = f"""
            cd {here.shared}; exec 9> $CHIMERA_WORKSPACE.lock; flock 9
            setsid sleep 100 > /dev/null 2>&1 &
            echo $CHIMERA_WORKSPACE >> attempts
            timeout 100 sh -c 'until [ -e go ]; do sleep 0.05; done'; echo done
        """

    def attempts(self):
        file = self._shared / "attempts"
        return file.read_text().split() if file.exists() else []

    def attempt(self, number):
        return eventually(lambda: self.attempts()[number:], "an attempt")[0]

    def has_processes(self, attempt):
        return subprocess.call(["flock", "-n", self._shared / f"{attempt}.lock", "true"]) != 0

    def release(self):
        (self._shared / "go").touch()
