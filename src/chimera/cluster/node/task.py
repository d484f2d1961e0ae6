"""One command of a `map`, from the branch to the result. It can be run again at any point."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import ray

from chimera import paths
from chimera.api import arguments, capture
from chimera.cluster.jobs import Job, Result
from chimera.cluster.node.sandbox import NodeSandbox
from chimera.cluster.placement import NodeRequest
from chimera.errors import ChimeraError
from chimera.workspace import groups, view
from chimera.workspace.review.patch import PatchWriter

MAX_OUTPUT = MAX_PATCH = 8 << 20


class Batch(NamedTuple):
    """What the commands of one `map` have in common."""

    order: NodeRequest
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
        with NodeSandbox(batch.order) as berth:
            result = _run(berth, batch, job, result)
            result = replace(result, changes=berth.workspace.diff())
            if batch.patch:
                result = replace(result, patch=_patch(berth))
            if batch.keep(result) if callable(batch.keep) else batch.keep:
                # An attempt that was lost may have pushed already.
                url = berth.workspace.push(f"{batch.prefix}{index}", force=True, yes=batch.yes)
                result = replace(result, url=url)
    except ChimeraError as error:
        return replace(result, error=error)
    return result


def _run(berth: NodeSandbox, batch: Batch, job: Job, result: Result) -> Result:
    given = job.input.encode() if isinstance(job.input, str) else job.input or b""
    words = arguments.command(job.args, {}, "/", None, (), shell=batch.shell).argv
    bound = capture.CaptureRequest(
        words, MAX_OUTPUT, job.timeout, given, berth.path(job.cwd), job.env
    )
    done = capture.run(berth.box, bound)
    out, err = (each.head + each.tail for each in (done.stdout, done.stderr))
    err += "".join(f"chimera: {warning}\n" for warning in done.warnings).encode(errors="replace")
    codec = ("utf-8", "replace") if batch.text else None
    return replace(
        result,
        returncode=done.returncode,
        timed_out=done.timeout is not None,
        stdout=arguments.decode(out, codec),
        stderr=arguments.decode(err, codec),
        omitted=done.stdout.omitted + done.stderr.omitted,
    )


def _patch(berth: NodeSandbox) -> bytes | None:
    """Of the project, for `git apply` at its top. None if it is too large."""
    with berth.store.open(berth.workspace.id) as stored, view.reading(stored) as it:
        project, patch, made = stored.manifest.project, PatchWriter(it.changes), bytearray()
        deltas = [
            delta
            for delta in it.changes.within([project])
            if not (groups.repository(delta.path) or paths.enclosing(delta.path, it.hidden))
        ]
        for pair in patch.pairs(deltas):
            if any(groups.repository(version.path) for version in pair if version):
                continue
            for line in patch.render(pair, project, binary=True):
                made += line
                if len(made) > MAX_PATCH:
                    return None
    return bytes(made)
