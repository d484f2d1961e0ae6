"""What the counters of cgroup v2 mean, on a directory that stands in for a cgroup."""

from unittest import mock

import pytest

from chimera.isolation.limits.controls import Controls
from chimera.policy.options import Policy


@pytest.mark.parametrize(("peak", "is_blamed"), [(11, True), (7, False), (None, True)])
def test_a_fork_that_an_outer_cgroup_refused_is_not_blamed_on_pids(tmp_path, peak, is_blamed):
    (tmp_path / "pids.events").write_text("max 3\n")
    if peak:
        (tmp_path / "pids.peak").write_text(f"{peak}\n")
    hits = mock.Mock()
    controls = Controls(bytes(tmp_path), Policy(pids=10), ["pids"], hits)
    controls.poll()
    controls.close()
    assert hits.add.call_args_list == [mock.call("pids", 10, "refused", 3)] * is_blamed
