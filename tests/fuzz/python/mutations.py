"""Mutates JSON values, from which a target builds an input with right lengths and checksums."""

import copy
import json
import os
from contextlib import contextmanager

NUMBERS = [0, 1, 2, 511, 0o7777, 4096, 65536, 10**400, 0.5, 1e308, float("inf"), float("nan")]
NUMBERS += [2**bits - less for bits in (31, 32, 40, 62, 63, 64) for less in (0, 1)]
WORDS = ["", "/", ".", "..", "/..", "//", "\0", "\n", "\x1b[2J", "\udcff", "\ud800", "\u00b2", "ß"]
WORDS += ["*", "**", "[", "]", "[z-a]", "~", "%", ":", "=", "@", " ", "-", "a" * 300, "/a" * 600]
WORDS += ["9" * 5000, "/.git", "/.git/index", "/.git/config", "/media/example/home/project"]
TOKENS = "%2e %2F %25 %00 %u00 /.. ::ffff: xn-- :// *. ß \u3002 \u212a \u0130 \u00b2 \uff0f".split()
TOKENS += ["\\u0000", "\\ud800", "nan", "NaN", "inf", "e999", "1979-05-27", "{a=1}", "[[", "true"]
"""For the targets that take bytes."""
OTHERS = [None, True, False, [], {}, [[]], [""], {"": ""}]


class Unbuildable(Exception):
    """The value describes no input."""


@contextmanager
def building():
    """Around a target's own code, never around Chimera's."""
    try:
        yield
    except Exception:
        raise Unbuildable from None


def spell(value):
    return json.dumps(value, separators=(",", ":")).encode()


def lines(rows):
    return b"".join(spell(row) + b"\n" for row in rows)


def raw(word):
    return word.encode("utf-8", "surrogateescape")


def damaged(content, damage):
    """`damage` has rows of a place and what to write there. An empty word cuts the rest off."""
    content = bytearray(content)
    for place, word in damage:
        place %= len(content) + 1
        content[place : place + len(raw(word)) if word else None] = raw(word)
    return bytes(content)


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def _word(old, rng):
    at, new = rng.choice([0, len(old), rng.randint(0, len(old))]), rng.choice(WORDS)
    if rng.random() < 0.4:
        byte = os.fsdecode(bytes([rng.choice([rng.randrange(256), rng.choice(b"0123456789")])]))
        return old[:at] + byte + old[at + rng.randrange(2) :]
    return rng.choice([new, old[:at], old[:at] + new + old[at:], old[:at] + new + old[at:]])


def change(value, rng):
    """One change, in place. Most keep the type, so that the input gets past the first checks."""
    places = list(_places(value))
    if not places:
        return
    holder, key = rng.choice(places)
    old, lot = holder[key], rng.random()
    if lot < 0.07:
        del holder[key]
    elif lot < 0.17:
        holder[key] = copy.deepcopy(rng.choice(rng.choice([OTHERS, WORDS, NUMBERS])))
    elif lot < 0.37:
        alike = [other[at] for other, at in places if type(other[at]) is type(old)]
        holder[key] = copy.deepcopy(rng.choice(alike))
    elif isinstance(old, str):
        holder[key] = _word(old, rng)
    elif isinstance(old, bool):
        holder[key] = not old
    elif isinstance(old, int | float):
        odd = rng.choice(NUMBERS)
        holder[key] = rng.choice([odd, -odd, old + 1, old - 1, rng.randrange(1 << 14)])
    elif isinstance(old, list) and old:
        old.insert(rng.randint(0, len(old)), copy.deepcopy(rng.choice(old)))
    elif isinstance(old, dict) and old:
        name = rng.choice(list(old))
        old[_word(name, rng)] = old.pop(name)
