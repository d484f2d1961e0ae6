"""The reference is what its generator makes of today's commands, options and routes."""

import runpy

from support import documents


def test_the_reference_is_current():
    generator = runpy.run_path(str(documents.ROOT / "tools/generate_reference.py"))
    page = generator["PAGE"].read_text(encoding="utf-8")
    assert page == generator["render"](), "run `python tools/generate_reference.py`"
