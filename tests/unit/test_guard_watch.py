"""`watch_cgroup` against a made-up daemon, since the real one needs the test VM."""

import os

from chimera.api import guard
from chimera.guard import layout, records


def test_events_come_in_batches_as_text_after_an_empty_one(monkeypatch):
    reading, writing = os.pipe()
    requests = []

    class Client:
        def __init__(self, on_record):
            self.listen = lambda: on_record(os.read(reading, 99))

        def request(self, do, **fields):
            requests.append((do, fields))

        def fileno(self):
            return reading

        def close(self):
            requests.append("closed")

    monkeypatch.setattr(guard, "GuardClient", Client)
    monkeypatch.setattr(guard, "_COUNT_LOSSES_EVERY", 600)
    monkeypatch.setattr(records, "decode", lambda record: (0, {"path": record}))
    batches = guard.watch_cgroup("0::/some.slice")
    assert next(batches) == []
    for path in ("/a", "/b"):
        os.write(writing, path.encode())
        assert [(each["kind"], each["path"]) for each in next(batches)] == [(layout.KINDS[0], path)]
    batches.close()
    assert requests == [("watch", {"path": "/some.slice"}), "closed"]
    os.close(reading)
    os.close(writing)
