"""Resolves a policy's paths to real ones, so that a symlink made later cannot redirect a grant."""

import os
import stat
from collections.abc import Iterable
from typing import Any

from chimera import paths, text
from chimera.errors import UsageError
from chimera.policy import layers
from chimera.policy.options import ACCESS, Policy
from chimera.policy.visibility.hidden_paths import is_missing_at

_MAX_LINKS = 40
_OWN_IN_DEV = (b"/dev/pts", b"/dev/shm", b"/dev/console")


def resolve(given: Policy) -> Policy:
    _check_single(given)
    real: dict[str, Any] = {
        name: tuple(_existing(name, path) for path in getattr(given, name))
        for name in (*ACCESS, "socket")
    }
    real["mapped"] = tuple((name, _existing(name, src), dest) for name, src, dest in given.mapped)
    real["show"] = _unique([name for path in given.show for name in _with_links(path)])
    real["only"] = _unique([name for path in given.only for name in _with_links(path)])
    real["device"] = _unique([name for path in given.device for name in _devices(path)])
    real["tmpfs"] = tuple(map(paths.normal, given.tmpfs))
    # These are the guest's paths, which the host's symlinks say nothing of if they are moved.
    in_guest = paths.normal if given.rootfs else os.path.realpath
    real["allow_exec"] = _unique(map(in_guest, given.allow_exec))
    if given.rootfs:
        real["rootfs"] = _existing("rootfs", given.rootfs)
    hide = list(given.hide)
    if given.hide_patterns:
        from chimera.policy.visibility import patterns

        found = [patterns.anchor(*each) for each in given.hide_patterns]
        real["hide_patterns"] = tuple(dict.fromkeys(pattern for pattern, _ in found))
        hide += [path for _, literal in found for path in literal]
    # A link is kept beside its target, so that both stay hidden if it is pointed elsewhere.
    links = [_own_name(path) for path in hide if os.path.islink(path)]
    # So is the path as it was given: under another root, other symlinks lie on its way.
    as_given = filter(paths.is_normal, hide)
    real["hide"] = _unique([*map(os.path.realpath, hide), *links, *as_given])
    policy = given._replace(**real)
    layers.check_lists_agree(policy)
    return policy


def _check_single(given: Policy) -> None:
    """Other tools take `PATH:DEST` and `PATH:size=1G` here. A name that exists is no mistake."""
    for name in ("only", "tmpfs", "socket", "device"):
        for path in getattr(given, name):
            # The names of devices and sockets have colons of their own, as in /dev/disk/by-path.
            if (b":" if name == "tmpfs" else b":/") in path and is_missing_at(path, b":"):
                hint = {"only": "; for SRC:DEST use --ro", "tmpfs": "; --mem bounds its size"}
                raise UsageError(
                    f"--{name} {text.show(path)}: this takes one path, with nothing after a "
                    f"colon{hint.get(name, '')}"
                )


def _unique(items: Iterable[bytes]) -> tuple[bytes, ...]:
    return tuple(dict.fromkeys(items))


def _own_name(path: bytes) -> bytes:
    """The real path of a symlink itself."""
    directory, name = paths.split(path)
    return paths.join(os.path.realpath(directory), name)


def _with_links(path: bytes) -> list[bytes]:
    """The real path, and the symlinks that lead there."""
    found, pending = [os.path.realpath(path)], [path]
    while pending and len(found) <= _MAX_LINKS:
        path = pending.pop()
        for link in map(_own_name, filter(os.path.islink, (path, *paths.ancestors(path)))):
            if link not in found:
                found.append(link)
                pending.append(os.path.join(paths.parent(link), os.readlink(link).rstrip(b"/")))
    return found


def _mode(name: str, path: bytes) -> int:
    try:
        return os.stat(path).st_mode
    except OSError as error:
        hint = "give a path that exists"
        if name in ACCESS and b":" in path:
            hint += ", and after a colon an absolute one"
        raise UsageError(f"--{name} {text.show(path)}: {error.strerror}; {hint}") from None


