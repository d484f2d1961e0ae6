"""Against a two-node Ray cluster, with bases in a directory and in a real SeaweedFS."""

import itertools
import os
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE
from unittest import mock

import pytest

from chimera import ChimeraError, ConflictError, Sandbox, Workspace, cluster
from integration.cluster.workers import Waiter, held, kill_worker
from support.scratch import eventually, need

pytestmark = [
    pytest.mark.isolated,
    pytest.mark.long,
    pytest.mark.xdist_group("ray"),
    # Ray leaves its log files open.
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::FutureWarning:ray"),
]

ROOT = Path(__file__).parents[3]
GIB = 1 << 30


@pytest.fixture(scope="module")
def tap(tmp_path_factory):
    weed = runpy.run_path(ROOT / "tools/seaweedfs.py")["find"]() or need("weed")
    serving = runpy.run_path(ROOT / "tools/s3server.py")["serving"]
    with serving(weed, tmp_path_factory.mktemp("s3")) as tap:
        yield tap


@pytest.fixture(scope="module")
def nodes(tap, tmp_path_factory):
    """Two, each with two processors."""
    running = runpy.run_path(ROOT / "tools/raycluster.py")["running"]
    each = {"num_cpus": 2, "memory": 2 * GIB}
    handler = signal.getsignal(signal.SIGTERM)
    with (
        mock.patch.dict(os.environ, tap.variables),
        running(
            tmp_path_factory.mktemp("ray"), [each, {**each, "resources": {"chimera_disk": GIB}}]
        ) as nodes,
    ):
        yield nodes
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def here(nodes, tap, entered, monkeypatch):
    """The caller's machine. Afterwards no node may have a workspace or a lease."""
    for name, value in (tap.variables | nodes.variables).items():
        monkeypatch.setenv(name, value)
    entered.write({"notes": "one\n", "sub/file": "file\n"})
    entered.shared = entered.root / "shared"
    entered.shared.mkdir()
    yield entered
    eventually(lambda: not held(nodes, "workspaces") + held(nodes, "cluster/leases"), "clean nodes")


def pushed(here, script="echo base > base", url=None):
    box = Sandbox()
    box.run(script, shell=True, check=True)
    return box.workspace.push(url or f"file://{here.root}/shelf/base", force=True)


def listed(here, changes):
    return [str(change).replace(f"{here.project}/", "") for change in changes]


def in_order(results):
    return sorted(results, key=lambda result: result.index)


def test_each_node_fetches_the_base_once_whatever_is_pushed_meanwhile(here, nodes, tap):
    url = "s3://bucket/team/base"
    first = pushed(here, "echo first > base", url)
    tap.seen.clear()
    Workspace.pull(first)
    one_pull = sum("/packs/" in request.path for request in tap.seen)

    # The first four meet, so all four workers have wanted the base at once.
    meet = f"""
        mktemp -p {here.shared} > /dev/null
        until [ $(ls {here.shared} | wc -l) -ge 4 ]; do sleep 0.05; done
    """
    commands = [f"{meet} echo {n} >> base; cat base; rm notes" for n in range(12)]
    results = cluster.map(commands, from_=url, shell=True, text=True, rw=here.shared, timeout=100)
    pushed(here, "echo second > base", url)
    tap.seen.clear()
    results = in_order(results)

    assert [result.stdout for result in results] == [f"first\n{n}\n" for n in range(12)]
    assert all(listed(here, result.changes) == ["A base", "D notes"] for result in results)
    assert {result.node for result in results} == set(list(nodes.states)[:2])
    assert sum("/packs/" in request.path for request in tap.seen) == 2 * one_pull > 0
    assert sorted(os.listdir(here.project)) == ["notes", "sub"]
    (later,) = cluster.map([["cat", "base"]], from_=url)
    assert later.stdout == b"second\n"


