"""A workspace's events log: one JSON object a line, appended by the supervisor alone."""

from __future__ import annotations

import os
import time

from chimera import jsontext

FILE = b"events.jsonl"

# A guest can provoke some kinds of event at will. Past this many a run they are only counted.
MOST_PROVOKED = 1000


class EventLog:
    def __init__(self, folder: int) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        self._fd = os.open(FILE, flags, 0o600, dir_fd=folder)
        self._provoked = 0

    def write(self, kind: str, **details: object) -> None:
        line = jsontext.dumps({"time": round(time.time(), 6), "kind": kind, **details}) + "\n"
        try:
            os.write(self._fd, line.encode())
        except OSError:
            pass  # A full disk must not end the command that could free it.

    def write_provoked(self, kind: str, **details: object) -> None:
        self._provoked += 1
        if self._provoked <= MOST_PROVOKED:
            self.write(kind, **details)

    def close(self) -> None:
        if self._provoked > MOST_PROVOKED:
            self.write("dropped", count=self._provoked - MOST_PROVOKED)
        os.close(self._fd)
