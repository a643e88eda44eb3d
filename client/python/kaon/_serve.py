"""An executor: the process on an agent that runs an Executor's calls."""

import contextlib
import functools
import io
import os
import pickle
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from kaon import _native, _payload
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
    function_of = _Functions(agent, _initialize(setup) if setup else {}).get
    with contextlib.suppress(ClusterError):
        while call := agent.next_call():
            try:
                _run(agent, function_of, *call)
            except BaseException as error:
                agent.answer(_payload.dump_error(error, where), True)
            del call
            if not agent.has_next_call():
                _flush(streams)


def _run(agent: _native.Executor, function_of: Callable[[int], Any], blob: int, arguments: Any) -> None:
    args, kwargs = arguments if type(arguments) is tuple else _payload.load(arguments)
    value = function_of(blob)(*args, **kwargs)
    if not agent.answer_if_plain(value):
        agent.answer(_payload.dump(value, "the call's value"), False)


def _flush(streams: list[io.TextIOWrapper]) -> None:
    try:
        for stream in streams:
            stream.flush()
    except (OSError, ValueError):
        # A call has closed it.
        pass


class _Functions:
    """The client's functions, each fetched once."""

    def __init__(self, agent: _native.Executor, initialized: _Globals) -> None:
        self._agent = agent
        self._initialized = initialized
        self._bytes = 0
        self.get = functools.lru_cache(MOST_FUNCTIONS)(self._load)

    def _load(self, blob: int) -> Any:
        if self._bytes > MOST_BYTES:
            self.get.cache_clear()
            self._bytes = 0
        body = self._agent.fetch(blob)
        self._bytes += len(body)
        function, namespaces = _load_with_namespaces(body)
        for namespace in namespaces:
            namespace.update(self._initialized.get(namespace.get("__name__", ""), {}))
        return function


def _initialize(setup: bytearray) -> _Globals:
    """Runs the initializer, and gives the globals that it set or changed.

    A function from `__main__` brings its own copy of its globals, so these have to be put in each.
    """
    try:
        (initializer, args), namespaces = _load_with_namespaces(setup)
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


def _load_with_namespaces(body: bytearray) -> tuple[Any, list[dict[str, Any]]]:
    """Also gives the globals of the functions in it that came by value."""
    namespaces: dict[int, dict[str, Any]] = {}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            # Pickles name it, so cloudpickle can't rename it.
            if not (module.startswith("cloudpickle") and name == "_function_setstate"):
                return found

            def set_state(function: FunctionType, state: object) -> None:
                found(function, state)
                namespaces[id(function.__globals__)] = function.__globals__

            return set_state

    value = _payload.load(body, lambda data, buffers: Unpickler(io.BytesIO(data), buffers=buffers).load())
    return value, list(namespaces.values())
