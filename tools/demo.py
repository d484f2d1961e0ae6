"""Shows the main job on a scratch git project, with a scratch home and state directory.

Every command that is printed is really run, and all that follows it is its real output.
It needs `chimera` and `git` on PATH. The exit status is 1 if anything is not as it should be.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FILES = {
    "shop/README.md": "A shop that sells tea.\n",
    "shop/src/prices.py": "TEA = 3\n",
    "shop/src/till.py": "from prices import TEA\n\nprint(2 * TEA)\n",
    "shop/notes/ideas.txt": "Sell cake too. This file is in no commit.\n",
    ".ssh/id_ed25519": "a dummy key\n",
    ".gitconfig": "[user]\nname = demo\nemail = demo@example.invalid\n",
}
COLOUR = sys.stdout.isatty() and not os.environ.get("NO_COLOR")


class DemoError(Exception):
    """Something is not as the demo says it is."""


def styled(text: str, code: int) -> str:
    return f"\x1b[{code}m{text}\x1b[0m" if COLOUR else text


def tell(text: str) -> None:
    print("\n" + styled(f"# {text}", 36))


def expect(holds: bool, claim: str) -> None:
    if not holds:
        raise DemoError(f"expected that {claim}")


class Home:
    def __init__(self, scratch: Path) -> None:
        self.path = scratch / "home"
        self.project = self.path / "shop"
        self._environment = {
            "PATH": os.pathsep.join(map(os.path.abspath, os.get_exec_path())),
            "HOME": str(self.path),
            "CHIMERA_HOME": str(scratch / "state"),
            "GIT_CONFIG_NOSYSTEM": "1",
            "LC_ALL": "C.UTF-8",
        }
        for name, content in FILES.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(content)
        made = self._shell("git init -q && git add README.md src && git commit -qm Start")
        expect(made.returncode == 0, f"git makes a project, but it said: {made.stdout.strip()}")

    def _shell(self, command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command,
            shell=True,
            cwd=self.project,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, command: str) -> str:
        print(styled(f"$ {command}", 1), flush=True)
        done = self._shell(command)
        print(done.stdout, end="", flush=True)
        expect(done.returncode == 0, f"it succeeds, but its status is {done.returncode}")
        return done.stdout

    def keep(self, command: str) -> str:
        """Run a `chimera run`, and return the id of its workspace."""
        found = re.search(r"chimera run -w ([0-9a-f]{8})", self.run(command))
        if not found:
            raise DemoError("expected that the run names its workspace")
        return found[1]

    def snapshot(self) -> dict[Path, object]:
        return {
            path: (status.st_mode, status.st_mtime_ns, path.is_file() and path.read_bytes())
            for path in (self.path, *self.path.rglob("*"))
            for status in [path.lstat()]
        }


def survive_an_accident(home: Home) -> None:
    before = home.snapshot()
    tell(f"A git project in {home.project}.")
    listing = home.run("ls")

    tell("Delete all of it in a sandbox, and write outside it too.")
    wrecked = home.keep("chimera run sh -c 'rm -rf *; echo oops > ~/.profile'")

    tell("The host still has everything.")
    expect(home.run("ls") == listing, "the project is still there")

    tell("The workspace has the changes, and a run that resumes it sees them.")
    diff = home.run(f"chimera workspace diff {wrecked}")
    expect(f"D {home.project}/notes\n" in diff, "the diff lists the deletions")
    resumed = home.run(f"chimera run -w {wrecked} ls -A")
    expect(".git" in resumed.splitlines() and "src" not in resumed.splitlines(), "they persist")

    tell("Credentials cannot be read.")
    said = home.run("chimera run --rm sh -c 'cat ~/.ssh/id_ed25519 || echo refused'")
    expect("refused" in said and FILES[".ssh/id_ed25519"] not in said, "the key is hidden")

    tell("Discard the accident. It stays in the trash for a week, in case you need it after all.")
    home.run(f"chimera workspace rm {wrecked}")
    expect(wrecked in home.run("chimera workspace restore"), "the trash lists the workspace")
    expect(home.snapshot() == before, "the host is intact")
    tell(f"Checked: all {len(before)} paths in the home have their old content, mode and time.")


def keep_good_work(home: Home) -> None:
    prices = home.project / "src/prices.py"
    tell("Now a change worth keeping. Review it, then apply it.")
    edited = home.keep("chimera run sh -c 'sed -i s/3/4/ src/prices.py; date > ~/note'")
    home.run(f"chimera workspace diff {edited} --patch")
    expect(prices.read_text() == "TEA = 3\n", "nothing reaches the host before apply")
    home.run(f"chimera workspace apply {edited}")
    home.run("git status --short")
    expect(prices.read_text() == "TEA = 4\n", "apply takes the change to the host")
    expect(not (home.path / "note").exists(), "it leaves what lies outside the project")


def main() -> int:
    for program in ("chimera", "git"):
        if not shutil.which(program):
            print(f"demo: {program} is not on PATH", file=sys.stderr)
            return 1
    # /tmp is often a tmpfs, which cannot hold a workspace before Linux 6.6.
    parent = os.environ.get("TMPDIR", "/var/tmp")
    try:
        with tempfile.TemporaryDirectory(prefix="chimera-demo-", dir=parent) as scratch:
            home = Home(Path(scratch).resolve())
            survive_an_accident(home)
            keep_good_work(home)
    except DemoError as error:
        print(f"demo: {error}; `chimera doctor` says what this host offers", file=sys.stderr)
        return 1
    tell("The scratch directory is gone. In a project of your own, try `chimera run`.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
