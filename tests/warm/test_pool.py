"""`Pool`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from chimera import ChimeraError, Pool, Sandbox, Workspace
from support import canaries
from warm.shared import changes, said

pytestmark = pytest.mark.usefixtures("inhabited")


def test_a_pool_never_hands_out_a_used_sandbox(inhabited):
    def work(number):
        with pool.get() as box:
            assert said(box, f"ls; echo {number} > own; cat own") == f"{number}\n"
        return box.id

    before = canaries.held()
    with Pool(3, net="none") as pool:
        spoiled, stopped, _ = inhabited.workspaces()
        inhabited.chimera("exec", spoiled, "touch", "dirt")
        inhabited.chimera("stop", stopped)
        with ThreadPoolExecutor(5) as threads:
            used = list(threads.map(work, range(10)))
        outliving = pool.get()
    assert said(outliving, "echo up") == "up\n"
    outliving.close()
    assert inhabited.workspaces() == sorted({*used, spoiled, outliving.id})
    assert (len(set(used)), changes(Workspace.open(used[0])), canaries.held() - before) == (
        10,
        ["A own"],
        set(),
    )
    with pytest.raises(ChimeraError, match="closed"):
        pool.get()


def test_a_pool_starts_from_a_copy_and_reports_a_failure_to_refill(inhabited):
    base = Sandbox()
    said(base, "echo base > file")
    with Pool(1, from_=base.workspace, rm=True) as pool:
        inhabited.chimera("workspace", "rm", base.id)
        with pool.get() as box:
            assert said(box, "cat file") == "base\n"
        with pytest.raises(ChimeraError, match=base.id):
            pool.get()
    assert inhabited.workspaces() == []


@pytest.mark.parametrize(
    ("size", "keywords"), [(0, {}), ("2", {}), (10**6, {}), (1, {"name": "a"}), (2, {"hide": "."})]
)
def test_a_pool_that_cannot_be(inhabited, size, keywords):
    with pytest.raises(ChimeraError):
        Pool(size, **keywords)
    assert inhabited.workspaces() == []


def test_a_pool_hides_what_has_come_to_match_while_it_waited(inhabited):
    with Pool(1, rm=True, hide="**/.env") as pool:
        inhabited.write({".env": "dummy"})
        with pool.get() as box:
            assert said(box, "cat .env || echo hidden") == "hidden\n"
