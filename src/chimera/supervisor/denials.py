"""Logs denials, and keeps the count of them for the exit summary.

Decides what becomes of a guest that has tried something which the policy refuses.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import TYPE_CHECKING, NamedTuple

from chimera import paths, text
from chimera.isolation import syscall_rules
from chimera.linux import host
from chimera.supervisor import asking
from chimera.supervisor.asking import Denial

if TYPE_CHECKING:
    from chimera.events import EventLog
if TYPE_CHECKING:
    from chimera.engines.launcher.traps import Attempt
    from chimera.events import EventLog
    from chimera.isolation.steps import SandboxSpec
    from chimera.supervisor.asking import QuestionQueue


_MAX_COUNTED, _MAX_SHOWN = 512, 8
_SPELLED = {
    **{"call": "the system call {}", "exec": "running {}", "path": "opening {}"},
    **{"host": "a connection to {}", "request": "the request {}", "socket": "the host's socket {}"},
}
# Node tries this at every start, and does without.
_ROUTINE = ("call", "io_uring_setup")


class Refusal(NamedTuple):
    kind: str
    """A key of _SPELLED. It names the event's field that holds the subject."""
    subject: str
    rule: str
    """`default`, or the option that refuses it."""
    allow: str | None = None
    """The option or command that would allow it."""


def describe(kind: str, subject: str) -> str:
    return _SPELLED.get(kind, "{}").format(text.show(subject))


class DenialLog:
    def __init__(self, events: EventLog, workspace_id: str) -> None:
        self._events, self._id = events, workspace_id
        self._counts: dict[tuple[str, str], tuple[Refusal, int]] = {}
        """The latest comes last."""
        self._total = 0
        self._warnings: dict[bool, list[str]] = {}

    def add(self, refusal: Refusal, pid: int | None, **more: str) -> None:
        details = {refusal.kind: refusal.subject, "rule": refusal.rule, "allow": refusal.allow}
        self._events.write("denied", **details, pid=pid, **more)
        key = (refusal.kind, refusal.subject)
        self._counts[key] = (refusal, self._counts.pop(key, (refusal, 0))[1] + 1)
        if len(self._counts) > _MAX_COUNTED:
            del self._counts[next(iter(self._counts))]
        self._total += 1
        self._warnings.clear()

    def warnings(self, *, failed: bool) -> list[str]:
        """A line stays the same until what it counts happens again."""
        if failed not in self._warnings:
            self._warnings[failed] = self._sum_up(failed=failed)
        return self._warnings[failed]

    def _sum_up(self, *, failed: bool) -> list[str]:
        lines, barred = [], {}
        for key, (refusal, count) in self._counts.items():
            if refusal.kind == "call" and refusal.rule == "default" and not refusal.allow:
                if key != _ROUTINE:
                    barred[refusal.subject] = count
                    continue
            lines.append((key, f"denied {describe(*key)} {_times(count)}; {_hint(refusal)}"))
        # Programs try a socket such as D-Bus's in passing, too.
        told = [line for key, line in lines if failed or (key != _ROUTINE and key[0] != "socket")]
        shown = told[-_MAX_SHOWN:]
        if barred:
            what = f"system call{'s' * (len(barred) > 1)} {text.some(sorted(barred))}"
            shown.append(f"denied the {what} {_times(sum(barred.values()))}; no option allows that")
        if len(told) > _MAX_SHOWN:
            listing = f"chimera events {self._id} --kind denied"
            shown.append(f"{text.count(self._total, 'denial')} in all; see `{listing}`")
        return shown


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def _hint(refusal: Refusal) -> str:
    if refusal.allow:
        return f"`{refusal.allow}` allows it"
    return "no option allows that" if refusal.rule == "default" else f"{refusal.rule} refuses it"


_LOADER_NAMES = (b"ld-linux", b"ld-musl", b"ld-2.", b"ld.so")


