"""Options, policies and the guess at which variables are secrets."""

import inspect
from pathlib import Path

import pytest

from chimera import Sandbox, jsontext
from chimera.errors import UsageError
from chimera.linux import mounts
from chimera.policy import options, parsing, secrets
from chimera.policy.options import Policy
from chimera.policy.visibility.places import Places


def test_sandbox_has_a_keyword_for_each_option():
    keywords = set(inspect.signature(Sandbox).parameters) - {"system_calls"}
    assert keywords == set(options.BY_NAME), "add the keyword to BaseSandbox in api/base.py"


def test_a_misspelt_field_is_an_error():
    with pytest.raises(TypeError, match="deny_hosts"):
        Policy(deny_hosts=("example.com",))
    with pytest.raises((TypeError, ValueError), match="deny_hosts"):
        Policy()._replace(deny_hosts=("example.com",))
    with pytest.raises(ValueError, match="deny_hosts"):
        Policy.from_json({"deny_hosts": ["example.com"]})


def test_an_imported_policy_keeps_only_what_restricts():
    """Whoever adds to this list vouches that the option can grant nothing."""
    restricting = """hide hide_patterns ro only tmpfs allow_exec deny_syscall deny_host deny_http
        timeout strict audit guard pin live cpu pids mem disk io_rbps io_wbps""".split()
    everything = Policy(**dict.fromkeys(Policy._fields, ("given",)))
    kept = everything.restrictions().to_json()
    assert kept.pop("net") == "none"
    assert set(kept) == {*restricting, "imported"}


@pytest.mark.parametrize("name", Policy._fields)
def test_every_field_is_declared_and_checked_when_read_back(name):
    assert options.flag_of(name)
    with pytest.raises(ValueError, match="not understood"):
        Policy.from_json({name: {"not": "a value"}})


def test_later_options_add_to_a_policy():
    first = Policy(hide=(b"/a",), ro=(b"/b",), rw=(b"/c",), net="none", timeout=5)
    merged = first.plus(Policy(hide=(b"/d",), ro=(b"/c",), timeout=9))
    assert merged == Policy(hide=(b"/a", b"/d"), ro=(b"/b", b"/c"), net="none", timeout=9)


def parsed(**given):
    return parsing.parse(given, b"/work", b"/home/me").policy


@pytest.mark.parametrize("value", ["1.5g", "1.5 GiB", "1.5GB", " 1536 m", "1610612736B", 3 << 29])
def test_a_size_reads_the_same_however_it_is_written(value):
    assert parsed(mem=value, disk=value).to_json() == {"mem": 3 << 29, "disk": 3 << 29}


@pytest.mark.parametrize("name", ["mem", "cpu", "pids", "disk", "io_rbps", "io_wbps", "timeout"])
def test_amounts_that_make_no_sense_are_refused(name):
    odd = (float("nan"), float("inf"), "nan", "inf", 0, "0", -1, "-1", True, False, "", "1,5G")
    for value in (*odd, 10**5000, "9" * 5000, [1], "1GG", "200%"):
        with pytest.raises(UsageError, match=name.replace("_", "-")):
            parsed(**{name: value})


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"mem": "512"}, "at least 4M"),
        ({"disk": "50%"}, "takes a size"),
        ({"cpu": 0.001}, "from 0.01"),
        ({"pids": "1.5"}, "whole number"),
        ({"deny_syscall": "mount,ptarce"}, "did you mean ptrace"),
        ({"deny_syscall": [101]}, "names of system calls"),
        ({"deny_syscall": "bpf", "allow_syscall": "bpf"}, "given to both"),
        ({"ask": True, "on_deny": "kill"}, "contradicts"),
        ({"audit": "no"}, "true or false"),
        ({"allow_exec": []}, "empty list"),
        ({"ro": "a:/b:/c"}, "more than one"),
        ({"hide": "*/../a"}, "cannot follow a wildcard"),
    ],
)
def test_wrong_options_are_explained(given, said):
    with pytest.raises(UsageError, match=said):
        parsed(**given)