def test_a_kept_workspace_comes_home(here, tap):
    base = pushed(here, "head -c 1M /dev/urandom > large", "s3://bucket/kept/base")
    tap.seen.clear()
    commands = ["echo lost >> notes; false", "echo won >> notes", "echo x > id_rsa"]
    lost, won, leaky = in_order(
        cluster.map(commands, from_=base, shell=True, patch=True, keep=lambda result: result.ok)
    )
    assert (lost.ok, lost.returncode, lost.url, lost.error) == (False, 1, None, None)
    assert b"+lost\n" in lost.patch
    assert (leaky.returncode, leaky.url, type(leaky.error)) == (0, None, ConflictError)
    assert 0 < sum(request.size for request in tap.seen) < 20_000
    Workspace.pull(won.url).apply()
    assert (here.project / "notes").read_text() == "one\nwon\n"
    assert (here.project / "large").stat().st_size == 1 << 20


def test_kept_workspaces_can_go_elsewhere_and_keep_can_fail(here):
    kept, failed = in_order(
        cluster.map(
            [["touch", "id_rsa"], ["true"]],
            from_=pushed(here),
            keep=lambda result: 1 / (1 - result.index),
            to=f"file://{here.root}/results",
            yes=True,
        )
    )
    assert kept.url.startswith(f"file://{here.root}/results/base.")
    assert listed(here, Workspace.pull(kept.url).diff()) == ["A base", "A id_rsa"]
    assert "ZeroDivisionError" in str(failed.error)


def test_each_command_has_its_own_outcome(here):
    commands = [
        cluster.Job("cat - file; echo $X >&2", input="in\n", cwd="sub", env={"X": "x"}),
        cluster.Job("echo early; sleep 100", timeout=2),
        cluster.Job("true", cwd="absent"),
        "head -c 9M /dev/zero",
        "echo two >> notes; stat -c %a closed; chmod 700 closed; cat closed/file",
    ]
    base = pushed(here, "mkdir closed; echo inside > closed/file; chmod 0 closed")
    job, slow, failed, loud, edit = in_order(
        cluster.map(commands, from_=base, shell=True, text=True, patch=True)
    )
    assert (job.ok, job.stdout, job.stderr) == (True, "in\nfile\n", "x\n")
    assert (slow.ok, slow.timed_out, slow.stdout) == (False, True, "early\n")
    assert failed.returncode is None and "absent" in str(failed.error)
    assert (len(loud.stdout), loud.omitted) == (8 << 20, 1 << 20)
    assert edit.stdout == "0\ninside\n"
    here.call(["git", "apply"], input=edit.patch.decode())
    assert (here.project / "notes").read_text() == "one\ntwo\n"


def test_a_guest_reaches_neither_ray_nor_the_nodes_keys(here, nodes):
    host, port = nodes.cluster.address.split(":")
    connect = ["bash", "-c", f"exec 3<> /dev/tcp/{host}/{port}"]
    base = pushed(here)
    token = Path(nodes.variables["RAY_AUTH_TOKEN_PATH"])
    log = Path(nodes.cluster.head_node.get_logs_dir_path(), "gcs_server.out")
    read = ["cat", token, log, "notes"]
    closed, variables, files = in_order(
        cluster.map([connect, ["env"], read], from_=base, text=True)
    )
    assert log.read_text() and files.stdout == "one\n"
    assert token.read_text().strip() not in variables.stdout
    (opened,) = cluster.map([connect], from_=base, net="host")
    assert (closed.returncode, opened.returncode) == (1, 0)
    assert "PATH=" in variables.stdout and "dummy-secret" not in variables.stdout


def test_a_guest_cannot_read_what_ray_spills_after_it_has_started(here, nodes):
    with cluster.RemoteSandbox() as box:
        session = Path(nodes.cluster.head_node.get_session_dir_path())
        spilled = session / f"ray_spilled_objects_{box.node}/object"
        spilled.parent.mkdir(exist_ok=True)  # as Ray does at its first spill
        spilled.write_text("another job's\n")
        done = box.run(["cat", spilled], capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"")


def test_a_remote_sandbox_that_ray_cannot_place_says_so(here):
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    gone = NodeAffinitySchedulingStrategy(ray.NodeID.from_random().hex(), soft=False)
    with pytest.raises(cluster.LostError, match=r"^Ray gave up on the sandbox: .*not schedulable"):
        cluster.RemoteSandbox(ray_options={"scheduling_strategy": gone})


