"""A Python that was built for an old C library, as conda's is, lacks some system calls."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[3]
ABSENT = "memfd_|MFD_|pidfd_|P_PIDFD|copy_file_range|RWF_|F_SEAL_|F_(ADD|GET)_SEALS|MADV_FREE"
MODULES = "fcntl, mmap, os, signal"


def test_a_run_needs_none_of_them(each_engine):
    (each_engine.root / "sitecustomize.py").write_text(f"""
import re, {MODULES}
for module in ({MODULES}):
    for name in list(filter(re.compile("{ABSENT}").match, vars(module))):
        delattr(module, name)
""")
    each_engine.env["PYTHONPATH"] = str(each_engine.root)
    each_engine.host("""python -c 'import os; assert not hasattr(os, "memfd_create")'""")
    assert each_engine.diff(each_engine.run("touch made").id) == ["A made"]


def test_only_the_wrapper_that_has_another_way_names_one():
    use = re.compile(rf"\b({MODULES.replace(', ', '|')})\.({ABSENT})")
    sources = [*CHECKOUT.glob("src/**/*.py"), *CHECKOUT.glob("examples/*.py")]
    assert [path.name for path in sources if use.search(path.read_text())] == ["host.py"]
