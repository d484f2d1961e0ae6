"""Mutated requests to a real sandbox, which must answer each and go on serving."""

import contextlib
import os
import random
import socket
import struct

import pytest

from chimera.control import messages
from chimera.workspace import store
from fuzz.python import mutations
from support.scratch import eventually

SECONDS = float(os.environ.get("CHIMERA_FUZZ_SECONDS") or 0)
PROGRAMS = ["/bin/true", "/bin/false", "/no/such", "", "/"]
"""Nothing else is ever run, whatever becomes of the other fields."""
EVENTS = {b"status", b"terminal", b"policy", b"started", b"exited", b"failed", b"error", b"stopped"}


def _requests(project):
    run = [["do", "exec"], ["cwd", project], ["arg", "x"], ["env", "A=b"], ["fd", "1"]]
    policy = '{"net":"none","hide":["/a"],"hide_patterns":[["/a","*"]]}'
    return [
        [[["do", "status"]]],
        [[["do", "terminal"]]],
        [[*run, ["timeout", "9.5"], ["umask", "18"], ["quiet", ""], ["asks", ""]]],
        [[*run, ["replace", ""], ["only", "B=c"], ["pass", "A"], ["terminal", "1"]]],
        [[*run, ["policy", '{"net":"none"}'], ["engine", "auto"]]],
        [[*run, ["policy", policy]]],
        [run, [["do", "signal"], ["number", "15"], ["group", ""]]],
        [run, [["do", "answer"], ["answer", "once"]]],
        [[["do", "policy"], ["action", "deny"], ["path", f"{project}/notes"]]],
        [[["do", "policy"], ["action", "allow"], ["path", f"{project}/notes"]]],
        [[["do", "policy"], ["action", "deny"], ["host", "a.test"]]],
        [[["do", "policy"], ["action", "reset"]]],
    ]


def _mutated(rng, project):
    messages = [[["chimera", "1"], *each] for each in rng.choice(_requests(project))]
    for _ in range(rng.randint(1, 2)):
        mutations.change(rng.choice(messages), rng)
    raw = b""
    with mutations.building():
        for fields in messages:
            body = b"".join(
                b"%s=%s\0" % (mutations.raw(k), mutations.raw(str(v))) for k, v in fields
            )
            if rng.random() < 0.1:
                body = mutations.damaged(body, [[rng.randrange(999), rng.choice("\0=x")]])
            parts = body.split(b"\0")
            safe = b"arg=" + rng.choice(PROGRAMS).encode()
            body = b"\0".join(safe if each.startswith(b"arg=") else each for each in parts)
            raw += struct.pack("<I", len(body) if rng.random() < 0.95 else 1 << 31) + body
    return raw


def _exchange(directory, raw, fds):
    with (
        socket.socket(socket.AF_UNIX) as line,
        contextlib.closing(messages.MessageReader(line)) as reader,
    ):
        line.settimeout(120)
        line.connect(store.control_address(directory))
        line.sendmsg([raw], messages.rights(fds))
        while reader.fill():
            pass
        return [reply.word(b"event") for reply in iter(reader.take, None)]


@pytest.mark.slow
@pytest.mark.timeout(180 + 10 * SECONDS)
def test_a_sandbox_outlives_any_request(scratch):
    scratch.write({"notes": "kept\n"})
    sandbox = scratch.serve("--net", "none")
    scratch.exec(sandbox, "true")
    directory = os.open(scratch.state / "workspaces" / sandbox.id, os.O_RDONLY)
    scratch.cleanup.callback(os.close, directory)
    null = os.open(os.devnull, os.O_WRONLY)
    scratch.cleanup.callback(os.close, null)
    before, rng, heard = scratch.snapshot(), random.Random(None if SECONDS else 0), set()

    def descriptors():
        return len(os.listdir(f"/proc/{sandbox.pid}/fd"))

    at_first = descriptors()
    for _ in range(400 + int(200 * SECONDS)):
        with contextlib.suppress(mutations.Unbuildable):
            raw = _mutated(rng, str(scratch.project))
            events = _exchange(directory, raw, [null] * rng.choice([0, 2, *[b"fd=" in raw] * 8]))
            assert events and set(events) <= EVENTS, (raw, sandbox.poll() and sandbox.stderr.read())
            heard.update(events)

    assert heard >= EVENTS - {b"started", b"stopped"}  # A quick command has neither.
    scratch.chimera("policy", "reset", sandbox.id)
    assert scratch.exec(sandbox, "cat notes").stdout == "kept\n"
    eventually(lambda: descriptors() <= at_first + 8, "the closing of what the requests brought")
    assert scratch.snapshot() == before
    sandbox.terminate()
    assert "Traceback" not in sandbox.stderr.read()
