"""Checkpoints of a workspace in which no sandbox runs."""

import itertools
import json

import pytest

from chimera import ChimeraError, ConflictError, Sandbox, Workspace
from chimera.workspace import checkpoints
from integration.workspace.test_crash import stop
from support.scratch import IN_PROCESS, snapshot
from support.workspaces import path_of


def resume(workspace, script, **options):
    done = Sandbox(workspace=workspace, **options).run(
        script, shell=True, check=True, capture_output=True, text=True
    )
    return done.stdout


def begun(script, **options):
    box = Sandbox(**options)
    box.run(script, shell=True, check=True)
    return box.workspace


LOOK = "stat -c '%n %A %h %y' * closed remade/*; getfattr -d edit; chmod 700 closed; cat closed/*"


def test_a_checkpoint_is_exact_every_time_and_across_engines(entered):
    entered.write({"edit": "a", "gone": "", "remade/old": ""})
    workspace = begun(
        "echo b >> edit; setfattr -n user.tag -v 1 edit; ln edit twin; ln -s /etc link;"
        "mkfifo fifo; rm -r gone remade; mkdir remade closed;"
        "touch remade/new; echo x > closed/x; chmod 0 closed",
        engine="kernel",
    )
    changes, checkpoint = workspace.diff(), workspace.checkpoint()
    seen = resume(workspace, LOOK, engine="kernel")
    for engine in (*IN_PROCESS[:1], "kernel"):
        resume(workspace, "rm -r edit closed remade; touch gone", engine=engine)
        workspace.rollback(checkpoint)
        assert workspace.diff() == changes
        assert resume(workspace, LOOK, engine="kernel") == seen


@pytest.mark.long
@pytest.mark.parametrize("fault", ["kill", "full"])
def test_a_rollback_or_checkpoint_that_is_cut_short_is_whole_or_not_at_all(entered, fault):
    entered.write({"a": "host", "b": "host"})
    workspace = begun("echo one > a", engine="kernel")
    states = [look(entered, workspace)]
    one = workspace.checkpoint()
    resume(workspace, "echo two > a; rm b", engine="kernel")
    states.append(look(entered, workspace))
    two, reached = workspace.checkpoint(), set()
    # Most writes are those of the copy, and one is like the next.
    for count in itertools.count(0, 2):
        was_cut = stop(lambda: workspace.rollback(one), count, fault)
        reached.add((was_cut, states.index(look(entered, workspace))))
        workspace.rollback(two)
        if not was_cut:
            break
    assert reached == {(True, 1), (True, 0), (False, 0)}
    for count in itertools.count(0, 5):
        if not stop(workspace.checkpoint, count, fault):
            break
    directory = path_of(entered, workspace.id) / "checkpoints"
    for name in sorted(path.name for path in directory.iterdir())[1:]:
        workspace.rollback(name)
        assert look(entered, workspace) == states[1]


def look(scratch, workspace):
    changes, directory = workspace.diff(), path_of(scratch, workspace.id)
    manifest = json.loads((directory / "manifest.json").read_text())
    bases = sorted((directory / "bases.jsonl").read_text().splitlines())
    return changes, snapshot(directory / "tree"), bases, manifest["entries"], manifest["size"]


def test_undo_gives_no_newer_base_to_an_older_tree(entered, capfd):
    entered.write({"edit": "base\n"})
    workspace = begun("true")
    empty = workspace.checkpoint()
    resume(workspace, "echo early > edit")
    early = workspace.checkpoint()
    workspace.rollback(empty)
    entered.write({"edit": "host\n"})
    resume(workspace, "echo late >> edit; touch new")
    workspace.apply()
    workspace.rollback(early)
    assert "the host keeps what was applied" in capfd.readouterr().err
    workspace.rollback(workspace.checkpoint())
    assert "as the rollback left it" in entered.chimera("workspace", "undo", workspace.id).stderr
    assert resume(workspace, "cat *") == "early\n"
    with pytest.raises(ConflictError):
        workspace.apply()
    assert entered.host("cat *").stdout == "host\n"


def test_undo_is_as_usual_after_a_rollback_to_a_later_checkpoint(entered):
    workspace = begun("touch made")
    before = workspace.checkpoint()
    workspace.apply()
    after = workspace.checkpoint()
    workspace.rollback(before)
    workspace.rollback(after)
    workspace.undo()
    assert [change.kind for change in workspace.diff()] == ["A"]


