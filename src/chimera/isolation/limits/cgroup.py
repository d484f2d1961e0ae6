"""Gets a sandbox a cgroup v2 of its own, and removes it.

    TOP            a new child of this process's cgroup, or a scope of the user's systemd
    ├─ guests      init and every guest, or the guard's cgroup for them; the limits are set here
    └─ keeper      out of their way

A cgroup that holds a process cannot give controllers to its children, unless it is the root. So
where this process is alone in its cgroup, it steps aside into a child for as long as it needs to.
In the root cgroup, controllers that were switched on stay on.
"""

import os
import sys
import time
from contextlib import suppress

from chimera import paths, text
from chimera.isolation.spec import SandboxSpec
from chimera.linux import host, mounts

GUESTS, KEEPER = b"/guests", b"/keeper"

_PREFIX = b"chimera-"
_SUPERVISOR = b"/chimera-supervisor"
_TIMEOUT = 10.0
# Not by PATH, which may lead into a project that an agent has written to.
_BUSCTL = ("/usr/bin/busctl", "/bin/busctl", "/run/current-system/sw/bin/busctl")
# A shell waits, since it is small. Python starts only if the supervisor went without a word.
_CLEANER = b'read -r _ || exec "$@"'
_CLEAN_UP = (
    b"import os, sys; sys.path.insert(0, sys.argv[1]);"
    b"from chimera.isolation.limits import cgroup; cgroup.clean_up_after(os.fsencode(sys.argv[2]))"
)


class NoCgroupError(Exception):
    """Says why there is no cgroup to be had."""


def write(path: bytes, value: bytes) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, value)
    finally:
        os.close(fd)


def of(pid: int) -> bytes:
    """The directory of a process's cgroup."""
    lines = host.read(b"/proc/%d/cgroup" % pid).split(b"\n")
    for path in (line[3:] for line in lines if line.startswith(b"0::")):
        for mount in mounts.current().values():
            if (
                mount.kind == b"cgroup2"
                and paths.is_normal(path)
                and paths.within(path, mount.root)
            ):
                return paths.join(mount.point, paths.relative(path, mount.root)).rstrip(b"/")
    raise NoCgroupError("cgroup v2 is not mounted")


def exposed_by(spec: SandboxSpec) -> tuple[bytes, bytes] | None:
    """A path of --rw that shows cgroups, and their mount. Below /sys they stay read-only."""
    moved = {source for _, source, _ in spec.policy.mapped}
    for point, mount in spec.mounts.items():
        for path in spec.policy.sources("rw") if mount.kind == b"cgroup2" else ():
            overlaps = paths.within(point, path) or paths.within(path, point)
            if overlaps and (path in moved or not paths.within(point, b"/sys")):
                return path, point
    return None


def _words(path: bytes) -> set[bytes]:
    return set(host.read(path).split())


def _enable(directory: bytes, controllers: set[bytes], sign: bytes = b"+") -> None:
    write(directory + b"/cgroup.subtree_control", b" ".join(sign + each for each in controllers))


def _is_systemds(directory: bytes) -> bool:
    """systemd may take the controllers back from a unit's cgroup, unless it has delegated it."""
    if not os.path.isdir("/run/systemd/system"):
        return False
    for each in (directory, *sorted(paths.ancestors(directory), key=len, reverse=True)):
        if each.endswith((b".scope", b".service", b".slice")):
            return not {"user.delegate", "trusted.delegate"}.intersection(os.listxattr(each))
    return False


