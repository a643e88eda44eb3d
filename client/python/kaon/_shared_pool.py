"""Chooses the pool for the joblib backend and the Dask scheduler."""

import os
import threading
from collections.abc import Callable
from typing import Any

from kaon import _submitter
from kaon._executor import Executor
from kaon._submitter import Submitter


class _Latest:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.settings: object = None
        self.pool: Executor | None = None


_latest = _Latest()
os.register_at_fork(after_in_child=_latest.__init__)  # type: ignore[misc]


def choose_pool(
    given: Submitter | None,
    max_workers: int | None,
    env: dict[str, str],
    initializer: Callable[..., object] | None = None,
    initargs: tuple[Any, ...] = (),
) -> Submitter:
    """The given pool, else the one that this call is in, else a shared one.

    The shared pool stays warm until another kind is asked for, and then ends once nothing uses it any more.
    """
    if given is not None and not isinstance(given, Submitter):
        raise TypeError(f"pool must be a kaon.Executor, and not {given!r:.80}")
    if (existing := given or _submitter.enclosing()) is not None:
        if env or initializer is not None:
            raise ValueError(
                "initializer and inner_max_num_threads can't change a pool that exists; "
                "give its kaon.Executor an initializer, or env={'OMP_NUM_THREADS': ...}"
            )
        return existing
    # Executors take the directory and the variables as they start, and KAON_ACCESS is one of those.
    settings = (max_workers, env, initializer, list(map(id, initargs)), os.getcwd(), dict(os.environ))
    with _latest.lock:
        if _latest.pool is None or _latest.settings != settings or not _latest.pool._is_usable:
            _latest.pool = Executor(max_workers, env=env, initializer=initializer, initargs=initargs)
            _latest.settings = settings
        return _latest.pool
