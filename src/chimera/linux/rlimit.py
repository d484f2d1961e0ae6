"""Room for the descriptors of many sandboxes, or of many commands, in one process."""

import os

_SPARE = 256


def raise_nofile_limit(latest: int) -> None:
    """Doubles the soft limit if `latest`, a descriptor that has just been made, is close to it.

    It is left alone until then, since guests inherit it and some programs dislike a high one.
    """
    soft = os.sysconf("SC_OPEN_MAX")
    if latest + _SPARE > soft > 2 * _SPARE:
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft, hard), hard))