def test_a_killed_workers_job_runs_again_and_is_reported_once(here, nodes):
    waiter = Waiter(here)
    commands = [waiter.script, "echo other"]
    results = cluster.map(commands, from_=pushed(here), shell=True, rw=here.shared)
    with ThreadPoolExecutor(1) as aside:
        collected = aside.submit(in_order, results)
        try:
            first = waiter.attempt(0)
            assert waiter.has_processes(first)
            kill_worker(nodes, first)
            waiter.attempt(1)
            eventually(lambda: not waiter.has_processes(first), "the end of its processes")
        finally:
            waiter.release()
    assert [(r.ok, r.stdout) for r in collected.result()] == [(True, b"done\n"), (True, b"other\n")]
    assert len(waiter.attempts()) == 2


def test_a_job_that_runs_out_of_retries_is_reported_as_lost(here, nodes):
    waiter = Waiter(here)
    results = cluster.map(
        [waiter.script], from_=pushed(here), shell=True, rw=here.shared, retries=0
    )
    with ThreadPoolExecutor(1) as aside:
        collected = aside.submit(list, results)
        kill_worker(nodes, waiter.attempt(0))
    (result,) = collected.result()
    assert isinstance(result.error, cluster.LostError) and not result.ok


def test_results_come_as_they_finish_and_closing_ends_the_rest(here):
    waiter = Waiter(here)
    commands = itertools.chain([waiter.script], itertools.repeat("true"))
    results = cluster.map(commands, from_=pushed(here), shell=True, rw=here.shared)
    assert next(results).index > 0
    attempt = waiter.attempt(0)
    results.close()
    eventually(lambda: not waiter.has_processes(attempt), "the end of its processes")
    assert waiter.attempts() == [attempt]


def test_a_remote_sandbox_has_the_methods_of_a_local_one(here, nodes, capfd):
    import ray

    with cluster.RemoteSandbox(from_=pushed(here), cpu=2, mem="1G", disk="100M") as box:
        assert box.node == list(nodes.states)[1]
        left = {"CPU": 2, "memory": 3 * GIB, "chimera_disk": GIB - (100 << 20)}
        eventually(lambda: left.items() <= ray.available_resources().items(), "the reservation")

        assert box.run(["cat", "base", "-"], input=b"in", stdout=PIPE).stdout == b"base\nin"
        capfd.readouterr()
        with pytest.raises(subprocess.CalledProcessError, match="status 3"):
            box.run("echo out; echo err >&2; exit 3", shell=True, check=True)
        assert capfd.readouterr() == ("out\n", "err\n")
        with pytest.raises(FileNotFoundError, match="no-such-program"):
            box.run(["no-such-program"])
        with pytest.raises(subprocess.TimeoutExpired) as late:
            box.run("echo so far; sleep 100", shell=True, timeout=2, stdout=PIPE, text=True)
        assert late.value.stdout == "so far\n"

        with box.popen(["cat"], stdin=PIPE, stdout=PIPE, text=True, bufsize=1) as process:
            process.stdin.write("line\n")
            assert (process.stdout.readline(), process.poll()) == ("line\n", None)
            assert process.communicate("x" * 3_000_000) == ("x" * 3_000_000, None)
        with box.popen(
            "echo up; echo said >&2; exec sleep 100", shell=True, stdout=PIPE
        ) as process:
            assert process.stdout.readline() == b"up\n"
            with pytest.raises(subprocess.TimeoutExpired):
                process.communicate(timeout=0.2)
            process.terminate()
            assert (process.communicate(), process.returncode) == ((b"", None), -signal.SIGTERM)
        assert capfd.readouterr().err == "said\n"

        checkpoint = box.checkpoint()
        box.run(["rm", "notes"], check=True)
        box.rollback(checkpoint)
        box.run("echo new > file", shell=True, cwd="sub", check=True)
        assert listed(here, box.workspace.diff()) == ["A base", "M sub/file"]
        assert listed(here, box.workspace.diff("sub")) == ["M sub/file"]
        assert 3 in [event["status"] for event in box.events("exit")]

        url = box.workspace.push(f"file://{here.root}/shelf/next")
        box.run(["touch", "last"], check=True)
        home = box.workspace.pull()
    assert listed(here, Workspace.pull(url).diff()) == ["A base", "M sub/file"]
    assert listed(here, home.apply().changes) == ["A base", "A last", "M sub/file"]
    with pytest.raises(ChimeraError, match="is closed"):
        box.run(["true"])
    eventually(lambda: ray.available_resources().get("CPU") == 4, "the release")


