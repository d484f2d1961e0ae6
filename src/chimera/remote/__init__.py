"""Workspaces beyond this machine: in object storage, and in AgentFS files.

Whatever comes in is untrusted, and keeps only its restrictions. See docs/spec/format.md.
"""

import os

from chimera.policy import options
from chimera.workspace.store import Store


def is_outside(store: Store, reference: object) -> bool:
    """Whether `--from` means a URL or a file. A workspace's name goes before a file's."""
    if not isinstance(reference, str):
        return False
    if options.is_name(reference) and ("." not in reference or store.holder(reference)):
        return False
    return "/" in reference or os.path.isfile(reference)
