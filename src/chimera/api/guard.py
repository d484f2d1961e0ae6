"""The optional eBPF daemon behind `--guard`: being it, and asking it."""

import json
import os
import select
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from chimera import jsontext, text
from chimera.guard import layout, records
from chimera.guard.client import GuardClient

_COUNT_LOSSES_EVERY = 1.0


def serve_guard(warn: Callable[[str], None] = text.say) -> None:
    """Be the daemon, until a signal ends it. That takes root."""
    from chimera.guard.daemon import server

    server.serve(warn)


def guarded_sandboxes() -> list[dict[str, Any]]:
    """The user's guarded sandboxes with their armed rules, or for root everyone's."""
    with closing(GuardClient()) as client:
        return client.sandboxes()


def watch_cgroup(cgroup: str) -> Iterator[list[dict[str, Any]]]:
    """Follow the execs, opens, connects and refused calls in a cgroup. That takes root.

    Yields the events in batches, for ever. The first batch comes as soon as the watch is in place.
    """
    counter, batch = records.LossCounter(), []

    def add(kind: str, fields: dict[str, Any]) -> None:
        event = {"time": round(time.time(), 6), "kind": kind, **fields}
        batch.append(json.loads(jsontext.dumps(event)))  # It turns bytes into text.

    def on_record(record: bytes) -> None:
        kind, fields = records.decode(record)
        counter.known[kind] += 1
        add(layout.KINDS[kind], fields)

    with closing(GuardClient(on_record)) as client:
        client.request("watch", path=text.decode(os.fsencode(cgroup)).removeprefix("0::"))
        while True:
            deadline = time.monotonic() + _COUNT_LOSSES_EVERY
            while (left := deadline - time.monotonic()) > 0:
                yield batch.copy()
                batch.clear()
                if select.select([client], [], [], left)[0]:
                    client.listen()
            for kind, count in counter.losses(client.request("sync")["made"]).items():
                add("dropped", {"of": kind, "count": count})
