"""The manual holds together: its links lead somewhere, and what it names exists and is tested."""

import ast
import re
from pathlib import Path

import pytest

from chimera import api
from chimera.cli import commands
from support import documents
from support.documents import PAGES, ROOT
from support.reader import parser_of

OTHER_PROGRAMS_FLAGS = {"--sandbox", "--separate-git-dir", "--settings", "--shared"}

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
def test_commands_in_prose_have_real_names_and_flags(page):
    for line in re.findall(r"`chimera ([^`]*)`", documents.prose(page)):
        words = re.sub(r"\[OPTIONS\]|[][]|\.\.\.|\\?\|\S+", "", line).split()
        parser, rest = parser_of(words)
        if parser is None:
            assert rest in ([], ["--help"], ["--version"], ["COMMAND"]), line
        elif "[" in line:
            assert parser.parse(rest), line
        else:
            # A sentence may name a command without its operands. An unknown flag still raises.
            parser.scan(rest)


@pages
def test_flags_in_prose_exist(page):
    known = {"--version"}
    for path, entry in commands.walk():
        if isinstance(entry, commands.CommandEntry):
            known.update(commands.load(path, entry)[0].flags)
    named = set(re.findall(r"`(--[a-z][a-z-]*)", documents.prose(page)))
    assert named - known - OTHER_PROGRAMS_FLAGS == set()


@pytest.mark.parametrize("page", ["architecture", "development"])
def test_modules_and_classes_that_are_named_exist(page):
    files = [path for top in ("src", "native") for path in (ROOT / top).rglob("*")]
    places = "".join(f"{path}{'/' if path.is_dir() else ''}\n" for path in files)
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    prose = documents.prose(page)
    paths = re.findall(r"`([\w/]+(?:/|\.(?:py|c|h|inc)))`", prose)
    classes = set(re.findall(r"`([A-Z][a-z]\w*)(?:\.\w+)?(?:\(\))?`", prose)) - {"NamedTuple"}
    assert [
        path for path in paths if f"/{path}\n" not in places and not (ROOT / path).exists()
    ] == []
    assert [name for name in classes if not re.search(rf"class {name}\b", source)] == []


def test_names_of_the_api_exist():
    named = set(re.findall(r"`api\.(\w+)`", documents.prose("automation")))
    assert named
    assert named <= set(api.__all__)


def test_the_readme_lists_every_page():
    others = {str(path.relative_to(ROOT)) for page, path in PAGES.items() if page != "README"}
    assert others <= set(links("README"))


def test_pages_that_the_source_cites_exist():
    files = [path for top in ("src", "bench", "examples") for path in (ROOT / top).rglob("*.[pc]*")]
    for path in (ROOT / "CHANGELOG.md", *files):
        if path.suffix in (".md", ".py", ".c"):
            for name, anchor in re.findall(r"(docs/[\w/-]+\.md)(?:#([\w-]+))?", path.read_text()):
                assert (ROOT / name).exists(), (path, name)
                assert not anchor or anchor in anchors(Path(name).stem), (path, anchor)


def test_every_program_in_examples_is_linked_and_run():
    linked = {Path(link).name for page in PAGES for link in links(page)}
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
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
    # The blocks of these two are diagrams and generated synopses.
    typed = [page for page in PAGES if page not in ("architecture", "reference")]
    assert [each for page in typed for each in documents.examples(page) if each not in read] == []
