"""All that a front end may use beyond the names in `chimera` itself.

The command line, the gateway, the MCP server and the cluster import nothing else of Chimera's but
its errors and text helpers. Each name loads on first use, so a run pays only for what it needs.
Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chimera.api.apply import Applied as Applied
    from chimera.api.apply import ApplyPlan as ApplyPlan
    from chimera.api.apply import Reviewer as Reviewer
    from chimera.api.arguments import Args as Args
    from chimera.api.arguments import CommandFailedError as CommandFailedError
    from chimera.api.arguments import CommandTimedOutError as CommandTimedOutError
    from chimera.api.arguments import Path as Path
    from chimera.api.arguments import RunCall as RunCall
    from chimera.api.arguments import Stream as Stream
    from chimera.api.arguments import StreamCodec as StreamCodec
    from chimera.api.arguments import encode_word as encode_word
    from chimera.api.arguments import takes_arguments_of as takes_arguments_of
    from chimera.api.async_process import StreamedCommand as StreamedCommand
    from chimera.api.async_process import StreamResult as StreamResult
    from chimera.api.capture import Captured as Captured
    from chimera.api.capture import CapturedStream as CapturedStream
    from chimera.api.ceiling import PolicyCeiling as PolicyCeiling
    from chimera.api.completions import checkpoint_names as checkpoint_names
    from chimera.api.completions import profile_names as profile_names
    from chimera.api.completions import syscall_names as syscall_names
    from chimera.api.completions import trashed_names as trashed_names
    from chimera.api.completions import workspace_names as workspace_names
    from chimera.api.diff import GROUP_TITLES as GROUP_TITLES
    from chimera.api.diff import Change as Change
    from chimera.api.diff import Comparison as Comparison
    from chimera.api.diff import FileDiff as FileDiff
    from chimera.api.diff import FileVersion as FileVersion
    from chimera.api.diff import Patch as Patch
    from chimera.api.doctor import diagnose as diagnose
    from chimera.api.environment import inherit_path_variables as inherit_path_variables
    from chimera.api.expiry import expire_trash_in_background as expire_trash_in_background
    from chimera.api.files import MAX_FILE_SIZE as MAX_FILE_SIZE
    from chimera.api.files import DirectoryListing as DirectoryListing
    from chimera.api.files import FileContent as FileContent
    from chimera.api.files import FileEntry as FileEntry
    from chimera.api.files import FileError as FileError
    from chimera.api.foreground import ForegroundCommand as ForegroundCommand
    from chimera.api.foreground import ForegroundResult as ForegroundResult
    from chimera.api.foreground import KeptWorkspace as KeptWorkspace
    from chimera.api.foreground import check_handler_support as check_handler_support
    from chimera.api.foreground import exec_in_foreground as exec_in_foreground
    from chimera.api.foreground import run_in_foreground as run_in_foreground
    from chimera.api.foreground import serve_in_foreground as serve_in_foreground
    from chimera.api.guard import guarded_sandboxes as guarded_sandboxes
    from chimera.api.guard import serve_guard as serve_guard
    from chimera.api.guard import watch_cgroup as watch_cgroup
    from chimera.api.pipes import descriptor_of as descriptor_of
    from chimera.api.reporter import CapturingReporter as CapturingReporter
    from chimera.api.reporter import Reporter as Reporter
    from chimera.api.review import ItemChange as ItemChange
    from chimera.api.review import Review as Review
    from chimera.api.review import ReviewItem as ReviewItem
    from chimera.api.running import EVENT_KINDS as EVENT_KINDS
    from chimera.api.running import PolicyReport as PolicyReport
    from chimera.api.running import RunningSandbox as RunningSandbox
    from chimera.api.running import SandboxStatus as SandboxStatus
    from chimera.api.settings import absolute_path as absolute_path
    from chimera.api.settings import expand_home as expand_home
    from chimera.api.settings import find_project as find_project
    from chimera.api.settings import parse_options as parse_options
    from chimera.api.settings import parse_seconds as parse_seconds
    from chimera.api.settings import state_directory as state_directory
    from chimera.api.signals import ending_signals as ending_signals
    from chimera.api.temporary import TemporaryWorkspace as TemporaryWorkspace
    from chimera.api.workspace import PushResult as PushResult
    from chimera.api.workspace import UndoResult as UndoResult
    from chimera.api.workspace import Workspace as Workspace
    from chimera.api.workspace import WorkspaceInfo as WorkspaceInfo
    from chimera.api.workspace import Workspaces as Workspaces
    from chimera.control.client import NotRunningError as NotRunningError
    from chimera.linux.host import home as home
    from chimera.linux.host import working_directory as working_directory
    from chimera.linux.rlimit import raise_nofile_limit as raise_nofile_limit
    from chimera.policy.options import OPTIONS as OPTIONS
    from chimera.policy.options import Option as Option
    from chimera.policy.options import Policy as Policy
    from chimera.policy.options import Settings as Settings
    from chimera.policy.options import grouped_options as grouped_options
    from chimera.remote.cache import PushedRevision as PushedRevision
    from chimera.tracing.selection import CALL_CLASSES as CALL_CLASSES
    from chimera.tracing.selection import select_calls as select_calls
    from chimera.tracing.tracers import CallCounter as CallCounter
    from chimera.tracing.tracers import CallPrinter as CallPrinter
    from chimera.workspace.git.listing import Commit as Commit

_MODULES = {
    "Applied": "api.apply",
    "ApplyPlan": "api.apply",
    "Reviewer": "api.apply",
    "Args": "api.arguments",
    "CommandFailedError": "api.arguments",
    "CommandTimedOutError": "api.arguments",
    "Path": "api.arguments",
    "RunCall": "api.arguments",
    "Stream": "api.arguments",
    "StreamCodec": "api.arguments",
    "encode_word": "api.arguments",
    "takes_arguments_of": "api.arguments",
    "StreamResult": "api.async_process",
    "StreamedCommand": "api.async_process",
    "Captured": "api.capture",
    "CapturedStream": "api.capture",
    "PolicyCeiling": "api.ceiling",
    "checkpoint_names": "api.completions",
    "profile_names": "api.completions",
    "syscall_names": "api.completions",
    "trashed_names": "api.completions",
    "workspace_names": "api.completions",
    "Change": "api.diff",
    "Comparison": "api.diff",
    "FileDiff": "api.diff",
    "FileVersion": "api.diff",
    "GROUP_TITLES": "api.diff",
    "Patch": "api.diff",
    "diagnose": "api.doctor",
    "inherit_path_variables": "api.environment",
    "expire_trash_in_background": "api.expiry",
    "DirectoryListing": "api.files",
    "FileContent": "api.files",
    "FileEntry": "api.files",
    "FileError": "api.files",
    "MAX_FILE_SIZE": "api.files",
    "ForegroundCommand": "api.foreground",
    "ForegroundResult": "api.foreground",
    "KeptWorkspace": "api.foreground",
    "check_handler_support": "api.foreground",
    "exec_in_foreground": "api.foreground",
    "run_in_foreground": "api.foreground",
    "serve_in_foreground": "api.foreground",
    "guarded_sandboxes": "api.guard",
    "serve_guard": "api.guard",
    "watch_cgroup": "api.guard",
    "descriptor_of": "api.pipes",
    "CapturingReporter": "api.reporter",
    "Reporter": "api.reporter",
    "ItemChange": "api.review",
    "Review": "api.review",
    "ReviewItem": "api.review",
    "EVENT_KINDS": "api.running",
    "PolicyReport": "api.running",
    "RunningSandbox": "api.running",
    "SandboxStatus": "api.running",
    "absolute_path": "api.settings",
    "parse_options": "api.settings",
    "expand_home": "api.settings",
    "find_project": "api.settings",
    "parse_seconds": "api.settings",
    "state_directory": "api.settings",
    "ending_signals": "api.signals",
    "TemporaryWorkspace": "api.temporary",
    "PushResult": "api.workspace",
    "UndoResult": "api.workspace",
    "Workspace": "api.workspace",
    "WorkspaceInfo": "api.workspace",
    "Workspaces": "api.workspace",
    "NotRunningError": "control.client",
    "home": "linux.host",
    "working_directory": "linux.host",
    "raise_nofile_limit": "linux.rlimit",
    "OPTIONS": "policy.options",
    "Option": "policy.options",
    "Policy": "policy.options",
    "Settings": "policy.options",
    "grouped_options": "policy.options",
    "PushedRevision": "remote.cache",
    "CALL_CLASSES": "tracing.selection",
    "select_calls": "tracing.selection",
    "CallCounter": "tracing.tracers",
    "CallPrinter": "tracing.tracers",
    "Commit": "workspace.git.listing",
}

__all__ = [*_MODULES]  # noqa: PLE0604

if not TYPE_CHECKING:  # A type checker would take this to mean that every name exists.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'chimera.api' has no attribute {name!r}")
        found = globals()[name] = getattr(
            importlib.import_module(f"chimera.{_MODULES[name]}"), name
        )
        return found


def __dir__() -> list[str]:
    return __all__
