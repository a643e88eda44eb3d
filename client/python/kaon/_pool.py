"""An Executor's life: the thread that settles its futures and prints its output, and its end."""

import atexit
import codecs
import contextlib
import os
import pickle
import sys
import threading
import time
from collections import deque
from typing import Any

from kaon import _payload
from kaon._errors import CallError, CallTimeoutError, ClusterError
from kaon._future import Future
from kaon._native import Calls

# At the interpreter's exit, calls are waited for until none has ended for this long.
_EXIT_PATIENCE_SECONDS = 3.0

_live: set["Pool"] = set()


class Pool:
    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self.ended = threading.Event()
        # What has to last as long as executors may start.
        self.keepsake: object = None
        self._chores: deque[tuple[str, Any, Any]] = deque()
        self._decoders: dict[tuple[str, int], codecs.IncrementalDecoder] = {}
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="kaon-futures", daemon=True)
        _live.add(self)
        self._thread.start()

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def wait(self, future: Future[Any], timeout: float | None) -> None:
        if not self.is_own_thread():
            self.calls.wait(future, timeout)
            return
        # A callback waits for another future, which only this thread can settle.
        deadline = None if timeout is None else time.monotonic() + timeout
        self._do_chores()
        while not future.done() and (deadline is None or time.monotonic() < deadline):
            self.calls.wait(future, None if deadline is None else deadline - time.monotonic(), True)
            self._do_chores()

    def cancel(self, indexes: list[int] | None) -> None:
        """Cancels those of the calls, or of all, that have not started."""
        for future in self.calls.cancel(indexes):
            future._on_withdrawn()
        self.calls.announce()

    def abort(self) -> None:
        """Kills the calls that run."""
        self.calls.shut()
        try:
            self.cancel(None)
        finally:
            self.calls.close()

    def _serve(self) -> None:
        try:
            while not self._is_closed:
                self.calls.wait_for_news()
                self._do_chores()
                if self.calls.is_shut and not self.calls.unfinished:
                    self.calls.close()
        finally:
            self.calls.announce()
            _live.discard(self)
            self.ended.set()

    def _do_chores(self) -> None:
        self._chores += self.calls.take_chores()
        while self._chores:
            kind, future, data = self._chores.popleft()
            try:
                self._do(kind, future, data)
            except BaseException as error:
                # Not even a callback's SystemExit may end this thread, or leave a future pending.
                if future is not None and not future.done():
                    future.set_exception(error)

    def _do(self, kind: str, future: Future[Any], data: Any) -> None:
        match kind:
            case "plain":
                future.set_result(data)
            case "pickled":
                try:
                    value = _payload.load(data)
                except BaseException as cause:
                    error = pickle.UnpicklingError(f"can't unpickle the call's value: {cause!r}")
                    error.__cause__ = cause
                    future.set_exception(error)
                else:
                    future.set_result(value)
            case "raised":
                future.set_exception(_payload.load_error(data))
            case "withdrawn":
                future._on_withdrawn()
            case "timed_out":
                future.set_exception(CallTimeoutError(data))
            case "broke":
                future.set_exception(CallError(data))
            case "stdout" | "stderr":
                self._print(kind, *data)
            case "notice":
                print(f"kaon: {data}", file=sys.stderr)
            case "closed":
                self._is_closed = True
                why, futures = data
                self._chores += (("cut_short", future, why) for future in futures)
            case "cut_short":
                future.set_exception(ClusterError(data))

    def _print(self, name: str, executor: int, chunk: bytes) -> None:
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

    def _end_at_exit(self, is_orderly: bool) -> None:
        self.calls.shut()
        before = None
        with contextlib.suppress(KeyboardInterrupt):
            while is_orderly and before != self.calls.unfinished:
                before = self.calls.unfinished
                if self.ended.wait(_EXIT_PATIENCE_SECONDS):
                    return
        if is_orderly and self.calls.unfinished:
            cure = "to wait for them, use `with` or call shutdown()"
            print(
                f"kaon: unfinished calls are canceled at exit: {self.calls.unfinished}; {cure}",
                file=sys.stderr,
            )
        self.abort()
        self.ended.wait(0.5)


@atexit.register
def _end_all() -> None:
    # The interpreter sets this when it prints the exception that ends the program.
    is_orderly = not hasattr(sys, "last_value")
    for pool in list(_live):
        pool._end_at_exit(is_orderly)


def _disown_all() -> None:
    for pool in _live:
        pool.calls.disown()
        pool.ended = threading.Event()
        pool.ended.set()
    _live.clear()


os.register_at_fork(after_in_child=_disown_all)
