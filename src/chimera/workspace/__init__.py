"""What a sandbox leaves behind: its format, its changes, their review and their way to the host.

`store` finds and locks a workspace's directory, and `view` opens what is in it: the `tree` that the
guest wrote, and the `bases` that the host had there. `changes` is their difference. `review` makes
sense of that, and `apply` takes it to the host.

Nothing here knows an engine or a running sandbox. Everything in a workspace is untrusted: it is
reached by descriptor, no symlink in it is followed, and nothing in it is run. docs/spec/format.md
has the layout.
"""