def test_a_remote_sandbox_whose_worker_is_killed_says_so(here, nodes):
    waiter = Waiter(here)
    with cluster.RemoteSandbox(rw=here.shared) as box:
        process = box.popen(waiter.script, shell=True)
        assert waiter.attempt(0) == box.id
        kill_worker(nodes, box.id)
        with pytest.raises(cluster.LostError):
            process.wait()
    eventually(lambda: not waiter.has_processes(box.id), "the end of its processes")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"commands": "make"}, "in a list"),
        ({"commands": [3]}, "a command is"),
        ({"from_": "1a2b3c4d"}, "takes a URL"),
        ({"from_": "s3://bucket/absent"}, "no workspace at"),
        ({"mem": "lots"}, "--mem"),
        ({"name": "mine"}, "takes no name"),
        ({"retries": -1}, "retries"),
        ({"to": "s3://bucket/results"}, "keep=True"),
    ],
)
def test_bad_input_is_refused(here, keywords, message):
    with pytest.raises(ChimeraError, match=message):
        list(cluster.map(**{"commands": [["true"]], "from_": pushed(here), **keywords}))


def test_the_example_applies_the_patch_that_passes(here, nodes):
    source = "def add(a, b):\n    return a {} b\n"
    here.write({"calc.py": source.format("-")})
    here.host("git init -q; git add .; git commit -qm start")
    patches = []
    for name, sign in (("times", "*"), ("plus", "+"), ("over", "/")):
        here.write({"calc.py": source.format(sign)})
        patches.append(here.root / f"{name}.patch")
        patches[-1].write_text(here.host("git diff; git checkout -q .").stdout)
    tests = f"{sys.executable} -Bc 'import calc; assert calc.add(2, 3) == 5'"
    done = here.call(
        [
            sys.executable,
            ROOT / "examples/best_patch.py",
            f"file://{here.root}/s/t",
            tests,
            *patches,
        ],
        env=nodes.variables,
    )
    assert f"{patches[1]}: passes" in done.stdout and done.stdout.count("passes") == 1
    assert (here.project / "calc.py").read_text() == source.format("+")
    assert here.host("git status --short").stdout == " M calc.py\n"


def test_the_example_reads_its_patches_before_it_pushes(scratch):
    example = [
        sys.executable,
        ROOT / "examples/best_patch.py",
        f"file://{scratch.root}/s/t",
        "true",
    ]
    assert "cannot read typo.patch" in scratch.call([*example, "typo.patch"], status=1).stderr
    assert not (scratch.root / "s").exists()


def test_a_killed_caller_leaves_nothing(here, nodes):
    waiter = Waiter(here)
    code = """if True:
        import ray, sys
        from chimera import cluster
        ray.init(address="auto")
        script, base, shared = sys.argv[1:]
        box = cluster.RemoteSandbox(rw=shared)
        process = box.popen(script, shell=True)
        list(cluster.map([script], from_=base, shell=True, rw=shared))
    """
    argv = [sys.executable, "-c", code, waiter.script, pushed(here), here.shared]
    caller = here.spawn(argv, env=here.env | dict(os.environ))
    waiter.attempt(1)
    caller.kill()
    eventually(lambda: not any(map(waiter.has_processes, waiter.attempts())), "their end")


def test_the_job_of_a_node_that_goes_moves_to_another(here, nodes):
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    third, waiter = nodes.add(num_cpus=1), Waiter(here)
    prefer = {"scheduling_strategy": NodeAffinitySchedulingStrategy(third.node_id, soft=True)}
    results = cluster.map(
        [waiter.script], from_=pushed(here), shell=True, rw=here.shared, ray_options=prefer
    )
    with ThreadPoolExecutor(1) as aside:
        collected = aside.submit(list, results)
        try:
            first = waiter.attempt(0)
            assert (nodes.states[third.node_id] / "workspaces" / first).exists()
        finally:
            nodes.cluster.remove_node(third)  # Ray would take 15 s to notice a SIGKILL.
        try:
            waiter.attempt(1)
            eventually(lambda: not waiter.has_processes(first), "the end of its processes")
        finally:
            waiter.release()
    (result,) = collected.result()
    assert result.ok and result.node != third.node_id