def test_lists_of_calls_and_a_function_to_ask():
    policy = parsed(deny_syscall=["mount, BPF", "mount"], ask=print)
    assert policy == Policy(deny_syscall=("mount", "bpf"), on_deny="ask")


def test_a_path_object_is_taken_as_it_is():
    assert parsed(ro=Path("a:/b"), hide=Path("*")) == Policy(
        ro=(b"/work/a:/b",), hide=(b"/work/*",)
    )


def test_the_later_option_decides_about_a_call_or_a_place():
    first = parsed(deny_syscall="ptrace,bpf", rw=["/a:/x", "/a:/y"], tmpfs="/t", ro="/z")
    merged = first.plus(parsed(allow_syscall="ptrace", ro=["/b:/x", "/y", "/t", "/b:/z"]))
    assert merged == parsed(
        deny_syscall="bpf", allow_syscall="ptrace", ro=["/b:/x", "/y", "/t", "/b:/z"]
    )


GRANTS = {"show": "/s", "rw": ["/w", "/a:/b"], "cow": "/c", "socket": "/k", "env": "A=1"}
GRANTS |= {"rootfs": "/r", "device": "/dev/kvm", "allow_syscall": "ptrace"}
GRANTS |= {"allow_host": "a.test", "allow_http": "GET a.test/*", "secret": "B@a.test"}
GRANTS |= {"publish": 80, "record": "/r.har"}
GRANTS |= {"judge": "Be kind.", "judge_url": "http://localhost:1/v1", "judge_model": "small"}
RESTRICTIONS = {"hide": ["/h", "**/.env"], "ro": "/o", "only": "/usr", "tmpfs": "/tmp"}
RESTRICTIONS |= {"net": "none", "on_deny": "kill", "strict": True, "audit": True, "timeout": 1}
RESTRICTIONS |= {"allow_exec": "/bin", "deny_syscall": "bpf", "cpu": 1, "pids": 9, "guard": True}
RESTRICTIONS |= {"deny_host": "b.test", "deny_http": "POST a.test/*"}
RESTRICTIONS |= dict.fromkeys(("mem", "disk", "io_rbps", "io_wbps"), "1G")


def test_every_field_is_stored():
    policy = parsed(**GRANTS, **RESTRICTIONS)._replace(imported=(b"/o",), agent=("claude",))
    policy = policy._replace(pin=True, live=True)
    assert set(policy.to_json()) == set(Policy._fields)
    assert Policy.from_json(jsontext.loads(jsontext.dumps(policy.to_json()).encode())) == policy


def test_an_imported_policy_has_every_restriction_and_no_grant():
    kept = parsed(**GRANTS, **RESTRICTIONS).restrictions()
    assert kept._replace(imported=()) == parsed(**RESTRICTIONS)
    assert parsed(ro="/a:/b", net="host", ask=True).restrictions() == Policy()


def test_an_imported_policy_does_not_widen_the_users_own():
    theirs = parsed(only="/etc", ro="/var", allow_exec="/").restrictions()
    merged = theirs.plus(parsed(only="/usr", allow_exec="/usr/bin"))
    assert (merged.only, merged.allow_exec) == ((b"/usr",), (b"/usr/bin",))
    assert Places(merged).to_host(b"/var") is None
    assert Places(theirs.plus(parsed(tmpfs="/etc"))).to_host(b"/etc") is None
    assert Places(merged.plus(parsed(ro="/var"))).to_host(b"/var") == b"/var"


@pytest.mark.parametrize(
    "stored",
    [
        *({"future": 1}, {"hide": ["a/../b"]}, {"net": "x"}, {"ro": "/"}, [], {"rootfs": "a"}),
        *({"mapped": [["rx", "/a", "/b"]]}, {"mapped": [["ro", "/a"]]}, {"deny_syscall": ["x"]}),
        *({"hide_patterns": ["ab"]}, {"mem": True}, {"cpu": float("nan")}, {"env": ["\ud800"]}),
    ],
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
