"""The shape of a conformance case."""

from support.scratch import NATIVE


def holds(scratch, work, check, *flags):
    """`work` passes and `check` holds: inside, on resuming, and on the host after `apply`.

    Until `apply`, the host stays as it was. Returns the diff, or None natively.
    """
    before = scratch.snapshot()
    done = scratch.run(f"(\n{work}\n)\n{check}", *flags)
    if scratch.engine == NATIVE:
        return None
    scratch.run(check, "-w", done.id)
    changes = scratch.diff(done.id)
    assert scratch.snapshot() == before
    scratch.apply(done.id, "--all", "--yes", *([scratch.root] if changes else []))
    scratch.host(check)
    return changes
