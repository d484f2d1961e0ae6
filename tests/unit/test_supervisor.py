"""A sandbox's life: the state table alone, and the supervisor on an engine that runs nothing."""

import errno
import os
import signal
import threading

import pytest

from chimera import Workspace, api
from chimera.control.client import ControlClient, outcome, start
from chimera.control.commands import CommandRequest
from chimera.control.suspend import suspended
from chimera.engines import selection
from chimera.engines.protocol import Enforcement, ExitStatus, StartFailure
from chimera.errors import ProgramNotFoundError, SetupError, UsageError, WorkspaceError
from chimera.linux.loop import Loop
from chimera.policy.options import Policy, Settings
from chimera.supervisor.handles import SupervisorThread
from chimera.supervisor.state import Lifecycle, SandboxState, Trigger
from chimera.supervisor.supervisor import Supervisor
from chimera.supervisor.workspace import OwnedWorkspace
from chimera.workspace.manifest import SERVE
from chimera.workspace.store import CONTROL, Store


def after(*triggers):
    lifecycle = Lifecycle()
    for name in triggers:
        lifecycle.fire(Trigger[name])
    return lifecycle


@pytest.mark.parametrize(
    ("triggers", "state"),
    [
        ("", "STARTING"),
        ("STARTED", "RUNNING"),
        ("STARTED STOP INSTANCE_CLOSED", "STOPPED"),
        ("STARTED SUSPEND INSTANCE_CLOSED", "SUSPENDED"),
        ("STARTED SUSPEND KILLED INSTANCE_CLOSED RESUME STARTED", "RUNNING"),
        ("STOP", "STARTING"),
        ("STOP STARTED", "STOPPING"),
        ("STARTED SUSPEND STOP INSTANCE_CLOSED", "SUSPENDED"),
        ("STARTED SUSPEND INSTANCE_CLOSED STOP RESUME STARTED", "STOPPING"),
        ("STARTED SUSPEND INSTANCE_CLOSED RESUME FAILED", "STOPPING"),
    ],
)
def test_where_triggers_lead(triggers, state):
    assert after(*triggers.split()).state is SandboxState[state]


def test_the_first_reason_to_stop_is_the_cause():
    assert after("STARTED", "KILLED", "STOP").cause is Trigger.KILLED
    assert after("STARTED", "STOP", "KILLED").cause is Trigger.STOP


@pytest.mark.parametrize("triggers", ["SUSPEND", "STARTED STARTED", "STARTED STOP SUSPEND"])
def test_a_transition_that_the_table_lacks_is_an_error(triggers):
    with pytest.raises(RuntimeError, match="cannot happen"):
        after(*triggers.split())


class FakeProcess:
    pid = 7

    def __init__(self, listener):
        self._listener = listener

    def end(self, result):
        listener, self._listener = self._listener, None
        if listener:
            listener.ended(result)

    def kill(self):
        self.end(ExitStatus(signal.SIGKILL))


class FakeEngine:
    """Its own instance too. A command's name says what becomes of it."""

    whiteout_format = "overlay"
    lacking = frozenset()
    enforcement = Enforcement()
    has_ended = False

    def __init__(self, loop, policy, host, lacking):
        self._loop, self._is_open = loop, False

    def start(self, spec, workspace, hooks):
        self.log.append("start")
        if self.log.count("start") in self.failing_starts:
            raise SetupError("this host is beyond it")
        self._hooks, self._tree, self._is_open = hooks, workspace.path + b"/tree", True
        return self

    def spawn(self, command, listener):
        process, name = FakeProcess(listener), command.argv[0].decode()
        self.log.append(name)
        self._loop.after(0, lambda: getattr(self, f"_{name}")(process, listener, command))
        return process

    def _write(self, process, listener, command):
        os.makedirs(self._tree + command.cwd)
        with open(self._tree + command.cwd + b"/new", "w"):
            process.end(ExitStatus(3 << 8))

    def _missing(self, process, listener, command):
        process.end(ExitStatus(0, failure=StartFailure("execve", errno.ENOENT)))

    def _sleep(self, process, listener, command):
        listener.executed()

    def _exceed(self, process, listener, command):
        self._hooks.end()

    def stop(self):
        self.log.append("stop")

    def close(self, tidy=None):
        if self._is_open and tidy is not None:
            self._is_open = False
            self.log.append("tidy" if tidy else "close")

    def limits_hit(self):
        return []

    def _nothing(self, *_, **__):
        pass

    shortfall = refresh = flush_events = check_handler = is_guest = _nothing


@pytest.fixture
def engine(monkeypatch, tmp_path):
    (tmp_path / "home/project").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CHIMERA_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path / "home/project")
    kind = type("Engine", (FakeEngine,), {"log": [], "failing_starts": ()})
    monkeypatch.setattr(selection, "load", lambda name: kind)
    return kind


def settings(**more):
    return Settings(Policy(net="none"), engine="kernel", **more)


def request(*argv):
    return CommandRequest(argv, os.getcwdb(), {})


def one_off(program, **more):
    return Supervisor(settings(**more), request(program), print, Loop(), owns_process=True)


@pytest.fixture
def serve(engine):
    threads = []

    def started(**more):
        threads.append(SupervisorThread(settings(**more), print, request(*SERVE)))
        threads[-1].wait_until_ready()
        return threads[-1]

    yield started
    for thread in threads:
        thread.close()


def result_of(client, name):
    while (result := outcome(client.next_reply(), request(name))) is None:
        pass
    return result


