"""The programs and maps in the kernel. All are pinned, so that they outlive the daemon."""

import fcntl
import os
import time
from collections.abc import Callable

from chimera import errors, text
from chimera.errors import SetupError
from chimera.guard import build, layout
from chimera.guard.daemon import libbpf
from chimera.guard.daemon.libbpf import Map
from chimera.linux import host, mounts

BPF_FS = b"/sys/fs/bpf"
PINS = BPF_FS + b"/chimera-guard-%d" % layout.VERSION

# "followers" holds the subscribers. A newer daemon adopts an older one's maps by these names.
_MAPS = [b"followers", b"rings", b"watched", b"rules"]
_HOOKS = [b"deny_open", b"deny_truncate", b"deny_unlink", b"deny_link", b"deny_rename"]
# The entry comes first, or the exit would take every call for one that seccomp had skipped.
_TRACEPOINTS = [b"audit_entry", b"audit_exit", b"audit_exec", b"audit_signal"]
_OLDEST_KERNEL = (5, 17)
_BTF = "/sys/kernel/btf/vmlinux"
_DETACHING = 5.0


def _check_host() -> None:
    if host.current().kernel < _OLDEST_KERNEL:
        raise SetupError("the guard needs Linux 5.17 or later")
    if not os.path.exists(_BTF):
        raise SetupError(f"the guard needs a kernel with CONFIG_DEBUG_INFO_BTF; {_BTF} is missing")
    if mounts.holding(BPF_FS, mounts.current()).kind != b"bpf":
        raise SetupError(
            "the guard has nowhere to pin its programs; run `mount -t bpf bpf /sys/fs/bpf`"
        )


def _pin(name: bytes) -> bytes:
    return PINS + b"/" + name


def _link(program: bytes) -> bytes:
    return _pin(program + b"_link")


class BpfPrograms:
    """The loaded programs and their maps. Only one daemon at a time can hold them."""

    def __init__(self, populated: Callable[[], set[int]]) -> None:
        """Adopts those that still guard one of the `populated` cgroups. Otherwise loads them anew.

        It asks for those once it has the lock, when no other daemon can add one.
        """
        _check_host()
        libbpf.library()
        os.makedirs(PINS, 0o700, exist_ok=True)
        self._lock = os.open(PINS, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        status = os.fstat(self._lock)
        if status.st_uid or status.st_mode & 0o077:
            raise SetupError(f"{text.show(PINS)} is not root's alone; remove it")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError("a guard is running already; see `chimera guard status`") from None
        if not self._are_in_use(populated()):
            self._load()
        self.subscribers = Map(_pin(b"followers"), layout.KEY.size, layout.SUBSCRIBER.size)
        self.rings = Map(_pin(b"rings"), layout.KEY.size, 4)
        self.watched = Map(_pin(b"watched"), 4, 4)
        self.rules = Map(_pin(b"rules"), layout.BRANCH.size, layout.NODE.size)

    def _are_in_use(self, populated: set[int]) -> bool:
        if not all(map(os.path.exists, [*map(_pin, _MAPS), *map(_link, _HOOKS)])):
            return False
        subscribers = Map(_pin(b"followers"), layout.KEY.size, layout.SUBSCRIBER.size)
        try:
            return any(layout.KEY.unpack(key)[0] in populated for key in subscribers)
        finally:
            subscribers.close()

    def _load(self) -> None:
        built = os.fsencode(build.compiled())
        self.unload()
        try:
            libbpf.load_and_pin(built, PINS, _MAPS, _HOOKS + _TRACEPOINTS)
            for name in _HOOKS:
                libbpf.attach(_pin(name), _link(name))
        except OSError as error:
            self.unload()
            needs = "it needs a kernel with CONFIG_BPF_LSM and CONFIG_SECURITY_PATH"
            if os.uname().machine == "aarch64":
                needs += ", and on aarch64 Linux 6.4 or later"
            raise SetupError(errors.explain(error, "load the guard's programs", needs)) from None

    def start_tracing(self) -> None:
        """From here on every system call on the machine passes two of the programs."""
        deadline = time.monotonic() + _DETACHING
        for name in _TRACEPOINTS:
            while not os.path.exists(_link(name)):
                try:
                    libbpf.attach(_pin(name), _link(name))
                except FileExistsError:  # The kernel detaches a while after a link is removed.
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.02)

    def stop_tracing(self) -> None:
        for link in filter(os.path.exists, map(_link, reversed(_TRACEPOINTS))):
            os.unlink(link)

    def unload(self) -> None:
        for name in os.listdir(PINS):
            os.unlink(_pin(name))
