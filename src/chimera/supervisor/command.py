"""One command in a sandbox, be it a one-off run's or a client's: from its start to its result."""

import errno
import os

from chimera import text
from chimera.control.commands import CommandResult
from chimera.engines.protocol import (
    Command,
    ExitStatus,
    GuestProcess,
    ProcessListener,
    StartFailure,
)
from chimera.supervisor.active import ActiveSandbox


class RunningCommand(ProcessListener):
    """Spawns a command under the sandbox's time limit, and logs its end.

    `listener` hears all that the engine reports. By `ended`, `result` is there.
    """

    def __init__(
        self,
        sandbox: ActiveSandbox,
        command: Command,
        withheld: list[bytes],
        listener: ProcessListener,
    ) -> None:
        self._sandbox, self._withheld, self._listener = sandbox, withheld, listener
        limits = [
            each for each in (sandbox.spec.policy.timeout, command.timeout) if each is not None
        ]
        self._command = command._replace(timeout=min(limits, default=None))
        self._old_warnings = sandbox.hooks.warnings(failed=True) if sandbox.spec.is_warm else []
        self.result: CommandResult | None = None
        self.failure: StartFailure | None = None
        """Why the program never ran. The result then has only warnings to give."""
        self.process = sandbox.spawn(self._command, self)

    def started(self, process: GuestProcess) -> None:
        self._listener.started(process)

    def executed(self) -> None:
        self._listener.executed()

    def terminal_signalled(self, number: int) -> None:
        self._listener.terminal_signalled(number)

    def stopped(self, number: int) -> None:
        self._listener.stopped(number)

    def ended(self, result: ExitStatus) -> None:
        sandbox, self.failure = self._sandbox, result.failure
        if result.failure:
            sandbox.count_failure()
            warnings = self._new_warnings(failed=True) + self._why_missing(result.failure)
        else:
            code = os.waitstatus_to_exitcode(result.status)
            sandbox.hooks.flush_events()
            sandbox.events.write(
                "exit", status=code, timeout=result.timed_out, pid=self.process.pid
            )
            warnings = self._new_warnings(failed=code != 0) + sandbox.pin_warnings()
        self.result = CommandResult(
            status=result.status,
            timeout=self._command.timeout if result.timed_out else None,
            withheld=self._withheld,
            credentials=sandbox.spec.hidden.credentials,
            warnings=warnings,
        )
        self._listener.ended(result)

    def _new_warnings(self, *, failed: bool) -> list[str]:
        warnings = self._sandbox.hooks.warnings(failed=failed)
        return [each for each in warnings if each not in self._old_warnings]

    def _why_missing(self, failure: StartFailure) -> list[str]:
        """For a program that the host may well have."""
        spec, name = self._sandbox.spec, self._command.argv[0]
        if failure.errno != errno.ENOENT:
            return []
        if spec.policy.rootfs:
            return [f"it and its loader must be in --rootfs {text.show(spec.policy.rootfs)}"]
        if spec.policy.only:
            return ["--only must show it and its loader, as `--profile cell` does for the system's"]
        program = os.path.realpath(os.path.join(self._command.cwd, name))
        if b"/" in name and os.path.isfile(program) and not spec.hidden.visibility.shows(program):
            return [f"it leads to a closed path; --show {text.quote(program)} opens that"]
        return []
