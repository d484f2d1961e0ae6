"""Decides what becomes of a guest that has tried something which the policy refuses."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import TYPE_CHECKING

from chimera import paths, text
from chimera.linux import host
from chimera.supervisor import asking
from chimera.supervisor.asking import Denial
from chimera.supervisor.denials import Denials, Refusal, describe
from chimera.walls import calls

if TYPE_CHECKING:
    from chimera.events import EventLog
    from chimera.plan import Situation
    from chimera.supervisor.questions import Questions
    from chimera.supervisor.traps import Attempt

_LOADER_NAMES = (b"ld-linux", b"ld-musl", b"ld-2.", b"ld.so")


class Referee:
    def __init__(
        self,
        situation: Situation,
        events: EventLog,
        workspace_id: str,
        *,
        in_process: bool,
        ask: asking.Ask,
        kill: Callable[[], None],
    ) -> None:
        self._at, self._events, self.workspace_id = situation, events, workspace_id
        self._in_process, self._ask, self._kill = in_process, ask, kill
        self._denials = Denials(events, workspace_id)
        self._questions: Questions | None = None
        self._killed: list[str] = []
        self.programs: Container[bytes] = frozenset(situation.policy.allow_exec)
        """Under Landlock, only those of the paths that existed at the start."""
        self.loaders: Container[bytes] = ()
        """The dynamic loaders that are known by path, and not only by name."""

    def remarks(self, *, failed: bool) -> list[str]:
        return self._denials.remarks(failed=failed) + self._killed

    def refuse_call(self, attempt: Attempt) -> None:
        name, policy = attempt.name, self._at.policy
        liftable = not attempt.by_default or calls.is_liftable(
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
        from chimera.supervisor.questions import Questions, Waiter

        self._questions = self._questions or Questions(self._ask, self._granted)
        denial = Denial(refusal.kind, refusal.subject, host.name_of(pid) if pid else "")
        self._questions.put(Waiter(denial, is_waiting, conclude))

    def _granted(self, denial: Denial, answer: str) -> None:
        self._events.write("allowed", **{denial.kind: denial.subject}, answer=answer)

    def may_run(self, pid: int | None, program: bytes) -> bool:
        """The dynamic loader runs any file that it is given, so no folder's grant covers it."""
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
