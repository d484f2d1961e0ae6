"""The compression that an archive's name asks for."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import IO

from chimera import text
from chimera.errors import UsageError

_MODULES = {
    **dict.fromkeys((b".gz", b".tgz"), "gzip"),
    **dict.fromkeys((b".bz2", b".tbz", b".tbz2"), "bz2"),
    **dict.fromkeys((b".xz", b".txz"), "lzma"),
}
_OTHERS = (b".zip", b".7z", b".zst", b".tzst", b".lz", b".lz4", b".lzma")


def for_name(path: bytes) -> Callable[[IO[bytes]], AbstractContextManager[IO[bytes]]]:
    """What to wrap the file in. Leaving the wrapper does not close the file."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (b".patch", b".diff"):
        raise UsageError("export writes no patch; `chimera workspace diff ID --patch` prints one")
    if suffix in _OTHERS:
        raise UsageError(
            f"export writes no {text.show(suffix)} file; end the name with .tar, .tar.gz, "
            ".tar.bz2, .tar.xz or .db"
        )
    if suffix not in _MODULES:
        return nullcontext
    try:
        module = importlib.import_module(_MODULES[suffix])
    except ImportError:
        raise UsageError(
            f"this Python was built without {_MODULES[suffix]}; end the name with .tar"
        ) from None
    return lambda file: module.open(file, "wb")
