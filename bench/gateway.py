"""What `chimera gateway` adds to a command, and how it serves many clients at once."""

import http.client
import json
import os
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, closing, contextmanager
from typing import Any

from bench import targets, timing, tools
from bench.report import Cell
from bench.scratch import Scratch
from bench.timing import AbsentError, NoFigureError
from chimera import ChimeraError, Sandbox, extras

_CLIENTS, _COMMANDS_EACH, _LINES, _SANDBOXES = 50, 20, 2000, 5


class _Client(http.client.HTTPConnection):
    """One connection that is kept open, as a program's would be."""

    def __init__(self, port: int, token: str) -> None:
        super().__init__("127.0.0.1", port, timeout=timing.PATIENCE)
        self._headers = {"Authorization": f"Bearer {token}"}

    def post(self, path: str, **body: object) -> list[dict[str, Any]]:
        try:
            self.request("POST", f"/api/{path}", json.dumps(body).encode(), self._headers)
            reply = self.getresponse()
            lines = reply.read().splitlines()
        except (OSError, http.client.HTTPException) as error:
            self.close()
            raise NoFigureError(f"a request failed: {error!r}") from None
        if reply.status >= 300:
            raise NoFigureError(f"status {reply.status}: {lines[0].decode()}")
        return list(map(json.loads, lines))

    def new_sandbox(self) -> str:
        """The path for its commands."""
        return f"sandboxes/{self.post('sandboxes')[0]['id']}/exec"


@contextmanager
def _gateway(at: Scratch, engine: str) -> Iterator[Callable[[], closing[_Client]]]:
    try:
        extras.require("gateway")
    except ChimeraError as error:
        raise AbsentError(str(error)) from None
    token = secrets.token_hex()
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "chimera", "gateway", "--rm", "--engine", engine],
        cwd=at.small,
        env={**os.environ, "CHIMERA_TOKEN": token},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as process:
        try:
            assert process.stdout
            if not (port := process.stdout.readline().rpartition(":")[2]):
                raise NoFigureError("the gateway did not start")
            yield lambda: closing(_Client(int(port), token))
        finally:
            process.terminate()


def _exec(at: Scratch, engine: str, target: float | None) -> Cell:
    def through() -> str:
        ending = client.post(path, command=["true"], stream=True)[-1]
        return tools.output_of(ending["status"], b"", b"")

    def direct() -> str:
        return tools.output_of(box.run(["true"], capture_output=True).returncode, b"", b"")

    with _gateway(at, engine) as connect, connect() as client, chdir(at.small):
        path = client.new_sandbox()
        with Sandbox(rm=True, engine=engine) as box:
            trials = {"through": through, "direct": direct}
            figures = timing.medians(
                {name: lambda w=work: timing.timed(w)[0] for name, work in trials.items()}, 1001
            )
    for figure in figures.values():
        if isinstance(figure, NoFigureError):
            raise figure
    whole, added = figures["through"] * 1000, (figures["through"] - figures["direct"]) * 1000
    return Cell(f"{added:+.1f} ms, {whole:.1f} ms in all", added, target)


def _clients(at: Scratch, engine: str, target: float | None) -> Cell:
    def one(number: int) -> list[str]:
        with connect() as client:
            together.wait()
            path = paths[number % _SANDBOXES]
            return [_verdict(client, path, number, turn) for turn in range(_COMMANDS_EACH)]

    together = threading.Barrier(_CLIENTS)
    with _gateway(at, engine) as connect, ThreadPoolExecutor(_CLIENTS) as pool:
        with connect() as client:
            paths = [client.new_sandbox() for _ in range(_SANDBOXES)]
        started = time.perf_counter()
        verdicts = [each for some in pool.map(one, range(_CLIENTS)) for each in some]
        rate = len(verdicts) / (time.perf_counter() - started)
    errors, mixed = verdicts.count("error"), verdicts.count("mixed")
    return Cell(f"{errors} errors, {mixed} mixed, {rate:.0f} a second", errors + mixed, target)


def _verdict(client: _Client, path: str, number: int, turn: int) -> str:
    """Each command has output and a status of its own."""
    mark = f"{number}.{turn}"
    script = f"seq -f '{mark} %g' {_LINES}; echo {mark} >&2; exit {number}"
    try:
        *parts, ending = client.post(path, command=script, stream=True)
    except NoFigureError:
        return "error"
    if ending.get("status") != number:
        return "error"
    found = ["".join(part.get(name, "") for part in parts) for name in ("stdout", "stderr")]
    wanted = ["".join(f"{mark} {line + 1}\n" for line in range(_LINES)), f"{mark}\n"]
    return "right" if found == wanted else "mixed"


ROWS: dict[str, tuple[str, Callable[[Scratch, str, float | None], Cell]]] = {
    targets.GATEWAY: ("what the gateway adds to a warm command", _exec),
    targets.CLIENTS: (f"{_CLIENTS} gateway clients, {_COMMANDS_EACH} commands each", _clients),
}