class SandboxCgroup:
    """One sandbox's cgroup, with its children for the guests and the keeper."""

    def __init__(self, keeper: int, wanted: set[bytes]) -> None:
        """Puts `keeper` among the guests, so that init and its cgroup namespace begin there.

        It has those of the `wanted` controllers that can be had. Raises NoCgroupError for none.
        """
        self.top = b""
        self.controllers: set[bytes] = set()
        self.is_scope = False
        self._keeper, self._wanted = keeper, wanted
        self._name = b"%s%d-%s" % (_PREFIX, os.getpid(), os.urandom(4).hex().encode())
        self._cleaner: tuple[int, int] | None = None
        try:
            self._base = of(os.getpid()).removesuffix(_SUPERVISOR)
            routes = [self._below_own, self._in_scope]
            if _is_systemds(self._base):
                routes.reverse()
        except OSError as error:
            raise NoCgroupError(f"cgroups cannot be read: {error.strerror}") from None
        reasons = []
        for route in routes:
            try:
                route()
                return
            except NoCgroupError as error:
                reasons.append(str(error))
            except OSError as error:
                reasons.append(f"{text.show(error.filename or self.top)}: {error.strerror}")
            self._undo_route()
        raise NoCgroupError(", and ".join(reasons))

    def _offered(self, directory: bytes) -> set[bytes]:
        offered = self._wanted & _words(directory + b"/cgroup.controllers")
        if not offered:
            names = ", ".join(sorted(map(text.decode, self._wanted)))
            raise NoCgroupError(f"the cgroup {text.show(directory)} has no controller for {names}")
        return offered

    def _below_own(self) -> None:
        base = self._base
        controllers = self._offered(base)
        if not all(os.access(base + name, os.W_OK) for name in (b"", b"/cgroup.subtree_control")):
            raise NoCgroupError(f"the cgroup {text.show(base)} is not delegated to you")
        is_root = not os.path.exists(base + b"/cgroup.type")
        members = set() if is_root else _words(base + b"/cgroup.procs")
        if not members <= {b"%d" % os.getpid(), b"%d" % self._keeper}:
            raise NoCgroupError(f"the cgroup {text.show(base)} holds other processes too")
        _sweep(base)
        self.top = base + b"/" + self._name
        if members:
            os.makedirs(base + _SUPERVISOR, exist_ok=True)
            for pid in members:
                write(base + _SUPERVISOR + b"/cgroup.procs", pid)
        self._cleaner = _start_cleaner(self.top)
        os.mkdir(self.top)
        if missing := controllers - _words(base + b"/cgroup.subtree_control"):
            _enable(base, missing)
        self._populate(controllers)

    def _in_scope(self) -> None:
        unit = self._name + b".scope"
        _start_scope(unit, self._keeper)
        deadline = time.monotonic() + _TIMEOUT
        while not (directory := of(self._keeper)).endswith(b"/" + unit):
            if time.monotonic() > deadline:
                raise NoCgroupError("systemd did not start the scope that it was asked for")
            time.sleep(0.002)
        self.top, self.is_scope = directory, True
        self._populate(self._offered(directory))

    def _populate(self, controllers: set[bytes]) -> None:
        for name in (GUESTS, KEEPER):
            os.mkdir(self.top + name)
        write(self.top + GUESTS + b"/cgroup.procs", b"%d" % self._keeper)
        _enable(self.top, controllers)
        self.controllers = controllers

    def _undo_route(self) -> None:
        """From a route that failed halfway."""
        if self.top and not self.is_scope:
            with suppress(OSError):
                write(of(os.getpid()) + b"/cgroup.procs", b"%d" % self._keeper)
        self.close()

    def release_keeper(self) -> None:
        """It must be able to end the sandbox, whatever the guests have used up."""
        write(self.top + KEEPER + b"/cgroup.procs", b"%d" % self._keeper)

    def close(self) -> None:
        """systemd removes a scope by itself, once that is empty."""
        top, self.top = self.top, b""
        is_removed = not top or self.is_scope or _remove(top)
        if self._cleaner:
            (pid, pipe), self._cleaner = self._cleaner, None
            with suppress(BrokenPipeError):
                os.write(pipe, b"\n" if is_removed else b"")
            os.close(pipe)
            with suppress(ChildProcessError):  # The host program reaps its children itself.
                os.waitpid(pid, 0)
        if top and not self.is_scope:
            _restore(self._base)
        self.is_scope = False


