"""The caller's terminal, for a command that runs through a control socket."""
