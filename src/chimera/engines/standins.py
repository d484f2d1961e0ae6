"""What the tree has in place of a host entry that belongs to someone else."""

import os
import stat


def mode(path: bytes, status: os.stat_result) -> int:
    """The mode for an entry of the user's that takes the place of the host's `path`.

    Whoever owned the original, the user owns this one, so its owner bits have to say what the
    user may do there.
    """
    given = stat.S_IMODE(status.st_mode)
    if os.geteuid() in (0, status.st_uid):
        return given
    rights = (os.R_OK, os.W_OK, os.X_OK)
    return given & ~0o700 | sum(right for right in rights if os.access(path, right)) << 6