def _remove(top: bytes) -> bool:
    """The kernel refuses while a process is left."""
    for directory, _, _ in [*os.walk(top, topdown=False), (top, [], [])]:
        try:
            os.rmdir(directory)
        except FileNotFoundError:
            pass
        except OSError:
            return False
    return True


def _sandboxes(base: bytes) -> dict[bytes, bytes]:
    """Each sandbox's cgroup, with the pid of its supervisor."""
    named = (name.split(b"-") for name in os.listdir(base) if name.startswith(_PREFIX))
    return {
        base + b"/" + b"-".join(parts): parts[1]
        for parts in named
        if len(parts) == 3 and parts[1].isdigit() and not parts[2].strip(b"0123456789abcdef")
    }


def _sweep(base: bytes) -> None:
    for top, pid in _sandboxes(base).items():
        if not os.path.exists(b"/proc/" + pid):
            _remove(top)


def _restore(base: bytes) -> None:
    """Leave `base` as it was found. The kernel takes no controller from a sandbox that uses it."""
    try:
        if os.path.isdir(base + _SUPERVISOR) and not _sandboxes(base):
            if enabled := _words(base + b"/cgroup.subtree_control"):
                _enable(base, enabled, b"-")
            for pid in _words(base + _SUPERVISOR + b"/cgroup.procs"):
                write(base + b"/cgroup.procs", pid)
            os.rmdir(base + _SUPERVISOR)
    except OSError:
        pass  # Another sandbox has just started, and will do this in its turn.


def _start_cleaner(top: bytes) -> tuple[int, int]:
    """Returns its pid, and the pipe whose closing sets it to work."""
    package = os.fsencode(__file__).rsplit(b"/", 4)[0]
    python = [os.fsencode(sys.executable), b"-IBSc", _CLEAN_UP, package, top]
    theirs, ours = os.pipe()
    try:
        actions: list[tuple[object, ...]] = [
            (os.POSIX_SPAWN_DUP2, theirs, 0),
            (os.POSIX_SPAWN_OPEN, 1, "/dev/null", os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        # An inherited pipe that it held would not close when a command closes it.
        actions += [(os.POSIX_SPAWN_CLOSE, fd) for fd in _inheritable()]
        argv = [b"sh", b"-c", _CLEANER, b"chimera-janitor", *python]
        return os.posix_spawn(b"/bin/sh", argv, {}, file_actions=actions, setsid=True), ours
    except BaseException:
        os.close(ours)
        raise
    finally:
        os.close(theirs)


def _inheritable() -> list[int]:
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            if fd > 2 and os.get_inheritable(fd):
                found.append(fd)
        except OSError:
            pass
    return found


def clean_up_after(top: bytes) -> None:
    """The cleaner's work. The keeper is ending the guests meanwhile."""
    deadline = time.monotonic() + _TIMEOUT
    while not _remove(top) and time.monotonic() < deadline:
        time.sleep(0.02)
    _restore(paths.parent(top))


def _start_scope(unit: bytes, pid: int) -> None:
    """Asks the user's systemd for a delegated scope. It moves the process a moment later."""
    busctl = next(filter(os.path.exists, _BUSCTL), None)
    bus = os.path.join(os.environ.get("XDG_RUNTIME_DIR") or "/dev/null", "bus")
    if not busctl or not (os.path.exists(bus) or os.environ.get("DBUS_SESSION_BUS_ADDRESS")):
        raise NoCgroupError("there is no systemd user session to ask for one")
    import subprocess

    properties = (
        ("PIDs", "au", "1", str(pid)),
        ("Delegate", "b", "true"),
        ("CollectMode", "s", "inactive-or-failed"),
        ("Description", "s", "Chimera sandbox"),
    )
    argv = [busctl, "--user", "--timeout=10", "call", "org.freedesktop.systemd1"]
    argv += ["/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"]
    argv += ["StartTransientUnit", "ssa(sv)a(sa(sv))", unit.decode(), "fail", str(len(properties))]
    argv += [*(word for each in properties for word in each), "0"]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        raise NoCgroupError(f"systemd gave no scope ({text.show(done.stderr.strip())})")
