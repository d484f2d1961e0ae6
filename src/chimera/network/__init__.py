"""Carries the connections of a sandbox that has network rules, in a thread of its own."""