@pytest.mark.parametrize("engine", ["kernel", *IN_PROCESS[:1]])
def test_a_checkpoint_keeps_applied_work_that_is_undone_later(entered, engine):
    entered.write({"edit": "old\n", "gone": ""})
    workspace = begun("true", engine=engine)
    empty = workspace.checkpoint()
    script = "echo work | tee -a edit > new; rm gone; mkdir fixed; touch fixed/a; chmod 500 fixed"
    resume(workspace, script + "; echo x > closed; chmod 0 closed", engine=engine)
    workspace.apply()
    resume(workspace, "echo more >> edit", engine=engine)
    view = "stat -c '%n %A' *; cat edit new; ls fixed"
    seen, checkpoint = resume(workspace, view, engine=engine), workspace.checkpoint()
    workspace.undo()
    assert resume(workspace, view, engine=engine) == seen
    for _ in range(2):
        workspace.rollback(empty)
        workspace.rollback(checkpoint)
        assert resume(workspace, view, engine=engine) == seen
    assert entered.host("echo *; cat edit").stdout == "edit gone\nold\n"
    workspace.apply()
    assert entered.host(view).stdout == seen


def test_undone_work_stays_for_as_long_as_its_checkpoint(entered, monkeypatch):
    workspace = begun("true")
    empty = workspace.checkpoint()
    resume(workspace, "echo work > new")
    workspace.apply()
    applied = workspace.checkpoint()
    workspace.rollback(empty)
    workspace.undo()
    entered.chimera("workspace", "prune")
    workspace.rollback(applied)
    assert resume(workspace, "cat new") == "work\n"
    monkeypatch.setattr(checkpoints, "MAX_CHECKPOINTS", 1)
    last = workspace.checkpoint()
    assert [each.name for each in path_of(entered, workspace.id).glob("checkpoints/*")] == [last]


def test_a_rollback_keeps_the_policy_and_the_events(entered):
    entered.write({"key": "dummy"})
    workspace = begun("touch made")
    checkpoint = workspace.checkpoint()
    resume(workspace, "true", hide="key")
    workspace.rollback(checkpoint)
    assert resume(workspace, "cat key || echo hidden") == "hidden\n"
    kinds = [event["kind"] for event in Sandbox(workspace=workspace).events()]
    assert kinds[:6] == ["start", "exit", "checkpoint", "start", "exit", "rollback"]


def test_the_oldest_go_past_the_count_or_the_disk_limit(entered, capfd, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_CHECKPOINTS", 2)
    workspace = begun("head -c 3000000 /dev/zero > big")
    assert [workspace.checkpoint() for _ in range(3)] == ["1", "2", "3"]
    assert "dropped checkpoint 1, the oldest" in capfd.readouterr().err
    for wrong in ("1", "", "../tree", "draft", "2\0"):
        with pytest.raises(ChimeraError, match="; it has 2 to 3"):
            workspace.rollback(wrong)
    resume(workspace, "true", disk="5M")
    workspace.checkpoint()
    listed = entered.chimera("workspace", "checkpoint", workspace.id, "--list", "--json").stdout
    assert [(each["id"], each["size"]) for each in json.loads(listed)] == [("4", 3000000)]


def test_checkpoints_go_with_their_workspace_and_not_before(entered):
    workspace = begun("true")
    empty = workspace.checkpoint()
    resume(workspace, "mkdir -m 0 closed")
    workspace.checkpoint()
    workspace.rollback(empty)
    entered.chimera("workspace", "prune")
    assert Workspace.open(workspace.id).diff() == []
    workspace.remove()
    assert entered.workspaces() == []


def test_a_checkpoint_that_lost_data_in_a_crash_is_suspect(entered):
    workspace = begun("echo data > made")
    saved = path_of(entered, workspace.id) / "checkpoints" / workspace.checkpoint()
    manifest = json.loads((saved / "manifest.json").read_text())
    (saved / "manifest.json").write_text(json.dumps({**manifest, "boot": "earlier"}))
    (saved / f"tree{entered.project}/made").write_text("")
    workspace.rollback("1")
    with pytest.raises(ConflictError, match="machine went down"):
        workspace.apply()
    (saved / "manifest.json").write_text("")
    with pytest.raises(ChimeraError, match="a checkpoint of workspace"):
        workspace.rollback("1")
