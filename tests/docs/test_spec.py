"""The examples and record layouts of the specifications."""

import gzip
import json
import re
import struct
import zlib

import pytest

from support.documents import ROOT, prose
from support.scratch import need

pytestmark = pytest.mark.isolated


def test_the_client_in_c(user):
    user.scratch.write({"Makefile": "test:\n\t@echo passed"})
    user.placeholders = {
        "examples": ROOT / "examples",
        "~/.local/state/chimera": user.scratch.state,
    }
    need("cc")
    try:
        done = user.read("protocol", "client.c").script()
    finally:
        user.scratch.chimera("stop", *user.scratch.workspaces(), status=None)
    assert done.stdout == "passed\n"


def test_looking_at_a_workspace(user):
    user.workspace("touch new")
    user.placeholders["~/.local/state/chimera"] = user.scratch.state
    entries = user.read("format", "ls ~").next().stdout.split()
    assert {"manifest.json", "tree"} <= set(entries)
    assert [name for name in entries if f"`{name}" not in prose("format")] == []


def test_a_base_record_has_the_fields_that_are_listed(user):
    fields = user.read("format", "[path, kind, mode, size").whole().split(",")
    user.scratch.write({"file": "old\n"})
    made = user.workspace("echo new > file")
    (bases,) = (user.scratch.state / "workspaces" / made).glob("bases*.jsonl")
    assert {len(json.loads(line)) for line in bases.read_text().splitlines()} == {len(fields)}


def test_a_pushed_entry_has_the_fields_that_are_listed(user):
    listed = re.sub(
        r"\[\[.*\]\]", "chunks]", user.read("format", "[path, kind, mode, mtime").whole()
    )
    bucket = user.scratch.root / "bucket"
    bucket.mkdir()
    user.scratch.chimera(
        "workspace", "push", user.workspace("echo new > file"), f"file://{bucket}/a"
    )
    revision = json.loads(gzip.decompress((bucket / "a/000001.revision").read_bytes()))
    depth, wanted = revision["entries"]
    chunks = {}
    for name in revision["packs"]:
        pack = (bucket / "_chimera/packs" / name).read_bytes()
        at = end = 40 * int(name.rpartition("-")[2])
        for digest, stored, real in struct.iter_unpack(">32sII", pack[:end]):
            data, at = pack[at : at + stored], at + stored
            chunks[digest.hex()] = data if stored == real else zlib.decompress(data)
    entries = b"".join(chunks[digest] for digest in wanted)
    lengths = {len(json.loads(line)) for line in entries.splitlines()}
    assert (depth, lengths) == (0, {len(listed.split(","))})
