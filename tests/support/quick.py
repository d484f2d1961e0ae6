"""A pytest plugin for `make test-quick`: the unit tests, and an even sample of each other file."""

import itertools

import pytest

ONE_IN = 16


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    kept, others = [], []
    for path, cases in itertools.groupby(items, lambda item: item.path):
        for index, item in enumerate(cases):
            is_kept = path.parent.name == "unit" or index % ONE_IN == 0
            (kept if is_kept else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = kept
