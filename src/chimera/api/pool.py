"""`Pool`: sandboxes that are started before they are needed."""

import copy
import threading
import time
from collections import deque
from contextlib import ExitStack
from typing import Any, Self

from chimera.api.handle import SupervisorRef
from chimera.api.sandbox import Sandbox
from chimera.errors import ChimeraError, UsageError
from chimera.linux import host

MAX_SIZE = 1000
# Seconds. Starting a replacement at once would hold up the first command of the one just taken.
_REFILL_DELAY = 0.01


class Pool:
    """Keeps `size` sandboxes ready. The keywords are those of `Sandbox`.

    A sandbox is handed out once, before anything has run in it, and a new one takes its place.
    """

    def __init__(self, size: int, **options: Any) -> None:
        if type(size) is not int or not 1 <= size <= MAX_SIZE:
            raise UsageError(f"a pool holds 1 to {MAX_SIZE:,} sandboxes, not {size!r}")
        if options.get("workspace") is not None or options.get("name") is not None:
            raise UsageError(
                "each of a pool's sandboxes has a new workspace, so leave out workspace and name; "
                "from_ starts each from a copy"
            )
        self._size, self._model, self._cwd = size, Sandbox(**options), host.working_directory()
        self._ready: deque[tuple[Sandbox, SupervisorRef]] = deque()
        self._change = threading.Condition()
        self._failure: Exception | None = None
        self._is_open = True
        self._filler = threading.Thread(target=self._fill, name="chimera pool", daemon=True)
        try:
            while len(self._ready) < size:
                self._ready.append(self._start())
            self._filler.start()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> tuple[Sandbox, SupervisorRef]:
        box = copy.copy(self._model)
        box._handle = self._model._handle.copy()
        return box, box._handle.hold(self._cwd, shared=True)

    def _is_wanted(self) -> bool:
        return not self._is_open or (len(self._ready) < self._size and not self._failure)

    def _fill(self) -> None:
        while True:
            with self._change:
                was_idle = not self._is_wanted()
                self._change.wait_for(self._is_wanted)
                if not self._is_open:
                    return
            if was_idle:
                time.sleep(_REFILL_DELAY)
            try:
                self._ready.append(self._start())
            except Exception as error:
                self._failure = error
            with self._change:
                self._change.notify_all()

    def get(self) -> Sandbox:
        """A sandbox that is up. End it with a `with` block, or with its `close`."""
        while True:
            with self._change:
                self._change.wait_for(lambda: self._ready or self._failure or not self._is_open)
                if not self._is_open:
                    raise ChimeraError("this pool is closed; make a new one")
                self._change.notify_all()
                failure, self._failure = self._failure, None
                if failure and not self._ready:
                    raise failure
                box, ref = self._ready.popleft()
            # `chimera exec` and `chimera stop` reach a sandbox while it waits here too.
            if ref.supervisor.is_fresh:
                ref.supervisor.keep()
                return box
            box.close()

    def close(self) -> None:
        """End the sandboxes that have not been handed out."""
        with self._change:
            self._is_open = False
            self._change.notify_all()
        if self._filler.is_alive():
            self._filler.join()
        with ExitStack() as ending, self._change:
            while self._ready:
                ending.callback(self._ready.pop()[0].close)