class DenialHandler:
    def __init__(
        self,
        situation: SandboxSpec,
        events: EventLog,
        workspace_id: str,
        *,
        in_process: bool,
        ask: asking.Ask,
        kill: Callable[[], None],
    ) -> None:
        self._at, self._events, self.workspace_id = situation, events, workspace_id
        self._in_process, self._ask, self._kill = in_process, ask, kill
        self._denials = DenialLog(events, workspace_id)
        self._questions: QuestionQueue | None = None
        self._killed: list[str] = []
        self.programs: Container[bytes] = frozenset(situation.policy.allow_exec)
        """Under Landlock, only those of the paths that existed at the start."""
        self.loaders: Container[bytes] = ()
        """The dynamic loaders that are known by path, and not only by name."""

    def warnings(self, *, failed: bool) -> list[str]:
        return self._denials.warnings(failed=failed) + self._killed

    def refuse_call(self, attempt: Attempt) -> None:
        name, policy = attempt.name, self._at.policy
        liftable = not attempt.by_default or syscall_rules.is_liftable(
            name, attempt.args, self._at, in_process=self._in_process
        )
        if name in policy.deny_syscall:
            refusal = Refusal("call", name, "--deny-syscall")
        else:
            refusal = Refusal("call", name, "default", f"--allow-syscall {name}" * liftable or None)
        self.refuse(refusal, attempt.pid, attempt.settle, attempt.is_waiting if liftable else None)

    def refuse(
        self,
        refusal: Refusal,
        pid: int | None,
        settle: Callable[[bool], None],
        is_waiting: Callable[[], bool] | None = None,
        *,
        is_routine: bool = False,
    ) -> None:
        """`settle` gets whether to let it go ahead. Only with `is_waiting` is the user asked.

        Ordinary programs try what `is_routine`, so that never kills.
        """
        # Node tries this at every start, and does without it.
        is_probe = (refusal.subject, refusal.rule) == ("io_uring_setup", "default")
        on_deny = None if is_probe else self._at.policy.on_deny
        on_deny = None if is_routine and on_deny == "kill" else on_deny

        def conclude(answer: str) -> None:
            is_allowed = answer in (asking.ONCE, asking.ALWAYS)
            if not is_allowed:
                self._denials.add(refusal, pid)
            if answer == asking.KILL and not self._killed:
                why = "as --on-deny kill says" if on_deny == "kill" else "as you chose"
                what = describe(refusal.kind, refusal.subject)
                self._killed = [f"killed the sandbox for {what}, {why}"]
                self._kill()
            settle(is_allowed)

        if on_deny != "ask" or is_waiting is None:
            conclude(asking.KILL if on_deny == "kill" else asking.NO)
            return
        from chimera.supervisor.asking import QuestionQueue, Waiter

        self._questions = self._questions or QuestionQueue(self._ask, self._granted)
        denial = Denial(refusal.kind, refusal.subject, host.name_of(pid) if pid else "")
        self._questions.put(Waiter(denial, is_waiting, conclude))

    def _granted(self, denial: Denial, answer: str) -> None:
        self._events.write("allowed", **{denial.kind: denial.subject}, answer=answer)

    def may_run(self, pid: int | None, program: bytes) -> bool:
        """The dynamic loader runs any file that it is given, so no directory's grant covers it."""
        allowed = self.programs
        is_loader = program in self.loaders or paths.split(program)[1].startswith(_LOADER_NAMES)
        if program in allowed if is_loader else paths.enclosing(program, allowed):
            return True
        is_named = not program.endswith(b" (deleted)")
        allow = f"--allow-exec {text.quote(program)}" if is_named else None
        self.refuse(
            Refusal("exec", text.decode(program), "--allow-exec", allow), pid, lambda _: None
        )
        return False

    def notice_hidden(self, pid: int, cover: bytes, *, is_live: bool, **more: str) -> None:
        """Ordinary tools try such paths, and not every engine sees it, so this never kills."""
        hidden, quoted = self._at.hidden, text.quote(cover)
        if is_live:
            rule, allow = "policy deny", f"chimera policy allow {self.workspace_id} --path {quoted}"
        elif cover in hidden.state:
            return
        elif cover in hidden.credentials and cover not in self._at.policy.hide:
            rule, allow = "default", f"--show {quoted}"
        else:
            rule, allow = "--hide", None
        self._denials.add(Refusal("path", text.decode(cover), rule, allow), pid, **more)

    def notice_shadow_file(self, pid: int, path: bytes, **more: str) -> None:
        self._denials.add(Refusal("path", text.decode(path), "--guard"), pid, **more)

    def notice_socket(self, pid: int, path: bytes) -> None:
        refusal = Refusal("socket", text.decode(path), "default", f"--socket {text.quote(path)}")
        self._denials.add(refusal, pid)

    def close(self) -> None:
        if self._questions:
            self._questions.close()
