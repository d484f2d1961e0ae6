"""Takes changes to the host, and back.

api/apply.py has the order of the steps.

`proposal` says what an apply would do: `selection` picks the changes, and `commits` and `planner`
decide about them. None of these writes anything. `execution` then runs a `transaction`, which
stages every new version beside its target, syncs, and swaps each in with one rename; what was
swapped out is kept for `undo`. `journal` is what survives a crash, and `retire` takes what was
applied out of the tree.
"""
