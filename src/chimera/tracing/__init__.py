"""What `chimera trace` is made of: two handlers, and all that they know of system calls."""
