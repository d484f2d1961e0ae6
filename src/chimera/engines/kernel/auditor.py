"""Looks at the opens, execs and connects that seccomp traps, where no runtime reports them.

Their arguments lie in the guest's memory, and can change once they have been read. So nothing here
confines: Landlock is what holds --allow-exec, and this gives its refusals a name.
"""

import errno
import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from struct import unpack_from

from chimera import events, native, paths
from chimera.engines import audit
from chimera.engines.kernel import confinement
from chimera.engines.launcher.exec_allowlist import ExecAllowlist, loaders
from chimera.engines.launcher.traps import Trap, Traps
from chimera.engines.protocol import EngineHooks
from chimera.linux import abi, calls, host, symlinks
from chimera.linux.notify import Listener, Notification
from chimera.policy.options import Policy

_UNTAGGED = (1 << 56) - 1
_PAGE, _SHORT = 4096, 256
_CWD = abi.AT_FDCWD & 0xFFFFFFFF
_MAX_SCRIPTS = 5
_LAUNCHER = "chimera-launcher"
_OPEN, _OPENAT, _CREAT = map(abi.SYSCALLS.get, ("open", "openat", "creat"))


class _GuestMemory:
    """Its methods raise OSError: EFAULT for a bad address, EPERM if it is closed to us."""

    def __init__(self) -> None:
        self.read = calls.MemoryReader().read

    def string(self, thread: int, address: int, limit: int = abi.PATH_MAX) -> bytes:
        found, end, _ = self.read(thread, address & _UNTAGGED, _SHORT).partition(b"\0")
        return found if end else self.read(thread, address & _UNTAGGED, limit).partition(b"\0")[0]

    def vector(self, thread: int, address: int) -> list[bytes]:
        """It ends early at a bad pointer, or just past what an event holds."""
        words: list[bytes] = []
        space = events.LONGEST_COMMAND + 1
        try:
            while space > 0:
                table = self.read(thread, address & _UNTAGGED, _PAGE)
                for pointer in unpack_from(f"{len(table) // 8}Q", table) or (0,):
                    if not pointer or space <= 0:
                        return words
                    words.append(self.string(thread, pointer, space))
                    space -= len(words[-1]) + 1
                address += len(table) // 8 * 8
        except OSError:
            pass
        return words


def _absolute(thread: int, directory: int, path: bytes) -> bytes:
    if path.startswith(b"/"):
        return path
    directory &= 0xFFFFFFFF
    try:
        start = os.readlink(
            b"/proc/%d/cwd" % thread
            if directory == _CWD
            else b"/proc/%d/fd/%d" % (thread, directory)
        )
    except OSError:
        return path
    return start.rstrip(b"/") + b"/" + path if path else start


