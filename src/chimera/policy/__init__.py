"""What a sandbox may see and do: frozen data and its parsing. Makes no system calls."""
