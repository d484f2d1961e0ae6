"""Installs the real agents that the tests run: `python tools/agents.py [FOLDER]`.

FOLDER is `agents` in this Python's environment by default, which is where the tests look.
No package's install script runs, so nothing of an agent runs outside a test.
"""

import os
import shutil
import sys
from pathlib import Path

import fetching

PACKAGES = ("@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.3")


def install(directory):
    stamp = directory / "installed"
    if stamp.exists() and tuple(stamp.read_text().split()) == PACKAGES:
        return
    print("installing", *PACKAGES)
    for old in ("node_modules", "bin"):
        shutil.rmtree(directory / old, ignore_errors=True)
    (directory / "bin").mkdir(parents=True)
    quiet = ["--no-audit", "--no-fund", "--no-save", "--no-package-lock", "--loglevel=error"]
    argv = ["npm", "install", "--ignore-scripts", *quiet, "--prefix", directory, *PACKAGES]
    fetching.run("the agents", *argv)
    cpu = {"x86_64": "x64", "aarch64": "arm64"}[os.uname().machine]
    programs = {
        "claude": f"@anthropic-ai/claude-code-linux-{cpu}/claude",
        "codex": "@openai/codex/bin/codex.js",
    }
    for name, program in programs.items():
        if not (directory / "node_modules" / program).is_file():
            sys.exit(f"npm did not install {program}")
        (directory / "bin" / name).symlink_to(f"../node_modules/{program}")
    stamp.write_text("\n".join(PACKAGES))


if __name__ == "__main__":
    os.umask(0o022)
    install(Path(sys.argv[1] if sys.argv[1:] else Path(sys.prefix, "agents")).absolute())
