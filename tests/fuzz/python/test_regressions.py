"""One case for each kind of fault that the parsers have had."""

import json
import os
import tarfile
import tracemalloc

import pytest

from chimera import ChimeraError, Workspace, jsontext
from chimera.control import client
from chimera.control.commands import CommandRequest
from chimera.control.messages import Message
from chimera.network import sniffing
from chimera.policy import parsing
from chimera.policy.options import Policy
from chimera.supervisor import grants
from chimera.workspace import manifest
from chimera.workspace.archive import foreign
from fuzz.python import samples
from fuzz.python.targets import wire
from integration.workspace.test_archive import member, whole
from support.workspaces import path_of, read


@pytest.mark.parametrize("word", ["NaN", "-Infinity", "1e999"])
def test_json_has_only_finite_numbers(word):
    assert jsontext.dumps([1e308, 10**400]) == f"[1e+308,{10**400}]"
    with pytest.raises(ValueError, match="not JSON compliant"):
        jsontext.dumps([float(word)])
    with pytest.raises(ValueError, match="not finite"):
        jsontext.loads(word.encode())


def test_a_name_past_the_end_of_a_client_hello_is_no_name():
    whole_hello = wire.Tls().seeds()[0]
    before_extensions = whole_hello[:6] + (41).to_bytes(3) + whole_hello[9:]

    assert sniffing.server_name(whole_hello) == b"example.test"
    assert sniffing.server_name(before_extensions) is None


def test_a_tilde_before_a_name_that_is_not_ascii_is_part_of_the_name(entered):
    scratch = entered
    scratch.write({"~é": "dummy\n", ".git/config": "[core]\nhooksPath = ~é.d\n"})

    done = scratch.run("cat ./~é || mkdir ./~é.d; echo x > ./~é.d/pre-commit", "--hide", "~é")

    assert "dummy" not in done.stdout
    assert "hook" in Workspace.open(done.id).diff()[-1].risk


def test_a_recording_above_the_working_directory_is_a_policy_that_can_be_sent(scratch):
    given = parsing.parse(
        {"record": "../x.har"}, bytes(scratch.project), bytes(scratch.home)
    ).policy

    sent = jsontext.dumps(grants.resolve_paths(given).to_json())

    assert Policy.from_json(json.loads(sent)).record == bytes(scratch.home / "x.har")


@pytest.mark.parametrize("rule", ["a.test/" + "ü" * 800, "[2001:db8::]/5/x", "10.0.0.0/%31/"])
def test_a_rule_that_could_not_be_read_back_is_not_stored(scratch, rule):
    said = scratch.run("touch x", "--deny-http", rule, status=125).stderr

    assert "--deny-http cannot take" in said and not scratch.workspaces()


def test_a_pattern_passes_over_no_directory_for_the_length_of_its_path(scratch):
    scratch.host(f"for _ in $(seq 20); do mkdir {'a' * 250}; cd a*; done; echo dummy > .env")

    for pattern in ("**/.env", "b" * 300 + "/*"):
        assert "--hide cannot search" in scratch.run("true", "--hide", pattern, status=125).stderr


@pytest.mark.parametrize("field", [(b"timeout", b"soon"), (b"status", b"4991")])
def test_a_senseless_report_of_an_end_is_an_error(field):
    reply = Message({b"event": [b"exited"], field[0]: [field[1]]})

    with pytest.raises(ChimeraError, match="makes no sense"):
        client.outcome(reply, CommandRequest((b"x",), b"/", {}, None))


def test_a_manifest_has_a_date_that_can_be_shown():
    with pytest.raises(ValueError, match="created"):
        manifest.decode(json.dumps(samples.MANIFEST | {"created": 2**63 - 1}).encode())


def test_an_undo_takes_nothing_in_its_journal_on_trust(entered):
    entered.write({"notes": "old\n"})
    applied = Workspace.open(entered.run("echo new > notes").id)
    applied.apply()
    journal = path_of(entered, applied.id) / "undo/journal.jsonl"
    good = journal.read_text()

    for old, new in (
        ('["swap","/', '["swap","'),
        ('["file",420', '["file","420"'),
        ('["apply","', '["apply","../'),
        (good.splitlines(keepends=True)[0], ""),
        ('["sealed",[]]', "[" * 99999),
    ):
        assert old in good
        journal.write_text(good.replace(old, new))
        with pytest.raises(ChimeraError, match=r"apply journal .* is damaged"):
            applied.undo()
        assert read(entered, "notes") == "new\n"

    journal.write_text(good)
    applied.undo()
    assert read(entered, "notes") == "old\n"


def test_the_headers_of_an_archives_directories_do_not_stay_in_memory(entered, tmp_path):
    padding = {"comment": "x" * 500_000}
    directories = [member(f"tree/{n}", tarfile.DIRTYPE, pax_headers=padding) for n in range(40)]
    for name, content in (("empty.tar", whole()), ("in.tar", whole(*directories))):
        (tmp_path / name).write_bytes(content)
    Workspace.import_(tmp_path / "empty.tar")  # for its imports

    tracemalloc.start()
    try:
        arrived = Workspace.import_(tmp_path / "in.tar")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert len(os.listdir(path_of(entered, arrived.id) / "tree")) == 40
    assert peak < 8 << 20


def test_an_archives_directories_count_towards_the_limit_on_nesting(entered, tmp_path, monkeypatch):
    monkeypatch.setattr(foreign, "MAX_NESTING", 1000)
    directories = [member("tree" + "/a" * depth, tarfile.DIRTYPE) for depth in range(1, 20)]
    (tmp_path / "in.tar").write_bytes(whole(*directories))

    with pytest.raises(ChimeraError, match="nested too deeply"):
        Workspace.import_(tmp_path / "in.tar")


def test_a_base_has_a_name_that_a_directory_can_hold(entered, tmp_path):
    record = json.dumps(["/" + "a" * 256, *samples.BASES[0][1:]]) + "\n"
    (tmp_path / "in.tar").write_bytes(whole(member("bases.jsonl", content=record.encode())))

    with pytest.raises(ChimeraError, match="a name is too long"):
        Workspace.import_(tmp_path / "in.tar")


@pytest.mark.parametrize("blank", ["\x1c", "\u2003"])
def test_whatever_is_stripped_to_check_a_number_is_stripped_to_read_it(blank):
    given = {"mem": f"{blank}0.5{blank}G", "cpu": f"{blank}0.5", "pids": f"7{blank}"}

    policy = parsing.parse(given, b"/", b"/home/me").policy

    assert (policy.mem, policy.cpu, policy.pids) == (1 << 29, 0.5, 7)


def test_a_profile_that_the_locale_cannot_spell_says_so(scratch):
    scratch.write({"p.toml": 'hide = "données"\n'})
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0"}

    said = scratch.run("true", "--profile", "p.toml", env=ascii_only, status=125).stderr

    assert "line 1: hide: this locale's encoding cannot spell" in said
