"""Syntax colours, worked out in another process.

A guest writes the text, and can make a lexer's regular expression run for ever. In this process
that would hold the interpreter's lock, and so stop every sandbox's supervisor.
"""

import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress

Spans = list[tuple[str, int]]
"""One line: the class and the length of each stretch."""

_MAX_TEXT = 300_000
_TIMEOUT = 2
# The first that a token's type starts with. The page's style sheet has the classes.
_CLASSES = {
    "Comment.Preproc": "keyword",
    "Comment": "comment",
    "Keyword.Constant": "number",
    "Keyword.Type": "type",
    "Keyword": "keyword",
    "Operator.Word": "keyword",
    "Literal.String": "string",
    "Literal.Number": "number",
    "Name.Function": "name",
    "Name.Decorator": "name",
    "Name.Tag": "name",
    "Name.Class": "type",
    "Name.Builtin": "type",
    "Name.Attribute": "type",
    "Generic.Heading": "name",
    "Generic.Subheading": "name",
}


class Highlighter:
    """Starts the worker process on first use, and again after it has been killed."""

    def __init__(self) -> None:
        self._worker: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def spans(self, name: str, content: str) -> list[Spans]:
        """For each line. Empty if the language is unknown, or the text too long or too slow."""
        if not 0 < len(content) <= _MAX_TEXT:
            return []
        with self._lock:
            # -P keeps the working directory, which may hold applied work, off the import path.
            worker = self._worker = self._worker or subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            assert worker.stdin
            assert worker.stdout
            try:
                worker.stdin.write(json.dumps([name, content]).encode() + b"\n")
                worker.stdin.flush()
                found: list[Spans] = json.loads(worker.stdout.readline())
            except (BrokenPipeError, ValueError):
                self.close()
                return []
            return found

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            with suppress(BrokenPipeError), worker:
                worker.kill()


def _lexed(name: str, content: str) -> list[Spans]:
    from pygments.lexers import find_lexer_class_for_filename

    lexer = find_lexer_class_for_filename(name)
    if lexer is None:
        return []
    signal.alarm(_TIMEOUT)
    lines: list[Spans] = [[]]
    classes: dict[object, str] = {}
    for _, kind, value in lexer().get_tokens_unprocessed(content + "\n"):
        if kind not in classes:
            dotted = ".".join(kind)
            classes[kind] = next((c for k, c in _CLASSES.items() if dotted.startswith(k)), "")
        for number, piece in enumerate(value.split("\n")):
            if number:
                lines.append([])
            line, length = lines[-1], len(piece)
            if line and line[-1][0] == classes[kind]:
                length += line.pop()[1]
            line.append((classes[kind], length))
    signal.alarm(0)
    return lines


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for request in sys.stdin.buffer:
        print(json.dumps(_lexed(*json.loads(request))), flush=True)
