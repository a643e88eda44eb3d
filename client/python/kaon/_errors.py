"""The package's own exceptions."""

from concurrent.futures import BrokenExecutor


class KaonError(Exception):
    """The base of kaon's exceptions."""


class ClusterError(KaonError, BrokenExecutor):
    """The cluster can't be reached or used, or a pool has ended."""


class JobError(KaonError):
    """A job, task, service or image is unknown or in no state for the request, or output is missing."""


class CallError(KaonError):
    """One call failed outside its function: its executor crashed, say, or its payload was too large."""


class CallTimeoutError(CallError, TimeoutError):
    """A call ran past its Executor's timeout."""


class ActorLostError(CallError):
    """A call's actor has died or has been stopped, or its constructor has failed."""


class ValueLostError(CallError):
    """A large value can't be had: it was lost and can't be computed again, or its pool has ended."""


class RemoteTraceback(KaonError):
    """The `__cause__` of an exception that a call raised. Its text is the traceback in the executor."""


def of_pool(kind: type[KaonError], message: str) -> KaonError:
    """The exception for a failure that the native module reports, which it gives only as text."""
    if "before it was ready" not in message:
        return kind(message)
    from kaon._broken_pool import BrokenPoolError

    return BrokenPoolError(message)
