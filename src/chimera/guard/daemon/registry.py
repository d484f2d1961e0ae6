"""The sandboxes and watches that the programs know. The maps are the only record of them."""

import os
import sys
import time
from typing import Any

from chimera import paths, text
from chimera.errors import SetupError, UsageError
from chimera.guard import layout, rules
from chimera.guard.daemon import cgroups, quotas
from chimera.guard.daemon.cgroups import Cgroup
from chimera.guard.daemon.libbpf import Ring
from chimera.guard.daemon.programs import BpfPrograms
from chimera.guard.protocol import Peer
from chimera.guard.rules import Rules, Tree

# Attaching and detaching are slow, so the tracepoints stay for a sandbox that comes soon after.
_LINGER = 5.0


def _u32(number: int) -> bytes:
    return number.to_bytes(4, sys.byteorder)


class Subscriber:
    """A sandbox or a watch, whose events the programs put into a ring of its own."""

    def __init__(self, key: int, ring: Ring, *, audits: bool) -> None:
        self.key, self.ring, self.audits = key, ring, audits
        self.is_connected = False


class GuardedSandbox(Subscriber):
    """A registered sandbox, with its cgroup and its rules."""

    def __init__(self, cgroup: Cgroup, ring: Ring, entry: bytes) -> None:
        self.uid, audits, self.supervisor, workspace, *_ = layout.SUBSCRIBER.unpack(entry)
        super().__init__(cgroup.id, ring, audits=bool(audits))
        self.cgroup, self.workspace = cgroup, workspace.rstrip(b"\0").decode()
        self.account = quotas.account_of(self.uid)
        self.tree: Tree = {}

    def describe(self) -> dict[str, Any]:
        in_force = rules.rules_of(self.tree).items()
        return {
            "workspace": self.workspace,
            "uid": self.uid,
            "pid": self.supervisor,
            "cgroup": text.decode(self.cgroup.path),
            "audit": self.audits,
            "deny": [text.decode(path) for path, effect in in_force if effect == layout.DENY],
            "exempt": [text.decode(path) for path, effect in in_force if effect == layout.EXEMPT],
        }


def _entry(uid: int, audits: bool, supervisor: int, workspace: str) -> bytes:
    none_made = [0] * len(layout.KINDS)
    return layout.SUBSCRIBER.pack(uid, audits, supervisor, workspace.encode(), *none_made)


