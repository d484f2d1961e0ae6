"""`python -m chimera`."""

from chimera.cli import main

main()
