"""The manual holds together: its links lead somewhere, and what it names exists and is tested."""

import ast
import re
from pathlib import Path

import pytest

from chimera.cli import grammar
from support import documents
from support.documents import PAGES, ROOT

pages = pytest.mark.parametrize("page", PAGES)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", documents.prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]*`", "", documents.prose(page)))


@pages
def test_links_and_anchors_resolve(page):
    for link in links(page):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = PAGES[page].parent / name if name else PAGES[page]
            assert target.exists(), link
            assert not anchor or anchor in anchors(target.stem), link


@pages
def test_files_and_make_targets_that_are_named_exist(page):
    prose = documents.prose(page)
    for path in re.findall(r"`((?:tests|tools|native|bench|examples)/[\w./-]*)`", prose):
        assert (ROOT / path).exists(), path
    for target in re.findall(r"`make ([a-z-]+)`", prose):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), target


@pages
def test_commands_in_prose_and_synopses_have_real_names_and_flags(page):
    lines = re.findall(r"`(chimera [^`]*)`", documents.prose(page))
    for example in documents.examples(page):
        lines += re.findall(r"^chimera (?!.*\| git ).*(?:\[| \| ).*", example.text, re.MULTILINE)
    for line in lines:
        path, words = (), line.split()[1:]
        while words and (below := grammar.subcommands(path)) and words[0][0] != "-":
            choices = re.match(r"\S+(?: \| \S+)*", " ".join(words))[0].split(" | ")
            assert set(choices) <= set(below), line
            path, words = (*path, words[0]), words[1:]
        flags = re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(words).partition(" ID ")[0])
        assert set(flags) <= set(grammar.of(path).flags), line


def test_the_readme_lists_every_page():
    assert {f"docs/{page}.md" for page in PAGES if page != "README"} <= set(links("README"))


def test_every_program_in_examples_is_linked_and_run():
    linked = {Path(link).name for page in PAGES for link in links(page)}
    tests = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    for path in filter(Path.is_file, ROOT.glob("examples/*")):
        assert path.name in linked
        assert f'{path.name}"' in tests


def test_every_example_is_read_by_a_test():
    read = {
        documents.example(*map(ast.literal_eval, node.args))
        for path in Path(__file__).parent.glob("test_*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "user.read"
    }
    assert [each for page in PAGES for each in documents.examples(page) if each not in read] == []
