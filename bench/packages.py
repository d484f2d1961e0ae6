"""The real packages that the rows `pip` and `npm` install. `python -m bench.packages` fetches them.

Root keeps them in /var/cache/chimera-test, where every user can read them, and anyone else in
~/.cache/chimera-test. What is in either is not fetched again.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tools import fetching

from bench.timing import AbsentError

WHEELS = {
    "flask": "3.0.3",
    "pytest": "8.3.4",
    "requests": "2.32.3",
    "rich": "13.9.4",
}
MODULES = {"eslint": "8.57.1", "express": "4.21.2", "lodash": "4.17.21"}
REQUIREMENTS = [f"{name}=={version}" for name, version in WHEELS.items()]
NPM_ALONE = ["--no-audit", "--no-fund", "--no-update-notifier", "--logs-max=0", "--cache=cache"]
"""With these, npm asks for nothing but packages, and writes only in its working directory."""

_SHARED, _OWN = Path("/var/cache/chimera-test"), Path.home() / ".cache/chimera-test"


@dataclass(frozen=True)
class Packages:
    program: str
    versions: dict[str, str]
    fill: Callable[[Path], None]

    @property
    def _name(self) -> str:
        # The versions that pip picks, and their wheels, depend on the Python.
        wanted = repr((self.versions, sys.version_info[:2])).encode()
        return f"bench-{self.program}-{hashlib.sha256(wanted).hexdigest()[:8]}"

    def directory(self) -> Path:
        for place in (_SHARED, _OWN):
            if (place / self._name).is_dir():
                return place / self._name
        raise AbsentError(f"`python -m bench.packages` fetches the packages for {self.program}")

    def fetch(self) -> None:
        """The directory takes its place only once it is whole."""
        place = _OWN if os.geteuid() else _SHARED
        place.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=place) as scratch:
            whole = Path(scratch, "whole")
            whole.mkdir()
            self.fill(whole)
            subprocess.run(["chmod", "-R", "a+rX", whole], check=True)
            whole.rename(place / self._name)


def _download_wheels(directory: Path) -> None:
    download = ["download", "--quiet", "--disable-pip-version-check", "--only-binary=:all:"]
    fetching.run("the wheels", sys.executable, "-m", "pip", *download, *REQUIREMENTS, cwd=directory)


def _fill_npm_cache(directory: Path) -> None:
    """Leaves a project with a lock file, and a cache that holds all that the lock file names."""
    (directory / "package.json").write_text(json.dumps({"private": True, "dependencies": MODULES}))
    install = ["npm", "install", "--loglevel=error", "--ignore-scripts", *NPM_ALONE]
    # With its address in the lock file, a package is found whichever registry is set later.
    install.append("--omit-lockfile-registry-resolved=false")
    fetching.run("the npm packages", *install, cwd=directory)
    shutil.rmtree(directory / "node_modules")


PIP = Packages("pip", WHEELS, _download_wheels)
NPM = Packages("npm", MODULES, _fill_npm_cache)

if __name__ == "__main__":
    os.umask(0o022)
    for packages in (PIP, NPM) if shutil.which("npm") else (PIP,):
        try:
            packages.directory()
        except AbsentError:
            packages.fetch()
