"""`map`: many commands, each a Ray task in a branch of one pushed workspace."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from chimera import text as printing
from chimera.api import Args, parse_seconds
from chimera.cluster import placement
from chimera.cluster.jobs import Job, Result, gave_up
from chimera.cluster.node.task import Batch, empty_result, run_job
from chimera.errors import ChimeraError, UsageError

# Commands that Ray has at a time: at least this many, and this many for each of its processors.
_MIN_PENDING, _PENDING_PER_CPU = 256, 4

_task = ray.remote(run_job)


def map(
    commands: Iterable[Args | Job],
    *,
    from_: str,
    shell: bool = False,
    text: bool = False,
    patch: bool = False,
    keep: bool | Callable[[Result], object] = False,
    to: str | None = None,
    yes: bool = False,
    retries: int = 3,
    ray_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Generator[Result, None, None]:
    """Run each command in a branch of the workspace at `from_`, and yield results as they finish.

    The workspaces that `keep` picks are pushed to the directory `to`, or else beside `from_`. The
    other keywords are those of `Sandbox`. Closing the generator kills what still runs.
    """
    if isinstance(commands, str | bytes | os.PathLike | Job):
        raise UsageError("map takes many commands; put this one in a list")
    if type(retries) is not int or retries < 0:
        raise UsageError(f"retries takes a count from 0 up, not {retries!r}")
    if not (isinstance(keep, bool) or callable(keep)):
        raise UsageError("keep takes True, False or a function that gets a Result")
    if to is not None and not keep:
        raise UsageError("to says where kept workspaces go, and none is kept; add keep=True")
    declared = placement.declared_resources()
    request, policy = placement.place(from_ or "", options)
    assert request.base
    batch = Batch(request, shell, text, patch, keep, request.base.new_prefix(to), yes)
    # By default Ray queues tasks at the caller's node, and can leave another idle for seconds.
    usual = {"name": "chimera.cluster.map", "scheduling_strategy": "SPREAD", "max_retries": retries}
    own = {**usual, **(ray_options or {})}
    task = _task.options(**placement.resources(policy, declared, own))
    max_pending = max(_MIN_PENDING, _PENDING_PER_CPU * int(declared.get("CPU", 0)))
    return _results(task, batch, enumerate(commands), max_pending)


def _results(
    task: Any, batch: Batch, commands: Iterator[tuple[int, Args | Job]], max_pending: int
) -> Generator[Result, None, None]:
    pending: dict[Any, tuple[int, Job]] = {}
    try:
        while True:
            for index, command in islice(commands, max_pending - len(pending)):
                job = _job(command)
                pending[task.remote(batch, index, job)] = index, job
            if not pending:
                return
            for ref in ray.wait(list(pending))[0]:
                yield _result(ref, *pending.pop(ref), text=batch.text)
    finally:
        # Only force ends a task that waits in a system call. Those that have not begun go first.
        for ref in reversed(pending) if ray.is_initialized() else ():
            ray.cancel(ref, force=True)


def _job(command: Args | Job) -> Job:
    job = command if isinstance(command, Job) else Job(command)
    if not isinstance(job.args, str | bytes | os.PathLike | list | tuple):
        raise UsageError(f"a command is a list of words, a string or a Job, not {job.args!r:.80}")
    if not isinstance(job.input, str | bytes | None):
        raise UsageError("a job's input is a string or bytes")
    return job if job.timeout is None else replace(job, timeout=parse_seconds(job.timeout))


def _result(ref: Any, index: int, job: Job, *, text: bool) -> Result:
    try:
        result: Result = ray.get(ref)
        return result
    except RayTaskError as raised:
        cause = printing.escape(f"{type(raised.cause).__name__}: {raised.cause}")
        error = ChimeraError(f"command {index} failed on its node: {cause}")
        error.__cause__ = raised
    except RayError as raised:
        error = gave_up(f"command {index}", raised)
        error.__cause__ = raised
    return replace(empty_result(index, job, text=text), error=error)
