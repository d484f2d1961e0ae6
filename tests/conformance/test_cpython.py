"""CPython's own tests of the operating system give the same results as they do natively."""

import os
from xml.etree import ElementTree

import pytest

from support.scratch import IN_PROCESS, NO_NAMESPACES, need

PYTHON = "/usr/bin/python3"
MODULES = "os posix shutil pathlib tempfile subprocess signal threading mmap".split()
# Without Landlock's scopes, nothing could tell whose process a pidfd stands for.
WITHOUT_SCOPES = {"test.test_signal.PidfdSignalTest.test_pidfd_send_signal": "skipped"}


def results(xml):
    return {
        case.get("name"): next(
            (each.tag for each in case if each.tag in ("error", "failure", "skipped")), "ok"
        )
        for case in ElementTree.fromstring(xml).iter("testcase")
    }


@pytest.mark.long
@pytest.mark.skipif(not IN_PROCESS, reason="this machine has only the kernel engine")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("module", MODULES)
def test_cpython(scratch, module):
    if scratch.call([need(PYTHON), "-c", "import test.test_os"], status=None).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "Debian's libpython3.*-testsuite is not installed"
        )
    script = f"{PYTHON} -B -m test --junit-xml $1.xml test_{module} > $1.log 2>&1; cat $1.xml"
    native = scratch.spawn(["bash", "-c", script, "-", "native"])
    guests = []
    for scratch.engine in NO_NAMESPACES:  # Much of their time is sleep, so they run side by side.
        guests.append(
            scratch.spawn([*scratch.launcher("--rm"), "bash", "-c", script, "-", "inside"])
        )
    outside = results(native.communicate()[0])
    assert list(outside.values()).count("ok") > 30
    for inside in (results(guest.communicate()[0]) for guest in guests):
        assert inside.keys() == outside.keys()
        unlike = {name: got for name, got in inside.items() if got not in (outside[name], "ok")}
        assert unlike.items() <= WITHOUT_SCOPES.items()
