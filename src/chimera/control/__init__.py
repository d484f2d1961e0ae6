"""A sandbox's control socket: its messages, client and server."""
