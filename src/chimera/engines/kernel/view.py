"""From a layout to the steps that build it, with the guest's /proc, /sys and /dev.

They come in five parts, so that init can carry out one while the next is being prepared.
"""

from __future__ import annotations

import errno
import os
import stat
from typing import TYPE_CHECKING

from chimera import paths
from chimera.engines import devices
from chimera.engines.kernel import layout
from chimera.engines.kernel.layout import (
    BOUND,
    READ_ONLY,
    SEALED,
    STORED,
    Layout,
    MountLayer,
    SkeletonEntry,
)
from chimera.engines.kernel.masks import Masks
from chimera.engines.kernel.mount_steps import (
    SAFE,
    below,
    bind,
    bind_read_only,
    graft,
    in_view,
    mkdir,
    mknod,
    mount,
    own_like,
    restrict,
    symlink,
)
from chimera.isolation.namespaces import PROC, proc_flags
from chimera.isolation.spec import PROVIDED, ProvidedFile, SandboxSpec
from chimera.isolation.steps import FD_A, FD_B, TOLERATE_ANY, Step, open_as, send, write_file
from chimera.linux import abi

if TYPE_CHECKING:
    from chimera.engines.kernel.rootfs import RootFs

SYSTEM_WRITABLE = [b"/proc", b"/dev"]
_NO_PROGRAMS = SAFE | abi.MS_NOEXEC
_MOVE_MOUNT_F_EMPTY_PATH = 4
_FSCONFIG_CMD_RECONFIGURE = 7
_FSPICK_NOFOLLOW_CLOEXEC = 3
_MAX_IN_OPTIONS = 1024


def work_directory(index: int) -> bytes:
    return b"work/%d" % index


def begin(spec: SandboxSpec, stage: bytes) -> list[Step]:
    """The steps that need no survey. The system's directories wait in a view of their own."""
    points = [step for path in _system_points() for step in mkdir(in_view(path), 0o755)]
    return [
        mount(b"tmpfs", stage, SAFE, b"mode=700", b"a tmpfs"),
        Step("chdir", stage),
        *mkdir(b"root", 0o755),
        *mkdir(b"empty", 0o555),
        *mkdir(b"system", 0o755),
        Step("chdir", b"system"),
        *mkdir(b"root", 0o755),
        *points,
        *_system_steps(spec),
        Step("chdir", b".."),
    ]


def unstored_layers(shape: Layout, masks: Masks) -> list[Step]:
    """With the skeleton, they need nothing of the workspace."""
    steps = []
    for entry in shape.skeleton:
        steps += _skeleton_entry(entry)
    layers = _part(shape, stored=False)
    return steps + _masks(layers, masks) + _layers(layers, masks, b"", False)


def stored_masks(shape: Layout, masks: Masks) -> list[Step]:
    return _masks(_part(shape, stored=True), masks)


def stored_layers(shape: Layout, masks: Masks, workspace: bytes, volatile: bool) -> list[Step]:
    """Once the workspace has its scaffold and work directories."""
    return _layers(_part(shape, stored=True), masks, workspace, volatile)


def finish(
    spec: SandboxSpec,
    shape: Layout,
    masks: Masks,
    own_copies: dict[bytes, bytes],
    rootfs: RootFs | None,
) -> list[Step]:
    """`own_copies` has the content of files to show as the user's own."""
    policy = spec.policy
    steps = [step for path in shape.files for step in bind_read_only(path, path)]

    # Deeper paths come later and win. The system directories come after a grant of `/` alone.
    grants = {path: bind(path, path, SAFE) for path in policy.rw}
    grants.update({path: bind_read_only(in_view(path), path) for path in policy.ro})
    for index, path in enumerate(policy.cow):  # Set aside before a --ro above reaches it.
        spot = b"cow%d" % index
        steps += mkdir(spot, 0) if os.path.isdir(path) else [mknod(spot, stat.S_IFREG)]
        steps.append(graft(in_view(path), spot, path))
        grants[path] = bind(spot, path, 0)
    steps += grants.pop(paths.ROOT, [])
    for path in _system_points():
        move = (b"system/" + in_view(path), in_view(path), 0, abi.MS_MOVE, 0)
        steps.append(Step("mount", *move, subject=path))
    for path in sorted(grants):
        steps += grants[path]
    steps += masks.pin()
    for path in policy.socket:
        steps += bind_read_only(path, path)
    for index, (path, content) in enumerate(own_copies.items()):
        name = b"stand-in%d" % index
        steps += [mknod(name, stat.S_IFREG | 0o644), *write_file(name, content)]
        steps += bind_read_only(name, path)
    return [
        *steps,
        *masks.cover(),
        *(rootfs.steps if rootfs else [Step("chdir", b"root")]),
        Step("pivot_root", b".", b"."),
        Step("umount2", b".", abi.MNT_DETACH),
        Step("chdir", b"/"),
        *_cover_with(spec.provided),
        open_as(FD_A, b"/", os.O_PATH),
        send("root", FD_A),
    ]


