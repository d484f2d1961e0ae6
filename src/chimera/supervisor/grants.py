"""Checks a policy's paths against the host, and resolves each to the real path that it means."""

import os
from typing import Any

from chimera import paths, text
from chimera.errors import UsageError
from chimera.linux import host
from chimera.policy.options import ACCESS, PATH_FIELDS, Policy
from chimera.policy.visibility import homes
from chimera.policy.visibility.closed import Visibility
from chimera.policy.visibility.hidden_paths import Hidden
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.tree import Tree


def _has_paths(policy: Policy) -> bool:
    others = (policy.rootfs, policy.mapped, policy.hide_patterns)
    return any(others) or any(getattr(policy, name) for name in PATH_FIELDS)


def resolve_paths(given: Policy) -> Policy:
    """A policy as the user gave it, ready to be stored."""
    if given.record and not paths.is_normal(given.record):
        directory, name = paths.split(given.record)
        given = given._replace(record=paths.normal(paths.join(os.path.realpath(directory), name)))
    if not _has_paths(given):
        return given
    from chimera.policy.visibility import real_paths

    return real_paths.resolve(given)


def without_paths(policy: Policy) -> Policy:
    """For a workspace that has stored the paths, resolved as they were when they were given."""
    empty: dict[str, Any] = dict.fromkeys((*PATH_FIELDS, "mapped", "hide_patterns"), ())
    return policy._replace(rootfs=None, **empty)


def still_valid(stored: Policy) -> tuple[Policy, list[str]]:
    """A stored policy without the grants whose paths have gone or now lead elsewhere."""
    if not _has_paths(stored):
        return stored, []
    from chimera.policy.visibility import real_paths

    return real_paths.revalidate(stored)


def inherited(asked: Policy, whole: Policy) -> list[str]:
    """A copy that is to be thrown away would otherwise change the host without a word."""
    stored = sorted(map(text.show, {*whole.sources("rw")} - {*asked.sources("rw")}))
    if not stored:
        return []
    return [
        f"this workspace has --rw {text.some(stored, 3)}, so writes there go straight to the "
        "host; --cow in its place keeps them in the workspace"
    ]


def check_visible(policy: Policy, hidden: Hidden, cwd: bytes) -> None:
    granted = (*ACCESS, "socket", "device")
    wanted = [(f"--{name}", path) for name in granted for path in policy.sources(name)]
    wanted += [("--rootfs", policy.rootfs)] if policy.rootfs else []
    wanted += [("--only", path) for path in policy.only]
    wanted += [("--tmpfs", path) for path in policy.tmpfs]
    for what, path in (("the working directory", cwd), *wanted):
        cover = paths.enclosing(path, hidden.kinds)
        if cover is None or not os.path.lexists(cover):
            continue
        if cover in hidden.state:
            hint = "no guest may see Chimera's state directory"
        elif cover not in hidden.asked:
            hint = f"add --show {text.quote(cover)}"
        else:
            hint = "drop that --hide"
        raise UsageError(
            f"{what} {text.show(path)} is hidden, as part of {text.show(cover)}; {hint}"
        )
    if policy.rearranges:
        from chimera.policy.visibility.places import Places

        places = Places(policy)
        if places.working_directory(cwd) is None and not policy.rootfs:
            raise UsageError(
                f"{places.around(cwd).option} leaves out the working directory "
                f"{text.show(cwd)}; add `--cow .`, or start from another directory"
            )


def check_not_closed(cwd: bytes, visibility: Visibility, workspace: WorkspaceDir) -> None:
    """The answer is the same whether the host has that directory or not."""
    place, manifest = paths.normal(cwd), workspace.manifest
    is_above = place == host.home() or paths.within(manifest.project, place)
    if visibility.shows_whole(place) or (is_above and visibility.shows(place)):
        return
    # Without the host's side of an imported project, its files would seem to be deleted.
    is_half = manifest.foreign and place == manifest.cwd and os.path.isdir(place)
    with Tree(workspace, locked=False) as tree:
        try:
            if not is_half and (tree.stat(place) or tree.replaced(place)):
                return
        except PermissionError:
            return  # The guest has closed a directory of its own, and will be told so.
    raise UsageError(
        f"the working directory {text.show(cwd)} is closed to this sandbox; start it with "
        f"--show {text.quote(place)}, or start a new one in that directory"
    )


def without_unseen(policy: Policy, visibility: Visibility) -> tuple[Policy, tuple[bytes, ...]]:
    """An import's paths open nothing. Returns the policy for this run, and the --ro left out."""
    unseen = {path for path in policy.imported if not visibility.shows(path)}
    for name in ("only", "allow_exec"):
        for path in filter(os.path.lexists, unseen.intersection(getattr(policy, name))):
            raise UsageError(
                f"this workspace came with --{name.replace('_', '-')} {text.show(path)}, which is "
                f"closed to guests; if it is to see that, add --show {text.quote(path)}"
            )
    kept = tuple(path for path in policy.ro if path not in unseen)
    return policy._replace(ro=kept), tuple(unseen.intersection(policy.ro))


def home_notice(policy: Policy, visibility: Visibility) -> str | None:
    """For a home that is shown although no option says so."""
    home = host.home()
    named = (*policy.show, *policy.sources("rw"), *policy.sources("cow"), *policy.only)
    if not visibility.shows_whole(home) or paths.enclosing(home, named):
        return None
    if policy.rootfs or not homes.can_be_closed(home):
        return None
    return (
        "all of your home but its credentials is shown, since the run starts there or names it; "
        "start in a project's directory to close it"
    )


def dormant(stored: Policy, now: Policy) -> tuple[bytes, ...]:
    """The stored --ro paths that are missing today. They stay stored, for when they are back."""
    missing = tuple(path for path in stored.ro if not os.path.exists(path))
    for path in missing:
        if around := paths.enclosing(path, now.sources("rw")):
            raise UsageError(
                f"--ro {text.show(path)} of this workspace has gone, and through --rw "
                f"{text.show(around)} the guest could make it on the host; put it back, or start "
                "a new workspace"
            )
    return missing
