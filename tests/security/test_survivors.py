"""Promise 5: no guest process outlives its sandbox."""

import os
import signal

import pytest

from chimera.linux import host
from support import canaries
from support.canaries import sleepers
from support.scratch import NO_NAMESPACES, eventually

DAEMONS = 3


@pytest.fixture
def haunted(each_engine):
    """A sandbox with processes that try to stay, and the mark that finds them."""
    mark = canaries.marker()
    each_engine.cleanup.callback(lambda: [os.kill(pid, signal.SIGKILL) for pid in sleepers(mark)])
    guest = each_engine.start()
    guest.tell(f"touch made; trap '' HUP TERM; sleep {mark} & (setsid sleep {mark} &)")
    guest.tell(f"set -m; sleep {mark} & set +m; trap - HUP TERM")
    eventually(lambda: len(sleepers(mark)) == DAEMONS, "the daemons")
    return guest, mark


@pytest.mark.core
def test_none_is_left_when_the_run_returns(haunted):
    guest, mark = haunted
    guest.tell("exit 3")
    assert guest.process.wait() == 3
    assert sleepers(mark) == []
    assert guest.process.stdout.read() == ""  # They held this pipe.


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_none_is_left_when_chimera_is_asked_to_end(each_engine, haunted, number):
    guest, mark = haunted
    guest.ask("true")
    guest.process.send_signal(number)
    assert guest.process.wait() == 128 + number
    assert sleepers(mark) == []
    assert each_engine.diff(guest.id) == ["A made"]


@pytest.mark.core
@pytest.mark.parametrize("victims", ["supervisor", "launcher", "both"])
def test_none_is_left_after_kill_9(each_engine, haunted, victims):
    guest, mark = haunted
    if (
        victims == "both"
        and each_engine.engine in NO_NAMESPACES
        and host.current().kernel < (6, 12)
    ):
        pytest.skip("a stated limit: without Landlock's scopes, init's signals need the supervisor")
    pids = canaries.children(guest.process.pid) if victims != "supervisor" else []
    pids += [guest.process.pid] if victims != "launcher" else []
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that neither can clean up for the other
        for pid in pids:
            os.kill(pid, number)
    assert guest.process.wait() != 0
    eventually(lambda: not sleepers(mark), "the end of the daemons")
    assert each_engine.diff(guest.id) == ["A made"]


def test_timeout_ends_a_command_that_will_not_listen(each_engine):
    mark = canaries.marker()
    script = f"trap '' TERM; setsid sleep {mark} & sleep {mark}"
    done = each_engine.run(script, "--timeout", "0.5", status=124)
    assert "--timeout" in done.stderr
    assert done.id
    assert sleepers(mark) == []


def test_timeout_leaves_a_quick_command_alone(each_engine):
    each_engine.run("exit 3", "--timeout", "10m", status=3)
