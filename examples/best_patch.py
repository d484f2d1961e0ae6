"""Try candidate patches in parallel on a Ray cluster, and apply the first whose tests pass.

usage: python examples/best_patch.py s3://bucket/folder/name 'make test' one.patch two.patch ...

Run it at the top of a project that the nodes have too. RAY_ADDRESS says where the cluster is.
"""

import sys
from contextlib import closing
from pathlib import Path

import ray

from chimera import Sandbox, Workspace, cluster


def main(url: str, tests: str, *patches: str) -> int:
    try:
        candidates = [Path(patch).read_bytes() for patch in patches]
    except OSError as error:
        sys.exit(f"cannot read {error.filename}: {error.strerror}")
    ray.init(address="auto")

    box = Sandbox()
    box.run(["true"], check=True)  # What all candidates need goes here, such as `npm ci`.
    try:
        base = box.workspace.push(url, force=True)
    finally:
        box.workspace.remove()

    jobs = [
        cluster.Job(["sh", "-c", 'git apply && eval "$0"', tests], input=candidate)
        for candidate in candidates
    ]
    results = cluster.map(jobs, from_=base, timeout="10m", keep=lambda result: result.ok)
    with closing(results):  # That stops the candidates that are still running.
        for result in results:
            verdict = "passes" if result.ok else result.error or f"fails with {result.returncode}"
            print(f"{patches[result.index]}: {verdict}")
            if result.ok:
                break
        else:
            return 1

    winner = Workspace.pull(result.url)
    print(*winner.apply().changes, sep="\n")
    print(f"`chimera workspace undo {winner.id}` takes that back")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 3 else __doc__)
