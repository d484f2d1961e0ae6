"""Chimera beside native runs and its peers. bench/README.md gives the method."""
