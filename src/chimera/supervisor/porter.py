"""Makes a later command's descriptors safe to give, as `Streams` does for the first one's.

That takes the host's mounts, which the sandbox's own processes have left behind. So it is done by
a second launcher, which is started when it is first needed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from chimera.engines.launcher import wire
from chimera.engines.launcher.channel import Launcher
from chimera.errors import SetupError
from chimera.isolation import namespaces, steps
from chimera.isolation.steps import Step

if TYPE_CHECKING:
    from chimera.engines.launcher.stdio import Streams
    from chimera.linux.loop import Loop
    from chimera.supervisor.box import Box


class StdioReopener:
    def __init__(self, loop: Loop, box: Box) -> None:
        self._loop, self._box = loop, box
        self._launcher: Launcher | None = None

    def carry(self, streams: Streams, owned: list[int]) -> dict[int, int]:
        """What to give the guest. New descriptors are added to `owned`."""
        if self._box.engine.in_process or not streams.steps():
            return streams.adopt({})
        if self._launcher:
            try:
                return self._reopen(streams, owned)
            except SetupError:  # The host may have mounted something since.
                self.close()
        self._launcher = launcher = Launcher(self._loop)
        at = self._box.situation
        steps = namespaces.enter(at.host, at.lacking, own_network=False)
        launcher.keeper.wait(launcher.keeper.send(wire.REQUEST_RUN, steps), alone=True)
        return self._reopen(streams, owned)

    def _reopen(self, streams: Streams, owned: list[int]) -> dict[int, int]:
        assert self._launcher
        keeper = self._launcher.keeper
        tidy = Step("close_range", steps.FD_A, steps.FD_B, 0)
        request = keeper.send(wire.REQUEST_RUN, [*streams.steps(), tidy])
        keeper.wait(request, alone=True)
        owned += request.descriptors.values()
        return streams.adopt(request.descriptors)

    def close(self) -> None:
        if self._launcher:
            launcher, self._launcher = self._launcher, None
            launcher.close()