def _existing(name: str, path: bytes) -> bytes:
    path = os.path.realpath(path)
    mode, what = _mode(name, path), f"--{name} {text.show(path)}"
    if name == "socket":
        if not stat.S_ISSOCK(mode):
            raise UsageError(f"{what} is not a socket; for files use --ro or --rw")
    elif name == "rootfs":
        if not stat.S_ISDIR(mode):
            raise UsageError(f"{what} is not a directory; unpack or mount the image first")
    elif not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        other = "device" if _is_device(mode) else "socket"
        raise UsageError(f"{what} is neither a file nor a directory; for a {other} use --{other}")
    return path


def _is_device(mode: int) -> bool:
    return stat.S_ISCHR(mode) or stat.S_ISBLK(mode)


def _devices(path: bytes) -> list[bytes]:
    """A node with the symlink that named it, or the nodes directly in a directory."""
    real = os.path.realpath(path)
    mode, what = _mode("device", real), f"--device {text.show(path)}"
    if not real.startswith(b"/dev/"):
        raise UsageError(f"{what} is not below /dev; name one device, or for a file use --rw")
    if paths.enclosing(real, _OWN_IN_DEV):
        raise UsageError(f"{what}: the sandbox has its own terminals and /dev/shm; drop it")
    inner = (
        [paths.join(real, n) for n in sorted(os.listdir(real))] if stat.S_ISDIR(mode) else [real]
    )
    nodes = [each for each in inner if _is_device(os.lstat(each).st_mode)]
    if not nodes:
        raise UsageError(f"{what} is no device, and holds none; name one such as /dev/kvm")
    if not any(os.access(each, right) for each in nodes for right in (os.R_OK, os.W_OK)):
        raise UsageError(
            f"{what}: you may not use it outside either; ask for access, which its group may give"
        )
    link = _own_name(path) if os.path.islink(path) and nodes == [real] else b""
    is_kept = link.startswith(b"/dev/") and not paths.enclosing(link, _OWN_IN_DEV)
    return [*nodes, link] if is_kept else nodes


def revalidate(stored: Policy) -> tuple[Policy, list[str]]:
    warnings = []

    def stays(name: str, path: bytes, *, valid: bool) -> bool:
        if not valid:
            warnings.append(f"--{name} {text.show(path)} has gone or moved, and is left out")
        return valid

    kept: dict[str, Any] = {
        name: tuple(p for p in getattr(stored, name) if stays(name, p, valid=_is_real(p)))
        for name in ("rw", "cow", "socket")
    }
    # A symlink stays while it leads towards a path that is shown.
    towards_shown = {*stored.show, *paths.above(stored.show)}
    kept["show"] = tuple(
        p for p in stored.show if stays("show", p, valid=os.path.realpath(p) in towards_shown)
    )
    kept["mapped"] = tuple(m for m in stored.mapped if stays(m[0], m[1], valid=_is_real(m[1])))
    nodes = [p for p in stored.device if _is_real(p) and _is_device(os.stat(p).st_mode)]
    kept["device"] = tuple(
        p for p in stored.device if stays("device", p, valid=os.path.realpath(p) in nodes)
    )
    # A restriction follows its link. That must not show the guest what the link leads to.
    ro = {os.path.realpath(p) for p in stored.ro if stays("ro", p, valid=os.path.exists(p))}
    kept["ro"] = tuple(sorted(ro))
    kept["imported"] = _unique([*stored.imported, *sorted(ro.difference(stored.ro))])
    for path in stored.only:  # Leaving out the last one would show everything.
        if _own_name(path) != path and path != paths.ROOT:
            raise UsageError(
                f"--only {text.show(path)} of this workspace now leads through a symlink; "
                "put the directory back, or start a new workspace"
            )
    if stored.rootfs and not (_is_real(stored.rootfs) and os.path.isdir(stored.rootfs)):
        raise UsageError(
            f"--rootfs {text.show(stored.rootfs)} of this workspace has gone or moved; "
            "put it back, or start a new workspace"
        )
    return stored._replace(**kept), warnings


def _is_real(path: bytes) -> bool:
    return os.path.realpath(path) == path and os.path.exists(path)
