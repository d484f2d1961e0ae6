"""Runs a package client, and turns its failure into one line."""

import re
import subprocess
import sys
from pathlib import Path

_ERROR = re.compile(r"E: |error\b|critical\b|npm (error|ERR!) ", re.IGNORECASE)


def run(what: str, *argv: str | Path, cwd: Path | None = None) -> str:
    """Returns the client's output. If it fails, exits with the first error that it gave."""
    try:
        done = subprocess.run(argv, cwd=cwd, capture_output=True, text=True, errors="replace")
    except OSError as error:
        sys.exit(f"cannot fetch {what}: cannot run {argv[0]} ({error.strerror}); install it")
    if done.returncode:
        lines = [line.strip() for line in done.stderr.splitlines() if line.strip()]
        reasons = [*filter(_ERROR.match, lines), *lines[-1:], f"status {done.returncode}"]
        sys.exit(f"cannot fetch {what}: {Path(argv[0]).name} failed ({reasons[0]})")
    return done.stdout
