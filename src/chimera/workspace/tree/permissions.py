"""What the tree has in place of a host entry that belongs to someone else."""

import os
import stat


def effective_mode(path: bytes, status: os.stat_result) -> int:
    """The mode for an entry of the user's that takes the place of the host's `path`.

    Whoever owned the original, the user owns this one, so its owner bits have to say what the
    user may do there.
    """
    given = stat.S_IMODE(status.st_mode)
    if os.geteuid() in (0, status.st_uid):
        return given
    # Two questions settle the usual case.
    granted = os.W_OK if os.access(path, os.W_OK) else 0
    if os.access(path, os.R_OK | os.X_OK):
        granted |= os.R_OK | os.X_OK
    else:
        granted |= sum(right for right in (os.R_OK, os.X_OK) if os.access(path, right))
    return given & ~0o700 | granted << 6
