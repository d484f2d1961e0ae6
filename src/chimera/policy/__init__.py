"""What a sandbox may see and do: frozen data and its parsing. It reads only settings files."""
