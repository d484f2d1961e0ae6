"""`AsyncSandbox`."""

import asyncio
import signal
from subprocess import PIPE

import pytest

from chimera import AsyncSandbox
from integration.serve.shared import changes
from support import canaries
from support.scratch import ENGINES, NO_NAMESPACES, eventually

pytestmark = pytest.mark.usefixtures("entered")
engines = pytest.mark.parametrize("engine", [e for e in ENGINES if e not in NO_NAMESPACES])


@engines
def test_asyncio(engine):
    mark = canaries.marker()

    async def main():
        async with AsyncSandbox(engine=engine) as box:
            runs = [box.run(["echo", str(n)], stdout=PIPE) for n in range(50)]
            assert [int(done.stdout) for done in await asyncio.gather(*runs)] == list(range(50))
            echo = await box.create_subprocess_shell("tee made", stdin=PIPE, stdout=PIPE)
            echo.stdin.write(b"one\n")
            assert await echo.stdout.readline() == b"one\n"
            given = b"x" * 1_000_000
            assert (await echo.communicate(given), echo.returncode) == ((given, None), 0)
            sleeper = await box.create_subprocess_exec("sleep", "600")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(sleeper.wait(), 0.01)
            sleeper.terminate()
            assert await sleeper.wait() == -signal.SIGTERM
            with pytest.raises(FileNotFoundError):
                await box.create_subprocess_exec("missing", stdout=PIPE)
            task = asyncio.create_task(box.run(["sleep", mark]))
            await asyncio.to_thread(eventually, lambda: canaries.sleepers(mark))
            task.cancel()
            await asyncio.to_thread(eventually, lambda: not canaries.sleepers(mark))
        return box

    before = canaries.held()
    assert changes(asyncio.run(main()).workspace) == ["A made"]
    assert canaries.held() <= before


def test_cancelling_the_start_leaves_no_sandbox(entered):
    async def main():
        task = asyncio.create_task(AsyncSandbox(rm=True).__aenter__())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())
    assert entered.workspaces() == []
