"""Checkpoint, rollback, apply and undo stop a running sandbox, and restart it under its id."""

import asyncio
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

import pytest

from chimera import AsyncSandbox, ChimeraError, ConflictError, Sandbox
from chimera.control import suspend
from chimera.workspace.store import Store
from support import canaries
from support.scratch import eventually

RESTARTED = "and restarted, so its processes have ended"


def said(box, script):
    return box.run(script, shell=True, check=True, stdout=PIPE, text=True).stdout


@pytest.mark.slow
def test_another_process_rolls_back_and_applies_under_serve(each_engine):
    scratch, mark = each_engine, canaries.marker()
    scratch.write({"edit": "0\n", "gone": "", "folder/a": ""})
    box = scratch.serve("--name", "job")
    scratch.exec(box, f"echo 1 >> edit; rm gone; sleep {mark} >/dev/null 2>&1 &")
    eventually(lambda: canaries.sleepers(mark))
    taken = scratch.chimera("workspace", "checkpoint", "job")
    assert (taken.stdout, canaries.sleepers(mark)) == ("1\n", [])
    assert f"sandbox {box.id} was stopped for the checkpoint {RESTARTED}" in taken.stderr
    scratch.exec(box, "echo 2 >> edit; touch gone later; rm -r folder")
    assert RESTARTED in scratch.chimera("workspace", "rollback", "job", "1").stderr
    seen = scratch.exec(box, "cat edit; echo * folder/* $CHIMERA_WORKSPACE").stdout
    assert seen == f"0\n1\nedit folder folder/a {box.id}\n"
    assert RESTARTED in scratch.apply(box.id).stderr
    assert scratch.host("cat edit; echo *").stdout == "0\n1\nedit folder\n"
    scratch.exec(box, "echo 3 >> edit")
    assert (scratch.diff(box.id), box.poll()) == (["M edit"], None)


@pytest.mark.parametrize("rm", [False, True])
def test_from_python_with_or_without_rm(entered, capfd, rm):
    entered.write({"edit": "0"})
    before = canaries.held()
    with Sandbox(rm=rm, env={"SET": "kept"}, hide="edit.key", timeout=99) as box:
        first, empty = box.id, box.checkpoint()
        said(box, "printf 1 >> edit")
        one = box.checkpoint()
        box.rollback(empty)
        assert said(box, "cat edit; printf $SET") == "0kept"
        box.rollback(one)
        box.workspace.apply()
        assert (entered.project / "edit").read_text() == "01"
        box.workspace.undo()
        assert ((entered.project / "edit").read_text(), said(box, "cat edit")) == ("0", "01")
        reasons = [event["reason"] for event in box.events() if event["kind"] == "restart"]
        assert reasons == ["checkpoint", "checkpoint", "rollback", "rollback", "apply", "undo"]
        assert (box.id, len(box.events("start"))) == (first, 3)
    assert capfd.readouterr().err.count(RESTARTED) == 6
    assert entered.workspaces() == ([] if rm else [first])
    assert canaries.held() <= before


@pytest.mark.parametrize("rm", [False, True])
def test_a_host_edit_is_a_conflict_after_a_rollback_too(entered, rm):
    entered.write({"edit": "base\n"})
    with Sandbox(rm=rm) as box:
        empty = box.checkpoint()
        said(box, "echo guest > edit")
        early = box.checkpoint()
        box.rollback(empty)
        entered.write({"edit": "host\n"})
        said(box, "echo later > edit")
        box.rollback(early)
        with pytest.raises(ConflictError):
            box.workspace.apply()
        assert (said(box, "cat edit"), entered.host("cat edit").stdout) == ("guest\n", "host\n")


def test_a_running_command_is_told_why_it_was_killed(entered, capfd):
    async def main():
        async with AsyncSandbox(rm=True) as box:
            process = await box.create_subprocess_exec("sleep", "600")
            checkpoint = await box.checkpoint()
            assert await process.wait() == -signal.SIGKILL
            await box.run(["touch", "made"], check=True)
            await box.rollback(checkpoint)
            await box.run(["test", "!", "-e", "made"], check=True)

    asyncio.run(main())
    assert "killed, since the sandbox restarts for the checkpoint" in capfd.readouterr().err


def test_commands_that_come_meanwhile_wait(entered):
    with Sandbox(rm=True) as box, ThreadPoolExecutor(4) as pool:
        checkpoints = [pool.submit(box.checkpoint) for _ in range(3)]
        statuses = set()
        while not all(each.done() for each in checkpoints):
            statuses.add(box.run(["true"]).returncode)
        assert sorted(each.result() for each in checkpoints) == ["1", "2", "3"]
        assert statuses <= {0, -signal.SIGKILL}
        assert said(box, "echo up") == "up\n"


def test_what_needs_no_restart_gets_none(entered):
    with Sandbox() as box, box.popen(["cat"], stdin=PIPE) as process:
        said(box, "touch made")
        assert len(box.workspace.apply(dry_run=True).changes) == 1
        for refused in (box.workspace.undo, lambda: box.rollback("1"), lambda: box.rollback(1)):
            with pytest.raises(ChimeraError, match=r"no apply|none has been|is the string"):
                refused()
        assert process.poll() is None


