"""Serves the `exec` and `terminal` requests of the control socket."""

import fcntl
import os
from collections.abc import Callable
from functools import partial

from chimera import jsontext, text
from chimera.control import commands
from chimera.control.messages import LAST_SIGNAL, Message
from chimera.control.server import ControlConnection
from chimera.engines.failures import check_descriptors
from chimera.engines.protocol import Command, ExitStatus, ProcessListener
from chimera.errors import UsageError
from chimera.linux.loop import Loop
from chimera.policy import options
from chimera.policy.options import Policy
from chimera.supervisor import asking
from chimera.supervisor.active import ActiveSandbox
from chimera.supervisor.command import RunningCommand

_MAX_DESCRIPTOR = 65535
_TIOCSPTLCK, _TIOCGPTPEER = 0x40045431, 0x5441


class ExecHandler(ProcessListener):
    """Runs one client's command, and is killed with the client's connection."""

    def __init__(
        self, loop: Loop, sandbox: ActiveSandbox, client: ControlConnection, request: Message
    ) -> None:
        self._loop, self._sandbox, self._client = loop, sandbox, client
        self._questions: list[tuple[asking.Denial, Callable[[str], None]]] = []
        self._cut_short: list[tuple[bytes, bytes]] = []
        self.can_ask, self._is_quiet = b"asks" in request, b"quiet" in request
        fds = client.take_descriptors()
        try:
            self._command = self._spawn(request, fds)
        finally:
            for fd in fds:  # A pipe's other end must see it close when the command does.
                os.close(fd)
        client.follow(self._take, self._command.process.kill)

    def _spawn(self, request: Message, fds: list[int]) -> RunningCommand:
        sandbox = self._sandbox
        sandbox.instance.refresh(wait=False)
        numbers = request.numbers(b"fd", _MAX_DESCRIPTOR)
        argv, cwd = tuple(request.get(b"arg", ())), request.word(b"cwd")
        if not argv or not cwd.startswith(b"/"):
            raise UsageError("a command needs at least one arg, and an absolute cwd")
        if len(set(numbers)) != len(fds) or len(numbers) != len(fds):
            raise UsageError("each descriptor that is sent needs an fd field, with its own number")
        if b"policy" in request:
            _check_joining(sandbox, request)
        given, terminal = dict(zip(numbers, fds, strict=True)), request.number(b"terminal")
        check_descriptors(given)
        variables = sandbox.environment.for_request(request)
        command = Command(
            argv,
            variables.given,
            cwd,
            given,
            timeout=options.seconds(request.string(b"timeout")) if b"timeout" in request else None,
            umask=request.number(b"umask", 0o777),
            terminal=None if terminal is None else given.get(terminal),
        )
        return RunningCommand(sandbox, command, variables.withheld, self)

    @property
    def is_over(self) -> bool:
        return self._command.result is not None

    def _take(self, message: Message) -> None:
        verb = message.word(b"do")
        if verb == b"signal":
            number = message.number(b"number", LAST_SIGNAL) or 0
            self._command.process.signal(number, whole_group=b"group" in message)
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
        if self._questions:
            fields = self._questions[0][0]._asdict().items()
            self._client.send(b"ask", [(key.encode(), text.encode(value)) for key, value in fields])

    def cut_short(self, restart_reason: bytes | None) -> None:
        """The sandbox is ending, or is about to restart for that reason."""
        self._cut_short = [(b"ended", b"1")]
        if restart_reason is not None:
            self._cut_short.append((b"restarts", restart_reason))
        self._command.process.kill()

    def executed(self) -> None:
        if not self._is_quiet:
            self._client.send(b"started", [(b"pid", b"%d" % self._command.process.pid)])

    def stopped(self, number: int) -> None:
        self._client.send(b"stopped", [(b"signal", b"%d" % number)])

    def ended(self, result: ExitStatus) -> None:
        command = self._command
        assert command.result
        if not self._cut_short:
            self._sandbox.follow_host()
        for _, done in self._questions:
            self._loop.after(0, partial(done, asking.NO))
        self._questions.clear()
        if command.failure:
            self._client.send(b"failed", commands.failed_fields(command.failure, command.result))
        else:
            fields = commands.exited_fields(command.process.pid, command.result)
            self._client.send(b"exited", fields + self._cut_short)
        self._client.finish()


def _check_joining(sandbox: ActiveSandbox, request: Message) -> None:
    """A client that brings options gets them all, or nothing."""
    try:
        wanted = Policy.from_json(jsontext.loads(request.word(b"policy")))
    except ValueError as error:
        raise UsageError(f"the field policy is wrong: {error}") from None
    now = sandbox.spec.policy
    is_nat = now.net is None and not (now.allow_host or now.allow_http or now.asks_about_hosts)
    now = now._replace(net="nat" if is_nat else now.net, on_deny=now.on_deny or "refuse")
    merged = now.plus(wanted)._asdict()
    unlike = [
        name
        for name, value in now._asdict().items()
        if (set(value) != set(merged[name]) if isinstance(value, tuple) else value != merged[name])
    ]
    if request.string(b"engine", b"auto") not in ("auto", sandbox.started.engine):
        unlike.append("engine")
    if unlike:
        flags = text.some(list(dict.fromkeys(map(options.flag_of, unlike))))
        raise UsageError(
            f"sandbox {sandbox.id} is running, and joining it cannot change {flags}; "
            f"leave that out, or first run `chimera stop {sandbox.id}`"
        )
    if wanted.hide_patterns and (shown := sandbox.newly_matched()):
        raise UsageError(
            f"{text.show(shown[0])} has appeared since sandbox {sandbox.id} started, and is "
            f"not hidden there; use `chimera policy deny {sandbox.id} --path` and join "
            "without --hide, or stop the sandbox first"
        )


def send_terminal(sandbox: ActiveSandbox, client: ControlConnection) -> None:
    """Both ends of a new pty, which guests know as one of their own."""
    ends = [sandbox.instance.open_pty()]
    try:
        fcntl.ioctl(ends[0], _TIOCSPTLCK, bytes(4))
        ends.append(fcntl.ioctl(ends[0], _TIOCGPTPEER, os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC))
        client.send(b"terminal", fds=ends)
    finally:
        for fd in ends:
            os.close(fd)
    client.finish()
