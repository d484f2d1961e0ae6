"""A Ray cluster on loopback whose nodes each have a state directory, with usage statistics off.

For the tests and the benchmark. It starts only in a network with no route out.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
"""They must be set before Ray is imported."""


def _check_closed() -> None:
    routes = Path("/proc/self/net/route").read_text().splitlines()[1:]
    six = Path("/proc/self/net/ipv6_route")
    routes += six.read_text().splitlines() if six.exists() else []
    if any("lo" not in route.split() for route in routes):
        raise RuntimeError("Ray runs only in a network namespace with no route out")


class Nodes:
    def __init__(self, cluster: Any, root: Path) -> None:
        self.cluster, self._root = cluster, root
        self._environment = dict(os.environ)
        self.states: dict[str, Path] = {}
        """Each node's state directory, by its id."""
        self.variables: dict[str, str] = {}
        """What another program needs to connect."""

    def add(self, **options: Any) -> Any:
        state = self._root / f"node{len(self.states)}"
        with mock.patch.dict(os.environ, self._environment, clear=True, CHIMERA_HOME=str(state)):
            node = self.cluster.add_node(
                node_ip_address="127.0.0.1",
                include_dashboard=False,
                object_store_memory=100 << 20,
                **options,
            )
        self.states[node.node_id] = state
        return node


@contextmanager
def running(home: Path, nodes: Sequence[Mapping[str, Any]]) -> Iterator[Nodes]:
    """Connects this process. `home` is a scratch directory, and `nodes` has Ray's options."""
    _check_closed()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with (
        # A socket's path has only 107 bytes.
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as short,
        mock.patch.dict(os.environ, VARIABLES, HOME=str(home), RAY_TMPDIR=short),
    ):
        import ray
        from ray.cluster_utils import Cluster

        made = Nodes(Cluster(shutdown_at_exit=False), home)
        try:
            for options in nodes:
                made.add(**options)
            ray.init(address=made.cluster.address, log_to_driver=False, logging_level="error")
            made.variables = {k: v for k, v in os.environ.items() if k.startswith("RAY_")}
            made.variables["RAY_ADDRESS"] = made.cluster.address
            if (token := home / ".ray/auth_token").exists():
                made.variables["RAY_AUTH_TOKEN_PATH"] = str(token)
            yield made
        finally:
            ray.shutdown()
            made.cluster.shutdown()
