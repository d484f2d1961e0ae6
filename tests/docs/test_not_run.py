"""Examples that cannot run here, each with the reason, and those that are no commands."""

import json
import re
import tomllib

from support.documents import ROOT


def test_installing_and_the_make_targets(user):
    install = user.read("README", "pip install .")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    named = re.search(r"extras: (.*)", user.read("README", "pip install .").whole())[1]
    assert set(re.split(", | and ", named)) | {"all"} == set(extras["optional-dependencies"])
    install.parse("needs a package index; test_install.py builds and installs the package", 2)
    assert "a run from this directory gets" in install.next().stdout
    user.read("README", "make demo").parse("sets up a venv, and runs this suite")
    user.read("performance", "make bench ").parse("takes many minutes")
    user.read("development", "make lint").parse("sets up a venv, and runs this suite")
    user.read("development", "headers_install").parse("needs Linux's source")


def test_the_guard(user):
    user.placeholders["[--json]"] = "--json"
    user.read("guard", "guard serve").parse("needs root's daemon; see `make test-vm`")
    user.read("guard", "-m venv").parse("changes the machine")
    assert (ROOT / "src/chimera/guard/chimera-guard.service").exists()


def test_what_needs_more_of_the_machine(user):
    user.read("limits", "systemd-run").parse("needs root and systemd")
    user.read("views", "/dev/kvm").parse("needs KVM and a GPU")


def test_synopses_are_of_commands(user):
    """test_pages.py checks their names and flags."""
    for reading in (
        user.read("usage", "chimera run [OPTIONS]"),
        user.read("oversight", "[--kind K,K]"),
        user.read("handlers", "[-e CALLS]"),
    ):
        assert all(line.startswith("chimera ") for line in reading.whole().splitlines())


def test_diagrams(user):
    assert " -> " in user.read("architecture", "flags or keywords").whole()
    assert "└─" in user.read("architecture", "keeper").whole()


def test_a_base_record_has_the_fields_that_are_listed(user):
    fields = user.read("format", "[path, kind").whole().split(",")
    user.world.write({"file": "old\n"})
    made = user.workspace("echo new > file")
    (bases,) = (user.world.state / "workspaces" / made).glob("bases*.jsonl")
    assert {len(json.loads(line)) for line in bases.read_text().splitlines()} == {len(fields)}
