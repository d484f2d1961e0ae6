"""Workspaces beyond this machine: in object storage, and in AgentFS files.

Whatever comes in is untrusted, and keeps only its restrictions. docs/remote.md has the formats.
"""
