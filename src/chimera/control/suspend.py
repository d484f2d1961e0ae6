"""Has the sandbox that runs in a workspace stop, lend its lock, and start again afterwards.

The lock comes as a descriptor, so it is never free for a third party to take. The sandbox starts
again when the connection closes, however that happens.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from chimera import text
from chimera.control.client import ControlClient, GoneError, NotRunningError
from chimera.control.messages import refuse_one_off
from chimera.errors import SetupError, UsageError, WorkspaceError
from chimera.workspace.store import WorkspaceDir


@contextmanager
def suspended(directory: WorkspaceDir, reason: str, say: Callable[[str], None]) -> Iterator[None]:
    """Holds the workspace's lock. `reason` is a noun, such as `apply`."""
    with ExitStack() as held:
        if not directory.try_lock():
            try:
                client = held.enter_context(ControlClient(directory))
                lock = _borrow_lock(directory, client, reason)
            except (NotRunningError, GoneError):
                directory.lock()
            else:
                held.callback(lambda: say(_resume(client, reason)))
                held.enter_context(directory.borrowed(lock))
        yield


def _borrow_lock(directory: WorkspaceDir, client: ControlClient, reason: str) -> int:
    # The sandbox would say the same, but a one-off run that Ctrl-Z has stopped answers nothing.
    if not directory.manifest.is_long_lived:
        raise refuse_one_off(directory.id, reason)
    try:
        client.request(b"pause", [(b"reason", reason.encode())])
    except (SetupError, UsageError) as error:
        raise WorkspaceError(str(error)) from None
    (lock,) = client.reader.take_descriptors()
    return lock


def _resume(client: ControlClient, reason: str) -> str:
    """Returns how that went, for the user."""
    stopped = f"sandbox {client.id} was stopped for the {reason}"
    client.finish_sending()
    try:
        reply = client.next_reply()
    except GoneError:
        return f"{stopped}, and has ended"
    except (SetupError, UsageError) as error:
        return f"{stopped}, and could not restart: {error}"
    warnings = map(text.decode, reply.get(b"note", ()))
    return "; ".join([f"{stopped} and restarted, so its processes have ended", *warnings])
