"""What can be done with a pool, in its own program and in its calls."""

from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, ParamSpec, TypeVar

from kaon import _actor, _options, _routes
from kaon._actor import Actor
from kaon._future import Future
from kaon._options import Options
from kaon._values import Resources, Time

P = ParamSpec("P")
T = TypeVar("T")


class Submitter(futures.Executor):
    """A pool with some options. `Executor.options` gives one, and so does passing an `Executor` to a call.

    Only the `Executor` itself can shut the pool down, so `shutdown` does nothing here.
    """

    is_kaon_handle = True

    def __init__(self, route: _routes.Route, options: Options) -> None:
        self._route, self._options = route, options

    @property
    def _max_workers(self) -> int:
        """How many calls are worth having out at once. Dask reads this from any executor."""
        return self._route.worker_count()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Starts `fn(*args, **kwargs)`, with the values that they all have now.

        Futures of this pool among the arguments become their values, and the call waits for them. With
        `returns`, this gives a tuple of futures. It waits only while unfinished calls take much memory.
        """
        made = self._route.submit(fn, args, kwargs, self._options)
        return made[0] if len(made) == 1 else tuple(made)  # type: ignore[return-value]

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """As the standard library's. Items go in chunks by their measured time, so `chunksize` has no effect.

        With `buffersize`, no more than that many calls are made ahead of the results that are taken.
        """
        if chunksize < 1 or (buffersize is not None and buffersize < 1):
            raise ValueError("chunksize and buffersize must be at least 1")
        if self._options.returns > 1:
            raise ValueError("map gives one value for each item; use submit with returns")
        return self._route.map(fn, iterables, timeout, buffersize, self._options)

    def put(self, value: T) -> Future[T]:
        """Gives a future for the value as it is now. It is stored once on each host that needs it."""
        return self._route.put(value)

    def options(
        self,
        *,
        cpus: float | str | None = None,
        mem: int | str | None = None,
        resources: Resources | None = None,
        on: Iterable[str] | str | None = None,
        timeout: Time | None = None,
        retries: int | None = None,
        returns: int | None = None,
        recompute: bool | None = None,
        restarts: int | None = None,
    ) -> "Submitter":
        """Gives the same pool, with these options for the calls and actors that are made through it.

        Args:
            cpus, mem, resources, timeout, retries: In place of the pool's. Such calls get executors of their
                own, which count toward `max_workers`.
            on: Conditions for the agents, beside the pool's.
            returns: Each call returns a sequence of this many values, and gives a future for each.
            recompute: If False, a large value that is lost with its agent is not computed again.
            restarts: How often an actor that is lost starts over. By default it never does.
        """
        given = {
            "cpus": cpus,
            "mem": mem,
            "resources": resources,
            "on": on if on is None or isinstance(on, str) else list(on),
            "timeout": timeout,
            "retries": retries,
            "returns": returns,
            "recompute": recompute,
            "restarts": restarts,
        }
        keywords = self._options.keywords | {name: it for name, it in given.items() if it is not None}
        return Submitter(self._route, Options(keywords))

    def actor(self, cls: Callable[..., object], /, *args: Any, **kwargs: Any) -> Actor:
        """Makes `cls(*args, **kwargs)` in an executor of its own, and gives a handle to it at once.

        It lasts until it is stopped, its last handle goes, or the pool ends.
        """
        if not callable(cls):
            raise TypeError(f"actor takes a class and its arguments, and not {cls!r:.80}")
        if self._options.returns > 1:
            raise ValueError("each method of an actor gives one value; split it with a call that has returns")
        target = self._route.start_actor(_actor.construct, (cls, *args), kwargs, self._options)
        kind = cls if isinstance(cls, type) else None
        return Actor(self._route, target, kind, getattr(cls, "__qualname__", type(cls).__qualname__))

    def stop(self, actor: Actor) -> None:
        """Ends an actor once the calls that it has are done. Later calls raise `ActorLostError`."""
        if not isinstance(actor, Actor):
            raise TypeError(f"stop takes what actor() gave, and not {actor!r:.80}")
        actor._target.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self._route.pool_id, self._options.keywords)


def _find(pool_id: int, keywords: dict[str, Any]) -> Submitter:
    return Submitter(_routes.find(pool_id), Options(keywords) if keywords else _options.NONE)


def enclosing() -> Submitter | None:
    """The pool that this process is an executor of."""
    route = _routes.enclosing()
    return None if route is None else Submitter(route, _options.NONE)
