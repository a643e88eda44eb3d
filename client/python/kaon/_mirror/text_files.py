"""What Python hides of an open text file: its `newline` argument, and its position after `next`."""

import codecs
import functools
import gc
import io
from typing import Any, NamedTuple

_CHUNK = 1 << 20


class _Layout(NamedTuple):
    """Places among the machine words of a `TextIOWrapper`."""

    newline: int
    decoded: int
    used: int


def newline(file: Any) -> str | None:
    return _string_at(file, _layout().newline)


def position(file: Any) -> int:
    """As `tell`, which refuses after `next`. The file stays as it is."""
    try:
        return int(file.tell())
    except OSError:
        pass
    unread = (_string_at(file, _layout().decoded) or "")[_words(file)[_layout().used] :]
    path, ending = f"/proc/self/fd/{file.fileno()}", newline(file)
    decoder: Any = codecs.getincrementaldecoder(file.encoding)(file.errors)
    if not ending:
        decoder = io.IncrementalNewlineDecoder(decoder, translate=ending is None)
    end, characters = file.buffer.tell(), -len(unread)
    with open(path, "rb") as binary:
        while chunk := binary.read(min(_CHUNK, end - binary.tell())):
            characters += len(decoder.decode(chunk))
    with open(path, encoding=file.encoding, errors=file.errors, newline=ending) as text:
        while characters > 0 and (skipped := text.read(min(_CHUNK, characters))):
            characters -= len(skipped)
        found = text.tell()
        if characters or text.read(len(unread)) != unread:
            raise TypeError(f"{file.name} has changed since the script read from it")
    return found


@functools.cache
def _layout() -> _Layout:
    """Finds the fields by their values in a sample, since they move between versions of Python."""
    content, used = "x" * 2000, 1234
    sample = io.TextIOWrapper(io.BytesIO(content.encode()), "ascii", newline="\r\n")
    sample.read(used)
    words = _words(sample)
    places = {it: words.index(id(it)) for it in gc.get_referents(sample) if type(it) is str}
    return _Layout(places["\r\n"], places[content], words.index(used, places[content]))


def _words(file: object) -> list[int]:
    import ctypes

    count = io.TextIOWrapper.__basicsize__ // ctypes.sizeof(ctypes.c_size_t)
    return list((ctypes.c_size_t * count).from_address(id(file)))


def _string_at(file: object, place: int) -> str | None:
    address = _words(file)[place]
    return next((it for it in gc.get_referents(file) if id(it) == address), None)
