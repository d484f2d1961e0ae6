"""Consent to overwrite the host is for the version that was shown, and for no later one."""

import hashlib
import json
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress

from chimera import paths, text
from chimera.linux import dirfd, host
from chimera.workspace import state
from chimera.workspace.apply.steps import Obstacle, Plan
from chimera.workspace.changes import Changes, Delta
from chimera.workspace.state import ABSENT, DIRECTORY, FILE, State
from chimera.workspace.store import WorkspaceDir

FILE_NAME = b"conflicts.json"

Consent = bool | Mapping[bytes, str]
"""To every conflict, to none, or to those at these paths while they have these versions."""


def describe(
    changes: Changes, delta: Delta, obstacle: Obstacle, staying: Container[bytes]
) -> Obstacle:
    """A conflict with the host's version, and with the files that overwriting would remove."""
    version, lost = hashlib.sha256(), []
    for path, now in on_host(changes, delta, staying):
        content = now.digest or (now.kind == FILE and (now.inode, now.size, now.mtime))
        facts = (path, now.kind, now.mode, now.uid, now.gid, now.xattrs, content)
        version.update(repr(facts).encode())
        if now.kind not in (ABSENT, DIRECTORY) and not is_as_met(changes, path, now):
            lost.append(path)
    return obstacle._replace(version=version.hexdigest()[:32], lost=tuple(sorted(lost)))


def is_as_met(changes: Changes, path: bytes, now: State) -> bool:
    """Whether the host's entry, which has been examined, is its base."""
    base = changes.bases.of(path)
    if now.kind == DIRECTORY or (now.digest and base.digest):
        return state.same(now, base)
    return state.is_still(changes.host, path, now, base)


def on_host(
    changes: Changes, delta: Delta, staying: Container[bytes] = ()
) -> Iterator[tuple[bytes, State]]:
    """What the change would replace. A directory that stays a directory keeps what it holds."""
    pending = [delta.path]
    while pending:
        path = pending.pop()
        try:
            now = state.examined(changes.host, path, state.of(changes.host.stat(path)))
            yield path, now
            if now.kind == DIRECTORY and delta.new.kind != DIRECTORY:
                inner = (paths.join(path, name) for name in sorted(changes.host.names(path)))
                pending += [p for p in inner if p not in changes.hidden and p not in staying]
        except (PermissionError, *dirfd.MISSING):
            continue


def versions(obstacles: Mapping[bytes, Obstacle]) -> dict[bytes, str]:
    return {path: each.version for path, each in obstacles.items() if each.is_conflict}


def lost(obstacles: Mapping[bytes, Obstacle]) -> list[bytes]:
    return sorted({path for each in obstacles.values() for path in each.lost})


def remember(workspace: WorkspaceDir, plan: Plan) -> None:
    """Call when a plan's conflicts have been shown."""
    shown = versions({**plan.overridden, **plan.obstacles})
    if not shown:
        return
    rows = {text.decode(path): version for path, version in {**_shown(workspace), **shown}.items()}
    with suppress(OSError):  # A state directory that is full or read-only can still be reviewed.
        dirfd.replace_file(workspace.fd, FILE_NAME, json.dumps(rows).encode())


def given(workspace: WorkspaceDir) -> Consent:
    """What `--force` agrees to: the conflicts as they were last shown, or all if none were."""
    return _shown(workspace) or True


def forget(workspace: WorkspaceDir) -> None:
    dirfd.remove_tree(workspace.fd, FILE_NAME)


def _shown(workspace: WorkspaceDir) -> dict[bytes, str]:
    try:
        rows = json.loads(host.read(FILE_NAME, workspace.fd))
        return {text.encode(path): version for path, version in rows.items()}
    except FileNotFoundError:
        return {}
    except (ValueError, AttributeError, RecursionError):
        return {paths.ROOT: ""}  # Some were shown, and it is not known which.
