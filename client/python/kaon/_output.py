"""What executors print, as it reaches the caller."""

import codecs
import contextlib
import os
import sys
from collections.abc import Callable

from kaon import _frames


class Output:
    def __init__(self, on_message: Callable[[_frames.Kind, int, bytearray], None]) -> None:
        """`on_message` takes a frame's kind, its sender and its whole message. Marks stay here."""
        self.prefix = os.urandom(_frames.PREFIX_BYTES)
        self._on_message = on_message
        self._decoders: dict[tuple[str, int], codecs.IncrementalDecoder] = {}
        self._unfinished: dict[int, bytearray] = {}
        # The last mark of each sender in each stream.
        self._marks: dict[tuple[str, int], int] = {}

    def has_mark(self, sender: int, mark: int) -> bool:
        return min(self._marks.get(("stdout", sender), 0), self._marks.get(("stderr", sender), 0)) >= mark

    def on_chunk(self, stream: str, executor: int, chunk: bytes) -> None:
        text, *framed = chunk.split(self.prefix)
        self._print(stream, executor, text)
        for part in framed:
            kind, sender, is_last, length = _frames.HEADER.unpack_from(part)
            end = _frames.HEADER.size + length
            message = self._unfinished.pop(sender, bytearray()) + part[_frames.HEADER.size : end]
            if not is_last:
                self._unfinished[sender] = message
            elif kind == _frames.Kind.MARK:
                self._marks[stream, sender] = int.from_bytes(message, "little")
            else:
                # Nothing that a handler raises may cost the rest of the chunk.
                with contextlib.suppress(Exception):
                    self._on_message(_frames.Kind(kind), sender, message)
            self._print(stream, executor, part[end:])

    def _print(self, name: str, executor: int, chunk: bytes) -> None:
        if chunk:
            # There is nobody to tell if the caller's own output fails.
            with contextlib.suppress(Exception):
                self._write(name, executor, chunk)

    def _write(self, name: str, executor: int, chunk: bytes) -> None:
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__"):
            # Blocked in the stream's own write, this thread would hold a lock that the exit needs.
            stream.flush()
            while chunk:
                chunk = chunk[os.write(stream.fileno(), chunk) :]
            return
        key = (name, executor)
        decoder = self._decoders.pop(key, None) or codecs.getincrementaldecoder("utf-8")("backslashreplace")
        text = decoder.decode(chunk)
        if decoder.getstate()[0]:
            self._decoders[key] = decoder
        try:
            stream.write(text)
        except UnicodeEncodeError:
            stream.write(text.encode("ascii", "backslashreplace").decode())
        stream.flush()
