"""What inotify(7) asks of the watch on the project."""

import os
import time
from pathlib import Path

import pytest

from chimera.supervisor.loop import Loop
from chimera.supervisor.watcher import Watcher


def test_a_folder_made_while_the_queue_overflows_is_watched(tmp_path):
    room = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    if room > 100_000:
        pytest.skip("this host's inotify queue takes too long to fill")
    files, loop, told = [tmp_path / "a", tmp_path / "b"], Loop(), []
    for file in files:
        file.touch()
    watcher = Watcher(loop, bytes(tmp_path), set(), lambda: told.append(True))
    fdinfo = Path(f"/proc/self/fdinfo/{watcher._fd}")
    try:
        loop.run_until(lambda: told)
        for count in range(room + 1):  # In turn, since like events in a row count as one.
            os.utime(files[count % 2])
        (tmp_path / "new").mkdir()
        watch, deadline = f" ino:{(tmp_path / 'new').stat().st_ino:x} ", time.monotonic() + 5
        loop.run_until(lambda: watch in fdinfo.read_text() or time.monotonic() > deadline)
        assert watch in fdinfo.read_text()
    finally:
        watcher.close()