class SeccompAuditor:
    """Writes the events of --audit, and names the refusals of --allow-exec."""

    def __init__(self, policy: Policy, hooks: EngineHooks, root: int) -> None:
        self._hooks, self._root = hooks, root
        self._audit = audit.AuditLog(hooks.events) if policy.audit else None
        self._memory = _GuestMemory()
        self._launcher = os.stat(native.program(_LAUNCHER))
        self._allowlist: ExecAllowlist | None = None
        if allowed := policy.allow_exec:  # Landlock has rules only for what existed at the start.
            programs = self._existing(allowed).intersection(allowed)
            self._allowlist = ExecAllowlist(programs, self._existing(loaders(allowed)))

    def route(self, traps: Traps, onward: Trap) -> None:
        """`onward` answers a connect."""
        traps.route(confinement.EXECUTING, self.executing)
        if self._audit:
            traps.route(confinement.OPENING, self.opening)
            traps.route(confinement.CONNECTING, partial(self.connecting, onward=onward))

    def _existing(self, wanted: Iterable[bytes]) -> set[bytes]:
        """What these lead to in the view."""
        found = set()
        for path in wanted:
            with suppress(OSError):
                found.add(self._resolve(None, path))
        return found

    def opening(self, listener: Listener, call: Notification) -> None:
        assert self._audit
        thread, args, number = call.thread, call.args, call.number
        directory, address, flags = (_CWD, *args[:2]) if number in (_OPEN, _CREAT) else args[:3]
        try:
            if number == _CREAT:
                flags = os.O_CREAT
            elif number not in (_OPEN, _OPENAT):
                flags = int.from_bytes(self._memory.read(thread, flags & _UNTAGGED, 8), "little")
            path = _absolute(thread, directory, self._memory.string(thread, address))
        except OSError:
            if listener.proceed(call):
                self._audit.opens(thread, None, 0)
            return
        if not listener.proceed(call):
            return
        self._audit.opens(thread, path, flags)
        self._hooks.tried_path(thread, paths.normal(path) if b"/." in path else path)

    def connecting(self, listener: Listener, call: Notification, onward: Trap) -> None:
        assert self._audit
        length = min(call.args[2] & 0xFFFFFFFF, 128)
        try:
            address = self._memory.read(call.thread, call.args[1] & _UNTAGGED, length)
        except OSError:
            address = b""
        path = audit.socket_file(address)
        path = path and _absolute(call.thread, _CWD, path)
        if listener.is_waiting(call):
            onward(listener, call)
            self._audit.connects(call.thread, address or None, path)

    def executing(self, listener: Listener, call: Notification) -> None:
        thread, args = call.thread, call.args
        if self._is_launcher(thread):  # `starting` has seen to it.
            listener.proceed(call)
            return
        directory, address, argv = (
            (_CWD, *args[:2]) if call.number == abi.SYSCALLS["execve"] else args[:3]
        )
        path, result = None, 0
        try:
            given = self._memory.string(thread, address)
            path = _absolute(thread, directory, given)
        except OSError as error:
            result = -errno.EFAULT if error.errno == errno.EFAULT else -errno.EACCES
        words = self._memory.vector(thread, argv) if self._audit else []
        if not listener.is_waiting(call):
            return
        if self._audit:
            self._audit.executes(thread, path, words)
        if self._allowlist and path is not None:
            # The text of a descriptor's link may name nothing, as a memfd's does.
            link = b"/proc/self/fd/%d" % (directory & 0xFFFFFFFF)
            result = self._judge(thread, path if given or directory & 0xFFFFFFFF == _CWD else link)
        if self._allowlist and result:
            listener.answer(call, result)
        else:
            listener.proceed(call)

    def _is_launcher(self, thread: int) -> bool:
        """Its memory is older than the user namespace, and so closed to an ordinary user."""
        try:
            return os.path.samestat(os.stat(b"/proc/%d/exe" % thread), self._launcher)
        except OSError:
            return host.name_of(thread) == _LAUNCHER[:15]

    def starting(self, argv: Sequence[bytes], variables: list[bytes], cwd: bytes) -> bool:
        """Searches for a command as execvp is about to. False if it must not run."""
        search = [each[5:] for each in variables if each.startswith(b"PATH=")] or [b"/bin:/usr/bin"]
        for directory in [b""] if b"/" in argv[0] else search[0].split(b":"):
            path = os.path.join(cwd, directory, argv[0])
            try:
                if not self._is_program(self._resolve(None, path)):
                    continue
            except OSError:
                continue
            if self._audit:
                self._audit.executes(None, path, list(argv))
            return not self._allowlist or self._judge(None, path) != -errno.EACCES
        return True

    def _judge(self, thread: int | None, path: bytes) -> int:
        """0, or a negated errno. A script's interpreter has to be allowed too."""
        assert self._allowlist
        try:
            for _ in range(_MAX_SCRIPTS + 1):
                real = self._resolve(thread, path)
                if not real.endswith(b" (deleted)") and not self._is_program(real):
                    return -errno.EACCES
                if not self._allowlist.permits(real):
                    self._hooks.denied_exec(thread, real)
                    return -errno.EACCES
                if not (path := self._interpreter(real)):
                    break
                path = _absolute(thread, _CWD, path) if thread else path
        except OSError as error:
            return -(error.errno or errno.EACCES)
        return 0

    def _is_program(self, real: bytes) -> bool:
        mode = os.lstat(b"." + real, dir_fd=self._root).st_mode
        return stat.S_ISREG(mode) and bool(mode & 0o111)

    def _interpreter(self, real: bytes) -> bytes:
        try:
            fd = os.open(
                b"." + real, os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=self._root
            )
        except OSError:
            return b""
        try:
            line = os.pread(fd, _SHORT, 0).partition(b"\n")[0].partition(b"\0")[0]
        finally:
            os.close(fd)
        return next(iter(line[2:].split()), b"") if line.startswith(b"#!") else b""

    def _resolve(self, thread: int | None, path: bytes) -> bytes:
        def target_of(inner: bytes) -> bytes | None:
            _, top, *rest = inner.split(b"/", 3)
            if thread and top == b"proc" and rest[:1] in ([b"self"], [b"thread-self"]):
                return symlinks.target(b"/".join([b"/proc/%d" % thread, *rest[1:]]))
            return symlinks.target(inner, self._root)

        return symlinks.resolve(path, target_of)
