"""Former names, which tests/docs still uses."""

from support.scratch import TRANSLATING, need

__all__ = ["TRANSLATING", "need"]
