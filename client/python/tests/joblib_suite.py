"""A pytest plugin that runs joblib's own tests of its loky backend against kaon's."""

import pytest
from joblib._parallel_backends import LokyBackend
from kaon.joblib import KaonBackend

# The tests that are about loky's insides, or about joblib's memory-mapped files.
DONT_APPLY = {}


def swapped(value):
    if isinstance(value, LokyBackend):
        return KaonBackend()
    return "kaon" if isinstance(value, str) and value == "loky" else value


def pytest_collection_modifyitems(items):
    kept = []
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        # Tests of every registered backend have been collected for both.
        if any(
            isinstance(it, KaonBackend) or (isinstance(it, str) and it == "kaon") for it in params.values()
        ):
            continue
        changed = {name: swapped(it) for name, it in params.items() if swapped(it) is not it}
        if changed:
            params.update(changed)
            kept.append(item)
        if reason := DONT_APPLY.get(item.originalname):
            item.add_marker(pytest.mark.skip(reason=reason))
    items[:] = kept
