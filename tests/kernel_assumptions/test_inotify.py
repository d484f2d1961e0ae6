"""What inotify(7) asks of the watch on the project."""

import os
from contextlib import suppress
from pathlib import Path

import pytest

from chimera.engines.kernel.watcher import Watcher
from chimera.linux.loop import Loop


def catch_up(watcher, loop):
    with suppress(BlockingIOError):
        while True:
            watcher._ready(0)
    loop.run_until(lambda: not loop._idle_tasks)


def test_a_directory_made_while_the_queue_overflows_is_watched(tmp_path):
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
        catch_up(watcher, loop)
        assert f" ino:{(tmp_path / 'new').stat().st_ino:x} " in fdinfo.read_text()
    finally:
        watcher.close()


def test_a_directory_that_leaves_the_project_gives_up_its_watch(tmp_path):
    project, loop, told = tmp_path / "project", Loop(), []
    for name in ("moved/inner", "removed", "kept"):
        (project / name).mkdir(parents=True)
    watcher = Watcher(loop, bytes(project), set(), lambda: told.append(True))
    fdinfo = Path(f"/proc/self/fdinfo/{watcher._fd}")
    try:
        loop.run_until(lambda: told)
        assert fdinfo.read_text().count("inotify wd:") == 5
        (project / "removed").rmdir()
        (project / "moved").rename(tmp_path / "outside")
        catch_up(watcher, loop)
        assert fdinfo.read_text().count("inotify wd:") == 2
    finally:
        watcher.close()
