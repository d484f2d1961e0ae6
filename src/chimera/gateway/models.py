"""The bodies of requests and replies. The OpenAPI description is made from these.

The classes' names are those of its schemas, which clients' generated code depends on.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

_Amount = str | int | float | None
_SIZE = "Bytes, or a size such as `512M`."


def _about(description: str) -> Any:
    return Field(description=description)


class _Request(BaseModel):
    """A body that may have no unknown field."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Tightening(_Request):
    """The only options that a request may give. They can only tighten the gateway's."""

    hide: Annotated[list[str] | None, _about("More paths and patterns to hide.")] = None
    env: Annotated[dict[str, str] | None, _about("Variables to set.")] = None
    net: Annotated[str | None, _about("`none` closes the network.")] = None
    deny_host: Annotated[list[str] | None, _about("More hosts to refuse.")] = None
    deny_http: Annotated[list[str] | None, _about("More requests to refuse.")] = None
    deny_syscall: Annotated[list[str] | None, _about("More system calls to refuse.")] = None
    on_deny: Annotated[str | None, _about("`kill` ends the sandbox at a denial.")] = None
    timeout: Annotated[_Amount, _about("For each command: seconds, or such as `10m`.")] = None
    mem: Annotated[_Amount, _about(_SIZE)] = None
    cpu: Annotated[_Amount, _about("Processors.")] = None
    pids: Annotated[int | None, _about("Processes and threads.")] = None
    disk: Annotated[_Amount, _about(_SIZE)] = None
    io_rbps: Annotated[_Amount, _about("Bytes read a second.")] = None
    io_wbps: Annotated[_Amount, _about("Bytes written a second.")] = None
    audit: Annotated[bool | None, _about("Log every exec, open and connect.")] = None
    strict: Annotated[bool | None, _about("Refuse unless the kernel enforces everything.")] = None


class NewSandbox(Tightening):
    """A sandbox to start, or a workspace to resume."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"net": "none", "mem": "1G"}]})

    name: Annotated[str | None, _about("A name, which then serves wherever the id does.")] = None
    cwd: Annotated[str | None, _about("Where commands start. By default, as the gateway.")] = None
    rm: Annotated[bool, _about("Discard the workspace when the sandbox ends.")] = False
    workspace: Annotated[str | None, _about("Resume or join this one. It stands alone.")] = None


class Exec(_Request):
    """A command to run."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"command": "ls -l"}]})

    command: Annotated[str | list[str], _about("A string for `sh -c`, or a program's arguments.")]
    cwd: Annotated[str | None, _about("Relative to the sandbox's own.")] = None
    env: Annotated[dict[str, str], _about("More variables.")] = {}
    input: Annotated[str, _about("Its standard input.")] = ""
    timeout: Annotated[_Amount, _about("Seconds, up to the sandbox's own.")] = None
    stream: Annotated[bool, _about("Send output as it comes, one JSON object a line.")] = False
    encoding: Annotated[
        Literal["utf-8", "base64"], _about("Of input and output. `base64` keeps every byte.")
    ] = "utf-8"


class Apply(_Request):
    """What to apply, and how."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"dry_run": True}]})

    paths: Annotated[list[str] | None, _about("Only what is at or below these.")] = None
    all: Annotated[bool, _about("Also what lies outside the project and its repository.")] = False
    dry_run: Annotated[bool, _about("Say what would happen, and write nothing.")] = False
    skip_conflicts: Annotated[bool, _about("Leave conflicts in the workspace.")] = False
    force: Annotated[bool, _about("Let the workspace win every conflict.")] = False
    yes: Annotated[bool, _about("Take risky changes too.")] = False
    branch: Annotated[
        str | bool, _about("Put the work on a new branch and write no file. `true` picks a name.")
    ] = False


class Rollback(_Request):
    """The checkpoint to go back to."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"checkpoint": "1"}]})

    checkpoint: str


class Error(BaseModel):
    """Why a request failed."""

    error: Annotated[str, _about("The cause, and what to do.")]
    paths: Annotated[dict[str, str], _about("What stood in an apply's way, and why.")] = {}


class Sandbox(BaseModel):
    """A sandbox that this gateway runs."""

    id: Annotated[str, _about("Also that of its workspace.")]
    name: str | None
    cwd: str
    rm: bool
    since: Annotated[float, _about("When it was started, in seconds since 1970.")]
    idle: Annotated[float, _about("Seconds since it was last used.")]


class Workspace(BaseModel):
    """A kept workspace."""

    id: str
    name: str | None
    created: float
    command: list[str]
    project: str
    running: bool
    held: Annotated[bool, _about("It is one of this gateway's sandboxes.")]
    rm: bool


class Restored(BaseModel):
    """A workspace that is back from the trash."""

    id: str
    notes: Annotated[list[str], _about("That its name was taken meanwhile, if it was.")]


class Exit(BaseModel):
    """A command's output, and how it ended."""

    stdout: str
    stderr: str
    truncated: Annotated[bool, _about("A stream was cut at 16 MiB. Streaming cuts nothing.")]
    status: Annotated[int, _about("As `chimera exec` exits: 128+N for a signal, 124 to 127.")]
    signal: Annotated[int | None, _about("The signal that killed it.")]
    timed_out: bool
    error: Annotated[str | None, _about("Why it did not start, or why its end is not known.")]
    notes: Annotated[list[str], _about("Limits that it hit, and what was denied.")]


class Entry(BaseModel):
    """One name in a directory."""

    name: str
    kind: Literal["file", "folder", "link", "other"]
    size: int
    mode: int
    mtime: int


class Folder(BaseModel):
    """A directory's entries."""

    entries: list[Entry]
    truncated: Annotated[bool, _about("It has more than 10,000.")]


class Change(BaseModel):
    """One path that a workspace has changed."""

    kind: Literal["A", "M", "D"]
    path: str
    group: Literal["project", "git", "dependencies", "scratch", "elsewhere"]
    risk: Annotated[str | None, _about("Why an apply needs `yes` for it.")]


class Commit(BaseModel):
    """A commit that an apply brings to the host."""

    id: Annotated[str, _about("As it is on the host.")]
    subject: str
    branch: Annotated[str, _about("A branch's name, or `HEAD`, `stash` or `tag NAME`.")]
    repository: Annotated[str, _about("Its git directory.")]
    files: list[str]


class Restart(BaseModel):
    """What became of a running sandbox meanwhile."""

    restarted: Annotated[bool, _about("The sandbox was stopped and started again under its id.")]
    notes: list[str]


class Applied(Restart):
    """What an apply did, or would do."""

    changes: list[Change]
    left: Annotated[list[Change], _about("What stays in the workspace.")]
    conflicts: Annotated[dict[str, str], _about("Each path in the way, with its reason.")]
    merged: Annotated[list[str], _about("Files that both sides had edited.")]
    commits: Annotated[list[Commit], _about("Those that arrive, oldest first.")]


class Undone(Restart):
    """What an undo restored."""

    restored: list[str]


class Checkpoint(Restart):
    """The checkpoint that the workspace is at now."""

    checkpoint: str
