"""A pytest plugin that runs joblib's own tests of its loky backend against kaon's."""

import pytest
from joblib._parallel_backends import LokyBackend
from kaon.joblib import KaonBackend

DONT_APPLY = {
    "test_auto_memmap_on_arrays_from_generator": "large arrays come from the store, and are no np.memmap",
    "test_memmapping_leaks": "kaon makes no temporary folder",
    "test_error_capture": "it expects a new pool after an error, and kaon keeps its pool",
    "test_multiple_generator_call_separated_gc": "it expects one Parallel's end to break another's pool",
    "test_nested_parallel_warnings": "it expects a warning that loky can't be nested, and kaon can",
    "test_nested_backend_in_sequential": "it expects n_jobs to default to 1",
}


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
