"""A pytest plugin that appends each test's processor and wall time to $CHIMERA_TEST_TIMES.

Processor time hardly depends on what else the machine is doing.
"""

import os

import pytest

from support import fork_server


def _seconds_used():
    return sum(os.times()[:4]) + fork_server.seconds_used


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    before, began = _seconds_used(), os.times().elapsed
    try:
        return (yield)
    finally:
        used, elapsed = _seconds_used() - before, os.times().elapsed - began
        with open(os.environ["CHIMERA_TEST_TIMES"], "a") as times:
            print(f"{used:.2f} {elapsed:.2f} {item.nodeid}", file=times)
