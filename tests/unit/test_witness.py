"""How a ctime of a whole second is read."""

import os
from types import SimpleNamespace

from chimera.workspace.host_snapshot import HostSnapshot

SECOND = 10**9


def test_a_whole_second_is_doubted_only_where_no_time_has_a_fraction(tmp_path):
    witness = HostSnapshot(began=101 * SECOND)
    witness.anchor([os.fsencode(tmp_path)])
    device = tmp_path.stat().st_dev
    assert witness.is_old(SimpleNamespace(st_dev=device, st_ctime_ns=100 * SECOND))
    assert not witness.is_old(SimpleNamespace(st_dev=-1, st_ctime_ns=100 * SECOND))
    assert witness.is_old(SimpleNamespace(st_dev=-1, st_ctime_ns=99 * SECOND))
