"""What a restart keeps of a sandbox's network."""

import json
import os

import pytest

pytestmark = [pytest.mark.isolated, pytest.mark.slow]


def test_live_rules_secrets_and_the_recording_outlast_a_restart(scratch):
    scratch.env["DUMMY_KEY"] = "dummy-value-of-some-length"
    rules = ("--allow-host", "*.example.test", "--secret", "DUMMY_KEY@api.example.test")
    box = scratch.serve(*rules, "--record", scratch.home / "calls.har")
    scratch.chimera("policy", "deny", box.id, "--host", "bad.example.test")
    scratch.chimera("policy", "allow", box.id, "--host", "other.test")

    def look():
        shown = json.loads(scratch.chimera("policy", "show", box.id, "--json").stdout)
        shown["policy"].pop("record", None)
        return shown, scratch.exec(box, "echo $DUMMY_KEY").stdout

    before, recording = look(), (scratch.home / "calls.har").stat()
    assert (len(before[0]["hosts"]), before[1][:8]) == (2, "chimera-")
    scratch.chimera("workspace", "checkpoint", box.id)
    assert look() == before
    assert os.path.samestat((scratch.home / "calls.har").stat(), recording)
    assert (scratch.home / "calls.2.har").exists()
