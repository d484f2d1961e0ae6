"""The guard's daemon, which runs as root and trusts no client.

`server` takes `requests`. The `registry` puts guests in `cgroups`, and their rules in the maps of
the `programs`. A user can register only a sandbox that they have started, within `quotas`.
"""
