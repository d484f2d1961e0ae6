"""A machine whose system calls Chimera does not know is refused before any is made."""

import sys

import pytest

RISCV = "os.uname = lambda was=os.uname(): os.uname_result((*was[:4], 'riscv64'))"


@pytest.mark.parametrize(
    ("pretence", "said"),
    [(RISCV, "this machine is riscv64"), ("sys.maxsize = 2**31 - 1", "needs a 64-bit Python")],
    ids=["riscv64", "32-bit"],
)
def test_it_is_refused_by_name(scratch, pretence, said):
    code = f"import os, sys; {pretence}; from chimera.cli import main; main()"
    done = scratch.call([sys.executable, "-c", code, "run", "touch", "ran"], status=125)
    assert said in done.stderr
    assert (scratch.workspaces(), list(scratch.project.iterdir())) == ([], [])
