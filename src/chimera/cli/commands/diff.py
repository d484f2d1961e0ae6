"""`chimera workspace diff`."""

from __future__ import annotations

import argparse
import os

from chimera import paths, text
from chimera.cli.commands import remote
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console, pager
from chimera.cli.terminal.pager import Pager
from chimera.errors import UsageError
from chimera.workspace import groups, view
from chimera.workspace.changes import REMOVED, Changes, Delta
from chimera.workspace.review import summary
from chimera.workspace.store import Store


def diff(parser: Parser) -> Handler:
    parser.add_argument("id", metavar="ID", help="an id, a unique prefix of one, a name, or a URL")
    parser.places()
    parser.switch("--stat", "a summary by group, with every deletion in the project")
    parser.switch("--patch", "a patch for `git apply`, with paths relative to this directory")
    parser.switch("--ignored", "with --patch, also the files that git ignores")
    parser.switch("--json", "print JSON")
    remote.declare_map(parser)
    return _run


def _run(given: argparse.Namespace) -> int:
    if given.stat + given.patch + given.json > 1:
        raise UsageError("give one of --stat, --patch and --json")
    if given.ignored and not given.patch:
        raise UsageError("--ignored goes with --patch; the other listings have those files already")
    is_url = "://" in given.id
    if given.map and not is_url:
        raise UsageError("--map goes with a URL")
    notes: list[str] = []
    with (
        Pager() as out,
        remote.borrowed(given) if is_url else Store().open(given.id) as stored,
        view.reading(stored, console.PROGRESS) as it,
    ):
        wanted = list(map(it.place, given.paths))
        changes, manifest = it.changes, stored.manifest
        console.PROGRESS.end()
        deltas = changes.within(wanted)
        places = groups.places_for(manifest)
        # A plain listing for a program has no room for risks, so they are not worked out.
        plain = not (given.stat or given.json or pager.is_terminal())
        risks = {}
        if not plain:
            from chimera.workspace.review.risks import Risks

            risks = Risks(changes, places).of(deltas)
        if given.json:
            out.json(as_json(delta, places, risks) for delta in deltas)
        elif given.stat:
            from chimera.workspace.git import listing
            from chimera.workspace.review import commits

            if delivered := listing.delivered(it, places):
                deltas = [delta for delta in deltas if delta.path not in delivered]
                notes.append("this leaves out what an earlier apply brought to the host as commits")
            works = (
                commits.listed(it, places) if any(places.repository(d.path) for d in deltas) else []
            )
            for style, line in summary.stat(changes, deltas, places, risks, works):
                out.line(line, style)
        elif given.patch:
            if not given.ignored:
                from chimera.workspace.review import gitignore

                deltas, note = gitignore.left_out(changes, places, deltas, wanted)
                notes += [f"{note}; --ignored or a PATH adds them"] if note else []
            notes += _patch(out, changes, deltas, risks, anywhere=bool(wanted))
        else:
            for delta in deltas:
                risk = risks.get(delta.path)
                line = f"{delta.kind} {text.show(delta.path)}"
                out.line(f"{line}  (risky: {risk})" if risk else line, "!" if risk else delta.kind)
        if wanted and not changes.within(wanted):
            notes += [
                f"there is no {text.show(path)} on the host, and no change there"
                for path in wanted
                if not os.path.lexists(path)
            ]
        if manifest.suspect:
            notes.append("the machine went down before this workspace was safely on disk")
        if stored.unfinished():
            notes.append("an apply or undo is unfinished, so some of this may be on the host")
    for note in notes:
        console.say(note)
    return 0


def as_json(
    delta: Delta, places: groups.ProjectPlaces, risks: dict[bytes, str]
) -> dict[str, object]:
    return {
        "kind": delta.kind,
        "path": text.decode(delta.path),
        "type": (delta.base if delta.kind == REMOVED else delta.new).kind,
        "group": places.group(delta.path),
        "risk": risks.get(delta.path),
    }


def _patch(
    out: Pager, changes: Changes, deltas: list[Delta], risks: dict[bytes, str], *, anywhere: bool
) -> list[str]:
    """For a program, only what `git apply` can take, unless PATHs ask for more."""
    from chimera.linux import host
    from chimera.policy.visibility import project
    from chimera.workspace.review.patch import PatchWriter

    cwd, terminal = host.working_directory(), pager.is_terminal()
    taken, outside, internal = [], 0, 0
    for delta in deltas:
        if groups.repository(delta.path) and not anywhere and delta.path not in risks:
            internal += 1
        elif paths.within(delta.path, cwd) or anywhere or terminal:
            taken.append(delta)
        else:
            outside += 1
    patch = PatchWriter(changes)
    for old, new in patch.pairs(taken):
        names = [version.path for version in (old, new) if version]
        if not terminal:
            if anywhere or not any(map(groups.repository, names)):
                out.raw(patch.render((old, new), cwd, binary=True))
            continue
        if names[-1] in risks:
            out.line(f"risky: {risks[names[-1]]}", "!")
        start = cwd if all(paths.within(name, cwd) for name in names) else None
        style = ""
        for line in patch.render((old, new), start, binary=False):
            style = pager.patch_style(line, style)
            out.line(pager.printable(line), style)

    left_out = [
        *([f"{outside:,} outside this directory"] if outside else []),
        *([f"{internal:,} inside .git"] if internal else []),
    ]
    if patch.passed_over:
        shown = text.some([text.show(path) for path in patch.passed_over], 3)
        left_out.append(f"{len(patch.passed_over):,} that a patch cannot express ({shown})")
    notes = [f"changes left out of the patch: {'; '.join(left_out)}"] if left_out else []
    top = project.find(cwd, host.home())
    if top != cwd and not terminal:
        # git reads such names from the top of the work tree, and silently skips what misses.
        below = text.quote(paths.relative(cwd, top))
        notes.append(
            f"paths are relative to this directory, so `git apply` needs --directory={below}"
        )
    return notes
