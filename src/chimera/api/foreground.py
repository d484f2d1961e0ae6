"""A sandbox in the foreground of this process: what `chimera run`, `exec` and `serve` do.

A command gets this process's standard streams, terminal and signals, as if a shell had started it.
So these functions take over the signal handlers while they run, and need the main thread.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from chimera import paths, text
from chimera.api.reporter import Reporter
from chimera.api.signals import ending_signals, signal_pipe
from chimera.control.client import ControlClient
from chimera.control.commands import CommandRequest, CommandResult
from chimera.engines import failures, selection
from chimera.errors import UsageError
from chimera.linux import host
from chimera.linux.loop import Loop
from chimera.policy.options import Settings
from chimera.policy.visibility.closed import Visibility
from chimera.supervisor.supervisor import RunResult, Supervisor
from chimera.workspace import store
from chimera.workspace.manifest import SERVE

if TYPE_CHECKING:
    from chimera.syscalls import SystemCalls

_SHELL_SYNTAX = str.maketrans(dict.fromkeys("\"'`;|&<>()=", " "))
_MAX_WORDS_SEARCHED = 200
_MAX_NAMES_LISTED = 30


class ForegroundCommand(NamedTuple):
    """A command to run on this process's terminal."""

    args: Sequence[str | bytes]
    env: Mapping[bytes, bytes] | None = None
    """Its variables, if not this process's. The policy withholds the same ones."""
    pass_fds: Iterable[int] = ()
    """The descriptors that it gets besides 0, 1 and 2."""
    listed_as: Sequence[str | bytes] | None = None
    """What listings call it, if `args` has words that the user did not type."""


class KeptWorkspace(NamedTuple):
    """The workspace that a sandbox has left behind."""

    id: str
    summary: str
    """Its changes, in one line."""
    command: tuple[bytes, ...]
    """The command that ran, with placeholders for the values of --secret."""


class ForegroundResult(NamedTuple):
    """How a command or a sandbox in the foreground has ended."""

    returncode: int
    """The exit status, or the negated number of the signal that killed it."""
    timeout: float | None
    """The time limit, if it was hit."""
    interrupted: bool
    """The user typed Ctrl-C."""
    warnings: list[str]
    """Of limits that were hit and of denials."""
    joined: bool = False
    """It ran in a sandbox that was already running, and that goes on."""
    hints: Sequence[str] = ()
    """If it failed in a sandbox of its own: what was kept from it, and the options for that."""
    workspace: KeptWorkspace | None = None


def run_in_foreground(
    settings: Settings,
    command: ForegroundCommand,
    *,
    system_calls: "SystemCalls | None" = None,
    reporter: Reporter | None = None,
) -> ForegroundResult:
    """Run a command in a new sandbox, or in the one that is running in the settings' workspace.

    Under `--on-deny ask`, the user is asked on the terminal. With `system_calls`, no sandbox is
    joined and nobody is asked.
    """
    reporter = reporter or Reporter()
    request = _request(command, host.working_directory())._replace(handler=system_calls)
    if system_calls is None:
        if joined := _run_joined(settings, request):
            return _result(joined)._replace(joined=True)
        if _asks(settings):
            return _run_asking(settings, request, reporter.warn)
    supervisor = Supervisor(
        settings, request, reporter.warn, Loop(), owns_process=True, progress=reporter
    )
    return _ended(supervisor.run(), request)


def exec_in_foreground(
    sandbox: str,
    command: ForegroundCommand,
    *,
    cwd: bytes | None = None,
    env: Iterable[bytes] = (),
    timeout: float | None = None,
) -> ForegroundResult:
    """Run a command in the running sandbox of that id or name.

    Each of `env` passes a withheld variable or sets one, as `--env` does.
    """
    from chimera.api.terminal.attach import AttachedCommand

    request = _request(command, cwd or host.working_directory())._replace(timeout=timeout)
    fields = [(b"pass", entry) for entry in env]
    with store.Store().open(sandbox) as workspace:
        result = AttachedCommand(lambda: ControlClient(workspace), request, fields).run()
    return _result(result)._replace(joined=True)


def serve_in_foreground(
    settings: Settings, ready: Callable[[str], None], *, warn: Callable[[str], None] = text.say
) -> ForegroundResult:
    """Run a sandbox with no command, until it is stopped or one of `ending_signals` comes.

    `ready` gets its id once it takes commands. The `returncode` is 0 unless it was killed.
    """
    loop, request = Loop(), CommandRequest(SERVE, host.working_directory(), {})
    supervisor = Supervisor(settings, request, warn, loop, owns_process=True)
    with signal_pipe(ending_signals()) as signalled:
        loop.watch(signalled, lambda _: supervisor.stop())
        result = supervisor.serve(ready)
        return _result(result.command)._replace(workspace=_kept(result, ()))


def check_handler_support(settings: Settings) -> None:
    """Raise unless this machine and the settings' engine can run with `system_calls`."""
    selection.candidates(settings.engine, has_handler=True)


