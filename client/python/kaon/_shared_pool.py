"""The pool that the joblib backend and the Dask scheduler use unless they are given one."""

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


def shared_pool(
    max_workers: int | None,
    env: dict[str, str],
    initializer: Callable[..., object] | None = None,
    initargs: tuple[Any, ...] = (),
) -> Submitter:
    """In a call, it is the call's own pool. Elsewhere it stays warm until another kind is asked for.

    A pool that has been replaced ends once nothing uses it any more.
    """
    if (enclosing := _submitter.enclosing()) is not None:
        return enclosing
    # Executors take the directory and the variables as they start, and KAON_ACCESS is one of those.
    settings = (max_workers, env, initializer, list(map(id, initargs)), os.getcwd(), dict(os.environ))
    with _latest.lock:
        if _latest.pool is None or _latest.settings != settings or not _latest.pool._is_usable:
            _latest.pool = Executor(max_workers, env=env, initializer=initializer, initargs=initargs)
            _latest.settings = settings
        return _latest.pool
