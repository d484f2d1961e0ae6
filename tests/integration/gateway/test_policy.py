"""No request loosens the policy that the gateway was started with."""

import json
import socket

import pytest

from chimera.api import ceiling
from chimera.gateway.models import NewSandbox
from chimera.policy import options
from chimera.policy.agents import catalog
from chimera.policy.options import Policy
from support.gateway import Box, Gateway, shared_host
from support.isolated import PUBLIC
from support.scratch import python

pytestmark = pytest.mark.isolated

FLAGS = ("--net", "none", "--hide", "secret", "--timeout", "60", "--env", "MODE=safe")


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    with shared_host(tmp_path_factory) as scratch:
        scratch.write({"secret": "dummy-secret", "other": "plain", "out/file": ""})
        yield Gateway(scratch, *FLAGS, "--rw", "out", env={"SOME_API_KEY": "dummy-key"})


def connects(box):
    port = box.gateway.address.rpartition(":")[2]
    code = f"import socket; print(socket.socket().connect_ex(('127.0.0.1', {port})) == 0)"
    return box.run(python(code)) == "True\n"


def test_only_listed_options_can_be_asked_for(strict):
    names = {option.name for option in options.OPTIONS} - NewSandbox.model_fields.keys()
    assert {"rw", "show", "profile", "allow_host", "secret", "engine", "from_"} < names
    for name in names:
        assert "command line" in strict.refusal(403, **{name.rstrip("_"): "/"})
    assert "no field" in strict.refusal(400, added_later=True)


@pytest.mark.parametrize(
    "asked",
    [{"net": "host"}, {"net": "nat"}, {"timeout": 61}, {"on_deny": "ask"}, {"env": {"MODE": "x"}}],
)
def test_a_looser_value_is_refused(strict, asked):
    assert "--" + next(iter(asked)).replace("_", "-") in strict.refusal(403, **asked)


def test_the_policy_holds_with_what_a_request_adds(strict):
    box = strict.create(hide=["other"], timeout=3, env={"MORE": "1"}, deny_host=["example.test"])
    for _ in range(2):
        assert box.exec("cat secret other")["stdout"] == ""
        assert box.run('echo "$MODE $MORE $SOME_API_KEY"', env={"MODE": "x"}) == "safe 1 \n"
        assert not connects(box)
        box.call("POST", "/checkpoint")
    box.call("DELETE", status=204)
    assert strict.create(workspace=box.id).exec("sleep 50", timeout=100)["timed_out"]


def test_a_request_can_close_the_network(scratch):
    gateway = Gateway(scratch, "--net", "host")
    assert connects(gateway.create())
    assert not connects(gateway.create(net="none"))


def test_network_rules_and_secrets_hold_whatever_a_request_adds(scratch):
    with socket.create_server(("", 0)) as server:
        port = server.getsockname()[1]
        allowed = [f"--allow-host={address}:{port}" for address in PUBLIC[:2]]
        secret = "--secret=PLAIN@api.example.test"
        gateway = Gateway(scratch, *allowed, secret, env={"PLAIN": "dummy-value"})
        code = f"""
            import socket
            for address in {PUBLIC[:3]}:
                print(int(socket.socket().connect_ex((address, {port})) == 0), end="")"""
        assert gateway.create().run(python(code)) == "110"
        assert gateway.create(deny_host=[PUBLIC[0]]).run(python(code)) == "010"
        assert gateway.create(net="none").run(python(code)) == "000"
    assert "--net" in gateway.refusal(403, net="nat")
    assert "--net" in gateway.refusal(403, net="host")
    variables = gateway.create(env={"A": "1"}).run("env", env={"B": "2"})
    assert "PLAIN=" in variables
    assert "dummy-value" not in variables


def test_a_looser_workspace_is_no_way_in(strict):
    scratch = strict.scratch
    sighted = Box(strict, scratch.run("cp secret copy").id)
    assert "--hide" in strict.refusal(403, workspace=sighted.id)
    for method, route in (("GET", "/patch"), ("GET", "/events"), ("POST", "/apply")):
        sighted.call(method, route, status=403)
    connected = scratch.serve(*FLAGS[2:])
    assert Box(strict, connected.id).diff() == []
    assert "--net" in strict.refusal(403, workspace=connected.id)
    alike = scratch.serve(*FLAGS)
    joined = strict.create(workspace=alike.id)
    assert joined.run("echo $CHIMERA_WORKSPACE").strip() == alike.id
    joined.call("DELETE", status=204)
    assert alike.id in [row["id"] for row in json.loads(scratch.chimera("ps", "--json").stdout)]


@pytest.mark.parametrize(
    "name", ["CODEX_HOME", "CLAUDE_CONFIG_DIR", "GEMINI_CLI_HOME", "ANTHROPIC_BASE_URL"]
)
def test_no_request_moves_a_login_or_a_key(gateway, name):
    assert f"--env {name}" in gateway.refusal(403, env={name: str(gateway.scratch.home)})


def test_nor_does_a_workspace_from_elsewhere(gateway):
    moved = gateway.scratch.run("touch made", "--env", f"CODEX_HOME={gateway.scratch.home}")
    assert "--env CODEX_HOME" in gateway.refusal(403, workspace=moved.id)


