"""An executor: the process on an agent that runs an Executor's calls."""

import contextlib
import functools
import io
import os
import pickle
import sys
from types import FunctionType
from typing import Any

from kaon import _native, _payload
from kaon._by_value import ForExecutor
from kaon._errors import ClusterError
from kaon._functions import MOST_BYTES, MOST_FUNCTIONS

# The first blob of every pool holds its initializer, or nothing.
_SETUP_BLOB = 1

# Globals by the name of their module, and then by their own.
_Globals = dict[str, dict[str, Any]]


def serve(callers_version: str) -> None:
    if callers_version != _native.VERSION:
        sys.exit(f"this agent has kaon {_native.VERSION}, and the caller {callers_version}; they must match")
    streams = [stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, io.TextIOWrapper)]
    for stream in streams:
        stream.reconfigure(
            encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False
        )
    where = f"on the agent {os.environ.get('KAON_AGENT')}, in process {os.getpid()}:"
    try:
        agent = _native.Executor()
        setup = agent.fetch(_SETUP_BLOB)
    except ClusterError:
        # It was dismissed as it started.
        return
    loader = _Loader(agent, _initialize(setup) if setup else {})
    with contextlib.suppress(ClusterError):
        while call := agent.next_call():
            try:
                _run(agent, loader, *call)
            except BaseException as error:
                agent.answer(_payload.dump_error(error, where), True)
            del call
            if not agent.has_next_call():
                _flush(streams)


def _run(agent: _native.Executor, loader: "_Loader", blob: int, arguments: Any) -> None:
    args, kwargs = arguments if type(arguments) is tuple else loader.arguments(arguments)
    function, surroundings = loader.function(blob)
    if surroundings is not loader.present:
        loader.enter(surroundings)
    value = function(*args, **kwargs)
    if not agent.answer_if_plain(value):
        agent.answer(_payload.dump(value, "the call's value"), False)


def _flush(streams: list[io.TextIOWrapper]) -> None:
    try:
        for stream in streams:
            stream.flush()
    except (OSError, ValueError):
        # A call has closed it.
        pass


class _Loader:
    """Unpickles calls. Each of the client's functions is fetched once."""

    def __init__(self, agent: _native.Executor, initialized: _Globals) -> None:
        self._agent = agent
        self._initialized = initialized
        self._bytes = 0
        # The pickle whose classes and globals were used last.
        self.present: ForExecutor | None = None
        self._shared: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.function = functools.lru_cache(MOST_FUNCTIONS)(self._fetch)

    def arguments(self, body: bytearray) -> Any:
        data, buffers, has_class = _payload.split(body)
        if not has_class:
            return pickle.loads(data, buffers=buffers)
        arguments, surroundings = self._load(data, buffers)
        self.enter(surroundings)
        return arguments

    def enter(self, surroundings: ForExecutor) -> None:
        """Makes classes as they were in a pickle, and hands it the globals that belong to the executor."""
        for owned, namespace in self._shared:
            owned.update((name, namespace[name]) for name in owned.keys() & namespace.keys())
        spaces = (
            (self._initialized.get(it.get("__name__", "")), it) for it in surroundings.namespaces.values()
        )
        self._shared = [(owned, namespace) for owned, namespace in spaces if owned]
        for owned, namespace in self._shared:
            namespace.update(owned)
        for setter in surroundings.class_setters:
            setter()
        self.present = surroundings

    def _fetch(self, blob: int) -> tuple[Any, ForExecutor]:
        if self._bytes > MOST_BYTES:
            self.function.cache_clear()
            self._bytes = 0
        body = self._agent.fetch(blob)
        self._bytes += len(body)
        return self._load(*_payload.split(body)[:2])

    def _load(self, data: memoryview, buffers: list[memoryview]) -> tuple[Any, ForExecutor]:
        self.present = None
        unpickler = ForExecutor(data, buffers)
        return unpickler.load(), unpickler


def _initialize(setup: bytearray) -> _Globals:
    """Runs the initializer, and gives the globals that it set or changed.

    A function from `__main__` brings its own copy of its globals, so these have to be put in each.
    """
    try:
        unpickler = ForExecutor(*_payload.split(setup)[:2])
        (initializer, args), namespaces = unpickler.load(), unpickler.namespaces.values()
        before = [{name: (value, _fingerprint(value)) for name, value in it.items()} for it in namespaces]
        initializer(*args)
    except BaseException as error:
        import traceback

        traceback.print_exc()
        sys.exit(f"the initializer raised {error!r:.500}")
    changed: _Globals = {}
    for namespace, old in zip(namespaces, before, strict=True):
        for name, value in namespace.items():
            if name not in old or old[name][0] is not value or old[name][1] != _fingerprint(value):
                changed.setdefault(namespace.get("__name__", ""), {})[name] = value
    return changed


def _fingerprint(value: object) -> int | None:
    with contextlib.suppress(pickle.PicklingError):
        return (
            0 if isinstance(value, FunctionType) or value is __builtins__ else hash(_payload.dump(value, ""))
        )
    return None
