"""The listening end of a sandbox's control socket. Each connection carries one request."""

from __future__ import annotations

import fcntl
import os
import select
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from struct import unpack
from typing import TYPE_CHECKING, NamedTuple

from chimera import errors, jsontext, text
from chimera.control import messages
from chimera.control.messages import Message
from chimera.engines.launcher.process_filter import ProcessFilter
from chimera.errors import ChimeraError, UsageError
from chimera.linux.rlimit import raise_nofile_limit
from chimera.supervisor import asking
from chimera.supervisor.exec_handler import ExecHandler
from chimera.supervisor.porter import StdioReopener
from chimera.workspace import store

if TYPE_CHECKING:
    from chimera.supervisor.active import ActiveSandbox

_TIOCSPTLCK, _TIOCGPTPEER = 0x40045431, 0x5441
_QUIETLY = socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT
# A client that reads nothing is dropped once this much waits for it.
_MAX_UNSENT = 16 << 20
_WAIT_FOR_DESCRIPTORS = 0.1
_LONGEST_REASON = 64


class ControlConnection:
    def __init__(self, server: ControlServer, peer: socket.socket) -> None:
        self._server, self._socket = server, peer
        self._loop = server.live.loop
        self.reader = messages.MessageReader(peer)
        self.visit: ExecHandler | None = None
        self._unsent = bytearray()
        self._is_open = self._is_fresh = True
        self._is_closing = False
        self._loop.watch(peer.fileno(), self.ready)

    def ready(self, events: int) -> None:
        if events & select.POLLOUT:
            self._flush()
        try:
            if self._is_open and not self.reader.fill(socket.MSG_DONTWAIT):
                self._take_end()
            while self._is_open and (message := self.reader.take()) is not None:
                self._take(message)
        except BlockingIOError:
            pass
        except (ChimeraError, OSError) as error:
            self.refuse(error)

    def _take_end(self) -> None:
        if self._server.give_back(self):  # It still wants to hear of the restart.
            self._loop.unwatch(self._socket.fileno())
        else:
            self.close()

    def _take(self, message: Message) -> None:
        if self.visit:
            self.visit.take(message)
        elif self._is_fresh:
            self._is_fresh = False
            self._server.serve(self, message)

    def refuse(self, error: Exception) -> None:
        is_own = isinstance(error, ChimeraError) or not isinstance(error, OSError)
        said = str(error) if is_own else errors.explain(error, "serve the request")  # type: ignore[arg-type]
        kind = b"usage" if isinstance(error, UsageError) else b"setup"
        self.send(b"error", [(b"kind", kind), (b"message", text.encode(said))])
        self.finish()

    def send(
        self, event: bytes, fields: Sequence[tuple[bytes, bytes]] = (), fds: Sequence[int] = ()
    ) -> None:
        """Only a connection's first reply can have descriptors."""
        if not self._is_open:
            return
        if (pause := self._server.pause) and (b"ended", b"1") in fields:
            fields = [*fields, (b"restarts", pause.reason)]
        self._unsent += messages.encode([(b"event", event), *fields])
        self._flush(fds)

    def _flush(self, fds: Sequence[int] = ()) -> None:
        try:
            del self._unsent[: self._socket.sendmsg([self._unsent], messages.rights(fds), _QUIETLY)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # The end of the connection is about to be read.
        if len(self._unsent) > _MAX_UNSENT or (self._is_closing and not self._unsent):
            self.close()
        else:
            events = select.POLLIN | (select.POLLOUT if self._unsent else 0)
            self._loop.watch(self._socket.fileno(), self.ready, events)

    def finish(self) -> None:
        """Close once all has been sent."""
        self._is_closing = True
        if not self._unsent:
            self.close()

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        self._server.forget(self)
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()
        self.reader.close()
        if self.visit:
            self.visit.abandon()


class Pause(NamedTuple):
    client: ControlConnection | None
    """None if the sandbox restarts for its own sake."""
    reason: bytes


class ControlServer:
    def __init__(
        self, live: ActiveSandbox, door: socket.socket, *, can_pause: bool = False
    ) -> None:
        """With `can_pause` it outlives `live`, and has the door to itself."""
        self._door, self._can_pause = door, can_pause
        self.connections: dict[ControlConnection, None] = {}
        self._trusted, self._since = os.getpid(), live.since
        self.pause: Pause | None = None
        self.is_lent = False
        self._waiting: dict[ControlConnection, Message] = {}
        self._amended: dict[tuple[bytes, bytes], bytes] = {}
        """The last action of `chimera policy` on each subject, to be done again at a restart."""
        self._meant: dict[bytes, set[bytes]] = {}
        """The real paths that each denied path came to hide."""
        self._lapsed: set[bytes] = set()
        """The denied paths that the guest has lacked since the last restart."""
        self._attach(live)
        if can_pause:
            live.loop.watch(door.fileno(), lambda _: self.accept())

    def _attach(self, live: ActiveSandbox) -> None:
        self.live = live
        self.porter = StdioReopener(live.loop, live.box)
        self._guests = ProcessFilter(live.box.keeper_pid, lambda *_: None)

    @property
    def is_pausing(self) -> bool:
        return self.pause is not None

    def close_door(self) -> None:
        if self._door.fileno() >= 0:
            with suppress(FileNotFoundError):
                os.unlink(store.CONTROL, dir_fd=self.live.workspace.fd)
            self.live.loop.unwatch(self._door.fileno())
            self._door.close()

    def lend(self, lock: int) -> None:
        """The sandbox has stopped. `is_lent` holds until the client is done with the workspace."""
        assert self.pause
        self.is_lent = self.pause.client in self.connections
        if self.pause.client:
            self.pause.client.send(b"paused", fds=[lock])

    def give_back(self, connection: ControlConnection) -> bool:
        """Whether the workspace was lent to this client."""
        if not (self.is_lent and self.pause and self.pause.client is connection):
            return False
        self.is_lent = False
        return True

    def forget(self, connection: ControlConnection) -> None:
        self.give_back(connection)
        self.connections.pop(connection, None)
        self._waiting.pop(connection, None)

    def resume(self, live: ActiveSandbox) -> None:
        """The sandbox is up again, and has run nothing yet."""
        assert self.pause
        self._attach(live)
        live.events.write("restart", reason=self.pause.reason)
        notes = self._amend_again()
        client, self.pause = self.pause.client, None
        if client:
            client.send(b"resumed", [(b"note", text.encode(note)) for note in notes])
            client.finish()
        waiting, self._waiting = self._waiting, {}
        # A command that started now would be killed by the next pause in the queue.
        for connection in sorted(waiting, key=lambda each: waiting[each][b"do"] != [b"pause"]):
            try:
                self.serve(connection, waiting[connection])
            except (ChimeraError, OSError) as error:
                connection.refuse(error)

    def _amend_again(self) -> list[str]:
        """A denial that cannot be enforced ends the sandbox, unless its path is not there."""
        assert self.live.box.oversight
        notes = []
        self._lapsed.clear()
        for (field, subject), action in self._amended.items():
            try:
                self.live.box.oversight.change({b"action": [action], field: [subject]})
            except UsageError as error:
                notes += [f"a live denial has lapsed: {error}"] * (action == b"deny")
                self._lapsed.update([subject] * ((field, action) == (b"path", b"deny")))
        return notes

    def _amend(self, request: Message) -> list[tuple[bytes, bytes]]:
        oversight = self.live.box.oversight
        assert oversight
        action, named = request.word(b"action", b"show"), request.get(b"path", [])
        asked, before = dict(request), oversight.covered
        if action == b"allow" and self._lapsed.intersection(named):  # Nothing covers those.
            asked[b"path"] = [path for path in named if path not in self._lapsed]
            asked[b"action"] = [action if asked[b"path"] or b"host" in asked else b"show"]
        reply = oversight.change(asked)
        if action == b"reset":
            self._amended.clear()
            self._lapsed.clear()
        self._lapsed.difference_update(named)
        for path in named if action == b"deny" else ():
            self._meant[path] = {*self._meant.get(path, ()), *(oversight.covered - before)}
        for field in request.keys() - {b"chimera", b"do", b"action"}:
            for subject in request[field]:
                self._amended.pop((field, subject), None)
                self._amended[field, subject] = action
        covered = oversight.covered.union(self._lapsed, *(self._meant[p] for p in self._lapsed))
        return reply + [(b"covered", path) for path in sorted(covered)]

    def fail(self, error: Exception) -> None:
        """The sandbox will not start again."""
        for connection in filter(None, [*self._waiting, self.pause.client if self.pause else None]):
            connection.refuse(error)

    def accept(self) -> None:
        try:
            peer, _ = self._door.accept()
        except BlockingIOError:
            return
        except OSError:  # Out of descriptors. The client waits until a command has ended.
            loop, door = self.live.loop, self._door.fileno()
            loop.unwatch(door)
            loop.after(_WAIT_FOR_DESCRIPTORS, lambda: loop.watch(door, lambda _: self.accept()))
            return
        raise_nofile_limit(peer.fileno())
        peer.setblocking(True)  # whatever default the host program has set
        pid, uid, _ = unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        # The state directory's mode and the walls say the same. This holds where they are missing.
        if uid != os.geteuid() or (pid != self._trusted and self._guests.owns(pid)):
            peer.close()
            return
        connection = ControlConnection(self, peer)
        self.connections[connection] = None
        connection.ready(select.POLLIN)

    def serve(self, connection: ControlConnection, request: Message) -> None:
        if request.word(b"chimera", b"") != messages.VERSION:
            raise UsageError(
                f"this sandbox speaks version {messages.VERSION.decode()} of the control protocol; "
                "use the Chimera that started it"
            )
        verb = request.word(b"do")
        if verb in (b"exec", b"terminal") and self._is_to_pin():
            self.pause = Pause(None, b"pin")
            self.live.stop()
        if self.pause and verb != b"status":
            self._waiting[connection] = request
            return
        if verb == b"exec":
            connection.visit = ExecHandler(self.live, self.porter, connection, request)
        elif verb == b"stop":
            self.live.stop()
        elif verb == b"pause":
            self._begin_pause(connection, request)
        elif verb == b"terminal":
            self._give_terminal(connection)
        elif verb == b"status":
            connection.send(b"status", self._status())
        elif verb == b"policy" and self.live.box.oversight:
            connection.send(b"policy", self._amend(request))
        else:
            raise UsageError(f"there is no request {text.quote(verb)}")
        if verb not in (b"exec", b"stop", b"pause"):
            connection.finish()

    def _is_to_pin(self) -> bool:
        """A pin holds from the next start, which must cost no guest anything."""
        live = self.live
        if not (self._can_pause and live.autopin) or self.pause or live.is_over:
            return False
        live.autopin.check()
        if not live.autopin.is_pending or self._visits():
            return False
        from chimera.supervisor import pinning

        return pinning.can_restart(live)

    def _begin_pause(self, connection: ControlConnection, request: Message) -> None:
        reason = request.word(b"reason", b"pause")[:_LONGEST_REASON]
        if not self._can_pause:
            from chimera.control.suspend import refuse_one_off

            raise refuse_one_off(self.live.workspace.id, text.show(reason))
        if self.live.is_over:  # The workspace is about to be free.
            return
        self.pause = Pause(connection, reason)
        self.live.stop()

    def _give_terminal(self, connection: ControlConnection) -> None:
        ends = [self.live.box.engine.new_terminal()]
        try:
            fcntl.ioctl(ends[0], _TIOCSPTLCK, bytes(4))
            ends.append(fcntl.ioctl(ends[0], _TIOCGPTPEER, os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC))
            connection.send(b"terminal", fds=ends)
        finally:
            for fd in ends:
                os.close(fd)

    def _visits(self) -> list[ExecHandler]:
        return [each.visit for each in self.connections if each.visit and not each.visit.is_over]

    def _status(self) -> list[tuple[bytes, bytes]]:
        live = self.live
        return [
            (b"id", live.workspace.id.encode()),
            (b"pid", b"%d" % os.getpid()),
            (b"engine", live.box.engine.name.encode()),
            (b"since", b"%d" % self._since),
            (b"running", b"%d" % (len(self._visits()) + (not live.is_warm))),
            (b"warm", b"%d" % live.is_warm),
            (b"kept", b"%d" % live.keeps),
            *[(b"paused", b"1")] * self.is_pausing,
            (b"policy", jsontext.dumps(live.box.situation.policy.to_json()).encode()),
            *[(b"asking", b"1")] * (live.box.situation.policy.on_deny == "ask" and not live.asker),
        ]

    def ask(self, denial: asking.Denial, done: Callable[[str], None]) -> bool:
        """The latest client that has a user to ask. False if there is none."""
        visit = next((each for each in reversed(self._visits()) if each.can_ask), None)
        if visit:
            visit.ask(denial, done)
        return visit is not None

    def end_commands(self) -> None:
        for visit in self._visits():
            visit.cut_short()
        self.porter.close()

    def close(self) -> None:
        for connection in list(self.connections):
            connection.close()
