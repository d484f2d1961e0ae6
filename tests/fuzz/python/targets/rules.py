"""What users write: rules, options and profiles. What is accepted can be stored and read back."""

import os

from chimera import jsontext
from chimera.errors import UsageError
from chimera.policy import hosts, network, options, requests
from chimera.policy.options import RULE_FIELDS, Policy
from chimera.policy.visibility import patterns
from chimera.supervisor import grants
from fuzz.python import jail, mutations
from fuzz.python.targets import is_refused

OPTIONS = [
    {"hide": ["**/.env", "~/a", "g[a-z]ne/*"], "show": "~/.aws", "env": {"A": "b"}, "rm": True},
    {"ro": ["notes", "gone:/mnt/x"], "rw": "remade", "cow": ".", "tmpfs": "/tmp", "only": "/usr"},
    {"mem": "1.5G", "disk": 1 << 20, "io_rbps": "10MiB/s", "cpu": "0.5", "pids": 99},
    {"mem": "60%", "timeout": "10m", "deny_syscall": "ptrace, bpf", "engine": "kernel"},
    {"net": "nat", "publish": [80, "8080:3000"], "deny_host": "10.0.0.0/8", "on_deny": "kill"},
    {"allow_http": "GET a.test/*", "secret": "K@a.test", "record": "x.har", "strict": True},
    {"judge": "no", "judge_url": "http://a.test:8/v1", "judge_model": "m", "ask": True},
    {"allow_exec": "/usr", "rootfs": "gone", "device": "/dev/null", "env": ["A=b", "C"]},
]


def _check_options(given):
    try:
        settings = options.parse(given, bytes(jail.PROJECT), bytes(jail.HOME))
        policy = grants.resolve_paths(settings.policy)
        near = [each for each in policy.hide_patterns if each[0].startswith(bytes(jail.HOME))]
        patterns.expand(near, set())
    except UsageError as error:
        return is_refused(error)
    stored = Policy.from_json(jsontext.loads(jsontext.dumps(policy.to_json()).encode()))
    assert stored.to_json() == policy.to_json()
    return True


class Network:
    """The first byte picks the option."""

    watched = ("chimera.policy.hosts", "chimera.policy.requests", "chimera.policy.network")
    is_structured = False

    def seeds(self):
        words = {
            "allow_host": ["*.Example.test:80-90", "bücher.test", "[::1]:*", "127.0.0.1"],
            "deny_host": ["10.0.0.0/8:22", "[::ffff:10.0.0.0/104]:1", "fe80::/10", "*"],
            "allow_http": ["GET,post https://a.test:8443/v1/*/x%2Fy;a", "a.test"],
            "deny_http": ["* [::1]:80/a%20./*", "DELETE *.a.test/ü\\*", "[a::]/%41/"],
            "secret": ["KEY@https://a.test/", "K@localhost:80", "K@*.a.test"],
            "publish": ["8080:3000"],
        }
        return [b"%d%s" % (RULE_FIELDS.index(n), w.encode()) for n in words for w in words[n]]

    def take(self, data):
        name = RULE_FIELDS[int.from_bytes(data[:1]) % len(RULE_FIELDS)]
        try:
            stored = network.rules(name, os.fsdecode(data[1:]))
        except UsageError as error:
            return is_refused(error)
        assert network.rules(name, stored) == stored
        assert stored[0].isascii() and stored[0].isprintable()
        if name.endswith("_host"):
            assert hosts.rule(name, stored[0]) == hosts.rule(name, os.fsdecode(data[1:]))
        return True


class Paths:
    """A guest's path. However it is spelled, no allow of it gets past a deny of it."""

    watched = ("chimera.policy.requests",)
    is_structured = False

    def __init__(self):
        self._rule = requests.request_rule("deny_http", "a.test/a/*")

    def seeds(self):
        return [b"a/b", b"x/../a/%2e%2E/b;c", b"a%2Fb\\c//d%20./%c0%ae%u002e", b"/a/%252e%00"]

    def take(self, data):
        path = "/" + os.fsdecode(data)
        try:
            found = requests.readings(path)
        except ValueError:
            return False
        assert found[0] == requests.normalised(path) == requests.normalised(found[0])
        assert all(each.isascii() and "*" not in each for each in found)
        assert self._rule.denies("GET", found) or not self._rule.allows("GET", found)
        return True


class Options:
    watched = (
        *(f"chimera.policy.{name}" for name in ("parsing", "layers", "kinds", "values")),
        *(
            "chimera.policy.options",
            "chimera.policy.visibility.patterns",
            "chimera.policy.visibility.real_paths",
        ),
    )
    is_structured = True

    def seeds(self):
        return OPTIONS

    def take(self, given):
        return _check_options(given)


class Profile:
    watched = (
        *(f"chimera.policy.{name}" for name in ("profiles", "options", "values")),
        "tomllib._parser",
    )
    is_structured = False

    def seeds(self):
        def line(name, value):
            spelled = mutations.spell(value).replace(b'":"', b'"="')
            return b"%s = %s\n" % (name.replace("_", "-").encode(), spelled)

        found = [b"".join(line(*item) for item in each.items()) for each in OPTIONS]
        found.append(b"extends = ['pip', 'cell'] # c\r\nagent = 'claude'\n[env]\nA = '''b'''\n")
        return [*found, "timeout = 1e3\n".encode("utf-16")]

    def take(self, data):
        (jail.INPUTS / "given.toml").write_bytes(data)
        return _check_options({"profile": jail.INPUTS / "given.toml"})
