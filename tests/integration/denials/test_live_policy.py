"""`chimera policy`."""

import json

import pytest

from support.denials import events
from support.scratch import IN_PROCESS


def policy(scratch, sandbox, action, *places, **options):
    flags = [word for place in places for word in ("--path", place)]
    return scratch.chimera("policy", action, sandbox.id, *flags, **options)


def readable(guest, *names):
    return guest.ask(f"for each in {' '.join(names)}; do cat $each 2>/dev/null || :; done").split()


@pytest.mark.core
def test_a_denial_hides_from_the_next_open_on_and_loses_nothing(each_engine):
    scratch = each_engine
    scratch.write(
        {"seen": "seen\n", "edited": "old\n", "up/notes/inner": "inner\n", "free": "free\n"}
    )
    (scratch.project / "link").symlink_to("seen")
    before = scratch.snapshot()
    guest = scratch.start()
    guest.ask("echo edited > edited; mkdir -p new/made; echo made > new/made/file; ln -s up own")
    names = ("link", "seen", "edited", "own/notes/inner", "new/made/file", "free")
    everything = ["seen", "seen", "edited", "inner", "made", "free"]
    assert readable(guest, *names) == everything

    said = policy(scratch, guest, "deny", "link", "edited", "own/notes", "new/made").stderr
    assert ("only the runtime enforces" in said) == (scratch.engine in IN_PROCESS)
    assert readable(guest, *names) == ["free"]
    attacks = (
        *("echo x > edited", "rm -f edited", "mv edited other", "mv free edited", "ln seen hard"),
        *("chmod 777 edited", "ls up/notes", "touch up/notes/x", "mv up moved", "mv new moved"),
        "rm -r new",
    )
    for attack in attacks:
        assert guest.ask(f"({attack}) 2>/dev/null || echo refused") == "refused\n", attack
    shown = json.loads(scratch.chimera("policy", "show", guest.id, "--json").stdout)
    assert len(shown["denied"]) == 4
    assert shown["enforced"] == ("runtime" if scratch.engine in IN_PROCESS else "kernel")

    policy(scratch, guest, "allow", "seen")
    assert readable(guest, *names) == ["seen", "seen", "free"]
    policy(scratch, guest, "reset")
    assert readable(guest, *names) == everything
    guest.ask("mv new newer; mv newer new")
    policy(scratch, guest, "deny", "edited", "new")
    guest.finish()
    assert scratch.diff(guest.id) == ["M edited", "A new", "A new/made", "A new/made/file", "A own"]
    assert scratch.snapshot() == before
    assert scratch.run("cat edited new/made/file", "-w", guest.id).stdout == "edited\nmade\n"
    assert len(events(scratch, guest.id, "policy")) == 10


@pytest.mark.core
def test_a_guest_that_is_inside_already_is_shut_out_too(each_engine):
    scratch = each_engine
    scratch.write(
        {"top/a": "a\n", "top/mid/b": "b\n", "top/mid/low/c": "c\n", "top/mid/low/d/e": "e"}
    )
    guest = scratch.start()
    guest.tell("exec 7< top; cd top/mid/low")
    names = ("../../a", "../b", "c", "d/e", "/proc/self/fd/7/a", "/proc/self/cwd/c")
    assert readable(guest, *names) == ["a", "b", "c", "ea", "c"]
    assert "inside" not in policy(scratch, guest, "deny", "top").stderr
    assert readable(guest, *names) == []
    policy(scratch, guest, "reset")
    assert readable(guest, *names) == ["a", "b", "c", "ea", "c"]


def test_a_denial_outlasts_the_host_replacing_the_file_and_covers_grants(each_engine):
    scratch = each_engine
    scratch.write({"secret": "old\n", "shared/file": "shared\n"})
    served = scratch.serve("--rw", "shared")
    policy(scratch, served, "deny", "secret", "shared/file")
    scratch.host("echo new > next; mv next secret")
    script = "cat secret shared/file || true; echo x > shared/file || true"
    assert scratch.exec(served, script).stdout == ""
    policy(scratch, served, "reset")
    assert scratch.exec(served, "cat secret shared/file").stdout == "new\nshared\n"


def test_a_guest_cannot_divert_a_denial_with_a_symlink(each_engine):
    scratch = each_engine
    scratch.write({"real/secret": "secret\n", "decoy/secret": ""})
    (scratch.project / "link").symlink_to("real")
    guest = scratch.start()
    guest.ask("ln -sfn decoy link")
    policy(scratch, guest, "deny", "link/secret")
    assert readable(guest, "real/secret") == []


def test_allow_and_reset_lift_only_live_denials(scratch):
    scratch.write({"hidden": "hidden\n", "folder/inner": "inner\n"})
    guest = scratch.start("--hide", "hidden")
    assert "is hidden already" in policy(scratch, guest, "deny", "hidden").stderr
    assert "allow lifts nothing else" in policy(scratch, guest, "allow", "hidden", status=2).stderr
    policy(scratch, guest, "deny", "folder/inner", "folder")
    assert "stays denied, as part of" in policy(scratch, guest, "allow", "folder/inner").stderr
    assert "as part of" in policy(scratch, guest, "allow", "folder/inner", status=2).stderr
    assert policy(scratch, guest, "show").stdout.splitlines() == [
        f"--hide {scratch.project}/hidden",
        f"deny --path {scratch.project}/folder",
    ]
    policy(scratch, guest, "reset")
    assert readable(guest, "hidden", "folder/inner") == ["inner"]

    for path, reason in (("missing", "cannot find"), ("/", "narrower"), ("/proc/1", "narrower")):
        assert reason in policy(scratch, guest, "deny", "folder", path, status=2).stderr
    assert "needs --path" in policy(scratch, guest, "deny", status=2).stderr
    assert readable(guest, "folder/inner") == ["inner"]
    guest.finish()
    assert policy(scratch, guest, "show").stdout == f"--hide {scratch.project}/hidden\n"
    assert "no sandbox is running" in policy(scratch, guest, "deny", "folder", status=1).stderr


@pytest.mark.parametrize("each_engine", IN_PROCESS[:1], indirect=True)
def test_strict_refuses_a_denial_that_only_the_runtime_enforces(each_engine):
    each_engine.write({"file": "file\n"})
    guest = each_engine.start("--strict")
    assert "--strict refuses" in policy(each_engine, guest, "deny", "file", status=1).stderr
    assert policy(each_engine, guest, "show").stdout == "--strict\n"


@pytest.mark.root
def test_root_is_shut_out_too(each_engine):
    each_engine.write({"file": "file\n", "folder/inner": "inner\n", "folder/a/b/c": "c\n"})
    guest = each_engine.start()
    guest.tell("cd folder/a/b")
    guest.ask("true")
    policy(each_engine, guest, "deny", "file", "folder")
    project = each_engine.project
    assert readable(guest, f"{project}/file", f"{project}/folder/inner", "../../inner", "c") == []
    policy(each_engine, guest, "reset")
    assert readable(guest, f"{project}/file", "../../inner") == ["file", "inner"]
