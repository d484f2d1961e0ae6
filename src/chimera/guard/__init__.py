"""The optional root tier: a daemon whose eBPF programs record and rule sandboxes from outside.

`daemon` runs as root. `client` is the other end of its `protocol`, and decodes its `records`.
"""
