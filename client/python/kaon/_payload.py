"""Pickles as the bodies of calls, answers and blobs.

A body's last byte says what it is. With buffers, it is a pickle and its out-of-band buffers, each padded to
`_ALIGNMENT`, and then their sizes and their number. The native half makes the bodies of plain values.
"""

import functools
import io
import pickle
import struct
from typing import Any

from kaon._errors import CallError
from kaon._native import PAYLOAD_BYTES, digest

__all__ = ["Writer", "digest", "dump", "is_pickled", "load", "load_linked", "pickling_error", "split"]

_BARE, _WITH_BUFFERS = b"\xfe", b"\xff"
_ALIGNMENT = 64


class Writer:
    """Takes what a pickler writes."""

    __slots__ = ("buffers", "file")

    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.buffers: list[pickle.PickleBuffer] = []

    def body(self, what: str, trailer: bytes = b"") -> bytes:
        """`what` names the value in an error."""
        data = self.file.getvalue()
        if not self.buffers and len(data) <= PAYLOAD_BYTES:
            return b"".join((data, _BARE, trailer))
        parts = [memoryview(data), *(buffer.raw() for buffer in self.buffers)]
        if (size := sum(map(len, parts))) > PAYLOAD_BYTES:
            hint = "split it, or pass it in a file"
            raise CallError(
                f"can't send {what}: that is {size} bytes, and the limit is {PAYLOAD_BYTES}; {hint}"
            )
        padded = (piece for part in parts for piece in (part, bytes(-len(part) % _ALIGNMENT)))
        sizes = struct.pack(f"<{len(parts) + 1}Q", *map(len, parts), len(parts))
        return b"".join((*padded, sizes, _WITH_BUFFERS, trailer))


def dump(
    value: object, what: str, pickler: type[pickle.Pickler] = pickle.Pickler, trailer: bytes = b""
) -> bytes:
    writer = Writer()
    try:
        pickler(writer.file, 5, buffer_callback=writer.buffers.append).dump(value)
    except Exception as error:
        raise pickling_error(error, what) from error
    return writer.body(what, trailer)


def is_pickled(body: bytearray) -> bool:
    return body.endswith((_BARE, _WITH_BUFFERS))


def split(body: Any) -> tuple[memoryview, list[memoryview]]:
    """The pickle and its buffers. Arrays will be views of `body`."""
    whole, parts, start = memoryview(body), [], 0
    if whole[-1:] == _BARE:
        return whole, []
    [count] = struct.unpack_from("<Q", whole, len(whole) - 9)
    for size in struct.unpack_from(f"<{count}Q", whole, len(whole) - 9 - 8 * count):
        parts.append(whole[start : start + size])
        start += size + -size % _ALIGNMENT
    return parts[0], parts[1:]


def load(body: Any) -> Any:
    if body[-1] == _BARE[0]:
        return pickle.loads(body)
    data, buffers = split(body)
    return pickle.loads(data, buffers=buffers)


class _LinkedUnpickler(pickle.Unpickler):
    linked: list[object]

    def persistent_load(self, place: int) -> object:
        return self.linked[place]


def load_linked(body: bytearray, linked: list[object]) -> Any:
    """For a pickle whose persistent ids are places in a list."""
    data, buffers = split(body)
    unpickler = _LinkedUnpickler(io.BytesIO(data), buffers=buffers)
    unpickler.linked = linked
    return unpickler.load()


def pickling_error(cause: Exception, what: str) -> Exception:
    """A `PicklingError` that also passes for the error that the standard library's pool would give."""
    words = f"can't pickle {what}: {cause}"
    if type(cause).__module__ != "builtins" or cause.args != (str(cause),):
        return pickle.PicklingError(words)
    return _pickling_error(type(cause), str(cause), words)


def _pickling_error(base: type[Exception], message: str, note: str) -> Exception:
    error = _pickling_error_type(base)(message)
    vars(error)["__notes__"] = [note]
    return error


@functools.cache
def _pickling_error_type(base: type[Exception]) -> type[Exception]:
    def reduce(error: Any) -> tuple[Any, ...]:
        return _pickling_error, (base, *error.args, error.__notes__[0])

    return type(base.__name__, (base, pickle.PicklingError), {"__module__": "builtins", "__reduce__": reduce})