def refresh(overlays: list[bytes]) -> list[Step]:
    """Reconfiguring drops an overlay's cached lookups, and unlike MS_REMOUNT keeps its flags."""
    steps = []
    for path in overlays:
        # One layer that has gone must not keep the others stale.
        place = (abi.AT_FDCWD, path, _FSPICK_NOFOLLOW_CLOEXEC)
        command = (FD_A, _FSCONFIG_CMD_RECONFIGURE, 0, 0, 0)
        steps += [
            Step("fspick", *place, into=FD_A, tolerate=TOLERATE_ANY),
            Step("fsconfig", *command, tolerate=TOLERATE_ANY),
            Step("close", FD_A, tolerate=TOLERATE_ANY),
        ]
    return steps


def _skeleton_entry(entry: SkeletonEntry) -> list[Step]:
    path, status = below(b"skeleton", entry.path), entry.status
    if entry.kind == layout.DIRECTORY:
        return mkdir(path, entry.mode, errno.EEXIST) + own_like(path, status)
    if entry.kind == layout.LINK:
        return [symlink(entry.target, path)]
    if status is None:
        return [mknod(path, stat.S_IFSOCK if entry.kind == layout.SOCKET else stat.S_IFREG)]
    times = abi.words(*divmod(status.st_atime_ns, 10**9), *divmod(status.st_mtime_ns, 10**9))
    return [
        open_as(FD_A, entry.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK),
        open_as(FD_B, path, os.O_WRONLY | os.O_CREAT, entry.mode),
        Step("sendfile", FD_B, FD_A, 0, status.st_size, subject=entry.path),
        *own_like(path, status),
        Step("utimensat", FD_B, 0, times, 0),
    ]


def _part(shape: Layout, *, stored: bool) -> dict[int, MountLayer]:
    """By index, the stored layers and those inside them; or all the others."""
    kept = {layer.path for layer in shape.layers if layer.writes == STORED}
    return {
        index: layer
        for index, layer in enumerate(shape.layers)
        if bool(paths.enclosing(layer.path, kept)) == stored
    }


def _masks(layers: dict[int, MountLayer], masks: Masks) -> list[Step]:
    return [
        step
        for index, layer in layers.items()
        if not _is_bound(layer)
        for step in masks.build(layer, b"mask%d" % index)
    ]


def _is_bound(layer: MountLayer) -> bool:
    return layer.writes == BOUND or (layer.writes == SEALED and layer.of_skeleton)


def _layers(
    layers: dict[int, MountLayer], masks: Masks, workspace: bytes, volatile: bool
) -> list[Step]:
    """The kernel complains of an upper inside one in use, so inner layers are mounted first."""
    early: list[Step] = []
    steps: list[Step] = []
    stored: set[bytes] = set()
    for index, layer in layers.items():
        source = below(b"skeleton", layer.path) if layer.of_skeleton else layer.path
        source = layer.source or source
        if _is_bound(layer):
            steps += bind(source, layer.path, SAFE | abi.MS_RDONLY if layer.writes == BOUND else 0)
        elif layer.writes == STORED and paths.enclosing(layer.path, stored):
            spot = b"layer%d" % index
            early[:0] = mkdir(spot, 0) + _overlay(
                layer, index, source, spot, masks, workspace, volatile
            )
            steps.append(Step("mount", spot, in_view(layer.path), 0, abi.MS_MOVE, 0))
        else:
            steps += _overlay(layer, index, source, in_view(layer.path), masks, workspace, volatile)
        if layer.writes == STORED:
            stored.add(layer.path)
    return early + steps


def _overlay(
    layer: MountLayer,
    index: int,
    source: bytes,
    target: bytes,
    masks: Masks,
    workspace: bytes,
    volatile: bool,
) -> list[Step]:
    steps: list[Step] = []
    lowers = masks.lowers[b"mask%d" % index]
    flags = SAFE | (abi.MS_NOEXEC if layer.noexec else 0)
    if layer.writes == READ_ONLY:
        lowers = lowers or [b"empty"]  # without an upper, overlayfs wants two lowers
        options = b"userxattr,xino=off"
        flags |= abi.MS_RDONLY
    else:
        if layer.writes == STORED:
            upper = _option_path(below(workspace + b"/tree", layer.path), b"upper%d" % index, steps)
            work = _option_path(workspace + b"/" + work_directory(index), b"work%d" % index, steps)
        else:
            upper, work = b"upper%d" % index, b"work%d" % index
            steps += mkdir(upper, layer.mode) + mkdir(work, 0o700)
        # volatile: unmounting would otherwise sync the whole disk. `syncs` keeps fsync real.
        # xino: files keep one device and inode number, whichever layer they come from.
        options = b"userxattr,index=off,metacopy=off,"
        options += b"xino=on" if layer.writes == STORED else b"xino=off"
        if volatile and layer.writes == STORED:
            options += b",volatile"
        options += b",upperdir=%s,workdir=%s" % (upper, work)
    options += b",lowerdir=" + b":".join([*lowers, _option_path(source, b"lower%d" % index, steps)])
    return [*steps, mount(b"overlay", target, flags, options, layer.path)]


