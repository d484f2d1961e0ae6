"""Runs `chimera` commands in forks of a process that has imported Chimera already.

Imports are most of a short command's time. Each command still has a process of its own, with the
caller's directory and variables. `support.selection` says which commands may run so.
"""

import atexit
import functools
import gc
import importlib
import os
import pkgutil
import select
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from support import filtered

PRELOADED_PACKAGES = ("api", "cli", "control", "engines", "policy", "supervisor", "workspace")
LANG = "C.UTF-8"
_FILE_CLOCK_LAG = 0.025
"""A file that is younger at a run's start counts as the run's. A real start takes longer."""

seconds_used = 0.0
"""The processor time of the commands so far, which `os.times` does not count."""
_lock = threading.Lock()


def without_filter(argv):
    """The command after the words of `filters.under`, and the arguments of that filter."""
    if argv[2:3] == [filtered.__file__]:
        return argv[6:], argv[3:6]
    return argv, None


def can_run(env):
    """Python reads these variables only as it starts."""
    return env.get("LANG") == LANG and not any(
        name.startswith(("PYTHON", "LC_", "LD_", "TZ")) for name in env
    )


def run(argv, *, env, cwd, timeout):
    """As `subprocess.run` with no input, and output captured as text. None if it is busy."""
    global seconds_used
    if not _lock.acquire(blocking=False):
        return None
    try:
        server = _server()
        if "run" in argv:
            time.sleep(_FILE_CLOCK_LAG)
        server.send((argv, env, os.path.abspath(cwd), timeout))
        status, seconds, *output = server.recv()
    except BaseException:
        _server.cache_clear()  # Its late answer must not be taken for the next command's.
        raise
    finally:
        _lock.release()
    seconds_used += seconds
    stdout, stderr = (each.decode(errors="surrogateescape") for each in output)
    return subprocess.CompletedProcess(argv, status, stdout, stderr)


@functools.cache
def _server():
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-B", "-m", __name__, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            # Python notes as it starts whether these can seek, and a command's cannot.
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=Path(__file__).parents[1],
            env={"LANG": LANG},
        )
    atexit.register(lambda: (ours.close(), process.kill(), process.communicate()))
    assert process.stdout.readline(), process.stderr.read().decode()
    return ours


def _serve(connection):
    """Returns in each child, which is then ready to be the command."""
    while True:
        try:
            argv, env, cwd, timeout = connection.recv()
        except EOFError:
            sys.exit()
        pipes = [os.pipe(), os.pipe()]
        child = os.fork()
        if child == 0:
            connection.close()
            for number, (reading, writing) in enumerate(pipes, start=1):
                os.dup2(writing, number)
                os.close(reading)
                os.close(writing)
            os.chdir(cwd)
            os.environ.update(env)
            sys.argv, host_filter = without_filter(argv)
            if host_filter:
                filtered.install(*host_filter)
            return
        for _, writing in pipes:
            os.close(writing)
        signal.signal(signal.SIGALRM, lambda *_, child=child: os.kill(child, signal.SIGKILL))
        signal.alarm(timeout)
        output = _read_to_the_end([reading for reading, _ in pipes])
        _, status, usage = os.wait4(child, 0)
        signal.alarm(0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        seconds = usage.ru_utime + usage.ru_stime
        connection.send((os.waitstatus_to_exitcode(status), seconds, *output))


def _read_to_the_end(fds):
    output, pending = dict.fromkeys(fds, b""), list(fds)
    while pending:
        for fd in select.select(pending, [], [])[0]:
            chunk = os.read(fd, 1 << 16)
            output[fd] += chunk
            if not chunk:
                pending.remove(fd)
                os.close(fd)
    return output.values()


def _main():
    for name in PRELOADED_PACKAGES:
        package = importlib.import_module(f"chimera.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    del sys.path[0]  # The tests' directory.
    gc.freeze()
    print("ready", flush=True)
    _serve(Connection(int(sys.argv[1])))
    importlib.import_module("chimera.cli").main()


if __name__ == "__main__":
    _main()
