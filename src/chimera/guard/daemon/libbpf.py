"""libbpf through ctypes. Its functions return a negative errno, or NULL and set errno."""

import ctypes
import errno
import functools
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, Self

from chimera.errors import SetupError
from chimera.linux import host

LIBRARY = "libbpf.so.1"

_RINGBUF = 27
_LAST_LINES = 12
_TAKE = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "bpf_object__open_file": (c_void_p, c_char_p, c_void_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__find_map_fd_by_name": (c_int, c_void_p, c_char_p),
    "bpf_object__find_program_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_program__fd": (c_int, c_void_p),
    "bpf_obj_pin": (c_int, c_int, c_char_p),
    "bpf_obj_get": (c_int, c_char_p),
    "bpf_raw_tracepoint_open": (c_int, c_char_p, c_int),
    "bpf_map_create": (c_int, c_int, c_char_p, c_uint32, c_uint32, c_uint32, c_void_p),
    "bpf_map_get_fd_by_id": (c_int, c_uint32),
    "bpf_map_lookup_elem": (c_int, c_int, c_char_p, c_void_p),
    "bpf_map_update_elem": (c_int, c_int, c_char_p, c_char_p, c_uint64),
    "bpf_map_delete_elem": (c_int, c_int, c_char_p),
    "bpf_map_get_next_key": (c_int, c_int, c_char_p, c_void_p),
    "ring_buffer__new": (c_void_p, c_int, _TAKE, c_void_p, c_void_p),
    "ring_buffer__consume": (c_int, c_void_p),
    "ring_buffer__free": (None, c_void_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(LIBRARY, use_errno=True)
    except OSError:
        raise SetupError(
            f"the guard needs libbpf 1.0 or later, and there is no {LIBRARY}; install the package "
            "libbpf1, or libbpf"
        ) from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def call(name: str, *arguments: object) -> int:
    result: int | None = getattr(library(), name)(*arguments)
    if result is None or result < 0:
        number = -result if result else ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


@contextmanager
def _stderr_tail_only() -> Iterator[None]:
    """libbpf writes why the kernel has refused a program at the end of megabytes."""
    with open(host.memory_file("libbpf"), "rb") as log, open(os.dup(2), "wb") as stderr:
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            log.seek(0)
            stderr.writelines(deque(log, _LAST_LINES))


def load_and_pin(path: bytes, directory: bytes, maps: list[bytes], programs: list[bytes]) -> None:
    loaded = call("bpf_object__open_file", path, None)
    try:
        with _stderr_tail_only():
            call("bpf_object__load", loaded)
        fds = {name: call("bpf_object__find_map_fd_by_name", loaded, name) for name in maps}
        for name in programs:
            program = call("bpf_object__find_program_by_name", loaded, name)
            fds[name] = call("bpf_program__fd", program)
        for name, fd in fds.items():
            call("bpf_obj_pin", fd, directory + b"/" + name)
    finally:
        library().bpf_object__close(loaded)


def attach(program: bytes, link: bytes) -> None:
    """Both are pins. The program stays attached until `link` is removed."""
    fds = [call("bpf_obj_get", program)]
    try:
        fds.append(call("bpf_raw_tracepoint_open", None, fds[0]))
        call("bpf_obj_pin", fds[1], link)
    finally:
        for fd in fds:
            os.close(fd)


class Map:
    """A pinned BPF map, with keys and values as bytes."""

    def __init__(self, pin: bytes, key_size: int, value_size: int) -> None:
        self._fd = call("bpf_obj_get", pin)
        self._key_size, self._value_size = key_size, value_size

    def __getitem__(self, key: bytes) -> bytes:
        value = ctypes.create_string_buffer(self._value_size)
        call("bpf_map_lookup_elem", self._fd, key, value)
        return value.raw

    def __setitem__(self, key: bytes, value: bytes) -> None:
        assert (len(key), len(value)) == (self._key_size, self._value_size)
        call("bpf_map_update_elem", self._fd, key, value, 0)

    def __iter__(self) -> Iterator[bytes]:
        key, following = None, ctypes.create_string_buffer(self._key_size)
        while True:
            try:
                call("bpf_map_get_next_key", self._fd, key, following)
            except FileNotFoundError:
                return
            key = following.raw
            yield key

    def discard(self, key: bytes) -> None:
        with suppress(FileNotFoundError):
            call("bpf_map_delete_elem", self._fd, key)

    def close(self) -> None:
        os.close(self._fd)


class Ring:
    """A BPF ring buffer. `fd` is readable while it holds a record."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._taken: list[bytes] = []
        self._limit = 0
        self._callback = _TAKE(self._take)
        try:
            self._reader = call("ring_buffer__new", fd, self._callback, None, None)
        except OSError:
            os.close(fd)
            raise

    @classmethod
    def create(cls, size: int) -> Self:
        return cls(call("bpf_map_create", _RINGBUF, b"chimera_events", 0, 0, size, None))

    @classmethod
    def with_id(cls, id: int) -> Self:
        return cls(call("bpf_map_get_fd_by_id", id))

    def _take(self, _: int, data: int, size: int) -> int:
        self._taken.append(ctypes.string_at(data, size))
        self._limit -= size
        return 0 if self._limit > 0 else -errno.ENOBUFS

    def take(self, limit: int) -> list[bytes]:
        """Up to the record that fills `limit` bytes."""
        self._limit = limit
        library().ring_buffer__consume(self._reader)
        taken, self._taken = self._taken, []
        return taken

    def close(self) -> None:
        library().ring_buffer__free(self._reader)
        os.close(self.fd)
        del self._callback
