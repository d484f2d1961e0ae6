"""A former name, which tests/docs still uses."""

from support.name_server import NameServer

__all__ = ["NameServer"]
