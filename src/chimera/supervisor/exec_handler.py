"""A command that a client has brought to a running sandbox."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from typing import TYPE_CHECKING

from chimera import jsontext, text
from chimera.control.messages import LAST_SIGNAL, Message
from chimera.engines.launcher import wire
from chimera.engines.launcher.process import Invocation, ProcessListener
from chimera.engines.launcher.stdio import Streams
from chimera.errors import UsageError
from chimera.isolation import steps
from chimera.policy import options
from chimera.policy.options import Policy
from chimera.supervisor import asking

if TYPE_CHECKING:
    from chimera.control.server import ControlConnection
    from chimera.supervisor.active import ActiveSandbox
    from chimera.supervisor.porter import StdioReopener

_HIGHEST_DESCRIPTOR = 65535
_KILLED = 9


class ExecHandler(ProcessListener):
    def __init__(
        self,
        live: ActiveSandbox,
        porter: StdioReopener,
        client: ControlConnection,
        request: Message,
    ) -> None:
        self._live, self._client = live, client
        self._owned = client.reader.take_descriptors()
        self._outputs: list[int] = []
        self._questions: list[tuple[asking.Denial, Callable[[str], None]]] = []
        self._pid = 0
        self._was_cut_short = False
        self.is_over = False
        self.can_ask, self._is_quiet = b"asks" in request, b"quiet" in request
        try:
            self._start(porter, request)
        except BaseException:
            self._release(self._owned)
            raise

    def _start(self, porter: StdioReopener, request: Message) -> None:
        live = self._live
        refreshed = live.box.begin_refresh()
        numbers = request.numbers(b"fd", _HIGHEST_DESCRIPTOR)
        argv, cwd = tuple(request.get(b"arg", ())), request.word(b"cwd")
        if not argv or not cwd.startswith(b"/"):
            raise UsageError("a command needs at least one arg, and an absolute cwd")
        if len(set(numbers)) != len(self._owned) or len(numbers) != len(self._owned):
            raise UsageError("each descriptor that is sent needs an fd field, with its own number")
        if b"policy" in request:
            _check_joining(live, request)
        given = dict(zip(numbers, self._owned, strict=True))
        asked = options.seconds(request.string(b"timeout")) if b"timeout" in request else None
        terminal = given.get(request.number(b"terminal"))  # type: ignore[arg-type]
        environment, self._withheld = _environment(live, request)
        self._streams = Streams(given)
        self._call = Invocation(
            *(argv, environment, cwd, porter.carry(self._streams, self._owned)),
            live.time_limit(asked),
            wire.SPAWN_SESSION if terminal is None else wire.SPAWN_TERMINAL,
            terminal,
            request.number(b"umask", 0o777),
        )
        self._old_remarks = set(live.warnings(failed=True))
        self._outputs = [self._keep_in_mind(fd) for fd in self._streams.outputs]
        live.box.outputs += self._outputs
        refreshed()
        self._running = live.start(self._call, self)
        self._watching = live.box.watch_soon(live.workspace)
        # A pipe's other end must see it close when the command does.
        needed = {*self._outputs, *self._streams.followed}
        self._release([fd for fd in self._owned if fd not in needed])

    def _keep_in_mind(self, output: int) -> int:
        """A descriptor of the same file that does not keep a named pipe open."""
        if not stat.S_ISFIFO(os.fstat(output).st_mode):
            return output
        self._owned.append(os.open(b"/proc/self/fd/%d" % output, os.O_PATH))
        return self._owned[-1]

    def _release(self, fds: list[int]) -> None:
        for fd in list(fds):
            if fd in self._outputs:
                self._live.box.outputs.remove(fd)
            self._owned.remove(fd)
            os.close(fd)

    def take(self, message: Message) -> None:
        verb = message.word(b"do")
        if verb == b"signal":
            number = message.number(b"number", LAST_SIGNAL) or 0
            self._running.signal(number, whole_group=b"group" in message)
        elif verb == b"answer" and message.string(b"answer") in asking.ANSWERS and self._questions:
            self._questions.pop(0)[1](message.string(b"answer"))
            self._put_question()
        else:
            raise UsageError(f"{text.quote(verb)} is neither a signal nor an answer that is due")

    def ask(self, denial: asking.Denial, done: Callable[[str], None]) -> None:
        self._questions.append((denial, done))
        if len(self._questions) == 1:
            self._put_question()

    def _put_question(self) -> None:
        for denial, _ in self._questions[:1]:
            fields = [(k.encode(), text.encode(v)) for k, v in denial._asdict().items()]
            self._client.send(b"ask", fields)

    def started(self, group: int) -> None:
        self._pid = group

    def executed(self) -> None:
        self._live.has_run = True
        if not self._is_quiet:
            self._client.send(b"started", [(b"pid", b"%d" % self._pid)])

    def stopped(self, number: int) -> None:
        self._client.send(b"stopped", [(b"signal", b"%d" % number)])

    def ended(self) -> None:
        self.is_over = True
        live, running = self._live, self._running
        live.loop.cancel(self._watching)
        if live.copies and not live.is_over:
            live.copies.check()
        self._streams.finish()
        self._release(self._owned)
        for _, done in self._questions:
            live.loop.after(0, lambda done=done: done(asking.NO))  # type: ignore[misc]
        self._questions.clear()
        if failure := running.failure:
            step = "execve" if failure.step.op == steps.OP_EXEC else failure.step.name
            fields = [(b"step", step.encode()), (b"errno", b"%d" % failure.errno)]
            warnings = [
                each for each in live.warnings(failed=True) if each not in self._old_remarks
            ]
            warnings += live.why_missing(failure, self._call)
            self._client.send(b"failed", fields + [(b"remark", text.encode(r)) for r in warnings])
        else:
            live.has_run = True
            self._report(_KILLED if running.status is None else running.status)
        self._client.finish()

    def _report(self, status: int) -> None:
        live, timed_out = self._live, self._running.timed_out
        code = os.waitstatus_to_exitcode(status)
        live.events.write("exit", status=code, timeout=timed_out, pid=self._pid)
        warnings = [
            each for each in live.warnings(failed=code != 0) if each not in self._old_remarks
        ]
        warnings += live.autopin.warnings() if live.autopin else []
        fields = [(b"status", b"%d" % status), (b"pid", b"%d" % self._pid)]
        fields += [(b"remark", text.encode(each)) for each in warnings]
        fields += [(b"timeout", b"%r" % self._call.timeout)] * timed_out
        fields += [(b"ended", b"1")] * self._was_cut_short
        if code:
            fields += [(b"withheld", name) for name in self._withheld]
            fields += [(b"hidden", path) for path in live.box.situation.hidden.credentials]
        self._client.send(b"exited", fields)

    def abandon(self) -> None:
        """The client has gone."""
        self._running.kill()

    def cut_short(self) -> None:
        """The sandbox is ending."""
        self._was_cut_short = True
        self._running.kill()


def _environment(live: ActiveSandbox, request: Message) -> tuple[dict[bytes, bytes], list[bytes]]:
    """One client's commands bring the same variables again and again."""
    given = [request.get(key, []) for key in (b"env", b"replace", b"only", b"pass")]
    if live.last_environment is None or live.last_environment[0] != given:
        callers, replaces, only, passed = given
        exact = _variables(only) if replaces else None
        live.last_environment = (given, live.environment(_variables(callers), exact, tuple(passed)))
    return live.last_environment[1]


