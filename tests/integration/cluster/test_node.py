"""What needs no running Ray: requests, resources, and a node's bases and leases."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from chimera import ChimeraError, Sandbox, Workspace, cluster
from chimera.cluster import placement
from chimera.policy.options import Policy
from chimera.remote import cache
from chimera.workspace import leases
from chimera.workspace.store import Store
from support.scratch import snapshot


def push(scratch, script, name="base", **options):
    box = Sandbox(**options)
    box.run(script, shell=True, check=True)
    return box.workspace.push(f"file://{scratch.root}/shelf/{name}")


def branch(node, url):
    """The tree of a branch on the node."""
    base = placement.place(url, {})[0].base if isinstance(url, str) else url
    with node.create() as new:
        cache.branch(node, base, new)
        return os.fsdecode(new.path) + "/tree"


@pytest.fixture
def node(entered):
    return Store(bytes(entered.root / "node"))


def test_the_public_names_need_no_ray_until_they_are_used():
    assert dir(cluster) == ["Job", "LostError", "RemoteSandbox", "Result", "map"]
    code = "import sys; sys.modules['ray'] = None; from chimera import cluster; cluster.map"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "pip install '.[ray]'" in said


@pytest.mark.parametrize(
    ("policy", "own", "asked"),
    [
        (Policy(), {}, {"num_cpus": 1, "resources": {}}),
        (Policy(cpu=0.5, mem=99), {}, {"num_cpus": 0.5, "memory": 99, "resources": {}}),
        (Policy(cpu=1.5, pids=9, disk=7), {}, {"num_cpus": 2, "resources": {"chimera_disk": 7}}),
        (
            Policy(cpu=4, disk=7),
            {"num_cpus": 2, "resources": {"fast": 1}},
            {"num_cpus": 2, "resources": {"chimera_disk": 7, "fast": 1}},
        ),
    ],
)
def test_limits_become_resources(policy, own, asked):
    assert placement.resources(policy, {"CPU", "chimera_disk"}, own) == asked


def test_the_bases_limits_count_unless_others_are_given(entered):
    url = push(entered, "true", mem="1G", disk="1G")
    policy = placement.place(url, {"disk": "2G"})[1]
    assert (policy.mem, policy.disk) == (1 << 30, 2 << 30)


@pytest.mark.parametrize(
    ("options", "net"),
    [({}, "none"), ({"net": "host"}, "host"), ({"allow_host": "example.test"}, None)],
)
def test_the_network_is_closed_unless_an_option_speaks_of_it(entered, options, net):
    assert placement.place(None, options)[0].settings.policy.net == net


@pytest.mark.parametrize("mode", ["700", "0"])
def test_branches_that_are_made_at_once_are_exact(entered, node, mode):
    url = push(entered, f"mkdir d; for n in $(seq 50); do echo $n > d/$n; done; chmod {mode} d")
    with ThreadPoolExecutor(4) as threads:
        trees = list(threads.map(branch, [node] * 8, [url] * 8))
    pulled = entered.state / "workspaces" / Workspace.pull(url).id / "tree"
    for tree in (pulled, *trees):
        assert os.stat(f"{tree}{entered.project}/d").st_mode & 0o777 == int(mode, 8)
        os.chmod(f"{tree}{entered.project}/d", 0o700)
        assert snapshot(tree) == snapshot(pulled)


def test_a_failed_fetch_is_made_good_by_the_next(entered, node):
    base = placement.place(push(entered, "echo one > file"), {})[0].base
    shelf = entered.root / "shelf"
    shelf.rename(entered.root / "aside")
    push(entered, "echo two > file")
    with pytest.raises(ChimeraError, match="another workspace than the caller found"):
        branch(node, base)
    shutil.rmtree(shelf)
    (entered.root / "aside").rename(shelf)
    with open(f"{branch(node, base)}{entered.project}/file") as file:
        assert file.read() == "one\n"
    assert len(list(entered.root.glob("node/cluster/bases/*/workspaces/*"))) == 1


def test_only_idle_bases_make_way(entered, node, monkeypatch):
    monkeypatch.setattr(cache, "KEPT", 1)
    shelf = entered.root / "node/cluster/bases"
    for name in "ab":
        branch(node, push(entered, f"touch {name}", name))
    idle, busy = shelf.iterdir()
    with cache._in_use(bytes(busy)):
        for directory in (idle, busy):
            os.utime(directory, (0, 0))
        branch(node, push(entered, "touch c", "c"))
    assert (idle.exists(), busy.exists(), len(os.listdir(shelf))) == (False, True, 2)


def test_a_sweep_takes_only_workspaces_whose_lease_is_free(entered, node):
    with node.create() as orphan, node.create() as users:
        pass
    (directory := entered.root / "node/cluster/leases").mkdir(parents=True)
    (directory / orphan.id).touch()
    assert leases.sweep(node)
    assert (node.ids(), os.listdir(directory)) == ([users.id], [])
