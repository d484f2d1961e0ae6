"""What engines on the host's kernel share: the launcher's processes, stdio and trapped calls."""
