"""Connections from the host to the outside, direct or through a proxy."""
