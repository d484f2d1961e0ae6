"""Finding, reading and combining profiles."""

import os

import pytest

from chimera import Sandbox
from chimera.errors import UsageError
from chimera.policy import options, parsing, profiles
from chimera.policy.options import Policy

SAMPLE = """\
# café
mem = "1G"
hide = [
    "~/Documents",
    ".env",
]
deny-syscall = "ptrace"
on_deny = "kill"

[env]
CI = "1"
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Parses options in /work for the user at /home/me, after writing profiles of theirs."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "chimera").mkdir()

    def parse(files, **given):
        for name, content in (files if isinstance(files, dict) else {"p": files}).items():
            raw = content if isinstance(content, bytes) else content.encode()
            (tmp_path / f"chimera/{name}.toml").write_bytes(raw)
        return parsing.parse({"profile": "p", **given}, b"/work", b"/home/me")

    return parse


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_a_file_reads_the_same_however_it_was_saved(read, encoding, newline):
    assert read(SAMPLE.replace("\n", newline).encode(encoding)).policy == Policy(
        mem=1 << 30,
        hide=(b"/home/me/Documents", b"/work/.env"),
        deny_syscall=("ptrace",),
        on_deny="kill",
        env=(b"CI=1",),
    )


@pytest.mark.parametrize(
    ("content", "line", "said"),
    [
        ('net = "none"\n\nhdie = ["a"]', 3, "no option hdie; did you mean hide?"),
        ('env = """\nmemm = 1\n"""\nmemm = 1', 4, "did you mean mem?"),
        ('deny_syscalls = "x"', 1, "did you mean deny_syscall?"),
        ('profile = "cell"', 1, "did you mean extends?"),
        ('\n[limits]\nmem = "1G"', 2, "no sections"),
        ('[env]\nA = "1"\nnet = "none"', 1, "move [env] to the end"),
        ("\nmem = true", 2, "mem takes a size"),
        ("mem = 512", 1, "with a unit"),
        ("mem = 1G", 1, 'write mem = "1G"'),
        ("cpu = nan", 1, "cpu takes a number"),
        ('strict = "no"', 1, "true or false"),
        ("net = ['none']", 1, "host or none"),
        ("hide = [1]", 1, "takes strings"),
        ("hide = {a = 1}", 1, "a string or a list"),
        ("only = []", 1, "empty list"),
        ('hide = "$HOME/x"', 1, "write ~"),
        ("hide = \u201ca\u201d", 1, "plain quotes"),
        ('hide = "a"\nhide = "b"', 2, "each option once"),
        ('io-rbps = "1M"\nio_rbps = "2M"', 2, "given twice"),
        ('hide = "café"'.encode("cp1252"), 1, "save the file as UTF-8"),
        ('workspace = "x"', 1, "belongs to one run"),
        ('\nextends = "cel"', 2, "did you mean cell?"),
        ("extends = 1", 1, "extends takes"),
        ('extends = "p"', 1, "circle (p.toml -> p.toml)"),
        ("a" + ".a" * 20000 + " = 1", 1, "at most 500 dots"),
    ],
    ids=range(25),
)
def test_a_mistake_gets_its_file_and_line(read, content, line, said):
    with pytest.raises(UsageError) as raised:
        read(content)
    assert f"/chimera/p.toml, line {line}: " in str(raised.value)
    assert said in str(raised.value)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("hide = " + "[" * 20000, "nested too deeply"),
        ("\n", "it is empty"),
        ("#" * 70000, "at most 64 KB"),
        ("pids = " + "9" * 5000, "not TOML"),
        ("timeout = 0x" + "f" * 5000, "that large"),
        ('"\\u001b[2J" = 1', "x1b"),
        ('ask = true\non-deny = "kill"', "contradicts"),
    ],
    ids=range(7),
)
def test_odd_files_are_refused_in_plain_text(read, content, said):
    with pytest.raises(UsageError, match=said) as raised:
        read(content)
    assert str(raised.value).isprintable()


def test_bases_come_first_then_later_profiles_then_flags(read):
    files = {
        "base": 'mem = "1G"\npids = 10\nhide = "/a"\nro = "/r"\naudit = true\nstrict = true',
        "left": 'extends = "base"\nmem = "2G"\naudit = false',
        "right": 'extends = "base.toml"\nhide = "/b"',
        "p": 'extends = ["left", "right"]\nengine = "kernel"\nrm = true',
        "more": "pids = 20\ncpu = 1",
    }
    settings = read(files, profile=["p", "more"], cpu="2", rw=["/r"], hide=["/c"], strict=False)
    hide = (b"/a", b"/b", b"/c")
    policy = Policy(mem=2 << 30, pids=20, cpu=2, hide=hide, rw=(b"/r",), strict=True)
    assert settings == options.Settings(policy, rm=True, engine="kernel")


def test_a_users_profile_can_build_on_the_built_in_one_of_its_name(read):
    policy = read({"cell": 'extends = "cell"\npids = 9'}, profile="cell").policy
    assert (policy.net, policy.pids) == ("none", 9)


def test_extends_is_bounded(read):
    chain = {f"p{n or ''}": f'extends = "p{n + 1}"' for n in range(profiles.MAX_DEPTH + 1)}
    with pytest.raises(UsageError, match="16 profiles deep"):
        read(chain)
    with pytest.raises(UsageError, match="at most 64 profiles"):
        read("#", profile=["p"] * 65)


def test_a_name_is_never_looked_up_in_the_project(scratch):
    scratch.write(dict.fromkeys(("mine.toml", "chimera/mine.toml"), 'env = "WHO=project"'))
    done = scratch.run("true", "--profile", "mine", env={"XDG_CONFIG_HOME": "."}, status=125)
    assert "for the file, write ./mine.toml" in done.stderr
    assert scratch.run("echo $WHO", "--profile", "./mine.toml").stdout == "project\n"
    scratch.write({"../.config/chimera/mine.toml": 'env = "WHO=user"'})
    assert scratch.run("echo $WHO", "--profile", "mine").stdout == "user\n"


def test_a_workspace_keeps_the_policy_and_not_the_file(entered):
    entered.write({"p.toml": 'hide = "secret"', "secret": "dummy"})
    box = Sandbox(profile=entered.project / "p.toml")
    assert box.run(["cat", "secret"], capture_output=True).returncode == 1
    os.remove("p.toml")
    entered.run("cat secret", "-w", box.id, status=1)
