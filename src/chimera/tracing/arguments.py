"""Formats a call's arguments and result as strace does. All of it comes out as printable ASCII."""

import errno
import os
import socket
import stat
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from chimera.syscalls import NoResult, SystemCall
from chimera.tracing.constants import LAST_SIGNAL, NAMES, signal_name
from chimera.tracing.signatures import Signature

MAX_BYTES = 32
"""Of a buffer. Paths and other strings are shown up to `_MAX_STRING`."""
MAX_ITEMS = 32

_MAX_STRING = 4096
_MAX_VARIABLES = 1 << 16
_PAGE = 4096
_AT_FDCWD = -100
_CREATING = os.O_CREAT | (os.O_TMPFILE & ~os.O_DIRECTORY)
_MREMAP_FIXED = 2
_SA_RESTORER = 0x04000000
_WORD = (1 << 64) - 1
_ERRNOS = {**errno.errorcode, errno.EDEADLK: "EDEADLK", errno.EOPNOTSUPP: "EOPNOTSUPP"}
_ESCAPES = {
    **{byte: f"\\{byte:03o}" for byte in range(256) if not 32 <= byte < 127},
    **{ord(char): "\\" + name for char, name in zip('\t\n\v\f\r"\\', 'tnvfr"\\', strict=True)},
}


@dataclass(frozen=True)
class Argument:
    """One argument of a call, with access to its neighbours and to what it points to."""

    call: SystemCall
    index: int
    filled: int | None
    """The call's result, if this is an argument that the kernel has filled in."""

    @property
    def value(self) -> int:
        return self.beside(0)

    def beside(self, offset: int) -> int:
        return int(self.call.args[self.index + offset])

    def unpack(self, layout: str, address: int | None = None) -> tuple[Any, ...]:
        """What lies at `address`, or where the argument points."""
        address = self.value if address is None else address
        return struct.unpack(layout, self.call.read(address, struct.calcsize(layout)))


_Formatter = Callable[[Argument], str]


def format_argument(
    call: SystemCall, index: int, kind: str, result: int | NoResult | None = None
) -> str | None:
    """None if this call does not use the argument."""
    value, filled = call.args[index], None
    if kind[0] == ">":
        if not isinstance(result, int) or result < 0:
            return _pointer(value)
        kind, filled = kind[1:], result
    if kind in _NUMBERS:
        return _NUMBERS[kind](value)
    if kind in _DEPENDENT:
        return _DEPENDENT[kind](Argument(call, index, filled))
    try:
        return _POINTERS[kind](Argument(call, index, filled)) if value else "NULL"
    except OSError:
        return _pointer(value)


def format_result(signature: Signature, result: int | NoResult) -> str:
    if isinstance(result, NoResult):
        return {NoResult.REPLACED: "0", NoResult.ENDED: "?"}.get(
            result, "? ERESTARTSYS (To be restarted)"
        )
    if result < 0:
        return f"-1 {_ERRNOS.get(-result, -result)} ({os.strerror(-result)})"
    return {"ptr": _hex, "mode": _mode}.get(signature.result, str)(result)


def quote(data: bytes, *, is_cut: bool = False) -> str:
    quoted = '"' + data.decode("latin-1").translate(_ESCAPES) + '"'
    return f"{quoted}..." if is_cut else quoted


def _int(value: int) -> int:
    """The kernel ignores the upper half of a register that holds an int."""
    return (value + (1 << 31)) % (1 << 32) - (1 << 31)


def _hex(value: int) -> str:
    return f"{value & _WORD:#x}" if value else "0"


def _pointer(value: int) -> str:
    return _hex(value) if value else "NULL"


def _mode(value: int) -> str:
    return f"0{value & 0xFFFF:02o}"


def _file_mode(value: int) -> str:
    kind = stat.S_IFMT(value & 0xFFFF)
    mode = _mode(value & 0o7777)
    return f"{NAMES['file_type'](kind)}|{mode}" if kind else mode


def _clone_flags(value: int) -> str:
    flags, ending = value & ~0xFF, value & 0xFF
    words = [NAMES["clone_flags"](flags)] if flags else []
    if ending:
        words.append(signal_name(ending))
    return "|".join(words) or "0"


def _list(items: Iterable[str], *, is_cut: bool = False) -> str:
    return "[" + ", ".join([*items, "..."] if is_cut else items) + "]"


def _string(call: SystemCall, address: int) -> str:
    try:
        return quote(call.read_string(address, _MAX_STRING))
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            return _pointer(address)
        return quote(call.read(address, _MAX_STRING), is_cut=True)


def _buffer(call: SystemCall, address: int, size: int) -> str:
    try:
        return quote(call.read(address, min(size, MAX_BYTES)), is_cut=size > MAX_BYTES)
    except OSError:
        return _pointer(address)


def _bytes(arg: Argument) -> str:
    """The next argument is the size. A result can exceed arg, as for a datagram that was cut."""
    size = arg.beside(1) & _WORD
    return _buffer(arg.call, arg.value, size if arg.filled is None else min(size, arg.filled))


