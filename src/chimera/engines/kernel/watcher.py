"""Notices when the host changes the project, since users edit while agents run."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from chimera.linux import async_close, calls
from chimera.linux.loop import Loop

# IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE, IN_DELETE, IN_DONT_FOLLOW
_EVENTS = 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200 | 0x2000000
_IS_DIRECTORY, _OVERFLOWED = 0x40000000, 0x4000
# Watches come out of an allowance that the user's editor needs too.
_MAX_WATCHED = 4096
_SKIPPED = (b"/node_modules", b"/.venv", b"/__pycache__", b"/.git/objects")
_DEBOUNCE = 0.05
# A refresh passes over what a guest is using at that moment, so it is repeated after each of these.
_REPEATS = (0.2, 0.5, 1.5, 5.0)


class Watcher:
    """Keeps inotify watches on the project's directories, and calls back after a change."""

    def __init__(
        self, loop: Loop, project: bytes, skipped: set[bytes], changed: Callable[[], object]
    ) -> None:
        self._loop, self._project, self._skipped, self._changed = loop, project, skipped, changed
        self._fd = calls.inotify_init()
        self._due = self._adding = False
        self._round = 0
        self._watches: set[int] = set()
        loop.watch(self._fd, self._ready)
        self._add_later()

    def close(self) -> None:
        self._loop.unwatch(self._fd)
        async_close.close([self._fd])

    def _add_later(self) -> None:
        if not self._adding:
            self._adding = True
            self._loop.idle_task(self._add())

    def _add(self) -> Iterator[None]:
        self._adding = False
        queue, watches = [self._project], set()
        for directory in queue:
            try:
                watches.add(calls.inotify_add_watch(self._fd, directory, _EVENTS))
                with os.scandir(directory) as entries:
                    for count, entry in enumerate(entries, 1):
                        if entry.is_dir(follow_symlinks=False) and self._wants(entry.path, queue):
                            queue.append(entry.path)
                        if count % 256 == 0:
                            yield
            except OSError:
                continue
            yield
        self._keep_only(watches)
        self._notify()  # for what happened before each watch was in place

    def _keep_only(self, watches: set[int]) -> None:
        """A watch follows its directory, also out of the project."""
        for watch in self._watches - watches:
            with suppress(OSError):  # It went with its directory.
                calls.inotify_rm_watch(self._fd, watch)
        self._watches = watches

    def _wants(self, directory: bytes, queue: list[bytes]) -> bool:
        passed_over = directory.endswith(_SKIPPED) or directory in self._skipped
        return len(queue) < _MAX_WATCHED and not passed_over

    def _ready(self, _: int) -> None:
        events = os.read(self._fd, 65536)
        offset = 0
        while offset < len(events):
            mask = int.from_bytes(events[offset + 4 : offset + 8], "little")
            if mask & (_IS_DIRECTORY | _OVERFLOWED):
                self._add_later()
            offset += 16 + int.from_bytes(events[offset + 12 : offset + 16], "little")
        if not self._due:
            self._due = True
            self._loop.after(_DEBOUNCE, self._notify)

    def _notify(self) -> None:
        self._due = False
        self._round += 1
        self._repeat(self._round, _REPEATS)

    def _repeat(self, round_: int, waits: tuple[float, ...]) -> None:
        if round_ == self._round:
            self._changed()
            if waits:
                self._loop.after(waits[0], lambda: self._repeat(round_, waits[1:]))
