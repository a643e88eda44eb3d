"""The end of the program. As the standard library's pools do, it waits for pending calls."""

import atexit
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from kaon._pool import Pool, live


def _finish_calls() -> None:
    """Comes before other threads are joined and before `atexit` functions, all of which may still make
    calls."""
    with _aborting_on_interrupt():
        for pool in list(live):
            for future in pool.unfinished():
                pool.wait(future, None)


def _end_pools() -> None:
    with _aborting_on_interrupt():
        for pool in list(live):
            pool.calls.shut()
        for pool in list(live):
            pool.ended.wait()


@contextlib.contextmanager
def _aborting_on_interrupt() -> Iterator[None]:
    if _ends_by_interrupt():
        _abort(list(live))
    try:
        yield
    except KeyboardInterrupt:
        _abort(list(live))
        raise


def _abort(pools: list[Pool]) -> None:
    for pool in pools:
        pool.abort()
        # Its thread may be stuck in a callback, or in printing.
        pool.ended.wait(0.5)
        live.discard(pool)


def _ends_by_interrupt() -> bool:
    """The interpreter keeps the last exception that it printed. At a prompt, that need not have ended
    anything."""
    is_interactive = hasattr(sys, "ps1") or sys.flags.inspect
    return not is_interactive and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)


def register() -> None:
    atexit.register(_end_pools)
    before_joining: Callable[[Callable[[], None]], None] = vars(threading)["_register_atexit"]
    # It refuses once the main thread has ended.
    with contextlib.suppress(RuntimeError):
        before_joining(_finish_calls)
