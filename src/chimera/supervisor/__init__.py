"""Runs one sandbox: its state, commands, denials, live policy and base records."""
