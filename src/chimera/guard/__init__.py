"""The optional root tier: a daemon whose eBPF programs record and rule sandboxes from outside.

`server` is the daemon. It keeps a `registry`, which puts guests in `cgroups` and their `rules` in
the maps of the `programs`. `client` is the other end of its `protocol`, and reads the `records`.
"""