def _option_path(path: bytes, link: bytes, steps: list[Step]) -> bytes:
    """A directory's name in an overlay's options: its path, or a symlink that is added to `steps`.

    mount(2) silently cuts the options off after a page, and Linux 6.5 misreads an escaped comma.
    """
    if len(path) <= _MAX_IN_OPTIONS and path.translate(None, b"\\,:") == path:
        return path
    steps.append(symlink(path, link))
    return link


def _system_points() -> list[bytes]:
    """Where `_system_steps` mount things."""
    return [b"/proc", b"/sys", b"/dev"] if os.path.isdir("/sys") else [b"/proc", b"/dev"]


def _system_steps(spec: SandboxSpec) -> list[Step]:
    return [*_proc(spec), *_sys(), *_dev(spec)]


def _proc(spec: SandboxSpec) -> list[Step]:
    # Root needs no capability to write the machine's settings here, or to chmod what it shares
    # with the host, which includes each process's `net`.
    flags = proc_flags(spec) | (abi.MS_RDONLY if spec.host.uid == 0 else 0)
    return [mount(b"proc", in_view(b"/proc"), flags, b"", PROC)]


def _sys() -> list[Step]:
    return bind(b"/sys", b"/sys", _NO_PROGRAMS | abi.MS_RDONLY) if os.path.isdir("/sys") else []


def _cover_with(provided: tuple[ProvidedFile, ...]) -> list[Step]:
    """Steps in the guest's own root. Unlike mount, move_mount can cover a symlink itself."""
    steps = []
    for each in provided:
        for path in each.covers:
            there = (abi.AT_FDCWD, path, _MOVE_MOUNT_F_EMPTY_PATH)
            steps += [
                Step("open_tree", abi.AT_FDCWD, each.path, abi.OPEN_TREE_CLONE, into=FD_A),
                Step("move_mount", FD_A, b"", *there, tolerate=errno.ENOENT, subject=path),
            ]
    return steps


def _dev(spec: SandboxSpec) -> list[Step]:
    terminal, asked = spec.terminal, spec.policy.device
    made = [mount(b"tmpfs", in_view(b"/dev"), SAFE, b"mode=755", b"/dev")]
    nodes = {b"/dev/" + name: b"/dev/" + name for name in devices.NAMES}
    granted = devices.granted(asked)
    made += [
        step for path in devices.directories_for(granted) for step in mkdir(in_view(path), 0o755)
    ]
    for path in granted:
        if os.path.islink(path):
            made.append(symlink(os.path.realpath(path), in_view(path)))
        else:
            nodes[path] = path
    if terminal:
        nodes[b"/dev/console"] = terminal  # where ttyname() finds it, now that pts is private
    for path, source in nodes.items():
        made += [mknod(in_view(path), stat.S_IFREG), *bind(source, path, 0)]
    made += [symlink(target, in_view(b"/dev/" + name)) for name, target in devices.LINKS.items()]
    made += mkdir(in_view(b"/dev/pts"), 0o755) + mkdir(in_view(b"/dev/shm"), 0o755)
    made += mkdir(in_view(PROVIDED), 0o755) if spec.provided else []
    for each in spec.provided:
        spot = in_view(each.path)
        made += [mknod(spot, stat.S_IFREG | 0o644), *write_file(spot, each.content)]
    # No mount can be made read-only while a file in it is open for writing.
    if spec.provided:
        made.append(Step("close", FD_A))
    return [
        *made,
        # A device can still be written on a read-only mount, but its mode and owner cannot.
        restrict(in_view(b"/dev"), abi.MS_RDONLY | abi.MS_NOSUID),
        mount(
            b"devpts",
            in_view(b"/dev/pts"),
            abi.MS_NOSUID | abi.MS_NOEXEC,
            b"newinstance,ptmxmode=0666,mode=620",
            b"/dev/pts",
        ),
        mount(b"tmpfs", in_view(b"/dev/shm"), SAFE, b"mode=1777", b"/dev/shm"),
    ]
