"""The examples of the README, getting-started.md and development.md."""

import re
import socket
import tomllib

import pytest

from support.documents import ROOT
from support.reader import package

pytestmark = pytest.mark.isolated


def test_installing(user):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    named = re.search(r"extras: (.*)", user.read("README", "pip install .").whole())[1]
    assert set(re.split(", | and ", named)) | {"all"} == set(extras["optional-dependencies"])
    for install in (user.read("README", "pip install ."), user.read("getting-started", "pip i")):
        install.parse("needs a package index; test_install.py builds and installs the package", 2)
        assert install.next().stdout.splitlines()[-1].split()[:2] == ["run", "ok"]


def test_the_make_targets(user):
    user.read("README", "make demo").parse("sets up a venv, and runs this suite")
    user.read("development", "make lint").parse("sets up a venv, and runs this suite")
    user.read("development", "headers_install").parse("needs Linux's source")


def test_the_readme(user):
    user.scratch.write({"a": "a", "b": "b"})
    user.tool("claude", "echo $ANTHROPIC_API_KEY")
    lines = user.read("README", "chimera run bash")
    made = re.search(r"-w (\w+)", lines.next(input="rm -rf *; exit\n").stderr)[1]
    user.placeholders["ID"] = made
    assert user.has("a")
    key = "sk-dummy-Zq83hT0vLm52XwRb7NcY"
    assert lines.next(env={"ANTHROPIC_API_KEY": key}).stdout.strip() not in ("", key)
    assert f"D {user.scratch.project}/a\n" in lines.next().stdout
    assert lines.next(input="ls; echo c > c\n").stdout == ""
    lines.next()
    assert [user.has(name) for name in "abc"] == [False, False, True]


def test_the_walk_from_a_run_to_an_apply(user):
    tour = user.scratch.home / "tour"
    user.placeholders["/home/me"] = user.scratch.home
    start = user.read("getting-started", "mkdir ~/tour")
    start.next()
    start.transcript(cwd=tour)
    user.read("getting-started", "workspace diff").transcript(cwd=tour)
    user.read("getting-started", "workspace apply").transcript(cwd=tour)
    assert {path.name: path.read_text() for path in tour.iterdir()} == {
        "greeting": "hello\n",
        "notes": "old\n",
    }


@pytest.mark.slow
def test_naming_resuming_and_copying(user):
    user.scratch.write({"package.json": package(test="cat package-lock.json; touch tested$$")})
    user.tool("git", 'test -S "$SSH_AUTH_SOCK"; nc=$(python -c "$CONNECT"); echo "$1 $nc"')
    connect = "import os, socket as s; print(s.socket(1).connect_ex(os.environ['SSH_AUTH_SOCK']))"
    address = str(user.scratch.root / "agent")
    with socket.create_server(address, family=socket.AF_UNIX):
        env = {"SSH_AUTH_SOCK": address, "CONNECT": connect, "npm_config_offline": "true"}
        _, tested, copy, fetched = user.read("getting-started", "--name upgrade").each(env=env)
    assert "lockfileVersion" in tested.stdout
    assert "lockfileVersion" in copy.stdout
    assert not user.has("package-lock.json")
    assert fetched.stdout == "fetch 0\n"
