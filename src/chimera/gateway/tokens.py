"""The secrets that open the gateway, and getting them to the user where no guest looks.

A guest with `--net host` can reach the port, and whoever has a token can apply. So a token is kept
out of the environment, of logs, of a browser's command line, and of cookies, which every port gets.
"""

import ctypes
import hmac
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from chimera.api import state_directory
from chimera.errors import UsageError

VARIABLE = b"CHIMERA_TOKEN"
_MIN_LENGTH, _MAX_LENGTH = 16, 1024


@dataclass(frozen=True)
class Tokens:
    """The tokens that the gateway accepts: the user's own, if any, and one that it made."""

    given: bytes | None = field(default=None, repr=False)
    made: str = field(default_factory=lambda: secrets.token_urlsafe(32), repr=False)
    """For this run alone. The page holds no other, since it can outlive the gateway's port."""

    def admit(self, offered: bytes) -> bool:
        known = filter(None, (self.given, self.made.encode()))
        return any(hmac.compare_digest(offered, each) for each in known)


def withdraw() -> bytes | None:
    """Take the variable out of this process, so that no --env can pass it on."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    if address := getenv(VARIABLE):
        # /proc/PID/environ shows this memory, whatever is unset later.
        ctypes.memset(address, 0, len(ctypes.string_at(address)))
    return os.environb.pop(VARIABLE, None)


def checked(given: bytes | None) -> Tokens:
    if given is None:
        return Tokens()
    token = given.strip()
    if not _MIN_LENGTH <= len(token) <= _MAX_LENGTH or not all(32 < byte < 127 for byte in token):
        raise UsageError(
            f"CHIMERA_TOKEN takes {_MIN_LENGTH} to {_MAX_LENGTH:,} ASCII characters without a "
            "space, since guests can try to guess it; unset it to have one made"
        )
    return Tokens(token)


def is_private(fd: int) -> bool:
    """Whether what is written there stays out of files and the journal, which guests can read."""
    status = os.fstat(fd)
    if os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}":
        return False
    return os.isatty(fd) or stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)


@contextmanager
def private_file(ending: str, content: str) -> Iterator[bytes]:
    """A file in the state directory, which no guest sees, until the end of the block."""
    directory = state_directory() + b"/gateways"
    os.makedirs(directory, 0o700, exist_ok=True)
    path = directory + f"/{os.getpid()}.{ending}".encode()
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
    try:
        with open(fd, "wb") as file:
            file.write(content.encode())
        yield path
    finally:
        with suppress(FileNotFoundError):
            os.unlink(path)