def _request(command: ForegroundCommand, cwd: bytes) -> CommandRequest:
    argv = tuple(map(os.fsencode, command.args))
    if not argv:
        raise UsageError("the command is empty; give at least a program")
    listed = tuple(map(os.fsencode, command.listed_as or argv))
    fds = {fd: fd for fd in (0, 1, 2, *command.pass_fds)}
    failures.check_descriptors(fds)
    return CommandRequest(argv, cwd, fds, command.env, listed_as=listed, typed=listed[1:])


def _run_joined(settings: Settings, request: CommandRequest) -> CommandResult | None:
    """None unless a sandbox is running in the settings' workspace."""
    if settings.workspace is None:
        return None
    with store.Store().open(settings.workspace) as workspace:
        if not workspace.has(store.CONTROL):
            return None
        from chimera.api.terminal.attach import AttachedCommand
        from chimera.supervisor.handles import join

        joined = join(workspace, settings)
    if joined is None:
        return None
    if not joined.keeps:
        raise UsageError(
            f"sandbox {joined.id} is running with --rm, so what this command writes would be "
            f"discarded; if that is fine, use `chimera exec {joined.id}`"
        )
    return AttachedCommand(joined.connect, request, joined.fields).run()


def _asks(settings: Settings) -> bool:
    """Whether denials go to the user, by the options given or by those that were stored."""
    reference = settings.from_ if settings.workspace is None else settings.workspace
    if settings.policy.on_deny or reference is None:
        return settings.policy.on_deny == "ask"
    if settings.from_ is not None:
        from chimera import remote

        if remote.is_outside(store.Store(), settings.from_):
            return False  # Asking is a grant, which does not travel.
    with store.Store().open(reference) as workspace:
        return workspace.manifest.policy.on_deny == "ask"


def _run_asking(
    settings: Settings, request: CommandRequest, warn: Callable[[str], None]
) -> ForegroundResult:
    """The guest must not have the terminal, so this process is a client of its own sandbox."""
    from chimera.api.terminal.attach import AttachedCommand
    from chimera.supervisor.handles import SupervisorThread

    thread = SupervisorThread(settings, warn, request._replace(fds={}), sums_up=True)
    thread.wait_until_ready()
    try:
        result = AttachedCommand(thread.connect, request, ()).run()
    finally:
        thread.close()
    assert thread.result
    return _ended(thread.result._replace(command=result), request)


def _result(result: CommandResult) -> ForegroundResult:
    returncode = os.waitstatus_to_exitcode(result.status)
    return ForegroundResult(returncode, result.timeout, result.interrupted, list(result.warnings))


def _ended(run: RunResult, request: CommandRequest) -> ForegroundResult:
    """For a command whose sandbox has ended with it."""
    result, words = run.command, request.listed_as or request.argv
    has_failed = result.status or result.timeout
    hints = list(_hints(result, run.closed, words)) if has_failed else []
    return _result(result)._replace(hints=hints, workspace=_kept(run, words))


def _kept(run: RunResult, words: tuple[bytes, ...]) -> KeptWorkspace | None:
    if not run.workspace_id:
        return None
    line = "no changes"
    if run.changes:
        from chimera.workspace.review import summary

        line = summary.one_line(run.changes, run.project, run.workspace_id)
    if through := list(map(text.show, run.written_through)):
        line += f", not counting what went straight to --rw {text.some(through, 3)}"
    return KeptWorkspace(run.workspace_id, line, run.conceal(words))


def _hints(
    result: CommandResult, closed: Visibility | None, words: tuple[bytes, ...]
) -> Iterator[str]:
    if names := [text.quote(name) for name in result.withheld]:
        listed = text.some(names, _MAX_NAMES_LISTED)
        yield f"withheld variables: {listed}; pass one with --env {names[0]}"
    if closed:
        yield _closed_hint(closed, words)
    if hidden := list(map(_from_home, result.credentials)):
        listed = text.some(hidden, _MAX_NAMES_LISTED)
        yield f"hidden credentials: {listed}; reveal one with --show {hidden[0]}"


def _closed_hint(visibility: Visibility, words: tuple[bytes, ...]) -> str:
    """Names a path if the command has one, be it inside a script or behind a symlink."""
    state = os.path.realpath(store.location())
    candidates = os.fsdecode(b" ".join(words)).translate(_SHELL_SYNTAX).split()
    for word in candidates[:_MAX_WORDS_SEARCHED]:
        path = os.path.realpath(os.path.expanduser(os.fsencode(word.replace("$HOME/", "~/"))))
        if os.path.exists(path) and not (visibility.shows(path) or paths.within(path, state)):
            return f"{_from_home(path)} is closed to guests; --show {_from_home(path)} opens it"
    return "of homes and drives, guests see only the project and its tools; --show PATH opens more"


def _from_home(path: bytes) -> str:
    home = host.home().rstrip(b"/") + b"/"
    return "~/" + text.quote(path[len(home) :]) if path.startswith(home) else text.quote(path)
