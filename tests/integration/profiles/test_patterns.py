"""The patterns of --hide."""

import os

import pytest

from chimera.errors import UsageError
from chimera.policy.visibility import patterns

FILES = [".env", "a/.env", "a/b/.env", "a/key.pem", "a/.envrc", "key.pem", "[id]/x", "i/y", "s*r"]


def readable(scratch, *flags, **options):
    script = 'cd ~/project; find . -type f -readable -printf "%P\\n" 2>/dev/null || true'
    done = scratch.run(script, *flags, **options)
    return set(done.stdout.split()), done.id


def test_a_pattern_covers_the_project_and_is_expanded_at_each_start(each_engine):
    scratch = each_engine
    scratch.write(dict.fromkeys(FILES, "dummy"))
    (scratch.project / ".git").mkdir()
    seen, workspace = readable(scratch, "--hide", "**/.env", cwd=scratch.project / "a")
    assert set(FILES) - seen == {".env", "a/.env", "a/b/.env"}
    scratch.run("mkdir own; echo mine > own/.env; refused rm a/.env", "-w", workspace)
    scratch.write({"late/.env": "dummy"})
    seen, _ = readable(scratch, "-w", workspace)
    assert {name for name in seen if name.endswith(".env")} == {"own/.env"}
    scratch.apply(workspace)
    assert scratch.host("cat a/.env own/.env").stdout == "dummymine\n"


@pytest.mark.parametrize(
    ("pattern", "hidden"),
    [
        ("*.pem", "key.pem"),
        ("**/*.pem", "key.pem a/key.pem"),
        ("a/**/.env", "a/.env a/b/.env"),
        ("~/project/?/*env*", "a/.env a/.envrc"),
        ("a/**", "a/.env a/b/.env a/key.pem a/.envrc"),
        ("[id]/x", "[id]/x"),
        ("[[]id]", "[id]/x"),
        ("s*r", "s*r"),
        ("**/nothing", ""),
    ],
)
def test_what_a_pattern_matches(scratch, pattern, hidden):
    scratch.write(dict.fromkeys(FILES, "dummy"))
    (scratch.project / "a/b/loop").symlink_to(scratch.project)
    assert set(FILES) - readable(scratch, "--hide", pattern)[0] == set(hidden.split())


def test_a_directory_that_cannot_be_searched_is_hidden_whole(scratch):
    scratch.write({"shut/.env": "dummy"})
    (scratch.project / "shut").chmod(0)
    assert scratch.run("chmod 700 shut; cat shut/.env", "--hide", "**/.env", status=1).stdout == ""


@pytest.mark.parametrize(("bound", "said"), [("MATCHES", "match over"), ("LOOKED_AT", "search")])
def test_a_search_is_bounded(tmp_path, monkeypatch, bound, said):
    for name in "abc":
        (tmp_path / name).touch()
    monkeypatch.setattr(patterns, f"MAX_{bound}", 2)
    with pytest.raises(UsageError, match=said):
        patterns.expand([(os.fsencode(tmp_path), b"**/*")], set())