def _variables(entries: list[bytes]) -> dict[bytes, bytes]:
    return {name: value for name, _, value in (entry.partition(b"=") for entry in entries)}


def _check_joining(live: ActiveSandbox, request: Message) -> None:
    """A client that brings options gets them all, or nothing."""
    try:
        wanted = Policy.from_json(jsontext.loads(request.word(b"policy")))
    except ValueError as error:
        raise UsageError(f"the field policy is wrong: {error}") from None
    now = live.box.situation.policy
    is_nat = now.net is None and not (now.allow_host or now.allow_http or now.asks_about_hosts)
    now = now._replace(net="nat" if is_nat else now.net, on_deny=now.on_deny or "refuse")
    merged = now.plus(wanted)._asdict()
    unlike = [
        name
        for name, value in now._asdict().items()
        if (set(value) != set(merged[name]) if isinstance(value, tuple) else value != merged[name])
    ]
    unlike += ["engine"] * (
        request.string(b"engine", b"auto") not in ("auto", live.box.engine.name)
    )
    if unlike:
        flags = text.some(list(dict.fromkeys(map(options.flag_of, unlike))))
        raise UsageError(
            f"sandbox {live.workspace.id} is running, and joining it cannot change {flags}; "
            f"leave that out, or first run `chimera stop {live.workspace.id}`"
        )
    if wanted.hide_patterns and (shown := live.newly_matched()):
        raise UsageError(
            f"{text.show(shown[0])} has appeared since sandbox {live.workspace.id} started, and is "
            f"not hidden there; use `chimera policy deny {live.workspace.id} --path` and join "
            "without --hide, or stop the sandbox first"
        )
