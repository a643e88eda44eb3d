"""A call's future."""

import threading
from concurrent import futures
from concurrent.futures._base import CANCELLED, FINISHED, PENDING
from typing import TYPE_CHECKING, Any, TypeVar

from kaon._native import FutureBase

if TYPE_CHECKING:
    from kaon._pool import Pool

T = TypeVar("T")


class _LazyCondition:
    """A future's lock and lists cost more than a short call, and `result` alone needs none of them."""

    def __get__(self, future: "Future[Any] | None", _owner: object) -> object:
        if future is None:
            return self
        # From here on, the native half leaves the future to the methods that take this lock.
        future._watch()
        attributes = vars(future)
        attributes.setdefault("_waiters", [])
        attributes.setdefault("_done_callbacks", [])
        if future._state == PENDING:
            future._pool.calls.hurry()
        return attributes.setdefault("_condition", threading.Condition())


class Future(FutureBase, futures.Future[T]):
    _pool: "Pool"
    _exception: BaseException | None = None
    _condition: Any = _LazyCondition()
    # The standard library's would make the lock.
    __init__ = object.__init__

    def _wait_for_result(self, timeout: float | None) -> T:
        """What `result` does unless there is a value already."""
        if self._state == PENDING:
            self._pool.wait(self, timeout)
        if self._state == FINISHED and self._exception is None:
            return self._result  # type: ignore[return-value]
        try:
            if self._state == FINISHED and self._exception is not None:
                # The base class returns None for an exception that is false, such as an empty collection.
                raise self._exception
            return futures.Future.result(self, 0)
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
