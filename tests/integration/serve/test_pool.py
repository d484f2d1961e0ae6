"""`Pool`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from chimera import ChimeraError, Pool, Sandbox, Workspace
from integration.serve.shared import changes, said
from support import canaries

pytestmark = pytest.mark.usefixtures("entered")


def test_a_pool_never_hands_out_a_used_sandbox(entered):
    def work(number):
        with pool.get() as box:
            assert said(box, f"ls; echo {number} > own; cat own") == f"{number}\n"
        return box.id

    before = canaries.held()
    with Pool(3, net="none") as pool:
        spoiled, stopped, _ = entered.workspaces()
        entered.chimera("exec", spoiled, "touch", "dirt")
        entered.chimera("stop", stopped)
        with ThreadPoolExecutor(5) as threads:
            used = list(threads.map(work, range(10)))
        outliving = pool.get()
    assert said(outliving, "echo up") == "up\n"
    outliving.close()
    assert entered.workspaces() == sorted({*used, spoiled, outliving.id})
    assert (len(set(used)), changes(Workspace.open(used[0])), canaries.held() - before) == (
        10,
        ["A own"],
        set(),
    )
    with pytest.raises(ChimeraError, match="closed"):
        pool.get()


def test_a_pool_starts_from_a_copy_and_reports_a_failure_to_refill(entered):
    base = Sandbox()
    said(base, "echo base > file")
    with Pool(1, from_=base.workspace, rm=True) as pool:
        entered.chimera("workspace", "rm", base.id)
        with pool.get() as box:
            assert said(box, "cat file") == "base\n"
        with pytest.raises(ChimeraError, match=base.id):
            pool.get()
    assert entered.workspaces() == []


@pytest.mark.parametrize(
    ("size", "keywords"), [(0, {}), ("2", {}), (10**6, {}), (1, {"name": "a"}), (2, {"hide": "."})]
)
def test_a_pool_that_cannot_be(entered, size, keywords):
    with pytest.raises(ChimeraError):
        Pool(size, **keywords)
    assert entered.workspaces() == []


def test_a_pool_hides_what_has_come_to_match_while_it_waited(entered):
    with Pool(1, rm=True, hide="**/.env") as pool:
        entered.write({".env": "dummy"})
        with pool.get() as box:
            assert said(box, "cat .env || echo hidden") == "hidden\n"
