"""A front end of one's own, written with `chimera.api` alone."""

import ast
import asyncio
import inspect
import os
import pickle
from pathlib import Path

import pytest

import chimera
from chimera import AsyncSandbox, Sandbox, Workspace, api, cluster
from chimera.errors import ProgramNotFoundError, UsageError

pytestmark = pytest.mark.usefixtures("entered")


@pytest.mark.parametrize("package", [chimera, api, cluster])
def test_the_names_are_those_that_type_checkers_see(package):
    tree = ast.parse(Path(package.__file__).with_suffix(".pyi").read_text())
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
    assert sorted(alias.asname for node in imports for alias in node.names) == package.__all__
    assert set(package.__all__) <= set(dir(package))


def test_every_name_loads():
    assert [name for name in api.__all__ if not hasattr(api, name)] == []


def test_each_run_has_the_one_signature():
    assert inspect.signature(Sandbox.run) == inspect.signature(AsyncSandbox.run)
    assert inspect.iscoroutinefunction(AsyncSandbox.run)
    assert not inspect.iscoroutinefunction(Sandbox.run)
    with pytest.raises(TypeError, match=r"run\(\) got an unexpected keyword argument 'captur'"):
        Sandbox().run(["true"], captur=True)


def test_checked_settings_travel_and_a_started_sandbox_stays(entered):
    entered.write({"secret": "dummy"})
    settings = pickle.loads(pickle.dumps(api.parse_options({"hide": "secret", "name": "mine"})))
    box = Sandbox.from_settings(settings)
    box.start()
    try:
        with box:
            assert box.run(["cat", "secret"], capture_output=True).stdout == b""
        assert [status.name for status in api.RunningSandbox.all()] == ["mine"]
    finally:
        box.close()
    assert (box.is_kept, api.RunningSandbox.all()) == (True, [])


def test_an_unused_workspace_can_be_dropped():
    box = Sandbox()
    box.start(keep_unused=False)
    box.close()
    assert (box.is_kept, Workspace.all()) == (False, [])


def test_a_running_sandbox_is_reached_by_its_id(entered):
    entered.write({"notes": "dummy"})
    with Sandbox() as box, api.RunningSandbox(box.id) as running:
        assert running.deny(paths=["notes"]).denied == [{"path": str(entered.project / "notes")}]
        assert box.run(["cat", "notes"], capture_output=True).stdout == b""
        with pytest.raises(UsageError, match="in a list"):
            running.deny(paths="notes")
        assert running.reset_policy().denied == []
        assert box.run(["cat", "notes"], capture_output=True).stdout == b"dummy"
        assert not running.wait(0)
        running.stop()
        assert running.wait(30)
        assert not running.policy().running
        with pytest.raises(api.NotRunningError):
            running.status()


def test_output_is_streamed():
    async def main():
        async with AsyncSandbox(rm=True) as box:
            async with box.stream("cat; echo b >&2; exit 3", input=b"a", shell=True) as command:
                assert sorted([piece async for piece in command]) == [(1, b"a"), (2, b"b\n")]
            assert command.result().returncode == 3
            async with box.stream(["no-such-program"]) as command:
                assert [piece async for piece in command] == []
            with pytest.raises(ProgramNotFoundError):
                command.result()

    asyncio.run(main())


def test_a_temporary_workspace_can_be_read_until_it_is_closed(entered):
    with api.TemporaryWorkspace(None, os.getcwdb()) as temporary:
        Sandbox(workspace=temporary.workspace).run(["touch", "new"], check=True)
        assert [each.path for each in temporary.workspace.diff()] == [str(entered.project / "new")]
    assert (Workspace.all(), api.Workspaces().trash()) == ([], [])
