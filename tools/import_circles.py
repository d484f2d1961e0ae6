"""Fails if modules of chimera import each other in a circle, even inside functions or for types."""

import graphlib
import sys

import grimp

graph = grimp.build_graph("chimera", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    sys.exit("an import circle: " + " -> ".join(reversed(error.args[1])))
