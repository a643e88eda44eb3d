"""`Executor.map`, which makes no future for its items."""

import itertools
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, Generic, TypeVar

from kaon._errors import ClusterError
from kaon._mirror.origin import Function, Needs, Prepared
from kaon._native import EventKind, MapItems
from kaon._pool import Pool

T = TypeVar("T")

# Takes the function as pickled, the callable, its arguments and the manifests so far. Gives a call's input.
Encode = Callable[
    [Function, object, tuple[Any, ...], dict[str, Any], dict[Needs, Prepared]], tuple[bytes, Prepared]
]


class Map(Generic[T]):
    """Each manifest is made once, so all items have the globals that the first had."""

    def __init__(
        self,
        pool: Pool,
        encode: Encode,
        check_pool: Callable[[Exception], None],
        fn: Callable[..., T],
        iterables: tuple[Iterable[Any], ...],
    ) -> None:
        """`check_pool` raises if an error means that the pool takes no more calls."""
        self._pool, self._encode, self._check_pool, self._fn = pool, encode, check_pool, fn
        self._arguments = zip(*iterables, strict=False)
        self._may_block = any(type(it) not in (list, tuple, range) for it in iterables)
        self._items = MapItems(pool.calls)
        self._function: Function | None = None
        self._manifests: dict[Needs, Prepared] = {}
        # That of the first item that couldn't be sent. The iterator gets no further.
        self._error: Exception | None = None

    def start(self, timeout: float | None, buffersize: int | None) -> Iterator[T]:
        deadline = None if timeout is None else time.monotonic() + timeout
        self._pool.maps[self._items] = self._manifests
        try:
            self._add(buffersize)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                self._items.cancel()
            self._items.end_input()
            raise
        results = self._results(deadline, is_lazy=buffersize is not None)
        if buffersize is None:
            self._items.end_input()
            self._arguments = zip(strict=False)
        else:
            weakref.finalize(results, self._items.end_input).atexit = False
        return results

    def _add(self, most: int | None) -> None:
        arguments = self._arguments if most is None else itertools.islice(self._arguments, most)
        while True:
            if (plain := self._manifests.get(())) is None:
                args = next(arguments, None)
            else:
                args = self._add_while_plain(arguments, plain)
            if args is None:
                return
            try:
                self._function = self._function or self._pool.origin.function(self._fn, is_repeated=True)
                self._items.add(self._encode(self._function, self._fn, args, {}, self._manifests)[0])
            except Exception as error:
                self._check_pool(error)
                self._error = error if self._error is None else self._error
                self._items.add_unsent()
            # `zip` uses its tuple again if nothing else holds that.
            del args

    def _add_while_plain(
        self, arguments: Iterator[tuple[Any, ...]], plain: Prepared
    ) -> tuple[Any, ...] | None:
        try:
            return self._items.add_while_plain(arguments, plain.trailer, self._may_block)
        except ClusterError as error:
            self._check_pool(error)
            raise

    def _results(self, deadline: float | None, is_lazy: bool) -> Iterator[T]:
        items, most = self._items, 1 if is_lazy else sys.maxsize
        try:
            while items.has_untaken():
                # A list of values, or the kind and the data of one answer.
                taken: Any = items.take(most) or self._wait_and_take(deadline, most)
                values = taken if type(taken) is list else self._values(taken[0], taken[1], deadline)
                del taken
                if is_lazy and values:
                    self._add(1)
                if len(values) == 1:
                    # It may be large. Nothing here holds it, so it is freed once the caller drops it.
                    yield values.pop()
                else:
                    yield from values
        finally:
            items.cancel()
            items.end_input()

    def _wait_and_take(self, deadline: float | None, most: int) -> Any:
        self._pool.wait_until(self._items.can_take, _time_left(deadline))
        if (taken := self._items.take(most)) is None:
            raise futures.TimeoutError
        return taken

    def _values(self, kind: EventKind, data: Any, deadline: float | None) -> list[T]:
        if kind == EventKind.UNSENT and self._error is not None:
            raise self._error
        if not self._pool.wait_for_output(data, _time_left(deadline)):
            raise futures.TimeoutError
        return [] if kind == EventKind.MARK else [self._pool.value_of_item(kind, self._function, data)]


def _time_left(deadline: float | None) -> float | None:
    return None if deadline is None else deadline - time.monotonic()
