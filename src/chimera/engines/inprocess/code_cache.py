"""Keeps translations for later runs of a program: see native/runtime/translate/shared_cache.h."""

import fcntl
import mmap
import os
from struct import pack, unpack

from chimera.engines.inprocess import wire
from chimera.policy.options import Policy

MAX_SIZE = 256 << 20
_SHARE_OF_MEMORY = 16
_SPACE, _SLOTS = wire.SEED_OFFSET // 8 + 1, wire.SEED_OFFSET // 8 + 2


def size_for(policy: Policy) -> int:
    """The runtime's own calls for the cache could be among those that the policy denies."""
    return (
        0
        if policy.deny_syscall
        else min(MAX_SIZE, (policy.mem or MAX_SIZE << 8) // _SHARE_OF_MEMORY)
    )


class CodeCache:
    """Copies what runtimes have translated to the end of the config's file, for all to map."""

    def __init__(self, config: int, size: int) -> None:
        """Adds to the config, before that is sealed. Raises OSError if a `ulimit` forbids that."""
        self._next = -(-os.fstat(config).st_size // mmap.PAGESIZE) * mmap.PAGESIZE
        self._slots: dict[int, int] = {}
        os.ftruncate(config, self._next + size)
        self._mapping = mmap.mmap(config, self._next + size)
        os.pwrite(config, os.urandom(8) + pack("Q", size // 2), wire.SEED_OFFSET)

    def put(self, fd: int) -> None:
        """Any guest can send a file, but only a runtime can have marked it."""
        try:
            if fcntl.fcntl(fd, fcntl.F_GETSIG) == wire.SHARED_CACHE_SIGNAL:
                self._copy(fd)
        except OSError:
            pass

    def _copy(self, fd: int) -> None:
        start, size = self._next, os.fstat(fd).st_size
        (key,) = unpack("Q", os.pread(fd, 8, 0))
        if start + size > len(self._mapping) or (slot := self._slot_for(key)) is None:
            return
        with memoryview(self._mapping) as view, view[: wire.CONFIG_SIZE].cast("Q") as words:
            self._next += size
            if os.preadv(fd, [view[start : self._next]], 0) == size:
                # Runtimes read these meanwhile, so each is one aligned store.
                words[_SLOTS + 2 * slot + 1] = start
                words[_SLOTS + 2 * slot] = key
            is_full = len(self._slots) == wire.SHARED_CACHE_SLOTS
            words[_SPACE] = 0 if is_full else (len(self._mapping) - self._next) // 2
        self._mapping.madvise(mmap.MADV_DONTNEED, start, size)

    def _slot_for(self, key: int) -> int | None:
        for probe in range(wire.SHARED_CACHE_SLOTS):
            slot = (key + probe) % wire.SHARED_CACHE_SLOTS
            if self._slots.setdefault(slot, key) == key:
                return slot
        return None

    def close(self) -> None:
        self._mapping.close()
