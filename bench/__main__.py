"""python -m bench [--markdown] [--only TOOL,...] [ROW...]"""

import argparse
import os
import platform
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from bench import (
    cluster,
    network,
    overhead,
    pinning,
    remote,
    report,
    review,
    scratch,
    tools,
    workloads,
)
from bench.report import Cell, Row
from bench.timing import NoFigureError
from chimera.linux import mounts


def _machine(directory: Path) -> str:
    facts = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    models = (value.strip() for name, _, value in facts if name.strip() == "model name")
    disk = mounts.holding(bytes(directory), mounts.current()).kind.decode()
    return ", ".join(
        [
            f"{len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())}",
            f"Linux {platform.release().partition('-')[0]}",
            disk,
            "an ordinary user" if os.geteuid() else "root",
            f"Python {platform.python_version()}",
            *tools.versions(),
        ]
    )


def _announced(names: list[str]) -> Iterator[str]:
    for name in names:
        print(f"bench: {name}", file=sys.stderr)
        yield name


def _single(name: str, rows: Callable[[], list[tuple[str, float, float, str]]]) -> list[Row]:
    """For figures that do not depend on the engine."""
    try:
        measured = rows()
    except (RuntimeError, OSError) as error:
        return [Row(name, {"measured": Cell.missing(NoFigureError(str(error)))})]
    return [
        Row(label, {"measured": Cell(f"{value:.2f}", value, target), "detail": Cell(detail)})
        for label, value, target, detail in measured
    ]


_WHOLE_TABLES: dict[str, tuple[str, Callable[[], list[Row]]]] = {
    "network": ("network rules", network.rows),
    "review": ("review and apply", lambda: _single("diff and apply", review.rows)),
    "pin": ("pinning a project", lambda: _single("pin", pinning.rows)),
    "push": ("pushing to S3", lambda: _single("push", remote.rows)),
    "cluster": ("a Ray cluster", lambda: _single("map", cluster.rows)),
}
ROWS = (*workloads.WORKLOADS, *overhead.ROWS, *_WHOLE_TABLES)


def _tables(
    wanted: list[str], only: list[str], at: scratch.Scratch
) -> Iterator[tuple[str, list[Row]]]:
    for title, names, measure in (
        ("workload", workloads.WORKLOADS, workloads.measure),
        ("Chimera's own cost", overhead.ROWS, overhead.measure),
    ):
        chosen = [name for name in names if name in wanted]
        if chosen:
            yield title, [measure(name, at, only) for name in _announced(chosen)]
    for name in _announced([name for name in _WHOLE_TABLES if name in wanted]):
        title, rows = _WHOLE_TABLES[name]
        yield title, rows()


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Time Chimera beside native runs and its peers.",
        epilog="The exit status is 1 if Chimera could not do a row. A missed target is marked.",
    )
    parser.add_argument("rows", metavar="ROW", nargs="*", help=f"of {', '.join(ROWS)}; default all")
    parser.add_argument("--markdown", action="store_true", help="print tables as Markdown")
    parser.add_argument(
        "--only",
        metavar="TOOL,...",
        default=",".join(tools.NAMES),
        help="of %(default)s: time only these, and what a ratio needs, in the first two tables",
    )
    given = parser.parse_args()
    only = given.only.split(",")
    for name in set(only) - set(tools.NAMES):
        parser.error(f"there is no tool {name}; give any of {', '.join(tools.NAMES)}")
    for name in set(given.rows) - set(ROWS):
        parser.error(f"there is no row {name}; give any of {', '.join(ROWS)}")

    failed = False
    with scratch.made() as at:
        print(f"Measured on {_machine(at.root)}.", flush=True)
        for title, rows in _tables(given.rows or list(ROWS), only, at):
            print("\n" + report.table(title, rows, markdown=given.markdown), flush=True)
            own = (*tools.ENGINES, "measured")
            failed |= any(row.cells[n].problem for row in rows for n in own if n in row.cells)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
