"""Options, policies and the guess at which variables are secrets."""

import inspect

import pytest

from chimera import Sandbox
from chimera.cli import run
from chimera.linux import mounts
from chimera.policy import options, secrets
from chimera.policy.model import Policy


def test_keywords_mirror_the_options():
    keywords = set(inspect.signature(Sandbox).parameters) - {"system_calls"}
    assert keywords == {each.name for each in options.OPTIONS}


@pytest.mark.parametrize(
    ("line", "given", "command"),
    [
        ("--rm ls --rm -l", {"rm": True}, "ls --rm -l"),
        ("-- --rm", {}, "--rm"),
        ("-wabc ls", {"workspace": "abc"}, "ls"),
        ("--hide a --hide=b --env A=b=c", {"hide": ["a", "b"], "env": ["A=b=c"]}, ""),
    ],
)
def test_options_end_at_the_command(line, given, command):
    assert run.parse(line.split()) == (given, command.split())


def test_later_options_add_to_a_policy():
    first = Policy(hide=(b"/a",), ro=(b"/b",), rw=(b"/c",), net="none", timeout=5)
    merged = first.plus(Policy(hide=(b"/d",), ro=(b"/c",), timeout=9))
    assert merged == Policy(hide=(b"/a", b"/d"), ro=(b"/b", b"/c"), net="none", timeout=9)


@pytest.mark.parametrize(
    "stored", [{"future": 1}, {"hide": ["a/../b"]}, {"net": "x"}, {"ro": "/"}, []]
)
def test_a_stored_rule_that_is_not_understood_is_not_skipped(stored):
    with pytest.raises(ValueError, match="policy"):
        Policy.from_json(stored)


@pytest.mark.parametrize(
    "variable",
    "NPM_TOKEN=x ANTHROPIC_API_KEY=x MYSQL_PWD=x client_secret=x PIP_INDEX_URL=https://u:p@h.test".split(),
)
def test_secret_variables(variable):
    assert secrets.looks_secret(*variable.encode().split(b"="))


@pytest.mark.parametrize(
    "variable",
    """
    PATH=/bin PWD=/ OLDPWD=/ GIT_AUTHOR_NAME=x TOKENIZERS_PARALLELISM=false KEYBOARD=us
    XAUTHORITY=/x GIT_CONFIG_KEY_0=a.b REMOTE=ssh://git@h.test:22/r http_proxy=http://h.test:3128
    """.split(),
)
def test_ordinary_variables(variable):
    assert not secrets.looks_secret(*variable.encode().split(b"="))


def test_the_mount_table_drops_what_is_covered_and_finds_aliases():
    table = mounts.parse(
        b"1 0 8:1 / / rw - ext4 disk rw\n"
        b"2 1 0:2 / /mnt/covered rw - tmpfs t rw\n"
        b"3 1 0:3 / /mnt rw - tmpfs t rw\n"
        b"4 3 0:4 / /mnt rw shared:1 - ramfs t rw\n"
        b"5 1 8:1 /home/me /with\\040space ro - ext4 disk rw\n"
    )
    kinds = {point: mount.kind for point, mount in table.items()}
    assert kinds == {b"/": b"ext4", b"/mnt": b"ramfs", b"/with space": b"ext4"}
    assert mounts.aliases(b"/home/me/.aws", table) == [b"/with space/.aws"]
    assert mounts.aliases(b"/home", table) == [b"/with space"]
    assert mounts.aliases(b"/etc", table) == []
