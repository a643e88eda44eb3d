"""Arrays in joblib's batches. The tasks of a batch share their arguments, so these go as they do to loky."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from joblib._memmapping_reducer import _get_backing_memmap, _reduce_memmap_backed

from kaon._mirror import values


class _Batch(threading.local):
    is_being_pickled = False
    most_writable_bytes: int | None = None


_batch = _Batch()


@contextlib.contextmanager
def in_batch(most_writable_bytes: int | None) -> Iterator[None]:
    """Applies to what this thread pickles meanwhile."""
    _batch.is_being_pickled, _batch.most_writable_bytes = True, most_writable_bytes
    try:
        yield
    finally:
        _batch.is_being_pickled = False


class _AsUsual:
    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        return self._array.__reduce_ex__(5)


def _read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array


def _reduce(array: Any) -> Any:
    if not _batch.is_being_pickled:
        return NotImplemented
    # Writes to it must reach its file, so each agent needs that file.
    if (memmap := _get_backing_memmap(array)) is not None and memmap.mode in ("r+", "w+"):
        return _reduce_memmap_backed(array, memmap)
    limit = _batch.most_writable_bytes
    if limit is not None and array.nbytes > limit and not array.dtype.hasobject:
        return _read_only, (_AsUsual(array),)
    return NotImplemented


with contextlib.suppress(ImportError):
    import numpy

    values.added_reducers.update({id(numpy.ndarray): _reduce, id(numpy.memmap): _reduce})
