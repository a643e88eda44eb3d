"""What executors print, as it reaches the caller."""

import codecs
import contextlib
import enum
import os
import sys
from collections.abc import Callable

from kaon import _frames


class Stream(enum.Enum):
    """The values are their names in `sys`."""

    STDOUT = "stdout"
    STDERR = "stderr"


class Output:
    def __init__(self, on_message: Callable[[_frames.Kind, int, bytearray], None]) -> None:
        """`on_message` takes a frame's kind, its sender and its whole message. Marks stay here."""
        self.prefix = os.urandom(_frames.PREFIX_BYTES)
        self._on_message = on_message
        self._decoders: dict[tuple[Stream, int], codecs.IncrementalDecoder] = {}
        self._unfinished: dict[int, bytearray] = {}
        # The last mark of each sender in each stream.
        self._marks: dict[tuple[Stream, int], int] = {}

    def has_mark(self, sender: int, mark: int) -> bool:
        return all(self._marks.get((stream, sender), 0) >= mark for stream in Stream)

    def give_up_on(self, sender: int) -> None:
        """No later answer waits for this sender's output, unless some of it arrives after all."""
        for stream in Stream:
            self._marks[stream, sender] = sys.maxsize

    def on_chunk(self, stream: Stream, executor: int, chunk: bytes) -> None:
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

    def _print(self, stream: Stream, executor: int, chunk: bytes) -> None:
        if chunk:
            # There is nobody to tell if the caller's own output fails.
            with contextlib.suppress(Exception):
                self._write(stream, executor, chunk)

    def _write(self, stream: Stream, executor: int, chunk: bytes) -> None:
        file = getattr(sys, stream.value)
        if file is getattr(sys, f"__{stream.value}__"):
            # Blocked in the stream's own write, this thread would hold a lock that the exit needs.
            file.flush()
            while chunk:
                chunk = chunk[os.write(file.fileno(), chunk) :]
            return
        key = (stream, executor)
        decoder = self._decoders.pop(key, None) or codecs.getincrementaldecoder("utf-8")("backslashreplace")
        text = decoder.decode(chunk)
        if decoder.getstate()[0]:
            self._decoders[key] = decoder
        try:
            file.write(text)
        except UnicodeEncodeError:
            file.write(text.encode("ascii", "backslashreplace").decode())
        file.flush()
