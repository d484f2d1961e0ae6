"""Removing a tree, which threads share once it is wide."""

import os
import threading

import pytest

from chimera.linux import dirfd


def _no_thread(*_):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize("has_threads", [True, False])
def test_a_wide_tree_goes_and_nothing_else(tmp_path, monkeypatch, has_threads):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/file").write_text("kept")
    for number in range(40):
        inner = tmp_path / f"tree/{number}/a/b"
        inner.mkdir(parents=True)
        (inner / "file").write_text("")
        (inner / "link").symlink_to(tmp_path / "kept")
        (inner / "empty").mkdir(0)
        for directory, mode in zip((inner, *inner.parents), (0o500, 0, 0o300), strict=False):
            directory.chmod(mode)
    (tmp_path / "tree").chmod(0o500)
    if not has_threads:
        monkeypatch.setattr(threading.Thread, "start", _no_thread)
    held = os.listdir("/proc/self/fd")
    with dirfd.DirCache(bytes(tmp_path)) as top:
        dirfd.remove_tree(top.at(b"/"), b"tree")
    assert os.listdir(tmp_path) == ["kept"]
    assert (tmp_path / "kept/file").read_text() == "kept"
    assert os.listdir("/proc/self/fd") == held


def test_no_thread_outlives_an_interrupt(tmp_path, monkeypatch):
    for number in range(400):
        (tmp_path / f"tree/{number}/a").mkdir(parents=True)
    start, running = threading.Thread.start, []

    def start_two(thread):
        if len(running) == 2:
            raise KeyboardInterrupt
        running.append(thread._args[1])
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_two)
    with dirfd.DirCache(os.fsencode(tmp_path)) as top, pytest.raises(KeyboardInterrupt):
        dirfd.remove_tree(*top.locate(b"/tree"))
    assert [done.is_set() for done in running] == [True, True]
