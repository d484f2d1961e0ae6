"""A sandbox's side of the guard: it registers, keeps the rules armed, and logs what it is told."""

from collections.abc import Callable
from typing import TypeVar

from chimera import text
from chimera.engines.protocol import GuardTarget, PathHider
from chimera.errors import SetupError
from chimera.events import EventLog
from chimera.guard import guest_paths, layout, records, rules
from chimera.guard.client import GuardClient, GuardGoneError, GuardTimeoutError
from chimera.isolation.limits.cgroup import exposed_by
from chimera.isolation.spec import SandboxSpec
from chimera.linux.loop import Loop, Timer

_RETRY_EVERY = 1.0
_T = TypeVar("_T")


class GuardLink:
    """One sandbox's connection to the guard daemon, which it makes anew if that breaks."""

    def __init__(
        self,
        loop: Loop,
        spec: SandboxSpec,
        target: GuardTarget,
        workspace_id: str,
        events: EventLog,
        refused: Callable[[int, bytes], None],
    ) -> None:
        """`refused` gets a pid, and the guest's path whose rule has stopped it."""
        self._loop, self._spec, self._events, self._refused = loop, spec, events, refused
        self._id, self._init = workspace_id, target.init
        self._places = guest_paths.GuestPaths(target.layers, target.exempt)
        self.fixed: list[bytes] = []
        """What --guard itself denies."""
        if spec.policy.guard:
            mapped = [(source, dest) for _, source, dest in spec.policy.mapped]
            self.fixed = guest_paths.shadow_files(spec.mounts, mapped)
        self._live: set[bytes] = set()
        self._armed: set[bytes] = set()
        self._declined: set[bytes] = set()
        """Denied paths that the daemon has refused. They are not sent again."""
        self._by_id: dict[int, bytes] = {}
        self._tally = records.LossCounter()
        self._client: GuardClient | None = None
        self._cgroup = 0
        self._retry: Timer | None = None
        self.trouble = ""
        """Why the guard cannot be reached."""

    def register(self, live: set[bytes]) -> None:
        """`live` has what was denied before. Raises SetupError."""
        if exposed := exposed_by(self._spec):
            raise SetupError(
                f"--rw {text.show(exposed[0])} would let guests leave the guard through the "
                f"cgroups at {text.show(exposed[1])}; grant a narrower directory"
            )
        audits = bool(self._spec.policy.guard)
        self._open(
            "register", pid=self._init, workspace=self._id, audit=audits, **self._rules(live)
        )
        self._live, self._armed = set(live), set(live)

    def _rules(self, live: set[bytes]) -> dict[str, list[str]]:
        denied = self._places.denied([*self.fixed, *sorted(live)])
        self._by_id.update({rules.id_of(path): guests for path, guests in denied.items()})
        lists = {"deny": list(denied), "exempt": self._places.exempt(denied)}
        return {name: list(map(text.decode, each)) for name, each in lists.items()}

    def _open(self, do: str, **fields: object) -> GuardClient:
        client = GuardClient(self._hear)
        try:
            self._cgroup = client.request(do, **fields)["cgroup"]
        except BaseException:
            client.close()
            raise
        self._client, self.trouble = client, ""
        self._loop.watch(client.fileno(), self._readable)
        return client

    def _ask(self, ask: Callable[[GuardClient], _T]) -> _T:
        """A connection that turns out to be broken is made anew, since the daemon may be back."""
        if self._client:
            try:
                return ask(self._client)
            except GuardGoneError as error:
                self._lose(error)
                if isinstance(error, GuardTimeoutError):
                    raise
        try:
            client = self._open("resume", cgroup=self._cgroup)
            self._catch_up(client)
            return ask(client)
        except SetupError as error:
            if self._client is None or isinstance(error, GuardGoneError):
                self._lose(error)
            raise

    def _readable(self, _: int) -> None:
        assert self._client
        try:
            self._client.listen()
        except GuardGoneError as error:
            self._lose(error)

    def _lose(self, error: SetupError) -> None:
        self._hang_up()
        self.trouble = str(error)
        # To wait for a silent one again and again would hold the guests up.
        if isinstance(error, GuardGoneError) and not isinstance(error, GuardTimeoutError):
            self._retry = self._loop.after(_RETRY_EVERY, self.flush_events)

    def _hang_up(self) -> None:
        self._loop.cancel(self._retry)
        if self._client:
            self._loop.unwatch(self._client.fileno())
            self._client.close()
            self._client = None

    def _arm(self, client: GuardClient, live: set[bytes]) -> None:
        client.request("rules", **self._rules(live))
        self._armed = set(live)

    def _catch_up(self, client: GuardClient) -> None:
        """One path at a time, so that one which is refused does not take the others with it."""
        self._arm(client, self._live & self._armed)
        for path in sorted(self._live - self._armed):
            try:
                self._arm(client, self._armed | {path})
            except GuardGoneError:
                raise
            except SetupError:
                self._live.remove(path)
                self._declined.add(path)

    @property
    def is_armed(self) -> bool:
        return self._live | self._declined <= self._armed

    def deny(self, path: bytes, *, insist: bool) -> None:
        """Raises SetupError. Without `insist`, it is armed when a daemon that is away is back."""
        try:
            self._ask(lambda client: self._arm(client, self._live | {path}))
        except SetupError as error:
            if not insist:
                (self._live if isinstance(error, GuardGoneError) else self._declined).add(path)
            raise
        self._live.add(path)

    def allow(self, path: bytes) -> None:
        """Raises SetupError, and then the path stays denied."""
        if path in self._armed:
            self._ask(lambda client: self._arm(client, self._live - {path}))
        self._live.discard(path)
        self._declined.discard(path)

    def _hear(self, record: bytes) -> None:
        kind, fields = records.decode(record)
        self._tally.known[kind] += 1
        if kind == layout.REFUSED_PATH:
            self._refused(fields["pid"], self._by_id[fields["rule"]])
            return
        if self._places.is_lookup(fields):
            return
        if path := fields.get("path"):
            fields["path"] = self._places.as_guests(path)
        self._events.write(layout.KINDS[kind], **fields, source="guard")

    def flush_events(self) -> None:
        """Have all that has happened so far logged, or counted as lost."""
        try:
            made = self._ask(lambda client: client.request("sync"))["made"]
        except SetupError:
            return
        for kind, count in self._tally.losses(made).items():
            self._events.count_lost(kind, count)

    def close(self) -> None:
        """No guest is left."""
        try:
            if self._client:
                self.flush_events()
            if self._client:
                self._client.request("release")
        except SetupError:
            pass  # The daemon notices by itself.
        if self.trouble and self._spec.policy.guard:
            self._events.write("dropped", of="guard", count=None)
        self._hang_up()


class GuardedHider:
    """A `PathHider` that also has the guard deny each path.

    The engine still hides it, since that opens and copies some files for a guest, from outside
    its cgroup.
    """

    def __init__(self, inner: PathHider, guard: GuardLink, *, strict: bool) -> None:
        self._inner, self._guard, self._strict = inner, guard, strict

    @property
    def gap(self) -> str | None:
        return None if self._guard.is_armed else self._inner.gap

    def resolve(self, path: bytes) -> bytes:
        return self._inner.resolve(path)

    def hide(self, path: bytes) -> list[str]:
        insist = self._strict and bool(self._inner.gap)
        try:
            self._guard.deny(path, insist=insist)
        except SetupError as error:
            if insist:
                raise SetupError(f"--strict refuses, since {error}") from None
            failure = [f"the guard does not enforce this: {error}"]
        else:
            failure = []
        try:
            warnings = self._inner.hide(path)
        except BaseException:
            self._guard.allow(path)
            raise
        return failure and failure + warnings  # The guard reaches a guest that is inside already.

    def reveal(self, path: bytes) -> None:
        try:
            self._guard.allow(path)
        except SetupError as error:
            raise SetupError(f"{text.show(path)} stays denied, since {error}") from None
        self._inner.reveal(path)
