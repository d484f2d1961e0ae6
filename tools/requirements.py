"""Prints what the package and all its extras depend on, for `pip install -r`."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())["project"]
extras = [needs for name, needs in project["optional-dependencies"].items() if name != "all"]
print(*project["dependencies"], *(each for needs in extras for each in needs), sep="\n")
