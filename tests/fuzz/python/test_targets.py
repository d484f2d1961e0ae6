"""Each target for a fixed number of runs from a fixed seed; or for CHIMERA_FUZZ_SECONDS each."""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

SECONDS = float(os.environ.get("CHIMERA_FUZZ_SECONDS") or 0)
RUNS = {
    **{"wire.Dns": 4000, "wire.Tls": 4000, "wire.Framing": 1500, "wire.Replies": 1500},
    **{"wire.GitIndex": 4000, "wire.Json": 8000},
    **{"rules.Network": 3000, "rules.Paths": 600, "rules.Options": 1500, "rules.Profile": 1000},
    **{"records.Manifest": 1000, "records.Bases": 500, "records.Journal": 800},
    **{"imports.Archive": 60, "imports.Remote": 60, "imports.AgentFs": 60},
}

pytestmark = [
    pytest.mark.long,
    pytest.mark.slow,
    pytest.mark.timeout(180 + 10 * SECONDS),
    pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="atheris needs x86-64"),
]


@pytest.mark.parametrize("target", RUNS)
def test_no_input_causes_a_fault(target, tmp_path):
    words = [sys.executable, "-m", "fuzz.python.driver", target, tmp_path]
    done = subprocess.run(
        [*words, f"--runs={RUNS[target]}", f"--seconds={SECONDS}"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )

    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert not report["faults"], "\n".join([f"see {tmp_path}/out", *report["faults"].values()])
    # Mutated inputs both get through the parser and are turned down, and they reach new branches.
    assert report["accepted"] > 5 and (report["refused"] or target == "rules.Paths"), report
    assert "\tNEW " in done.stderr


def test_a_write_outside_the_cells_directories_is_a_fault(tmp_path):
    code = """
        import pathlib, sys
        from fuzz.python import jail, targets
        jail.enter(pathlib.Path(sys.argv[1]))
        (jail.STATE / "inside").touch()
        try:
            (jail.PROJECT / "outside").touch()
        except OSError as error:
            targets.is_refused(error)
    """
    words = [sys.executable, "-c", textwrap.dedent(code), tmp_path]

    done = subprocess.run(words, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert "it wrote outside the state directory" in done.stderr
    assert [path.name for path in tmp_path.rglob("*side")] == ["inside"]
