"""What a sandbox leaves behind: its format, its changes, their review and their way to the host.

Nothing here knows an engine. Everything in a workspace is untrusted: it is reached by
descriptor, no symlink in it is followed, and nothing in it is run. docs/spec/format.md has the layout.
"""
