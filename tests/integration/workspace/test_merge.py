"""The three-way merge, with `git merge-file` as a second opinion."""

import os
import random
import subprocess
from collections import Counter

import pytest

from chimera.workspace import linediff
from support.scratch import need

ROUNDS = 40 * int(os.environ.get("CHIMERA_TEST_SEEDS", "12"))


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "merged"),
    [
        ("a\nb\nc\n", "A\nb\nc\n", "a\nb\nC\n", "A\nb\nC\n"),
        ("a\nb\nc\n", "A\nb\nc\n", "A\nb\nC\n", "A\nb\nC\n"),
        ("a\r\nb\r\nc", "A\r\nb\r\nc", "a\r\nb\r\nC", "A\r\nb\r\nC"),
        ("a\nb\nc\n", "b\nc\n", "a\nb\nc\nd\n", "b\nc\nd\n"),
        ("a\nb\nc\n", "A\nb\nc\n", "a\nB\nc\n", None),
        ("a\n", "a\nb\n", "a\nc\n", None),
        ("a\nb\nc\n", "", "a\nB\nc\n", None),
        ("", "a\n", "b\n", None),
        ("a\rb\rc", "A\rb\rc", "a\rb\rC", None),
    ],
)
def test_examples(base, ours, theirs, merged):
    for sides in ((ours, theirs), (theirs, ours)):
        assert linediff.merge(base.encode(), *map(str.encode, sides)) == (
            merged and merged.encode()
        )


def _edited(rng, base, word):
    result = list(base)
    for _ in range(rng.randrange(1, 4)):
        place = rng.randrange(len(result) + 1)
        result[place : place + rng.randrange(3)] = [word() for _ in range(rng.randrange(3))]
    return b"".join(result)


def _cases(tmp_path, repeated):
    """Each case's merge by Chimera and by git. `repeated` is the share of lines like `}`."""
    for seed in range(ROUNDS):
        rng = random.Random(seed)

        def word(rng=rng):
            common = rng.random() < repeated
            return rng.choice([b"\n", b"}\n"]) if common else b"%d\n" % rng.randrange(10**9)

        base = [word() for _ in range(rng.randrange(5, 40))]
        texts = {
            "ours": _edited(rng, base, word),
            "base": b"".join(base),
            "theirs": _edited(rng, base, word),
        }
        for name, content in texts.items():
            (tmp_path / name).write_bytes(content)
        git = subprocess.run(
            [need("git"), "merge-file", "-p", *texts], cwd=tmp_path, capture_output=True
        )
        own = linediff.merge(texts["base"], texts["ours"], texts["theirs"])
        yield texts, own, None if git.returncode else git.stdout


def test_agrees_with_git_where_lines_are_distinct(tmp_path):
    outcomes = Counter()
    for texts, own, gits in _cases(tmp_path, 0):
        assert own == gits, texts
        outcomes[own is None] += 1
    assert min(outcomes[True], outcomes[False]) > ROUNDS / 5


def test_loses_no_line_where_lines_repeat(tmp_path):
    """There two sound merges can differ, since an edit can be read in several ways."""
    agreed = 0
    for texts, own, gits in _cases(tmp_path, 0.3):
        agreed += own == gits
        if own is not None:
            ours, base, theirs, merged = (
                {line for line in linediff.split(text) if len(line) > 2}
                for text in (*texts.values(), own)
            )
            assert merged == (ours & theirs) | (ours - base) | (theirs - base), texts
            assert gits in (own, None), texts
    assert agreed > ROUNDS * 0.9


def test_a_long_file_with_many_edits():
    base = [b"%d\n" % number for number in range(100_000)]
    ours, theirs, both = list(base), list(base), list(base)
    for number in range(0, len(base), 10):
        ours[number] = both[number] = b"ours\n"
        theirs[number + 5] = both[number + 5] = b"theirs\n"

    assert linediff.merge(*map(b"".join, (base, ours, theirs))) == b"".join(both)
