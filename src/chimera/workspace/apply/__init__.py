"""Takes changes to the host, and back.

`sequence` is the order of the steps, for every front end.
`planner` decides, and writes nothing. `transaction` then stages every new version beside its
target, syncs, and swaps each in with one rename; what was swapped out is kept for `undo`.
`journal` is what survives a crash, and `retire` takes what was applied out of the tree.
"""
