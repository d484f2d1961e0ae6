"""Chimera beside native runs and its peers. docs/performance.md gives the method."""
