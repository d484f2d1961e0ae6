"""The package installs from a wheel and from a git URL, and runs outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.scratch import need

CHECKOUT = Path(__file__).parents[3]


def pip(*arguments):
    """With the caller's own environment, which says where pip gets the build tools."""
    done = subprocess.run(
        [sys.executable, "-m", "pip", *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_install(scratch, route):
    source, venv = scratch.root / "source", scratch.root / "venv"
    for directory in ("src", "native"):
        shutil.copytree(CHECKOUT / directory, source / directory)
    for file in ("pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / file, source)
    if route == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", scratch.root, source)
        (wanted,) = scratch.root.glob("chimera_sandbox-*.whl")
    else:
        scratch.host(f"{need('git')} init -q && git add -A && git commit -qm all", cwd=source)
        wanted = f"git+file://{source}"
    scratch.call([sys.executable, "-m", "venv", "--without-pip", venv])
    pip("--python", venv / "bin/python", "install", wanted)
    shutil.rmtree(source)
    scratch.env["PATH"] = f"{venv}/bin:/usr/bin:/bin"
    scratch.write({"file": ""})

    scratch.host("echo 'rm file' | chimera run --name job")
    done = scratch.host("chimera workspace diff job; python -m chimera run -w job ls")

    assert (done.stdout, os.listdir(scratch.project)) == (f"D {scratch.project}/file\n", ["file"])
    (package,) = venv.glob("lib/*/site-packages/chimera")
    for name in (
        "py.typed",
        "api/__init__.pyi",
        "cli/shell/bashrc",
        "cli/shell/zsh/.zshenv",
        "libexec/chimera-launcher",
        "libexec/bpf/guard.c",
        "guard/chimera-guard.service",
    ):
        assert (package / name).exists()
