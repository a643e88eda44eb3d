"""A call's future."""

import threading
from concurrent import futures
from concurrent.futures._base import CANCELLED, FINISHED, PENDING
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from kaon._pool import Pool

T = TypeVar("T")


class _LazyCondition:
    """A future's lock and lists cost more than a short call, and `result` alone needs none of them."""

    def __get__(self, future: "Future[Any] | None", _owner: object) -> object:
        if future is None:
            return self
        # From here on, the native half leaves the future to the methods that take this lock.
        future._is_watched = True
        attributes = vars(future)
        attributes.setdefault("_waiters", [])
        attributes.setdefault("_done_callbacks", [])
        if future._state == PENDING:
            future._pool.calls.hurry()
        return attributes.setdefault("_condition", threading.Condition())


class Future(futures.Future[T]):
    _state = PENDING
    _result: Any = None
    _exception: BaseException | None = None
    _condition: Any = _LazyCondition()
    _is_watched = False
    # Set by the native half, once the call is made.
    _index: int

    def __init__(self, pool: "Pool") -> None:
        self._pool = pool

    def result(self, timeout: float | None = None) -> T:
        if self._state == PENDING:
            self._pool.wait(self, timeout)
        if self._state == FINISHED and self._exception is None:
            return self._result  # type: ignore[no-any-return]
        try:
            if self._state == FINISHED and self._exception is not None:
                # The base class returns None for an exception that is false, such as an empty collection.
                raise self._exception
            return super().result(0)
        finally:
            # Otherwise the exception's traceback and the future would keep each other alive.
            del self

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state == PENDING:
            self._pool.wait(self, timeout)
        return super().exception(0)

    def running(self) -> bool:
        return self._state == PENDING and self._pool.calls.is_running(self._index)

    def cancel(self) -> bool:
        if self._state == PENDING:
            self._pool.cancel([self._index])
        return self.cancelled()

    def _on_withdrawn(self) -> None:
        """The thread that canceled calls this, and so does the pool's, in case that was interrupted."""
        super().cancel()
        with self._condition:
            if self._state == CANCELLED:
                self.set_running_or_notify_cancel()
