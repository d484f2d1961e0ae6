"""The names that a shell can complete. Nothing here takes a lock, so a Tab is in nobody's way."""

from chimera import text
from chimera.errors import ChimeraError
from chimera.linux import abi, host
from chimera.workspace import store

_DAMAGED = "cannot be opened"


def workspace_names(*, running: bool = False) -> dict[str, str]:
    """Ids and names, each with the workspace's command."""
    state = store.Store()
    found: dict[str, str] = {}
    for workspace_id in state.ids():
        try:
            with store.WorkspaceDir(state, workspace_id) as workspace:
                if running and not workspace.has(store.CONTROL):
                    continue
                name, about = workspace.manifest.name, text.command_line(workspace.manifest.command)
        except FileNotFoundError:
            continue
        except ChimeraError:
            name, about = None, _DAMAGED
        found |= {word: about for word in (workspace_id, name) if word}
    return found


def trashed_names() -> dict[str, str]:
    """As `workspace_names`, for the trash."""
    from chimera.workspace import trash

    found: dict[str, str] = {}
    for entry in trash.entries(store.Store()):
        manifest = entry.manifest()
        found[entry.id] = text.command_line(manifest.command) if manifest else _DAMAGED
        if manifest and manifest.name:
            found[manifest.name] = found[entry.id]
    return found


def checkpoint_names(reference: str) -> list[str]:
    from chimera.workspace import checkpoints

    with store.Store().open(reference) as workspace:
        return checkpoints.ids(workspace)


def profile_names() -> list[str]:
    from chimera.policy import profiles

    return profiles.names(host.home())


def syscall_names() -> list[str]:
    return sorted(abi.SYSCALLS)
