"""An Executor's own thread, which settles its futures, prints its output and answers its executors."""

import contextlib
import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from kaon import _errors, _exceptions, _frames, _payload
from kaon._errors import CallError, CallTimeoutError, ClusterError
from kaon._future import Future
from kaon._mirror import logs
from kaon._mirror.origin import Origin
from kaon._native import SLICE_SECONDS, Calls, EventKind, MapItems
from kaon._output import Output, Stream

# An answer waits for what its call printed. It stops waiting once no output has come for this long, since the
# agent may have been lost.
_OUTPUT_TIMEOUT_SECONDS = 5
_MAX_REPLIES = 4096
_PICKLED, _AFTER_MARK = EventKind.PICKLED, _frames.AFTER_MARK[0]

# Its kind, its call's future and manifest if it has a call, and its data.
_Event = tuple[EventKind, Any, Any]

live: set["Pool"] = set()


class Pool:
    def __init__(self, calls: Calls, timeout: str | None) -> None:
        self.calls = calls
        self.origin = Origin(calls.share)
        self.output = Output(self._on_message)
        self.ended = threading.Event()
        # What has to last as long as executors may start.
        self.start: object = None
        # The maps that are not over, each with what must live as long as its items may run.
        self.maps: dict[MapItems, object] = {}
        self._timeout = timeout
        self._events: deque[_Event] = deque()
        # Answers that wait for output, or behind one that does, each with the sender and number of its mark.
        self._held: deque[tuple[tuple[int, int] | None, _Event]] = deque()
        self._last_output_at = 0.0
        # Keeps the latest replies to questions alive, until executors have fetched them.
        self._replies: deque[object] = deque(maxlen=_MAX_REPLIES)
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="kaon-futures", daemon=True)
        live.add(self)
        self._thread.start()

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def wait(self, future: Future[Any], timeout: float | None) -> None:
        if self.is_own_thread():
            self.wait_until(future.done, timeout)
        else:
            self.calls.wait(future, timeout)

    def wait_until(self, holds: Callable[[], bool], timeout: float | None) -> None:
        if not self.is_own_thread():
            self.calls.wait_until(holds, timeout)
            return
        # A callback waits for something that only this thread can bring about.
        deadline = None if timeout is None else time.monotonic() + timeout
        self._handle_events()
        while not holds() and (deadline is None or time.monotonic() < deadline):
            self.calls.wait_until(holds, 1 if deadline is None else min(1, deadline - time.monotonic()), True)
            self._handle_events()

    def wait_for_output(self, body: object, timeout: float | None) -> bool:
        """Strips an answer's mark, if it has one. Returns whether what was printed before it came in time."""
        if (mark := _take_mark(body)) is None or self.output.has_mark(*mark):
            return True
        self._last_output_at = time.monotonic()
        self.wait_until(lambda: self._may_settle(mark), timeout)
        return self._may_settle(mark)

    def value_of_item(self, kind: EventKind, function: Any, data: Any) -> Any:
        """Returns or raises an item's answer."""
        if kind == _PICKLED:
            return _unpickle(data)
        if kind == EventKind.VALUE:
            return data
        raise CancelledError if kind == EventKind.WITHDRAWN else self._error(kind, function, data)

    def wait_until_ended(self) -> None:
        """Wakes now and then, because a signal that comes just before a lock's wait doesn't interrupt it."""
        while not self.ended.wait(SLICE_SECONDS):
            pass

    def unfinished(self) -> list[Future[Any]]:
        waiting = [*self._events.copy(), *(event for _, event in self._held.copy())]
        return [*self.calls.futures(), *(call[0] for _, call, _ in waiting if call is not None)]

    def cancel(self, indexes: list[int] | None) -> None:
        """Cancels those of the calls, or of all, that have not started."""
        if indexes is None:
            for items in list(self.maps):
                items.cancel()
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
                self.calls.wait_for_events(1 if self._held else None)
                self._handle_events()
                self._forget_ended_maps()
                if self.calls.is_shut and not self.calls.unfinished and not self._held:
                    self.calls.close()
        finally:
            self.calls.announce()
            self.origin.close()
            self.start = None
            self._replies.clear()
            self.maps.clear()
            live.discard(self)
            self.ended.set()

    def _forget_ended_maps(self) -> None:
        for items in list(self.maps):
            if items.is_over():
                del self.maps[items]

    def _handle_events(self) -> None:
        events, held = self._events, self._held
        events += self.calls.take_events()
        while True:
            if held and self._may_settle(held[0][0]):
                self._settle(*held.popleft()[1])
            elif not events:
                return
            elif (event := events.popleft())[1] is None:
                self._on_pool_event(event[0], event[2])
            elif (mark := _take_mark(event[2])) is not None:
                if not held:
                    self._last_output_at = time.monotonic()
                held.append((mark, event))
            elif held:
                held.append((None, event))
            else:
                self._settle(*event)

    def _may_settle(self, mark: tuple[int, int] | None) -> bool:
        if mark is None or self._is_closed or self.output.has_mark(*mark):
            return True
        if self._events or time.monotonic() - self._last_output_at < _OUTPUT_TIMEOUT_SECONDS:
            return False
        self.output.give_up_on(mark[0])
        return True

    def _settle(self, kind: EventKind, call: Any, data: Any) -> None:
        future, prepared = call
        try:
            if kind == _PICKLED:
                value = _unpickle(data)
                if not future._settle_if_unwatched(value):
                    future.set_result(value)
            elif kind == EventKind.VALUE:
                future.set_result(data)
            elif kind == EventKind.WITHDRAWN:
                future._on_withdrawn()
            else:
                future.set_exception(self._error(kind, prepared, data))
        except BaseException as error:
            # Not even a callback's SystemExit may end this thread, or leave a future pending.
            if not future.done():
                future.set_exception(error)

    def _error(self, kind: EventKind, prepared: Any, data: Any) -> BaseException:
        match kind:
            case EventKind.RAISED:
                return _exceptions.load(data)
            case EventKind.TIMED_OUT:
                return CallTimeoutError(
                    f"the call of {prepared.name} ran past its timeout of {self._timeout}"
                )
            case EventKind.CLOSED:
                return _errors.of_pool(ClusterError, data)
            case _:
                return _errors.of_pool(CallError, data)

    def _on_pool_event(self, kind: EventKind, data: Any) -> None:
        match kind:
            case EventKind.STDOUT | EventKind.STDERR:
                self.output.on_chunk(Stream.STDOUT if kind == EventKind.STDOUT else Stream.STDERR, *data)
                self._last_output_at = time.monotonic()
            case EventKind.NOTICE:
                with contextlib.suppress(Exception):
                    print(f"kaon: {data}", file=sys.stderr)
            case _:
                self._is_closed = True
                why, futures = data
                self._events += ((kind, (future, None), why) for future in futures)

    def _on_message(self, kind: _frames.Kind, sender: int, message: bytearray) -> None:
        if kind is _frames.Kind.LOG_RECORD:
            logs.handle(*_payload.load(message))
            return
        reply = kept = None
        try:
            reply, kept = self.origin.answer(*pickle.loads(message))
        finally:
            self._replies.append((self.calls.share_as(sender, pickle.dumps(reply)), kept))


def _take_mark(body: Any) -> tuple[int, int] | None:
    """Strips the sender and the number of the mark that an answer waits for, if it has them."""
    if type(body) is not bytearray or not body or body[-1] != _AFTER_MARK:
        return None
    sender, mark, _ = _frames.WAIT.unpack(body[-_frames.WAIT.size :])
    del body[-_frames.WAIT.size :]
    return sender, mark


def _unpickle(body: bytearray) -> Any:
    try:
        return _payload.load(body)
    except Exception as cause:
        raise pickle.UnpicklingError(f"can't unpickle the call's value: {cause!r}") from cause


def _detach_after_fork() -> None:
    for pool in live:
        pool.calls.disown()
        pool.ended = threading.Event()
        pool.ended.set()
    live.clear()


os.register_at_fork(after_in_child=_detach_after_fork)
