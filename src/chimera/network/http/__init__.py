"""Reads a guest's HTTP requests, decides them, and passes them on.

`inspector` serves a connection. For each request, `filter` asks `match` and the `judge`, and then
`exchange` relays it to the server.
"""
