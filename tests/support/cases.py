"""The shape of a conformance case."""

from support.world import NATIVE


def holds(world, work, check, *flags):
    """`work` passes and `check` holds: inside, on resuming, and on the host after `apply`.

    Until `apply`, the host stays as it was. Returns the diff, or None natively.
    """
    before = world.snapshot()
    done = world.run(f"(\n{work}\n)\n{check}", *flags)
    if world.engine == NATIVE:
        return None
    world.run(check, "-w", done.id)
    changes = world.diff(done.id)
    assert world.snapshot() == before
    world.apply(done.id, "--all", "--yes", *([world.root] if changes else []))
    world.host(check)
    return changes