def test_other_variables_are_the_guests_alone(monkeypatch):
    monkeypatch.setenv("HOME", "/ours")
    policy = Policy(env=(b"HOME=/theirs", b"CODEX_HOME=/moved"))
    found = catalog.variables(policy)
    assert (found[b"HOME"], found[b"CODEX_HOME"]) == (b"/ours", b"/moved")
    assert ceiling.looser(policy, policy) == []
    monkeypatch.setenv("CODEX_HOME", "/passed")
    assert catalog.variables(policy.plus(Policy(env=(b"CODEX_HOME",))))[b"CODEX_HOME"] == b"/passed"


def test_a_workspace_that_saw_a_login_is_only_listed(gateway):
    agents_own = gateway.scratch.run("touch made", "--profile", "codex", "--net", "none")
    assert "--profile" in Box(gateway, agents_own.id).call("GET", "/patch", status=403)["error"]
    gateway.scratch.chimera("workspace", "rm", agents_own.id)


def test_no_patch_shows_what_is_denied(gateway):
    scratch = gateway.scratch
    scratch.write({"edited": "dummy\n", "d/inner": "dummy\n", "d/plain": "shown\n"})
    box = gateway.create()

    def patches():
        page = f"/page/{box.id}/changes"
        listing = gateway.call("GET", page)
        rows = [f"{page}/{listing['revision']}/{n}" for n in range(len(listing["items"]))]
        return box.call("GET", "/patch").decode(), str([gateway.call("GET", row) for row in rows])

    box.run("echo more >> edited; ln -s d link")
    whole = box.call("POST", "/checkpoint")
    box.run("rm -r d link")
    without = box.call("POST", "/checkpoint")
    box.call("POST", "/rollback", {"checkpoint": whole["checkpoint"]})
    scratch.chimera("policy", "deny", box.id, "--path", "edited", "--path", "link/inner")
    assert "lapsed" in str(box.call("POST", "/rollback", {"checkpoint": without["checkpoint"]}))
    assert [("dummy" in each, "shown" in each) for each in patches()] == [(False, True)] * 2
    scratch.chimera("policy", "allow", box.id, "--path", "edited", "--path", "link/inner")
    assert [each.count("dummy") for each in patches()] == [2, 2]


def test_a_tilde_is_the_guests_home(gateway, box):
    home = gateway.scratch.home
    box.call("PUT", "/files?path=~/made/x", content=b"text", status=204)
    assert box.diff() == [f"A {home}/made", f"A {home}/made/x"]
    assert box.run("cat x", cwd="~/made").encode() == box.call("GET", "/files?path=~/made/x")
    assert len(box.call("GET", "/diff?path=~/made/x")) == 1
    other = gateway.create(env={"HOME": f"{home}/other"})
    other.call("PUT", "/files?path=~/x", content=b"text", status=204)
    assert [each["name"] for each in other.call("GET", "/folders?path=~")["entries"]] == ["x"]
    assert other.run("cat ~/x") == "text"


def test_a_grant_does_not_follow_a_new_symlink(strict):
    strict.scratch.host("mv out moved; ln -s .. out")
    try:
        assert "--rw" in strict.refusal(403)
    finally:
        strict.scratch.host("rm out; mv moved out")


@pytest.mark.parametrize(
    ("base", "wanted", "looser"),
    [
        ({"mem": 2}, {"mem": 1, "pids": 9}, ""),
        ({"mem": 2, "audit": True}, {}, "--mem --audit"),
        ({"rw": (b"/a",)}, {}, ""),
        ({}, {"rw": (b"/a",), "allow_syscall": ("ptrace",)}, "--rw --allow-syscall"),
        ({}, {"env": (b"KEY",)}, "--env"),
        ({}, {"ro": (b"/a",), "only": (b"/a",), "allow_host": ("*.a",)}, ""),
        ({}, {"allow_host": ("a",)}, "--allow-host"),  # It may have a private address.
        ({"net": "host"}, {"allow_host": ("a",)}, ""),
        ({}, {"net": "nat"}, ""),
        ({}, {"net": "host"}, "--net"),
        ({"only": (b"/a",)}, {"only": (b"/a",), "ro": (b"/b",)}, "--ro"),
        ({"allow_exec": (b"/a",)}, {"allow_exec": (b"/a", b"/b")}, "--allow-exec"),
        ({"allow_host": ("a",)}, {"net": "nat"}, "--net --allow-host"),
        ({"allow_host": ("a",)}, {"net": "none"}, ""),
        ({"allow_host": ("a",)}, {"net": "none", "allow_host": ("b",)}, "--allow-host"),
        ({"net": "none", "allow_host": ("a",)}, {"net": "none"}, ""),
        ({"deny_host": ("a",)}, {}, "--deny-host"),
        ({"secret": ("K@a",)}, {}, "--secret"),
        ({}, {"judge_url": "http://a", "publish": ("1:1",)}, "--publish --judge-url"),
        ({"on_deny": "kill"}, {"on_deny": "refuse"}, "--on-deny"),
    ],
)
def test_what_counts_as_looser(base, wanted, looser):
    assert ceiling.looser(Policy(**base), Policy(**wanted)) == looser.split()
