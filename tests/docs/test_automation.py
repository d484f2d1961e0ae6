"""The examples of automation.md."""

import json
import runpy
import signal

import pytest

from support.documents import ROOT
from support.reader import package
from support.scratch import TRANSLATING

pytestmark = pytest.mark.isolated

handlers = pytest.mark.skipif(not TRANSLATING, reason="handlers need x86-64")


@pytest.mark.slow
def test_a_warm_sandbox(user):
    app = package(test="cat ../../package-lock.json")
    user.scratch.write({"package.json": package(), "packages/app/package.json": app})
    try:
        done = user.read("automation", "serve -d").script(env={"npm_config_offline": "true"})
    finally:
        user.scratch.chimera("stop", *user.scratch.workspaces(), status=None)
    assert "lockfileVersion" in done.stdout
    assert f"A {user.scratch.project}/package-lock.json\n" in done.stdout


def test_a_run_and_an_apply_from_python(user):
    user.scratch.host("git init -q")
    done = user.read("automation", "import ConflictError").python("print(done.stdout)")
    assert f"A {user.scratch.project}/greeting.txt\nOn branch" in done.stdout
    assert user.file("greeting.txt") == "hello\n"


def test_warm_sandboxes_from_python(user):
    done = user.read("automation", "import PIPE").python()
    assert done.stdout == f"1\n2\n3\n4\n\nA {user.scratch.project}/numbers\n"
    user.read("automation", "import Pool").python()
    assert len(user.scratch.workspaces()) == 1


@pytest.mark.slow
def test_the_gateway(user):
    shown = user.read("automation", '{"stdout"').whole()
    command = "echo compiling; sleep 1; echo error: no such module >&2; exit 2"
    stream = json.dumps({"command": command, "stream": True})
    script = user.read("automation", "CHIMERA_TOKEN").whole()
    done = user.scratch.host(
        f"trap 'kill $!; wait' EXIT\n{script}\necho; api sandboxes/box/exec '{stream}'"
    )
    assert '"stdout":"hello\\n"' in done.stdout
    assert user.file("greeting") == "hello\n"
    assert sorted(done.stdout.splitlines()[-3:]) == sorted(shown.splitlines())


@pytest.fixture
def ray(user, tmp_path_factory):
    running = runpy.run_path(ROOT / "tools/raycluster.py")["running"]
    handler = signal.getsignal(signal.SIGTERM)
    with running(tmp_path_factory.mktemp("ray"), [{"num_cpus": 2, "memory": 4 << 30}]) as nodes:
        user.scratch.env |= nodes.variables
        yield
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.long
# Ray leaves its log files open.
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::FutureWarning:ray")
def test_the_cluster(user, ray):
    (user.scratch.root / "bucket").mkdir()
    user.placeholders |= {"s3://bucket": f"file://{user.scratch.root}/bucket", "1000": 2}
    user.placeholders["examples"] = ROOT / "examples"
    rules = "deps:\n\t@touch deps.done\nformat:\n\t@touch formatted\ntest:\n\t@"
    rules += 'if [ "$(SEED)" ]; then [ $(SEED) = 0 ]; else grep -q two answer; fi'
    user.scratch.write({"Makefile": rules, "answer": "none\n"})
    done = user.read("automation", "cluster.map").python("print(len(failure.diff()))")
    made = f"A {user.scratch.project}/deps.done"
    assert {f"0 0 {made}", f"1 2 {made}", "1"} <= set(done.stdout.splitlines())
    assert user.has("formatted")

    for name in ("one", "two", "three"):
        patch = f"--- a/answer\n+++ b/answer\n@@ -1 +1 @@\n-none\n+{name}\n"
        user.scratch.write({f"{name}.patch": patch})
    assert "two.patch: passes" in user.read("automation", "best_patch.py").next().stdout
    assert user.file("answer") == "two\n"


@handlers
def test_a_handler(user):
    user.scratch.write({"build.log": "text"})
    done = user.read("automation", "class NoLogs").python()
    assert "libc.so" in done.stdout
    assert "cat: build.log: Permission denied" in done.stderr


@handlers
def test_trace(user):
    lines = user.read("automation", "$ chimera trace")
    said = lines.next(status=1).stderr
    assert lines.take() == "..."
    assert lines.take() in said.splitlines()
