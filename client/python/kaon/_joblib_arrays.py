"""Arrays in joblib's batches. The tasks of a batch share their arguments, so these go as they do to loky."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from joblib._memmapping_reducer import _get_backing_memmap, _reduce_memmap_backed

from kaon._mirror import values

_batch = threading.local()


@contextlib.contextmanager
def in_batch(most_writable_bytes: int | None) -> Iterator[None]:
    """Applies to what this thread pickles meanwhile."""
    _batch.limits = [most_writable_bytes]
    try:
        yield
    finally:
        _batch.limits = []


class _AsUsual:
    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        return self._array.__reduce_ex__(5)


def _read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array


def _reduce(array: Any) -> Any:
    for limit in getattr(_batch, "limits", ()):
        # Writes to it must reach its file, so each agent needs that file.
        if (memmap := _get_backing_memmap(array)) is not None and memmap.mode in ("r+", "w+"):
            return _reduce_memmap_backed(array, memmap)
        if limit is not None and array.nbytes > limit and not array.dtype.hasobject:
            return _read_only, (_AsUsual(array),)
    return NotImplemented


with contextlib.suppress(ImportError):
    import numpy

    values.added_reducers.update({id(numpy.ndarray): _reduce, id(numpy.memmap): _reduce})