def _pointers(arg: Argument, limit: int) -> list[int]:
    """Up to a NULL, a page at a time, since the next page may not be there."""
    found: list[int] = []
    while len(found) < limit:
        address = arg.value + 8 * len(found)
        words = arg.unpack(f"{max((_PAGE - address % _PAGE) // 8, 1)}q", address)
        if 0 in words:
            return [*found, *words[: words.index(0)]]
        found += words
    return found


def _strings(arg: Argument) -> str:
    found = _pointers(arg, MAX_ITEMS + 1)
    items = (_string(arg.call, address) for address in found[:MAX_ITEMS])
    return _list(items, is_cut=len(found) > MAX_ITEMS)


def _environment(arg: Argument) -> str:
    return f"{_hex(arg.value)} /* {len(_pointers(arg, _MAX_VARIABLES))} vars */"


def _vectors_at(arg: Argument, address: int, count: int) -> str:
    count &= _WORD
    words = arg.unpack(f"{2 * min(count, MAX_ITEMS)}Q", address)
    left, items = arg.filled, []
    for base, size in zip(words[::2], words[1::2], strict=True):
        used = size if left is None else min(size, left)
        left = None if left is None else left - used
        items.append(f"{{iov_base={_buffer(arg.call, base, used)}, iov_len={size}}}")
    return _list(items, is_cut=count > MAX_ITEMS)


def _address_at(arg: Argument, address: int, size: int) -> str:
    if not address or size < 2:
        return _pointer(address)
    raw = arg.call.read(address, min(size, 128))
    family, port = int.from_bytes(raw[:2], "little"), int.from_bytes(raw[2:4], "big")
    fields = [f"sa_family={NAMES['family'](family)}"]
    if family == socket.AF_UNIX and len(raw) > 2:
        path = quote(raw[2:].partition(b"\0")[0]) if raw[2] else "@" + quote(raw[3:])
        fields.append(f"sun_path={path}")
    elif family == socket.AF_INET and len(raw) >= 8:
        host = socket.inet_ntop(family, raw[4:8])
        fields.append(f'sin_port=htons({port}), sin_addr=inet_addr("{host}")')
    elif family == socket.AF_INET6 and len(raw) >= 24:
        host = socket.inet_ntop(family, raw[8:24])
        fields.append(f'sin6_port=htons({port}), sin6_addr="{host}"')
    elif len(raw) > 2:
        fields.append(f"sa_data={quote(raw[2:])}")
    return "{" + ", ".join(fields) + "}"


def _address(arg: Argument) -> str:
    size = _int(arg.beside(1)) if arg.filled is None else arg.unpack("i", arg.beside(1))[0]
    return _address_at(arg, arg.value, size)


def _message(arg: Argument) -> str:
    name, name_size, vectors, count, _, control_size = arg.unpack("QiQQQQ")
    return (
        f"{{msg_name={_address_at(arg, name, name_size)}, "
        f"msg_iov={_vectors_at(arg, vectors, count)}, msg_controllen={control_size}}}"
    )


def _polls(arg: Argument) -> str:
    count = arg.beside(1) & 0xFFFFFFFF
    entries = struct.iter_unpack("iHH", arg.call.read(arg.value, 8 * min(count, MAX_ITEMS)))
    items = (f"{{fd={fd}, events={NAMES['poll_events'](events)}}}" for fd, events, _ in entries)
    return _list(items, is_cut=count > MAX_ITEMS)


def _signal_set(mask: int) -> str:
    is_inverted = mask.bit_count() > LAST_SIGNAL // 2
    numbers = (n for n in range(1, LAST_SIGNAL + 1) if bool(mask >> n - 1 & 1) != is_inverted)
    names = " ".join(signal_name(n)[3:] for n in numbers)
    return f"~[{names}]" if is_inverted else f"[{names}]"


def _action(arg: Argument) -> str:
    handler, flags, _, mask = arg.unpack("4Q")
    named = {0: "SIG_DFL", 1: "SIG_IGN"}.get(handler) or _hex(handler)
    flag_names = NAMES["action_flags"](flags & ~_SA_RESTORER)  # the C library's own business
    return f"{{sa_handler={named}, sa_mask={_signal_set(mask)}, sa_flags={flag_names}}}"


def _stack(arg: Argument) -> str:
    start, flags, size = arg.unpack("QiQ")
    return f"{{ss_sp={_pointer(start)}, ss_flags={NAMES['stack_flags'](flags)}, ss_size={size}}}"


