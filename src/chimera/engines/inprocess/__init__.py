"""The supervisor's half of the engines that put a runtime inside each guest process.

The runtime (native/runtime) looks paths up by itself, and works alone on what the workspace
already holds. It comes here to copy up, to change a name that the host has, and for what
Landlock and seccomp allow to no guest. It shares its memory with the guest, so nothing that it asks
is trusted.
"""
