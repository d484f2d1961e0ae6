"""Sandboxes that are running, in any process: listing, stopping, and changing their policy."""

import json
import os
import select
import signal
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Self

from chimera import events, jsontext, paths, text
from chimera.control.client import ControlClient, NotRunningError
from chimera.errors import ChimeraError, UsageError, WorkspaceError
from chimera.linux import host
from chimera.workspace import store

EVENT_KINDS = events.KINDS
"""The kinds of event that a sandbox logs."""

# Seconds. A `chimera run` that was suspended with its command answers nothing.
_STATUS_TIMEOUT, _POLICY_TIMEOUT = 1, 30


class SandboxStatus(NamedTuple):
    """A running sandbox. If it is suspended, the last three fields are None."""

    id: str
    name: str | None
    command: list[str]
    pid: int | None
    """That of its supervisor."""
    engine: str | None = None
    since: int | None = None
    """When it started, in seconds since 1970."""
    running: int | None = None
    """How many commands it is running."""


class PolicyReport(NamedTuple):
    """The policy in force in a sandbox, as `chimera policy show --json` prints it."""

    running: bool
    policy: dict[str, Any]
    """The options that it was started with."""
    denied: list[dict[str, str]]
    """The paths that have been denied since."""
    hosts: list[dict[str, str]]
    """The hosts that have been denied or allowed since."""
    enforced: str | None
    """What enforces a denied path."""
    warnings: list[str]


class RunningSandbox:
    """The sandbox in the workspace of this id or name, whichever process runs it.

    A method raises NotRunningError if it needs the sandbox and there is none. Use it in a `with`
    block; the sandbox goes on after that.
    """

    def __init__(self, id: str) -> None:
        self._workspace = store.Store().open(id)
        self._idle_connection: ControlClient | None = None
        self.id = self._workspace.id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._idle_connection:
            self._idle_connection.close()
        self._workspace.close()

    @staticmethod
    def all() -> list[SandboxStatus]:
        """The status of each sandbox that is running, oldest first."""
        state, found = store.Store(), []
        for id in state.ids():
            if os.path.lexists(state.path_of(id) + b"/" + store.CONTROL):
                # It may have just ended, or have been killed.
                with suppress(ChimeraError), RunningSandbox(id) as sandbox:
                    found.append(sandbox.status())
        return sorted(found, key=lambda status: status.since or 0)

    def status(self, timeout: float = _STATUS_TIMEOUT) -> SandboxStatus:
        """One that does not answer within `timeout` seconds counts as suspended."""
        manifest = self._workspace.manifest
        identity = (self.id, manifest.name, list(map(text.decode, manifest.command)))
        with ControlClient(self._workspace, timeout) as client:
            try:
                reply = client.request(b"status")
            except TimeoutError:
                return SandboxStatus(*identity, client.server_pid())
        return SandboxStatus(
            *identity,
            pid=reply.number(b"pid"),
            engine=reply.string(b"engine"),
            since=reply.number(b"since"),
            running=reply.number(b"running"),
        )

    def stop(self) -> None:
        """Kill its processes, and return when its workspace is free."""
        with ControlClient(self._workspace) as client:
            if pid := client.server_pid():
                os.kill(pid, signal.SIGCONT)
            client.stop()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it has ended within `timeout` seconds, or was not running at the first call."""
        if self._idle_connection is None:
            try:
                # A sandbox closes its connections last of all, however it ends.
                self._idle_connection = ControlClient(self._workspace)
            except NotRunningError:
                return True
        poller = select.poll()
        poller.register(self._idle_connection, select.POLLIN)
        return bool(poller.poll(None if timeout is None else timeout * 1000))

    def policy(self) -> PolicyReport:
        """The policy in force, or the stored one if no sandbox is running."""
        try:
            return self._request_policy("show")
        except NotRunningError:
            stored = json.loads(jsontext.dumps(self._workspace.manifest.policy.to_json()))
            return PolicyReport(False, stored, [], [], None, [])

    def deny(self, *, paths: Iterable[str] = (), hosts: Iterable[str] = ()) -> PolicyReport:
        """Until it ends, hide paths from the next open on; refuse hosts, and cut connections."""
        return self._request_policy("deny", paths, hosts)

    def allow(self, *, paths: Iterable[str] = (), hosts: Iterable[str] = ()) -> PolicyReport:
        """Until it ends, lift denials of paths that `deny` has made, and open hosts."""
        return self._request_policy("allow", paths, hosts)

    def reset_policy(self) -> PolicyReport:
        """Take back all that `deny` and `allow` have done."""
        return self._request_policy("reset")

    def _request_policy(
        self, action: str, paths: Iterable[str] = (), hosts: Iterable[str] = ()
    ) -> PolicyReport:
        if isinstance(paths, str) or isinstance(hosts, str):
            raise UsageError("paths and hosts take lists; put this one in a list")
        fields = [(b"action", action.encode())]
        fields += [(b"path", _absolute(path)) for path in paths]
        fields += [(b"host", os.fsencode(each)) for each in hosts]
        with ControlClient(self._workspace, _POLICY_TIMEOUT) as client:
            try:
                reply = client.request(b"policy", fields)
            except TimeoutError:
                raise WorkspaceError(
                    f"sandbox {self.id} does not answer; if it is suspended, resume it and "
                    "see with `chimera policy show` what has come of this"
                ) from None
        return PolicyReport(
            running=True,
            policy=jsontext.loads(reply.word(b"policy")),
            denied=[{"path": text.decode(path)} for path in reply.get(b"denied", ())],
            hosts=[
                dict(zip(("action", "host"), text.decode(rule).split(" ", 1), strict=True))
                for rule in reply.get(b"host", ())
            ],
            enforced=reply.string(b"enforced"),
            warnings=list(map(text.decode, reply.get(b"note", ()))),
        )


def _absolute(given: str) -> bytes:
    if not given:
        raise UsageError("--path got an empty path; is a shell variable unset?")
    path = os.fsencode(os.path.expanduser(given))
    path = path if path.startswith(b"/") else os.path.join(host.working_directory(), path)
    return path if b".." in path.split(b"/") else paths.normal(path)