def _status(arg: Argument) -> str:
    if not arg.filled:
        return _pointer(arg.value)
    (status,) = arg.unpack("i")
    if os.WIFEXITED(status):
        return f"[{{WIFEXITED(s) && WEXITSTATUS(s) == {os.WEXITSTATUS(status)}}}]"
    if os.WIFSIGNALED(status):
        return f"[{{WIFSIGNALED(s) && WTERMSIG(s) == {signal_name(os.WTERMSIG(status))}}}]"
    if os.WIFSTOPPED(status):
        return f"[{{WIFSTOPPED(s) && WSTOPSIG(s) == {signal_name(os.WSTOPSIG(status))}}}]"
    return "[{WIFCONTINUED(s)}]"


def _limit(value: int) -> str:
    return "RLIM_INFINITY" if value == _WORD else str(value)


def _struct(layout: str, *, is_cut: bool = False, **fields: Callable[[int], str]) -> _Formatter:
    def formatter(arg: Argument) -> str:
        values = zip(fields.items(), arg.unpack(layout), strict=True)
        words = [f"{name}={how(value)}" for (name, how), value in values]
        return "{" + ", ".join([*words, "..."] if is_cut else words) + "}"

    return formatter


def _fcntl_argument(arg: Argument) -> str | None:
    command = NAMES["fcntl"](arg.beside(-1))
    if command in ("F_GETFD", "F_GETFL", "F_GETOWN", "F_GETPIPE_SZ", "F_GET_SEALS"):
        return None
    if command in ("F_DUPFD", "F_DUPFD_CLOEXEC", "F_SETOWN", "F_SETPIPE_SZ"):
        return str(_int(arg.value))
    kind = {"F_SETFD": "descriptor_flags", "F_SETFL": "open_flags"}.get(command, "hex")
    return _NUMBERS[kind](arg.value)


def _socket_option(arg: Argument) -> str:
    is_general = _int(arg.beside(-1)) == socket.SOL_SOCKET
    return _NUMBERS["socket_option" if is_general else "int"](arg.value)


def _futex_argument(arg: Argument) -> str | None:
    operation = NAMES["futex"](arg.call.args[1] & 0x7F).removeprefix("FUTEX_")
    used = {"WAKE": 3, "UNLOCK_PI": 3, "TRYLOCK_PI": 3, "WAIT": 4, "LOCK_PI": 4}.get(operation, 6)
    if arg.index >= used:
        return None
    has_time = operation.startswith(("WAIT", "LOCK"))
    kind = ("timespec" if has_time else "uint", "ptr", "hex")[arg.index - 3]
    return format_argument(arg.call, arg.index, kind)


_NUMBERS: dict[str, Callable[[int], str]] = {
    **NAMES,
    "int": lambda value: str(_int(value)),
    "fd": lambda value: str(_int(value)),
    "at": lambda value: "AT_FDCWD" if _int(value) == _AT_FDCWD else str(_int(value)),
    "uint": lambda value: str(value & 0xFFFFFFFF),
    "long": str,
    "size": lambda value: str(value & _WORD),
    "hex": _hex,
    "ptr": _pointer,
    "mode": _mode,
    "file_mode": _file_mode,
    "signal": lambda value: signal_name(_int(value)),
    "clone_flags": _clone_flags,
}
# Their meaning depends on an argument before them.
_DEPENDENT: dict[str, Callable[[Argument], str | None]] = {
    "new_mode": lambda arg: _mode(arg.value) if arg.beside(-1) & _CREATING else None,
    "new_place": lambda arg: _pointer(arg.value) if arg.beside(-1) & _MREMAP_FIXED else None,
    "futex_argument": _futex_argument,
    "fcntl_argument": _fcntl_argument,
    "option_name": _socket_option,
    "hidden": lambda _: None,
}
_POINTERS: dict[str, _Formatter] = {
    "path": lambda arg: _string(arg.call, arg.value),
    "string": lambda arg: _string(arg.call, arg.value),
    "strings": _strings,
    "environment": _environment,
    "bytes": _bytes,
    "vectors": lambda arg: _vectors_at(arg, arg.value, arg.beside(1)),
    "int_at": lambda arg: _list(map(str, arg.unpack("i"))),
    "fd_pair": lambda arg: _list(map(str, arg.unpack("2i"))),
    "option_value": lambda arg: _POINTERS["int_at" if _int(arg.beside(1)) == 4 else "bytes"](arg),
    "address": _address,
    "message": _message,
    "polls": _polls,
    "signals": lambda arg: _signal_set(*arg.unpack("Q")),
    "action": _action,
    "stack": _stack,
    "status": _status,
    "stat": _struct("24xI20xq", st_mode=_file_mode, st_size=str, is_cut=True),
    "statx": _struct("28xH10xQ", stx_mode=_file_mode, stx_size=str, is_cut=True),
    "open_how": _struct("3Q", flags=NAMES["open_flags"], mode=_mode, resolve=_hex),
    "timespec": _struct("2q", tv_sec=str, tv_nsec=str),
    "timeval": _struct("2q", tv_sec=str, tv_usec=str),
    "limits": _struct("2Q", rlim_cur=_limit, rlim_max=_limit),
}
KINDS = frozenset((*_NUMBERS, *_DEPENDENT, *_POINTERS))
