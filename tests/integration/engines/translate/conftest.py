"""Builds the programs in programs/, each once."""

import functools
import subprocess
from pathlib import Path

import pytest

from support.scratch import TRANSLATING, need

PROGRAMS = Path(__file__).with_name("programs")

collect_ignore_glob = [] if TRANSLATING else ["test_*.py"]


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """A function from a source file's name, and more words for the compiler, to what it makes."""

    @functools.cache
    def built(source, *words):
        made = tmp_path_factory.mktemp("built") / Path(source).stem
        compiler = need("c++" if source.endswith(".cc") else "cc")
        flags = ["-O1", "-pthread", "-Wall", "-Werror", "-D_GNU_SOURCE"]
        subprocess.run([compiler, *flags, "-o", made, source, *words], cwd=PROGRAMS, check=True)
        return made

    return built
