"""The examples of security.md and troubleshooting.md."""

import re

import pytest

from support.documents import ROOT
from support.scratch import TRANSLATING

pytestmark = pytest.mark.isolated


def test_doctor_and_a_strict_run(user):
    user.scratch.write({"Makefile": "test:\n\t@echo passed"})
    doctor, strict = user.read("security", "--strict").each()
    assert "landlock" in doctor.stdout
    assert strict.stdout == "passed\n"


def test_the_guard(user):
    user.read("security", "guard serve").parse("needs root's daemon; see `make test-vm`")
    install = user.read("security", "-m venv").whole()
    assert (ROOT / "src" / re.search(r"site-packages/(\S+)", install)[1]).is_file()
    user.read("security", "-m venv").parse("changes the machine")


@pytest.mark.skipif(not TRANSLATING, reason="the in-process engines need x86-64")
def test_trying_another_engine(user):
    user.scratch.write({"Makefile": "test:\n\t@grep -c CHIMERA_RUNTIME /proc/self/environ || true"})
    runs = user.read("troubleshooting", "--engine kernel").each()
    assert [done.stdout for done in runs] == ["0\n", "1\n"]


def test_moving_to_another_disk(user):
    user.workspace("touch new")
    big = user.placeholders["/mnt/big"] = user.scratch.root / "big"
    big.mkdir()
    _, imported = user.read("troubleshooting", "workspace export").each()
    there = {"CHIMERA_HOME": str(big / "chimera")}
    listed = user.scratch.chimera("workspace", "diff", imported.stdout.strip(), env=there)
    assert listed.stdout == f"A {user.scratch.project}/new\n"
