"""What no engine can grant or hide."""

import os
import stat

from chimera import paths, text
from chimera.engines import devices
from chimera.errors import SetupError
from chimera.isolation.spec import Gap, SandboxSpec
from chimera.policy.options import Policy
from chimera.policy.visibility.hidden_paths import MISSING, is_missing_at
from chimera.workspace.tree import Tree

SYSTEM = (b"/proc", b"/sys", b"/dev")
_NO_LIST = "since commas and braces make no list; repeat the option for each path"


def _by_flag(policy: Policy) -> dict[str, tuple[bytes, ...]]:
    """The host paths that a guest is given by name."""
    named = {f"--{name}": policy.sources(name) for name in ("ro", "rw", "cow", "socket")}
    named["--only"] = tuple(filter(os.path.lexists, policy.only))
    named["--rootfs"] = (policy.rootfs,) if policy.rootfs else ()
    return named


def check_not_system(policy: Policy) -> None:
    for path in filter(devices.is_own, policy.hide):
        raise SetupError(
            f"--hide {text.show(path)}: the sandbox has its own /dev, with only harmless devices, "
            "which cannot be hidden; drop that option"
        )
    for flag, granted in _by_flag(policy).items():
        for path in granted:
            if paths.enclosing(path, SYSTEM):
                raise SetupError(
                    f"{flag} {text.show(path)}: the sandbox has its own /dev, /proc and /sys, "
                    "so nothing there can be granted"
                )
    for path in policy.sources("cow"):
        if outer := paths.enclosing(path, policy.rw):
            raise SetupError(
                f"--cow {text.show(path)} lies in --rw {text.show(outer)}, where nothing is "
                "copied on write; grant a narrower directory"
            )


def differences(spec: SandboxSpec) -> list[str]:
    """Where the guest sees more than the options seem to say."""
    policy = spec.policy
    unhidden = _taken_literally(spec)
    wide = paths.enclosing(spec.home, policy.cow) if policy.only else None
    if wide and wide == spec.cwd:
        said = f"the working directory {text.show(wide)} is shown, and with it all of your home"
        return [f"{said}; start from a project's directory", *unhidden]
    return unhidden


def _taken_literally(spec: SandboxSpec) -> list[str]:
    """`a,b`, `*.{pem,key}` and `$HOME/a` hide nothing, and nothing else would show that."""
    odd = [(each, _NO_LIST) for _, each in spec.policy.hide_patterns if b"," in each]
    odd += [(path, why) for path in sorted(spec.hidden.asked) if (why := _mistake(path))]
    return [f"--hide {text.quote(word)} is taken as it stands, {why}" for word, why in odd[:1]]


def _mistake(path: bytes) -> str | None:
    if b"," in path and is_missing_at(path, b","):
        return _NO_LIST
    for mark in (b":", b" ", b"\n"):
        # Names have these too, so it takes a first path that exists to make a list.
        first = path.rpartition(mark)[0]
        while first and not os.path.lexists(first):
            first = first.rpartition(mark)[0]
        if first and is_missing_at(path, mark):
            return "as one path; repeat the option for each"
    if any(mark in path and is_missing_at(path, mark) for mark in (b"/$", b"/~")):
        return "and does not exist; only a leading ~ is expanded, to a home that exists"
    return None


def gaps(spec: SandboxSpec) -> list[Gap]:
    """Below --rw the guest sees the host itself, where only a path that exists can be covered."""
    policy, kinds = spec.policy, spec.hidden.kinds
    reasons = [
        f"--hide {text.show(path)} does not exist and lies below --rw, so what is put there "
        "during this run is not hidden; create it first"
        for path in sorted(spec.hidden.asked)
        if kinds.get(path) == MISSING and paths.enclosing(path, policy.sources("rw"))
    ]
    return [Gap(reason, warning=reason) for reason in reasons]


def check_not_replaced(policy: Policy, tree: Tree) -> None:
    for flag, granted in _by_flag(policy).items():
        for path in granted:
            # The way to the grant could lead through a symlink that the guest left.
            replaced = tree.replaced(path)
            if replaced and not (replaced == path and _is_plain(tree, path)):
                raise SetupError(
                    f"{flag} {text.show(path)}: this workspace deleted or replaced "
                    f"{text.show(replaced)}; apply it first, or start a new one"
                )
    for path in policy.sources("rw"):
        status = tree.stat(path)
        if status and (not stat.S_ISDIR(status.st_mode) or _holds_files(tree, path)):
            raise SetupError(
                f"--rw {text.show(path)} would hide what this workspace has changed there; "
                "apply that first, or start a new one"
            )


def _holds_files(tree: Tree, top: bytes) -> bool:
    pending = [top]
    while pending:
        path = pending.pop()
        status = tree.stat(path)
        if status is None or not stat.S_ISDIR(status.st_mode) or not os.path.isdir(path):
            return True
        pending += [paths.join(path, name) for name in tree.names(path)]
    return False


def _is_plain(tree: Tree, path: bytes) -> bool:
    """Whether the tree has a file or directory there, of the same type as the host."""
    status = tree.stat(path)
    return status is not None and (status.st_mode ^ os.lstat(path).st_mode) & 0o170000 == 0
