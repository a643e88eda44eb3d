"""Function calls on a cluster, as a `concurrent.futures.Executor`."""

import itertools
import os
import site
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from kaon import _flags, _payload
from kaon._errors import ClusterError
from kaon._flags import Environment, Resources, Text, Time
from kaon._functions import Functions
from kaon._future import Future
from kaon._native import VERSION, Blob, Calls
from kaon._pool import Pool

P = ParamSpec("P")
T = TypeVar("T")

_SHUT = "cannot schedule new futures after shutdown"

# What an agent runs. Any version of Python must get as far as saying that it is the wrong one.
_BOOTSTRAP = """\
import sys
ours, (wanted, version), path = "%d.%d" % sys.version_info[:2], sys.argv[1:3], sys.argv[3:]
if ours != wanted:
    cure = "name a matching interpreter with python="
    sys.exit("%s is Python version %s, and the caller's is %s; %s" % (sys.executable, ours, wanted, cure))
sys.path[:1], sys.argv[1:] = path, []
try:
    from kaon._serve import serve
except ImportError as error:
    sys.exit("%s can't import kaon: %s; install kaon on every agent" % (sys.executable, error))
serve(version)
"""


class Executor(futures.Executor):
    """Runs calls in Python processes on a cluster's agents, which start as they are needed and stay warm.

    Args:
        max_workers: The most executors at once. By default, the caller's fair share. An embedded
            cluster gets this many cpus.
        access: The access file. By default `KAON_ACCESS`, else the default one, else an embedded cluster.
        local: Use an embedded cluster, whatever is configured.
        cpus, mem: What each executor needs, such as 0.5 and "2GiB".
        resources: What else it needs, such as {"gpu": 1}.
        env: Variables on top of the caller's. None forwards one that isn't inherited.
        cwd: Where executors start. By default, the caller's directory.
        send: Files and folders that are copied once to each agent, into a scratch folder. Executors start
            there, and import from there first.
        image, volumes: A container for each executor, and its mounts, such as ["data:/data:ro"]. The
            image must hold Python and kaon. The caller's variables and directory are then not inherited.
        timeout: The longest that one call may run, in seconds or such as "5m". Its executor is then replaced.
        retries: Further attempts at a call that raised, crashed or timed out.
        python: The interpreter on the agents. By default, the path of the caller's own.
        initializer, initargs: Called once in each executor, before its first call.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        access: Text | None = None,
        local: bool = False,
        cpus: float | str = 1,
        mem: int | str | None = None,
        resources: Resources | None = None,
        env: Environment | None = None,
        cwd: Text | None = None,
        send: Iterable[Text] | Text = (),
        image: str | None = None,
        volumes: Iterable[Text] = (),
        on: Iterable[str] | str = (),
        timeout: Time | None = None,
        retries: int = 0,
        python: Text | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
    ) -> None:
        max_workers = _flags.whole("max_workers", max_workers)
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be callable")
        setup = (
            b"" if initializer is None else _payload.dump((initializer, tuple(initargs)), "the initializer")
        )
        wanted = "{}.{}".format(*sys.version_info)
        sent = _flags.paths(send)
        path = [os.curdir, *_own_path()] if sent else _own_path()
        command = [python or sys.executable, "-c", _BOOTSTRAP, wanted, VERSION, *path]
        flags = _flags.shared(
            command, cpus, mem, resources, env, cwd, image, volumes, on, timeout, retries, max_workers
        )
        self._calls = Calls(_flags.cluster(access, local, max_workers), flags._replace(send=sent))
        self._pool = Pool(self._calls)
        self._pool.keepsake = self._calls.share(setup)
        self._functions = Functions(self._calls.share)
        weakref.finalize(self, self._calls.shut).atexit = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        """Starts `fn(*args, **kwargs)`, with the values that they all have now. It never waits."""
        return self._submit(fn, None, (args, kwargs))

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """As the standard library's. Calls are batched by their measured time, so `chunksize` has no effect.

        With `buffersize`, no more than that many calls are made ahead of the results that are taken.
        """
        if chunksize < 1 or (buffersize is not None and buffersize < 1):
            raise ValueError("chunksize and buffersize must be at least 1")
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            blob = self._functions.blob_of(fn)
        except Exception:
            # Each call meets it again, and fails with it.
            blob = None
        unmade = (self._submit(fn, blob, (args, {})) for args in zip(*iterables, strict=False))
        return self._in_order(
            deque(itertools.islice(unmade, buffersize)), unmade if buffersize else None, deadline
        )

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As the standard library's. A Ctrl-C while it waits kills the calls that run."""
        self._calls.shut()
        try:
            if cancel_futures:
                self._pool.cancel(None)
            if wait and not self._pool.is_own_thread():
                self._pool.ended.wait()
        except KeyboardInterrupt:
            self._pool.abort()
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._pool.abort()
        else:
            self.shutdown()

    def _submit(self, function: Callable[..., T], blob: Blob | None, arguments: object) -> Future[T]:
        calls = self._calls
        if calls.is_shut:
            raise RuntimeError(_SHUT)
        future: Future[T] = Future(self._pool)
        try:
            blob = blob or self._functions.blob_of(function)
            # Another thread may shut the pool during any pickling, and would not wait for this call.
            if not calls.is_shut and calls.submit_if_plain(future, blob, arguments):
                return future
            body = _payload.dump(arguments, "the call's arguments", blob.number.to_bytes(8, "little"))
            if not calls.is_shut:
                calls.submit(future, blob, body)
                return future
        except Exception as error:
            if not calls.is_shut:
                # As the standard library's pools do once they are broken.
                if isinstance(error, ClusterError):
                    raise
                future.set_exception(error)
                return future
        raise RuntimeError(_SHUT)

    def _in_order(
        self, made: deque[Future[T]], unmade: Iterator[Future[T]] | None, deadline: float | None
    ) -> Iterator[T]:
        try:
            while made:
                made[0].result(None if deadline is None else deadline - time.monotonic())
                if unmade:
                    made += itertools.islice(unmade, 1)
                # No variable holds the value, so it is freed as soon as the caller drops it.
                yield made.popleft()._result
        finally:
            if left := [future._index for future in made if future._state == "PENDING"]:
                self._pool.cancel(left)


def _own_path() -> list[str]:
    """Where the caller finds modules, beyond its interpreter's own places."""
    homes = {*site.getsitepackages(), site.getusersitepackages()}
    library = os.path.dirname(os.__file__)
    entries = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    return [entry for entry in entries if entry not in homes and not f"{entry}/".startswith(f"{library}/")]
