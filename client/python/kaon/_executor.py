"""Function calls on a cluster, as a `concurrent.futures.Executor`."""

import contextlib
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from kaon import _errors, _exit, _flags, _frames, _values
from kaon._errors import ClusterError
from kaon._future import Future
from kaon._map import Map
from kaon._mirror import surroundings
from kaon._mirror.origin import Function, Needs, Prepared
from kaon._mirror.snapshot import ATOMS
from kaon._native import VERSION, Calls, Connection
from kaon._pool import Pool
from kaon._values import Environment, Resources, Text, Time

P = ParamSpec("P")
T = TypeVar("T")

_HASH_SEED = "PYTHONHASHSEED"
_SHUT = "cannot schedule new futures after shutdown"

# What an agent runs. Any version of Python must get as far as saying that it is the wrong one.
_BOOTSTRAP = """\
import sys
ours, (wanted, version), path = "%d.%d" % sys.version_info[:2], sys.argv[1:3], sys.argv[3:]
if ours != wanted:
    hint = "name a matching interpreter with python="
    sys.exit("%s is Python version %s, and the caller's is %s; %s" % (sys.executable, ours, wanted, hint))
sys.path[:] = path + [entry for entry in sys.path if entry]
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
        max_tasks_per_child: An executor is replaced after this many calls.
        mp_context: Has no effect. It lets a call of `ProcessPoolExecutor` stay as it is.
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
        max_tasks_per_child: int | None = None,
        mp_context: object = None,
    ) -> None:
        max_workers = _flags.whole("max_workers", max_workers)
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be callable")
        self._max_calls = _flags.whole("max_tasks_per_child", max_tasks_per_child, most=sys.maxsize)
        self._initializer, self._initargs = initializer, tuple(initargs)
        sent, variables = _values.paths(send), dict(env or {})
        self._inheritance = surroundings.Inheritance(
            environment=dict(os.environ) if image is None else None,
            own_variables=frozenset(variables),
            has_directory=cwd is None and image is None and not sent,
            first_paths=[os.curdir] if sent else [],
        )
        # Forked workers agree on the hash of a string. The caller's own secret can't be given to another
        # process.
        self._hides_hash_seed = _HASH_SEED not in variables and _HASH_SEED not in os.environ
        if _HASH_SEED not in variables:
            seed = os.environ.get(_HASH_SEED, "")
            variables[_HASH_SEED] = seed if seed.isdigit() else int.from_bytes(os.urandom(3), "little") + 1
        path = [*self._inheritance.first_paths, *surroundings.own_path()]
        bootstrap = ["-c", _BOOTSTRAP, "{}.{}".format(*sys.version_info), VERSION, *path]
        command = [python or sys.executable, *surroundings.interpreter_flags(), *bootstrap]
        keywords = {
            "cpus": cpus,
            "mem": mem,
            "resources": resources,
            "env": variables,
            "cwd": cwd,
            "send": sent,
            "image": image,
            "volumes": volumes,
            "on": on,
            "timeout": timeout,
            "retries": retries,
            "jobs": max_workers,
        }
        self._cluster = _flags.cluster(access, local, max_workers)
        self._flags = _flags.of_command(command, keywords)
        self._cpus = cpus
        self._calls = Calls(self._cluster, self._flags)
        self._pool = Pool(self._calls, _flags.worded_duration(timeout))
        self._origin = self._pool.origin
        self._starting = threading.RLock()
        self._is_started = False
        self._worker_limit = max_workers
        weakref.finalize(self, self._calls.shut).atexit = False

    @property
    def _max_workers(self) -> int:
        """How many calls are worth having out at once. Dask reads this from any executor."""
        if self._worker_limit is not None:
            return self._worker_limit
        if self._calls.is_embedded:
            return max(1, int(len(os.sched_getaffinity(0)) / float(self._cpus)))
        with contextlib.closing(Connection(self._cluster)) as connection:
            return max(1, connection.slots(self._flags))

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        """Starts `fn(*args, **kwargs)`, with the values that they all have now. It never waits."""
        future: Future[T] = Future(self._pool)
        try:
            function = self._origin.function(fn)
            plain = function.plain
            if plain is None or not self._calls.submit_if_plain(
                future, plain, plain.trailer, plain.watch, args, kwargs
            ):
                if function.is_small_object and any(
                    type(it) not in ATOMS for it in (*args, *kwargs.values())
                ):
                    function = self._origin.inline(fn)
                body, prepared = self._encode(function, fn, args, kwargs, None)
                self._calls.submit(future, prepared, body)
        except Exception as error:
            self._check_pool(error)
            future.set_exception(error)
        return future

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
        return Map(self._pool, self._encode, self._check_pool, fn, iterables).start(timeout, buffersize)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As the standard library's. A Ctrl-C while it waits kills the calls that run."""
        self._calls.shut()
        try:
            if cancel_futures:
                self._pool.cancel(None)
            if wait and not self._pool.is_own_thread():
                self._pool.wait_until_ended()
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

    def _encode(
        self,
        function: Function,
        fn: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        fixed: dict[Needs, Prepared] | None,
    ) -> tuple[bytes, Prepared]:
        """A call's input and its manifest. Where `fixed` has one for what the arguments need, it is that."""
        if self._calls.is_shut:
            raise RuntimeError(_SHUT)
        if not self._is_started:
            self._start()
        if function.payload is None:
            pieces, needs = self._origin.dump((args, kwargs, fn), "the function or its arguments")
        else:
            pieces, needs = self._origin.dump((args, kwargs), "the call's arguments")
        prepared = fixed.get(needs) if fixed else None
        if prepared is None:
            prepared = self._origin.prepare(function, fn, needs)
            if fixed is not None:
                fixed[needs] = prepared
        pieces.append(prepared.trailer)
        # Another thread may shut the pool during any pickling, and would not wait for this call.
        if self._calls.is_shut:
            raise RuntimeError(_SHUT)
        return b"".join(pieces), prepared

    def _check_pool(self, error: Exception) -> None:
        """Raises if the error is the whole pool's, and not one call's."""
        if self._calls.is_shut:
            raise RuntimeError(_SHUT) from None
        # As the standard library's pools do once they are broken.
        if isinstance(error, ClusterError):
            raise _errors.of_pool(ClusterError, str(error)) from None

    def _start(self) -> None:
        """Takes what executors start from at the first call, which is when the standard library's pool
        forks."""
        with self._starting:
            if not self._is_started:
                prepared = self._origin.prepare_start(self._initializer, self._initargs)
                taken = surroundings.capture(self._inheritance)
                start = (
                    self._pool.output.prefix,
                    taken,
                    prepared.blob.number,
                    self._max_calls,
                    self._hides_hash_seed,
                )
                self._pool.start = (prepared, self._calls.share_as(_frames.START_BLOB, pickle.dumps(start)))
                self._is_started = True


_exit.register()
