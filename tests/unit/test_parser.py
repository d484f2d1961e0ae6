"""Where a command line's options end, and what becomes of odd words."""

import os
import re
import shlex

import pytest

from chimera.cli import commands
from chimera.errors import UsageError


def parse(line):
    words = shlex.split(line)
    path, entry = commands.find(words)
    return commands.load(path, entry)[0].parse(words[len(path) :])


@pytest.mark.parametrize(
    ("line", "given", "command"),
    [
        ("run --rm ls --rm -l --help", {"rm": True}, "ls --rm -l --help"),
        ("run -- --rm", {}, "--rm"),
        ("run git log -- a -- ''", {}, "git log -- a -- ''"),
        ("run -- -- x", {}, "-- x"),
        ("run - --rm", {}, "- --rm"),
        ("run -wabc ls", {"workspace": "abc"}, "ls"),
        ("run --hide a --hide=b --env A=b=c", {"hide": ["a", "b"], "env": ["A=b=c"]}, ""),
        ("run --hide -x --hide=-- --hide= --hide '-a b'", {"hide": ["-x", "--", "", "-a b"]}, ""),
        ("run --net host --net none @file", {"net": "none"}, "@file"),
        ("exec --env A id --env B ls --env C", {"env": ["A", "B"]}, "ls --env C"),
        ("exec -- id --timeout 1 -- -x", {"timeout": "1"}, "-x"),
        ("trace -e '!read' -c --rm ls -c", {"rm": True}, "ls -c"),
    ],
)
def test_options_end_at_the_command(line, given, command):
    args = parse(line)
    assert (args.options, args.command) == (given, shlex.split(command))


def test_bytes_that_are_not_text_arrive_unchanged():
    word = os.fsdecode(b"-\xff\xfe")
    args = parse(f"run --hide '{word}' cat '{word}'")
    assert (args.options, args.command) == ({"hide": [word]}, ["cat", word])


def test_other_commands_take_options_anywhere_until_two_dashes():
    args = parse("workspace diff id a --stat -1 -- --json --")
    assert (args.id, args.paths) == ("id", ["a", "-1", "--json", "--"])
    assert (args.stat, args.json) == (True, False)


def test_an_optional_value_never_takes_the_next_word():
    args = parse("workspace apply --branch id")
    assert (args.branch, args.id) == ("", "id")
    assert parse("workspace apply --branch=b id").branch == "b"
    assert parse("workspace apply id").branch is None


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("run --hide --rm ls", "--hide needs a value: --hide PATH"),
        ("run --hide -- ls", "--hide needs a value"),
        ("run --str ls", "there is no option --str; did you mean --strict?"),
        ("run '--net none' ls", "there is no option '--net none'"),
        ("workspace prune --all --trash", "not allowed with"),
        ("workspace sync a -- -b", "unrecognized arguments: -b;"),
        ("serve --rm node --inspect", "`chimera exec ID node --inspect`"),
    ],
)
def test_mistakes(line, said):
    with pytest.raises(UsageError, match=re.escape(said)):
        parse(line)


def test_help_starts_with_the_five_most_used_options():
    shown = commands.load(*commands.find(["run"]))[0].format_help()
    flags = re.findall(r"^  (?:-\w(?: \S+)?, )?(--[\w-]+)", shown, re.MULTILINE)
    assert flags[:6] == ["--help", "--rm", "--workspace", "--show", "--hide", "--net"]
    assert "\nnetwork:\n  --allow-host" in shown