class GuardRegistry:
    """Adds and removes sandboxes and watches, and keeps the maps in step."""

    def __init__(self) -> None:
        self._top = cgroups.mount_point()
        self._programs = BpfPrograms(lambda: cgroups.populated(self._top))
        self.sandboxes: dict[int, GuardedSandbox] = {}
        self._watches: dict[int, Subscriber] = {}
        self._traced_at: float | None = time.monotonic()
        self._adopt()
        self._self_test()

    def _adopt(self) -> None:
        maps = self._programs
        for slot in range(layout.MAX_WATCHES):
            maps.watched.discard(_u32(slot))
        known = set(maps.subscribers) & set(maps.rings)
        for cgroup in cgroups.existing(self._top):
            key = layout.KEY.pack(cgroup.id)
            if key in known:
                ring = Ring.with_id(int.from_bytes(maps.rings[key], sys.byteorder))
                self.sandboxes[cgroup.id] = GuardedSandbox(cgroup, ring, maps.subscribers[key])
            else:
                cgroup.remove()
        for table in (maps.subscribers, maps.rings):
            for key in list(table):
                if layout.KEY.unpack(key)[0] not in self.sandboxes:
                    table.discard(key)
        for key in list(maps.rules):
            id, parent, name = layout.BRANCH.unpack(key)
            if sandbox := self.sandboxes.get(id):
                sandbox.tree[parent, name.rstrip(b"\0")] = layout.NODE.unpack(maps.rules[key])
            else:
                maps.rules.discard(key)

    def _self_test(self) -> None:
        """A kernel that was booted without the BPF LSM takes the hooks, and never calls them."""
        probe = b"/dev/null"
        cgroup = Cgroup.below(cgroups.of(os.getpid(), self._top))
        sandbox = self._enter(cgroup, _entry(0, False, os.getpid(), ""), {probe: layout.DENY})
        try:
            if not (pid := os.fork()):
                is_denied = False
                try:
                    os.open(probe, os.O_RDONLY)
                    cgroup.add(os.getpid())
                    try:
                        os.open(probe, os.O_RDONLY)
                    except PermissionError:
                        is_denied = True
                finally:
                    os._exit(not is_denied)
            status = os.waitpid(pid, 0)[1]
        finally:
            self._forget(sandbox)
        if status:
            self.close()
            raise SetupError(
                "the kernel did not enforce a trial rule; add bpf to the list that "
                "/sys/kernel/security/lsm shows, boot with that as lsm=, and use no chroot"
            )

    def check_outside(self, pid: int) -> None:
        try:
            own = cgroups.of(pid, self._top)
        except OSError:
            raise UsageError("it cannot see the process that has connected") from None
        if any(sandbox.cgroup.path == own for sandbox in self.sandboxes.values()):
            raise UsageError("it takes no request from inside a guarded sandbox")

    def register(
        self, peer: Peer, init: int, workspace: str, wanted: Rules, *, audits: bool
    ) -> GuardedSandbox:
        cgroups.check_claim(peer, init)
        self.check_outside(init)
        accounts = [sandbox.account for sandbox in self.sandboxes.values()]
        quotas.check_quota(quotas.account_of(peer.uid), accounts)
        if audits:
            self._trace()
        cgroup = Cgroup.below(cgroups.of(init, self._top))
        sandbox = self._enter(cgroup, _entry(peer.uid, audits, peer.pid, workspace), wanted)
        try:
            cgroup.gather(init, peer.uid, self._top)
        except BaseException:
            try:
                cgroup.disband()
            finally:
                self._forget(sandbox)
            raise
        return sandbox

    def _enter(self, cgroup: Cgroup, entry: bytes, wanted: Rules) -> GuardedSandbox:
        audits = layout.SUBSCRIBER.unpack(entry)[1]
        try:
            ring = Ring.create(layout.AUDIT_RING if audits else layout.RULES_RING)
        except BaseException:
            cgroup.remove()
            raise
        sandbox = self.sandboxes[cgroup.id] = GuardedSandbox(cgroup, ring, entry)
        try:
            self.rule(sandbox, wanted)
            self._subscribe(sandbox, entry)
        except BaseException:
            self._forget(sandbox)
            raise
        return sandbox

    def _subscribe(self, subscriber: Subscriber, entry: bytes) -> None:
        key = layout.KEY.pack(subscriber.key)
        self._programs.rings[key] = _u32(subscriber.ring.fd)
        self._programs.subscribers[key] = entry

    def _unsubscribe(self, subscriber: Subscriber) -> None:
        key = layout.KEY.pack(subscriber.key)
        self._programs.subscribers.discard(key)
        self._programs.rings.discard(key)
        subscriber.ring.close()

    def rule(self, sandbox: GuardedSandbox, wanted: Rules) -> None:
        """Denials are added before any is lifted, so a path that stays denied is never open."""
        tree, table = rules.tree_of(wanted), self._programs.rules
        changed = [(edge, node) for edge, node in tree.items() if sandbox.tree.get(edge) != node]
        first = {layout.EXEMPT: 0, layout.DENY: 1, layout.ANCESTOR: 2}
        changed.sort(key=lambda each: (each[0] in sandbox.tree, first[each[1][1]]))
        for edge, node in changed:
            table[layout.BRANCH.pack(sandbox.key, *edge)] = layout.NODE.pack(*node)
            sandbox.tree[edge] = node
        for edge in [edge for edge in sandbox.tree if edge not in tree]:
            table.discard(layout.BRANCH.pack(sandbox.key, *edge))
            del sandbox.tree[edge]

    def made(self, subscriber: Subscriber) -> list[int]:
        entry = self._programs.subscribers[layout.KEY.pack(subscriber.key)]
        return list(layout.SUBSCRIBER.unpack(entry)[-len(layout.KINDS) :])

    def watch(self, named: bytes) -> Subscriber:
        """`named` is a cgroup's directory, or its path as /proc/PID/cgroup has it."""
        directory = os.path.realpath(named) if named.startswith(b"/") else b""
        if not paths.within(directory, self._top):
            directory = os.path.realpath(self._top + b"/" + named)
        if not (paths.within(directory, self._top) and os.path.isdir(directory)):
            raise UsageError(
                f"there is no cgroup {text.quote(named)}; /proc/PID/cgroup names a process's"
            )
        slot = min(set(range(layout.MAX_WATCHES)) - self._watches.keys(), default=None)
        if slot is None:
            raise UsageError(f"it keeps at most {layout.MAX_WATCHES} watches; end one")
        self._trace()
        ring = Ring.create(layout.AUDIT_RING)
        subscriber = self._watches[slot] = Subscriber(layout.WATCH | slot, ring, audits=True)
        try:
            self._subscribe(subscriber, _entry(0, True, 0, ""))
            fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            try:
                self._programs.watched[_u32(slot)] = _u32(fd)
            finally:
                os.close(fd)
        except BaseException:
            self.leave(subscriber)
            raise
        return subscriber

    def leave(self, subscriber: Subscriber) -> None:
        """Nobody listens any more. A sandbox's rules stay for as long as it has a process."""
        subscriber.is_connected = False
        if not isinstance(subscriber, GuardedSandbox):
            slot = subscriber.key ^ layout.WATCH
            self._programs.watched.discard(_u32(slot))
            self._unsubscribe(self._watches.pop(slot))
        elif subscriber.cgroup.is_empty:
            self._forget(subscriber)

    def _forget(self, sandbox: GuardedSandbox) -> None:
        self._unsubscribe(self.sandboxes.pop(sandbox.key))
        self.rule(sandbox, {})
        sandbox.cgroup.remove()

    def _trace(self) -> None:
        self._traced_at = time.monotonic()
        self._programs.start_tracing()

    @property
    def _is_recording(self) -> bool:
        return bool(self._watches) or any(sandbox.audits for sandbox in self.sandboxes.values())

    def sweep(self, budget: quotas.TimeBudget) -> None:
        for sandbox in [each for each in self.sandboxes.values() if not each.is_connected]:
            with budget.charging(sandbox.account):
                self.leave(sandbox)
        if self._is_recording:
            self._traced_at = time.monotonic()
        elif self._traced_at and time.monotonic() > self._traced_at + _LINGER:
            self._programs.stop_tracing()
            self._traced_at = None

    def close(self) -> None:
        """The programs stay while they have a sandbox to rule, the tracepoints one to record."""
        for subscriber in [*self._watches.values(), *self.sandboxes.values()]:
            self.leave(subscriber)
        if not self.sandboxes:
            self._programs.unload()
        elif not self._is_recording:
            self._programs.stop_tracing()
