"""Guests' TCP connections, once they are allowed: outwards, on loopback, and from the host."""
