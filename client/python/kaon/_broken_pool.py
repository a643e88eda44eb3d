"""The error of a pool whose executors can't start. It is imported late, since it needs `multiprocessing`."""

from kaon._errors import CallError, ClusterError

try:
    from concurrent.futures.process import BrokenProcessPool
except RuntimeError:
    # That module can't be imported once the main thread has ended.
    from concurrent.futures import BrokenExecutor as BrokenProcessPool  # type: ignore[assignment]


class BrokenPoolError(CallError, ClusterError, BrokenProcessPool):
    """No executor could start, for example because the initializer raised."""
