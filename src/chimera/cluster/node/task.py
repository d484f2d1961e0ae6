"""One command of a `map`, from the branch to the result. It can be run again at any point."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import ray

from chimera.api import StreamCodec
from chimera.cluster.jobs import Job, Result
from chimera.cluster.node.sandbox import NodeSandbox
from chimera.cluster.placement import NodeRequest
from chimera.errors import ChimeraError

MAX_OUTPUT = MAX_PATCH = 8 << 20


class Batch(NamedTuple):
    """What the commands of one `map` have in common."""

    request: NodeRequest
    shell: bool
    text: bool
    patch: bool
    keep: bool | Callable[[Result], object]
    prefix: str
    """With a command's index, the URL that its workspace is pushed to."""
    yes: bool


def empty_result(index: int, job: Job, *, text: bool) -> Result:
    nothing = "" if text else b""
    return Result(index=index, args=job.args, stdout=nothing, stderr=nothing)


def run_job(batch: Batch, index: int, job: Job) -> Result:
    node = ray.get_runtime_context().get_node_id()
    result = replace(empty_result(index, job, text=batch.text), node=node)
    try:
        with closing(NodeSandbox(batch.request)) as sandbox:
            result = _run(sandbox, batch, job, result)
            result = replace(result, changes=sandbox.workspace.diff())
            if batch.patch:
                result = replace(result, patch=_patch(sandbox))
            if batch.keep(result) if callable(batch.keep) else batch.keep:
                # An attempt that was lost may have pushed already.
                url = sandbox.workspace.push(f"{batch.prefix}{index}", force=True, yes=batch.yes)
                result = replace(result, url=url)
    except ChimeraError as error:
        return replace(result, error=error)
    return result


def _run(sandbox: NodeSandbox, batch: Batch, job: Job, result: Result) -> Result:
    given = job.input.encode() if isinstance(job.input, str) else job.input or b""
    done = sandbox.box.capture(
        job.args,
        limit=MAX_OUTPUT,
        input=given,
        timeout=job.timeout,
        cwd=sandbox.path(job.cwd),
        env=job.env,
        shell=batch.shell,
    )
    out, err = (each.head + each.tail for each in (done.stdout, done.stderr))
    err += "".join(f"chimera: {warning}\n" for warning in done.warnings).encode(errors="replace")
    codec = StreamCodec(True, "utf-8", "replace") if batch.text else StreamCodec(False)
    return replace(
        result,
        returncode=done.returncode,
        timed_out=done.timeout is not None,
        stdout=codec.decode(out),
        stderr=codec.decode(err),
        omitted=done.stdout.omitted + done.stderr.omitted,
    )


def _patch(sandbox: NodeSandbox) -> bytes | None:
    """Of the project, for `git apply` at its top. None if it is too large."""
    with sandbox.workspace.compare(as_guest=True) as comparison:
        return comparison.patch(ignored=True).read(MAX_PATCH)
