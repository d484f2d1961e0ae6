"""The tests' own shell scripts can fail."""

import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
NEGATION = re.compile(r"""(?:^|[;&|("'{]|\bdo|\bthen|\\n)[ \t]*! [\w{$:]""", re.MULTILINE)


def test_no_script_negates_a_command():
    """`bash -e` goes on when a negated command succeeds. Write `refused COMMAND`."""
    found = [
        f"{path.relative_to(TESTS)}: {line.strip()}"
        for path in TESTS.rglob("*.py")
        for line in path.read_text().splitlines()
        if "! " in line and NEGATION.search(line)
    ]
    assert found == []


@pytest.mark.parametrize(
    ("command", "said"),
    [("false", "on\n"), ("eval ': > no/file'", "on\n"), ("true", ""), ("no-such-program", "")],
)
def test_refused_ends_a_script_unless_its_command_runs_and_fails(scratch, command, said):
    done = scratch.host(f"refused {command}; echo on", status=None)
    assert (done.stdout, done.returncode == 0) == (said, bool(said))
