"""Typed wrappers for Linux, and its tables. Names follow the kernel's."""