def test_a_one_off_run_spawns_its_command_and_keeps_what_that_wrote(engine):
    supervisor = one_off(b"write")
    result = supervisor.run()
    assert engine.log == ["start", "write", "stop", "tidy"]
    assert (supervisor.state, result.command.status) == (SandboxState.STOPPED, 3 << 8)
    assert result.changes[-1].path == os.getcwdb() + b"/new"
    with Store().open(result.workspace_id) as workspace:
        assert workspace.try_lock()
        assert not workspace.has(CONTROL)


def test_rm_discards_the_workspace_without_tidying_it(engine):
    assert one_off(b"write", rm=True).run().workspace_id is None
    assert (engine.log[-1], Store().ids()) == ("close", [])


def test_a_program_that_never_ran_leaves_no_workspace(engine):
    with pytest.raises(ProgramNotFoundError):
        one_off(b"missing").run()
    assert (engine.log[-2:], Store().ids()) == (["stop", "close"], [])


def test_a_limit_ends_the_run_and_keeps_its_workspace(engine):
    result = one_off(b"exceed").run()
    assert (result.command.status, Store().ids()) == (signal.SIGKILL, [result.workspace_id])


def test_ctrl_c_ends_a_run_that_is_still_getting_its_workspace(engine, monkeypatch):
    monkeypatch.setattr(OwnedWorkspace, "open", lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        one_off(b"write").run()
    assert engine.log == []


def test_a_descriptor_that_is_closed_is_refused_before_its_number_is_used_again(engine):
    os.close(closed := os.dup(2))
    command = request(b"write")._replace(fds={closed: closed})
    with pytest.raises(UsageError, match="not open"):
        Supervisor(settings(), command, print, Loop()).run()
    with pytest.raises(UsageError, match="not open"):
        api.run_in_foreground(settings(), api.ForegroundCommand(["write"], pass_fds=[closed]))
    assert engine.log == []


def test_a_command_that_is_given_a_directory_is_neither_spawned_nor_logged(engine, serve):
    thread, directory = serve(), os.open(".", os.O_RDONLY)
    with thread.connect() as client, pytest.raises(SetupError, match="is a directory"):
        start(client, request(b"write")._replace(fds={0: directory}))
        client.next_reply()
    os.close(directory)
    with Workspace.open(thread.id).events() as events:
        assert (engine.log, list(events.more())) == (["start"], [])


def test_a_failed_start_stores_no_option_and_loses_no_work(engine):
    kept = one_off(b"write").run().workspace_id
    engine.failing_starts = (2, 3)
    for more in ({}, {"workspace": kept, "name": "renamed"}):
        supervisor = one_off(b"sleep", **more)
        with pytest.raises(SetupError, match="beyond it"):
            supervisor.run()
        assert (supervisor.state, Store().ids()) == (SandboxState.STOPPED, [kept])
    with Store().open(kept) as workspace:
        assert (workspace.manifest.name, workspace.manifest.command) == (None, (b"write",))


@pytest.mark.parametrize("keep", [False, True])
def test_an_unused_warm_sandbox_leaves_a_workspace_only_if_asked(serve, keep):
    thread = serve()
    if keep:
        thread.keep()
    thread.close()
    assert Store().ids() == ([thread.id] if keep else [])
    assert thread.result.command.status == 0


def test_a_suspension_kills_commands_and_makes_new_ones_wait(engine, serve):
    thread, said = serve(), []
    with thread.connect() as early, Store().open(thread.id) as workspace:
        start(early, request(b"sleep"))
        assert early.next_reply().word(b"event") == b"started"
        with suspended(workspace, "apply", said.append):
            assert "restarts for the apply" in result_of(early, b"sleep").warnings[0]
            late = thread.connect()
            start(late, request(b"write"))
            with thread.connect() as other:
                assert b"paused" in other.request(b"status")
            assert engine.log == ["start", "sleep", "stop", "tidy"]
    with late:
        assert result_of(late, b"write").status == 3 << 8
    assert engine.log[4:] == ["start", "write"]
    assert "and restarted" in said[0]


def test_a_stop_waits_for_the_client_that_has_the_workspace(engine, serve):
    thread = serve()
    closing = threading.Thread(target=thread.close)
    with Store().open(thread.id) as workspace, suspended(workspace, "apply", print):
        closing.start()
        closing.join(0.1)
        assert closing.is_alive()
    closing.join()
    assert (thread.kept_in, thread.result.command.status) == (thread.id, 0)


def test_a_failed_restart_keeps_what_the_client_stored(engine, serve):
    thread, said = serve(), []
    engine.failing_starts = (2,)
    with Store().open(thread.id) as workspace:
        with suspended(workspace, "rollback", said.append):
            workspace.save(workspace.manifest._replace(name="changed"))
        with pytest.raises(SetupError, match="beyond it"):
            thread.close()
        assert workspace.try_lock()
        assert workspace.manifest.name == "changed"
    assert "could not restart: this host is beyond it" in said[0]


def test_a_sandbox_that_was_started_for_one_command_is_not_suspended(engine):
    thread = SupervisorThread(settings(), print, request(b"sleep"))
    thread.wait_until_ready()
    try:
        with Store().open(thread.id) as workspace:
            with pytest.raises(WorkspaceError, match="one-off"), suspended(workspace, "x", print):
                pass
            with ControlClient(workspace) as client, pytest.raises(SetupError, match="one-off"):
                client.request(b"pause")
        assert engine.log == ["start"]
    finally:
        thread.close()
