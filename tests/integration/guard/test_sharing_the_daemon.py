"""The daemon's loop, limits and clean-up, with stand-ins for the kernel. No eBPF is loaded."""

import contextlib
import os
import pwd
import signal
import socket
import threading
import time
from unittest.mock import Mock

import pytest

from chimera.engines.protocol import GuardTarget
from chimera.errors import SetupError, UsageError
from chimera.guard import client, layout, protocol
from chimera.guard.daemon import cgroups, programs, quotas, registry, server
from chimera.supervisor import guard_link

USER = 5


@pytest.fixture
def listener(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CHIMERA_GUARD_SOCKET", "guard")
    with socket.socket(socket.AF_UNIX) as listening:
        listening.bind("guard")
        listening.listen(100)
        listening.setblocking(False)
        yield listening


@pytest.fixture
def connect(listener):
    with contextlib.ExitStack() as links:

        def connected():
            link = links.enter_context(socket.socket(socket.AF_UNIX))
            link.setblocking(False)
            link.connect("guard")
            return link

        yield connected


@pytest.fixture
def loop(listener, monkeypatch):
    """Its `go` takes one round."""
    monkeypatch.setattr(quotas, "account_of", lambda _: USER)
    monkeypatch.setattr(server, "_SWEEP_EVERY", 0.01)
    serving = server.GuardServer(Mock(sandboxes={}), listener)
    stop, stopping = os.pipe()
    serving.go = lambda: serving._round(stop)
    yield serving
    os.close(stopping)
    serving.run(stop)
    os.close(stop)


def test_a_process_that_gains_rights_goes_back_where_it_was_found(tmp_path, monkeypatch):
    plain = cgroups.ProcessStatus(9, frozenset([USER]), frozenset([USER]), 0, True)
    found, made = tmp_path / "limited", tmp_path / "limited/guard"
    made.mkdir(parents=True)
    files = [directory / "cgroup.procs" for directory in (tmp_path, found, made)]
    for file in files:
        file.touch()
    cgroup = object.__new__(cgroups.Cgroup)
    cgroup.path, cgroup._fd = bytes(made), os.open(made, os.O_RDONLY)
    states = [plain, plain, plain._replace(parent=1, capabilities=1)]
    monkeypatch.setattr(cgroups, "look_up", Mock(side_effect=states))
    monkeypatch.setattr(cgroups, "of", lambda pid, _: bytes(found if pid == 7 else tmp_path))
    with contextlib.closing(cgroup):
        cgroup._move(8, USER, bytes(tmp_path))
        assert [file.read_text() for file in files] == ["", "", ""]
        with pytest.raises(UsageError, match="not one that you may rule"):
            cgroup._move(7, USER, bytes(tmp_path))
    assert [file.read_text() for file in files] == ["", "7", "7"]


def test_a_client_waits_for_room_in_the_queue(listener, connect, monkeypatch):
    listener.listen(0)
    connect()
    with monkeypatch.context() as hasty, pytest.raises(client.GuardTimeoutError):
        hasty.setattr(client, "TIMEOUT", 0.02)
        client.GuardClient()

    def make_room(waiter):
        time.sleep(0.05)
        signal.pthread_kill(waiter, signal.SIGUSR1)
        time.sleep(0.05)
        listener.accept()[0].close()

    usual = signal.signal(signal.SIGUSR1, lambda *_: None)
    thread = threading.Thread(target=make_room, args=[threading.get_ident()])
    thread.start()
    try:
        with contextlib.suppress(client.GuardGoneError):  # The listener is not root's.
            client.GuardClient().close()
    finally:
        thread.join()
        signal.signal(signal.SIGUSR1, usual)
    listener.accept()[0].close()


def test_connections_are_accepted_in_batches_and_counted_by_payer(loop, connect, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS_EACH", 20)
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 20)
    links = [connect() for _ in range(21)]
    loop.go()
    assert b"at most 20 connections" in links[-1].recv(999)
    monkeypatch.setattr(quotas, "account_of", lambda _: quotas.ROOT)
    connect()
    loop.go()
    assert loop._held == {USER: 20, quotas.ROOT: 1}


@pytest.mark.parametrize("sent", [b"\1", protocol.message({"version": 1, "do": "sync"}), b""])
def test_every_turn_is_charged(loop, connect, sent):
    link = connect()
    loop.go()
    loop._budget.spend = Mock()
    link.send(sent) if sent else link.close()
    loop.go()
    ((account, began, now),) = (call.args for call in loop._budget.spend.call_args_list)
    assert (account, began < now) == (USER, True)


def test_a_user_over_the_budget_is_not_read_until_it_is_paid_off(loop, connect, monkeypatch):
    busy = connect()
    loop.go()
    monkeypatch.setattr(quotas, "account_of", lambda _: USER + 1)
    other = connect()
    loop.go()
    loop._budget.spend(USER, time.monotonic(), time.monotonic() + 1000)
    for link in (busy, other):
        link.send(protocol.frame(protocol.MESSAGE, b"["))
    loop.go()
    assert b"a JSON object" in other.recv(999)
    with pytest.raises(BlockingIOError):
        busy.recv(999)
    loop._budget = quotas.TimeBudget()
    loop.go()
    assert b"a JSON object" in busy.recv(999)


def test_a_user_who_keeps_the_daemon_busy_has_to_wait():
    budget = quotas.TimeBudget()
    for account in (0, 5):
        budget.spend(account, 100, 140)
    assert [budget.wait(account, 140) for account in (0, 5, 6)] == [0, 10, 0]
    assert budget.wait(5, 150) == 0


def test_a_subordinate_uid_counts_as_its_owner(tmp_path, monkeypatch):
    owner, first = pwd.getpwnam("nobody").pw_uid, 3_000_000_000
    listed = f"#\nnobody:{first}:2\n{owner}:{first + 2}:1\nroot:{first + 3}:1\nroot:{owner}:1\n"
    (tmp_path / "subuid").write_text(listed + f"no-such-user:{first + 4}:1\nnobody:0:1\n")
    monkeypatch.setattr(quotas, "SUBORDINATE_UIDS", tmp_path / "subuid")
    quotas._ranges.cache_clear()
    accounts = [quotas.account_of(uid) for uid in (0, owner, *range(first, first + 6))]
    assert accounts == [quotas.ROOT, *[owner] * 4, *[quotas.NAMELESS] * 3]


def test_users_cannot_take_roots_sandboxes():
    each = layout.MAX_SANDBOXES_EACH
    quotas.check_quota(4, [0, 1, 2] * each)
    quotas.check_quota(0, [1, 2, 3] * each + [0] * (each - 1))
    for account, accounts in ((1, [1]), (4, [1, 2, 3]), (0, [0])):
        with pytest.raises(UsageError, match="at most 128 sandboxes"):
            quotas.check_quota(account, accounts * each)


@pytest.mark.parametrize("audits", [False, True])
def test_the_tracepoints_outlast_the_daemon_only_for_a_record(audits):
    known = object.__new__(registry.GuardRegistry)
    known._programs, known._unfollow = Mock(), Mock()
    entry = registry._entry(0, audits, 1, "")
    known.sandboxes = {7: registry.GuardedSandbox(Mock(id=7, is_empty=False), Mock(), entry)}
    known._watches = {0: registry.Subscriber(layout.WATCH, Mock(), audits=True)}
    known.close()
    assert known._programs.stop_tracing.called != audits
    known._programs.unload.assert_not_called()


def test_only_a_running_sandbox_keeps_the_old_programs(tmp_path, monkeypatch):
    class Followers(list):
        close = Mock()

    monkeypatch.setattr(programs, "_pin", lambda _: tmp_path)
    monkeypatch.setattr(programs, "Map", lambda *_: Followers([layout.KEY.pack(7)]))
    for is_empty in (False, True):
        left = [Mock(id=7, is_empty=is_empty), Mock(id=8, is_empty=False)]
        monkeypatch.setattr(cgroups, "existing", Mock(return_value=left))
        assert programs.BpfPrograms._are_in_use(None, cgroups.populated(b"/")) != is_empty


@pytest.mark.parametrize("is_away", [False, True])
def test_a_refused_path_does_not_hold_up_later_changes(monkeypatch, is_away):
    daemon = Mock(is_away=False, armed=[])

    def request(do, deny=(), **_):
        if daemon.is_away:
            raise client.GuardGoneError("it has stopped")
        if "/bad" in deny:
            raise SetupError("it refuses")
        if do == "rules":
            daemon.armed = deny
        return {"cgroup": 7}

    monkeypatch.setattr(guard_link, "GuardClient", lambda _: Mock(request=request))
    monkeypatch.setattr(guard_link, "exposed_by", lambda _: None)
    spec = Mock(policy=Mock(guard=False))
    sandbox = guard_link.GuardLink(Mock(), spec, GuardTarget(1), "id", Mock(), Mock())
    sandbox.register(set())
    daemon.is_away = is_away
    with pytest.raises(SetupError):
        sandbox.deny(b"/bad", insist=False)
    with pytest.raises(client.GuardGoneError) if is_away else contextlib.nullcontext():
        sandbox.deny(b"/early", insist=False)
    daemon.is_away = False
    sandbox.deny(b"/late", insist=False)
    assert (daemon.armed, sandbox.is_armed) == (["/early", "/late"], False)
    sandbox.allow(b"/early")
    sandbox.allow(b"/bad")
    assert (daemon.armed, sandbox.is_armed) == (["/late"], True)
