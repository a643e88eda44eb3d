"""Values and exceptions as bytes.

A body is a pickle and its out-of-band buffers, each padded to `_ALIGNMENT`, then their sizes, their number
and `_PICKLED`. The native half makes the bodies of plain values, which end with another byte.
"""

import io
import pickle
import struct
from typing import Any

from kaon._by_value import CLASS_MARK, ForCaller, pickler
from kaon._errors import CallError, RemoteTraceback
from kaon._native import PAYLOAD_BYTES

_PICKLED = b"\xff"
_ALIGNMENT = 64


def dump(value: object, what: str, trailer: bytes = b"") -> bytes:
    """`what` names the value in an error."""
    buffers: list[pickle.PickleBuffer] = []
    file = io.BytesIO()
    try:
        pickler()(file, 5, buffers.append).dump(value)
        parts = [memoryview(file.getvalue()), *(buffer.raw() for buffer in buffers)]
    except Exception as error:
        raise pickle.PicklingError(f"can't pickle {what}: {error}") from error
    if (size := sum(map(len, parts))) > PAYLOAD_BYTES:
        cure = "split it, or pass it in a file"
        raise CallError(f"can't send {what}: that is {size} bytes, and the limit is {PAYLOAD_BYTES}; {cure}")
    padded = (piece for part in parts for piece in (part, bytes(-len(part) % _ALIGNMENT)))
    sizes = struct.pack(f"<{len(parts) + 1}Q", *map(len, parts), len(parts))
    return b"".join((*padded, sizes, _PICKLED, trailer))


def split(body: bytearray) -> tuple[memoryview, list[memoryview], bool]:
    """The pickle, its buffers, and whether it may hold a class by value. Arrays will be views of `body`."""
    [count] = struct.unpack_from("<Q", body, len(body) - 9)
    whole, parts, start = memoryview(body), [], 0
    for size in struct.unpack_from(f"<{count}Q", body, len(body) - 9 - 8 * count):
        parts.append(whole[start : start + size])
        start += size + -size % _ALIGNMENT
    return parts[0], parts[1:], body.find(CLASS_MARK, 0, len(parts[0])) >= 0


def load(body: bytearray) -> Any:
    data, buffers, has_class = split(body)
    return ForCaller(data, buffers).load() if has_class else pickle.loads(data, buffers=buffers)


def dump_error(error: BaseException, where: str) -> bytes:
    import traceback

    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") == "kaon._serve":
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    summary = "".join(traceback.format_exception_only(type(error), error)).strip()
    return dump((_dump_faithfully(error), summary, f"{where}\n{text}"), "an exception")


def load_error(body: bytearray) -> BaseException:
    if not body.endswith(_PICKLED):
        return CallError(body.decode(errors="replace"))
    inner, summary, text = load(body)
    try:
        error: BaseException = load(bytearray(inner))
    except Exception:
        error = CallError(f"the call raised an exception that can't be pickled or unpickled: {summary}")
    # A frozen dataclass refuses an assignment.
    BaseException.__setattr__(error, "__cause__", RemoteTraceback(text))
    return error


def _dump_faithfully(error: BaseException) -> bytes:
    """Pickle calls an exception's class with its `args`, which is wrong for most that have an `__init__`."""
    for form in (error, _Uninitialized(error, vars(error)), _Uninitialized(error, {})):
        try:
            body = dump(form, "an exception")
            if form is not error or str(load(bytearray(body))) == str(error):
                return body
        except Exception:
            continue
    return b""


class _Uninitialized:
    def __init__(self, error: BaseException, attributes: dict[str, Any]) -> None:
        self._parts = (type(error), error.args, attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    BaseException.__setattr__(error, "args", args)
    vars(error).update(attributes)
    return error
