"""What the kernel enforces around every engine: namespaces, Landlock and seccomp."""
