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


class RemoteTraceback(KaonError):
    """The `__cause__` of an exception that a call raised. Its text is the traceback in the executor."""
