"""The command line, Python and the gateway give one answer to one apply."""

import json
import re

import pytest

from chimera import ConflictError, Sandbox, Workspace
from support.gateway import Gateway

pytestmark = pytest.mark.isolated

WORK = "echo guest | tee a both AGENTS.md ~/notes ~/.bashrc"
CASES = [
    ({}, ["both"], None),
    ({"skip_conflicts": True}, ["AGENTS.md"], None),
    ({"skip_conflicts": True, "yes": True}, None, ["AGENTS.md", "a"]),
    ({"force": True, "all": True}, [".bashrc", "AGENTS.md"], None),
    ({"force": True, "yes": True}, None, ["AGENTS.md", "a", "both"]),
    ({"force": True, "all": True, "yes": True}, None, ".bashrc notes AGENTS.md a both".split()),
    ({"paths": ["a", "../notes"]}, None, ["notes", "a"]),
    ({"paths": ["same"]}, None, []),
    ({"dry_run": True, "force": True}, None, ["AGENTS.md", "a", "both"]),
]


def command_line(scratch, _, workspace, paths=(), **options):
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
    ]
    done = scratch.apply(workspace, "--json", *flags, *paths, status=None)
    if done.returncode:
        found = re.findall(r"^chimera: (?:conflict|risky): (.*?): ", done.stderr, re.MULTILINE)
        return found, None
    return None, [each["path"] for each in json.loads(done.stdout)]


def python(_, __, workspace, paths=(), **options):
    try:
        return None, [
            each.path for each in Workspace.open(workspace).apply(*paths, **options).changes
        ]
    except ConflictError as error:
        return list(error.paths), None


def http(_, gateway, workspace, **options):
    reply = gateway.http.post(f"/api/sandboxes/{workspace}/apply", json=options)
    if reply.status_code == 409:
        return list(reply.json()["paths"]), None
    return None, [each["path"] for each in reply.json()["changes"]]


def names(paths):
    return paths and [path.rpartition("/")[2] for path in paths]


@pytest.fixture
def gateway(entered):
    return Gateway(entered)


@pytest.mark.parametrize("front_end", [command_line, python, http])
def test_the_same_answers_and_only_an_apply_stops_the_sandbox(entered, gateway, front_end):
    scratch = entered
    scratch.write({"a": "old\n", "both": "old\n", "same": "old\n"})
    scratch.run(WORK, "--name", "job")
    scratch.write({"both": "host\n"})
    with Sandbox(workspace="job") as box:
        for options, refused, taken in CASES:
            before = scratch.snapshot()
            box.run(["sh", "-c", "sleep 8475 >&- 2>&- &"])

            answer = front_end(scratch, gateway, "job", **options)

            assert tuple(map(names, answer)) == (refused, taken), options
            is_applied = bool(taken) and "dry_run" not in options
            assert (scratch.snapshot() != before) == is_applied, options
            is_alive = box.run(["pgrep", "-f", "^sleep 8475"]).returncode == 0
            assert is_alive != is_applied, options
            if is_applied:
                assert len(box.workspace.diff()) == 5 - len(taken), options
                box.workspace.undo()


@pytest.mark.parametrize("front_end", [command_line, python, http])
def test_a_base_that_is_not_proven_yet_is_no_conflict(entered, gateway, front_end):
    entered.write({"a": "old\n"})
    with Sandbox(engine="kernel") as box:
        box.run(["sh", "-c", "sleep 0.1; echo new > guest-file"])
        entered.write({"host-file": ""})

        assert names(front_end(entered, gateway, box.workspace.id)[1]) == ["guest-file"]


@pytest.mark.parametrize("front_end", [command_line, python, http])
def test_force_is_for_the_conflict_that_was_shown(entered, gateway, front_end):
    scratch = entered
    scratch.write({"both": "old\n"})
    scratch.run("echo guest > both", "--name", "job")
    scratch.write({"both": "shown\n"})
    assert names(front_end(scratch, gateway, "job")[0]) == ["both"]
    scratch.write({"both": "later\n"})

    assert names(front_end(scratch, gateway, "job", force=True)[0]) == ["both"]
    assert (scratch.project / "both").read_text() == "later\n"
    assert names(front_end(scratch, gateway, "job", force=True)[1]) == ["both"]


@pytest.mark.parametrize("front_end", [command_line, python, http])
def test_commits_that_clash_go_on_a_branch(entered, gateway, front_end):
    scratch = entered
    scratch.host("git init -qb main; echo old > a; git add a; git commit -qm first")
    scratch.run("echo guest > a; git commit -qam guest; echo loose > b", "--name", "job")
    scratch.host("echo host > a; git commit -qam host")

    assert "a" in names(front_end(scratch, gateway, "job")[0])
    assert front_end(scratch, gateway, "job", branch="theirs")[0] is None

    assert scratch.host("git show theirs:a theirs:b; cat *").stdout == "guest\nloose\nhost\n"
    assert scratch.host("git log --format=%s; git status -s").stdout == "host\nfirst\n"


def test_the_reply_has_the_commits(entered, gateway):
    entered.host("git init -qb main; git commit -q --allow-empty -m first")
    entered.run(r"echo x > a; git add a; git commit -qm $'Add \e[1m'", "--name", "job")

    reply = gateway.call("POST", "/api/sandboxes/job/apply")

    assert reply["commits"] == [
        {
            "id": entered.host("git rev-parse HEAD").stdout.strip(),
            "subject": "Add \x1b[1m",
            "branch": "main",
            "repository": f"{entered.project}/.git",
            "files": [f"{entered.project}/a"],
        }
    ]


def test_left_and_the_trash(entered, gateway):
    script = "echo guest | tee a ~/.bashrc; ln -s ~/.bashrc link"
    job = entered.run(script, "--name", "job").id
    left = Workspace.open(job).apply(dry_run=True).left

    reply = gateway.call("POST", "/api/sandboxes/job/apply")

    assert [(each.path, each.risk) for each in left] == [
        (f"{entered.home}/.bashrc", "shell start-up file")
    ]
    assert [(each["path"], each["risk"]) for each in reply["left"]] == [
        (left[0].path, left[0].risk)
    ]
    assert reply["notes"][0].endswith("link -> ~/.bashrc") and not reply["restarted"]
    gateway.call("DELETE", "/api/workspaces/job", status=204)
    assert gateway.call("POST", "/api/workspaces/job/restore") == {"id": job, "notes": []}
    assert Workspace.open("job").diff() == left
    gateway.call("DELETE", "/api/workspaces/job", status=204)
    gateway.call("DELETE", "/api/workspaces/job", status=404)
    gateway.call("DELETE", "/api/workspaces/job?now=true", status=204)
    gateway.call("POST", "/api/workspaces/job/restore", status=404)