def test_an_apply_that_has_a_conflict_stops_nothing(entered):
    entered.write({"edit": "base\n"})
    with Sandbox() as box:
        said(box, "echo guest > edit")
        box.checkpoint()
        entered.write({"edit": "host\n"})
        with pytest.raises(ConflictError, match="edit"):
            box.workspace.apply()
        assert "conflict" in entered.apply(box.id, status=1).stderr
        assert [event["reason"] for event in box.events("restart")] == ["checkpoint"]


def test_outside_a_block(entered, capfd):
    box = Sandbox()
    empty = box.checkpoint()
    said(box, "touch made")
    box.rollback(empty)
    assert (said(box, "ls"), capfd.readouterr().err) == ("", "")
    with pytest.raises(ChimeraError, match="discards its workspace"):
        Sandbox(rm=True).checkpoint()


def test_a_one_off_run_is_refused_and_goes_on(scratch):
    workspace = scratch.run("touch made").id
    scratch.chimera("workspace", "checkpoint", workspace)
    scratch.apply(workspace)
    guest = scratch.start("-w", workspace)
    for command, *more in (["apply"], ["undo"], ["checkpoint"], ["rollback", "1"]):
        refusal = scratch.chimera("workspace", command, guest.id, *more, status=1).stderr
        assert f"one-off run, which the {command} would kill" in refusal
    assert guest.ask("ls") == "made\n"


def test_a_live_denial_outlasts_the_restart(scratch):
    scratch.write({"private/key": "dummy", "lifted/key": "open"})
    box = scratch.serve()
    scratch.chimera("policy", "deny", box.id, "--path", "private", "--path", "lifted")
    scratch.chimera("policy", "allow", box.id, "--path", "lifted")
    scratch.chimera("workspace", "checkpoint", box.id)
    assert scratch.exec(box, "cat private/key lifted/key", status=1).stdout == "open"


HOLD = """
import sys
from chimera.workspace.apply.transaction import Transaction
from chimera import Workspace

def hold(*_, **__):
    print(flush=True)
    input()

Transaction.finish = hold
Workspace.open(sys.argv[1]).apply()
"""


@pytest.mark.slow
def test_it_restarts_and_finishes_the_apply_if_the_client_is_killed(scratch):
    scratch.write({"edit": "old"})
    box = scratch.serve("--rm")
    scratch.exec(box, "printf new > edit")
    client = scratch.spawn([sys.executable, "-c", HOLD, box.id])
    assert client.stdout.readline() == "\n"
    assert [row["id"] for row in json.loads(scratch.chimera("ps", "--json").stdout)] == [box.id]
    assert "is in use" in scratch.chimera("workspace", "rm", box.id, status=1).stderr
    client.kill()
    assert scratch.exec(box, "cat edit; ls -A").stdout == "newedit\n"
    scratch.chimera("workspace", "undo", box.id)
    assert scratch.host("cat edit; ls -A").stdout == "oldedit\n"


def test_a_restart_that_fails_says_why_and_keeps_the_work(kernel):
    kernel.write({"shared/fixed": ""})
    box = kernel.serve("--rw", "shared", "--ro", "shared/fixed")
    kernel.exec(box, "touch made")
    kernel.host("rm shared/fixed")
    done = kernel.chimera("workspace", "checkpoint", box.id)
    assert "stopped for the checkpoint, and could not restart: --ro" in done.stderr
    assert (done.stdout, box.wait(), kernel.diff(box.id)) == ("1\n", 125, ["A made"])


@pytest.mark.slow
def test_with_rm_every_kind_of_change_is_applied_twice_over(each_engine):
    scratch = each_engine
    scratch.write({"edit": "0", "remade/old": "", "gone/a": ""})
    box = scratch.serve("--rm")
    scratch.exec(box, "echo 1 > edit; rm -r remade; mv gone moved; mkdir remade; touch remade/new")
    scratch.host("touch ../meanwhile ../../meanwhile")
    scratch.apply(box.id)
    scratch.exec(box, "touch added; rm moved/a")
    eventually((scratch.state / "workspaces" / box.id / "witness.jsonl").exists)
    scratch.host("touch own; rm own")
    scratch.apply(box.id)
    assert scratch.host("cat edit; echo * */*").stdout == "1\nadded edit moved remade remade/new\n"


def test_the_lock_stays_with_the_client_if_the_sandbox_is_killed(entered):
    box, notes = entered.serve(), []
    entered.exec(box, "touch made")
    with Store().open(box.id) as stored, suspend.suspended(stored, "test", notes.append):
        box.kill()
        box.wait()
        assert "is in use" in entered.chimera("workspace", "rm", box.id, status=1).stderr
    assert notes == [f"sandbox {box.id} was stopped for the test, and has ended"]
    entered.apply(box.id)
    assert os.listdir() == ["made"]


def test_a_sandbox_that_is_told_to_end_waits_for_its_workspace(entered):
    box = entered.serve("--rm")
    with Store().open(box.id) as stored, suspend.suspended(stored, "test", lambda _: None):
        box.terminate()
        assert box.id in entered.chimera("ps").stdout
    assert (box.wait(), entered.workspaces()) == (0, [])
