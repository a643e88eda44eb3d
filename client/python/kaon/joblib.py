"""A joblib backend. Importing this module registers it under the name "kaon"."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import joblib
from joblib._parallel_backends import AutoBatchingMixin, FallbackToBackend, SequentialBackend

from kaon import _joblib_arrays
from kaon._future import Future
from kaon._native import SLICE_SECONDS
from kaon._shared_pool import choose_pool
from kaon._submitter import Submitter

__all__ = ["KaonBackend"]


class KaonBackend(AutoBatchingMixin, joblib.ParallelBackendBase):  # type: ignore[misc]
    """Runs joblib's batches as calls. `joblib.parallel_config(backend="kaon")` makes one.

    `n_jobs` is the most executors at once. It defaults to -1, which is the caller's share of the cluster.

    Args:
        pool: The pool to use, or what its `options` gives. By default, one that stays warm between uses.
    """

    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True
    # A call costs far less than joblib expects. Shorter batches leave less to wait for at the end.
    MIN_IDEAL_BATCH_DURATION = 0.05
    MAX_IDEAL_BATCH_DURATION = 0.5

    def __init__(self, pool: Submitter | None = None, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._given_pool, self._settings = pool, self.backend_kwargs
        # The pool in use, under the name that joblib's other backends give theirs.
        self._workers: Submitter | None = None
        self._max_workers: int | None = None
        self._changed = threading.Condition()
        # Each batch that is out, with its `Parallel`. Several of those may share a backend.
        self._pending: dict[Future[Any], joblib.Parallel] = {}

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning; -1 is your whole share of the cluster")
        if n_jobs is None or n_jobs > 0:
            return n_jobs or 1
        # With one job, joblib would run everything in the caller.
        share = max(2, self._pool_for(None)._max_workers)
        return max(1, share + 1 + n_jobs)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **settings: Any) -> int:
        self._settings = self.backend_kwargs | settings
        count = self.effective_n_jobs(n_jobs)
        if count == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        self.parallel, self._max_workers = parallel, None if n_jobs == -1 else count
        self._workers = self._pool_for(self._max_workers)
        return count

    def submit(self, func: Callable[[], list[Any]], callback: Any = None) -> Future[Any]:
        # Another `Parallel` with this backend may have ended meanwhile.
        pool = self._workers or self._pool_for(self._max_workers)
        is_protected = self._settings.get("mmap_mode") == "r"
        with _joblib_arrays.in_batch(self._settings.get("max_nbytes") if is_protected else None):
            future = pool.submit(_run_batch, func)
        with self._changed:
            self._pending[future] = getattr(callback, "parallel", self.parallel)
        # The callback submits the next batch, so there is none out only at the very end.
        if callback is not None:
            future.add_done_callback(callback)
        future.add_done_callback(self._on_done)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    @contextlib.contextmanager
    def retrieval_context(self) -> Iterator[None]:
        """joblib looks for results only every 10 ms. If it wants all of them, this waits for them first."""
        parallel = self.parallel
        if not parallel.return_generator and parallel.timeout is None:
            with self._changed:
                while parallel in self._pending.values() and not parallel._aborting:
                    self._changed.wait(SLICE_SECONDS)
        yield

    def abort_everything(self, ensure_ready: bool = True) -> None:
        with self._changed:
            unwanted = [future for future, parallel in self._pending.items() if parallel._aborting]
        # The newest first, or each would start in the place of one that is killed.
        for future in reversed(unwanted):
            future.cancel(force=True)

    def terminate(self) -> None:
        self._workers = None
        self.reset_batch_stats()

    def _pool_for(self, max_workers: int | None) -> Submitter:
        threads = self.inner_max_num_threads
        env = {} if threads is None else dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(threads))
        initializer, initargs = self._settings.get("initializer"), self._settings.get("initargs", ())
        return choose_pool(self._given_pool, max_workers, env, initializer, initargs)

    def _on_done(self, future: Any) -> None:
        with self._changed:
            parallel = self._pending.pop(future)
            if parallel._aborting or parallel not in self._pending.values():
                self._changed.notify_all()


def _run_batch(batch: Callable[[], list[Any]]) -> list[Any]:
    """An executor imports this module to find this function, and so has the backend for nested uses."""
    return batch()


joblib.register_parallel_backend("kaon", KaonBackend)
