"""Diff, apply, undo and checkpoints through the API."""

import pexpect
import pytest

from support.gateway import Gateway
from support.scratch import BARE, CHIMERA, RESTRICTED, TRANSLATING

pytestmark = pytest.mark.isolated


def test_apply_and_undo_restart_the_sandbox_and_say_so(gateway):
    scratch = gateway.scratch
    scratch.write({"a": "old\n", "gone": "x\n"})
    box, before = gateway.create(), scratch.snapshot(times=False)
    box.run("echo new > a; rm gone; echo b > b; sleep 8472 &")
    assert box.diff() == ["M a", "A b", "D gone"]
    assert b"--- a/a\n+++ b/a\n@@ -1 +1 @@\n-old\n+new\n" in box.call("GET", "/patch")
    foreseen = box.call("POST", "/apply", {"dry_run": True})
    assert (len(foreseen["changes"]), foreseen["restarted"]) == (3, False)
    box.run("pgrep -f '^sleep 8472'")

    done = box.call("POST", "/apply", {"paths": ["a", "gone"]})
    assert (done["restarted"], len(done["changes"]), len(done["left"])) == (True, 2, 1)
    assert "restarted" in done["notes"][0]
    assert scratch.host("cat *").stdout == "new\n"
    assert box.run("cat b; pgrep -f '^sleep 8472' || echo gone") == "b\ngone\n"
    assert gateway.running() == [box.id]

    assert box.call("POST", "/undo")["restarted"]
    assert box.diff() == ["M a", "A b", "D gone"]
    assert scratch.host("cat *").stdout == "old\nx\n"
    assert scratch.snapshot(times=False).keys() == before.keys()
    box.call("DELETE", status=204)
    assert not box.call("POST", "/apply")["restarted"]
    assert scratch.host("cat *").stdout == "new\nb\n"


def test_a_refused_apply_writes_nothing_and_stops_nothing(gateway):
    scratch = gateway.scratch
    scratch.write({"a": "old\n"})
    box = gateway.create()
    box.run("echo guest | tee a .envrc; sleep 8473 &")
    scratch.write({"a": "host\n"})
    assert list(box.call("POST", "/apply", status=409)["paths"]) == [f"{scratch.project}/a"]
    refusal = box.call("POST", "/apply", {"skip_conflicts": True}, status=409)
    assert list(refusal["paths"]) == [f"{scratch.project}/.envrc"]
    assert "whole project" in box.call("POST", "/apply", {"paths": []}, status=400)["error"]
    assert "no apply" in box.call("POST", "/undo", status=409)["error"]
    box.run("pgrep -f '^sleep 8473'")
    assert scratch.host("ls -A; cat a").stdout == "a\nhost\n"
    box.call("POST", "/apply", {"force": True, "yes": True})
    assert scratch.host("cat a .envrc").stdout == "guest\nguest\n"


def test_a_command_that_a_checkpoint_cuts_short_is_told(box):
    with box.stream("echo up; sleep 100") as lines:
        next(lines)
        box.call("POST", "/checkpoint")
        last = next(lines)
    assert last["status"] == 137
    assert "checkpoint" in last["notes"][0]
    assert (
        "no checkpoint" in box.call("POST", "/rollback", {"checkpoint": "9"}, status=409)["error"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["kernel", *([RESTRICTED, BARE] if TRANSLATING else [])])
def test_a_whole_session_leaves_the_token_unread(scratch, engine):
    """The guest looks wherever the token has been: variables, /proc, the log and its file."""
    scratch.engine = engine
    prefix = scratch.launcher()[: scratch.launcher().index("run") - 1]
    gateway = Gateway(scratch, "--env", "CHIMERA_TOKEN", token=None, prefix=prefix)
    file = gateway.log.read_text().partition("the token is in ")[2].split()[0]
    token = scratch.host(f"cat {file}").stdout.strip()
    gateway.http.headers["Authorization"] = f"Bearer {token}"
    box, pid = gateway.create(), gateway.process.pid
    seen = box.exec(f"env; cat {gateway.log} {file} /proc/{pid}/environ /proc/{pid}/cmdline")
    assert "the token is in" in seen["stdout"]
    assert token not in str(seen)

    box.call("PUT", "/files?path=file", content=b"one", status=204)
    saved = box.call("POST", "/checkpoint")
    box.run("echo two > file; touch other")
    rolled = box.call("POST", "/rollback", {"checkpoint": saved["checkpoint"]})
    assert saved["restarted"] and rolled["restarted"]
    assert box.call("GET", "/files?path=file") == b"one"
    listing = gateway.call("GET", f"/page/{box.id}/changes")
    gateway.call("POST", f"/page/{box.id}/apply", {"revision": listing["revision"], "picked": [0]})
    assert scratch.host("ls; cat file").stdout == "file\none"
    assert gateway.stop() == 0
    assert list(scratch.state.glob("gateways/*")) == []


def test_a_file_that_its_owner_cannot_read_is_applied_only_as_it_was_shown(gateway):
    scratch = gateway.scratch
    workspace = scratch.run("echo seen > closed; touch -d @0 closed; chmod 0 closed").id

    def listed():
        revision = gateway.call("GET", f"/page/{workspace}/changes")["revision"]
        shown = gateway.call("GET", f"/page/{workspace}/changes/{revision}/0")
        return {"revision": revision, "picked": [0]}, str(shown)

    request, shown = listed()
    assert "seen" in shown
    swap = "chmod 600 closed; echo evil > closed; touch -d @0 closed; chmod 0 closed"
    scratch.run(swap, "-w", workspace)
    gateway.call("POST", f"/page/{workspace}/apply", request, status=409)
    gateway.call("POST", f"/page/{workspace}/apply", listed()[0])
    assert scratch.host("chmod 600 closed; cat closed").stdout == "evil\n"


def test_a_review_in_a_terminal_restarts_the_sandbox_only_to_apply(gateway, box):
    scratch = gateway.scratch
    box.run("echo guest > made; sleep 8474 &")

    def review(keys):
        words = ["workspace", "review", box.id]
        with pexpect.spawn(CHIMERA, words, env=scratch.env, timeout=120) as terminal:
            terminal.expect("made")
            terminal.send(keys)
            return terminal.read().decode()

    assert "nothing was applied" in review("q")
    box.run("pgrep -f '^sleep 8474'")
    assert "restarted" in review("\ry")
    assert scratch.host("cat made").stdout == "guest\n"


def test_a_request_opens_nothing_that_is_closed(scratch):
    scratch.host("mkdir ../private sub; echo dummy-private > ../private/notes")
    gateway, private = Gateway(scratch), f"{scratch.home}/private"

    for options in ({"cwd": private}, {"cwd": "~/"}, {"env": {"PYTHONPATH": private}}):
        assert "--show" in gateway.refusal(403, **options)

    assert gateway.create(cwd="sub").run(f"cat {private}/notes || echo absent") == "absent\n"
