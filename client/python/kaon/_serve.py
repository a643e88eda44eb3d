"""An executor: the process on an agent that runs an Executor's calls."""

import contextlib
import copyreg
import functools
import os
import pickle
import signal
import sys
from typing import Any, NamedTuple

from kaon import _exceptions, _exit, _frames, _native, _payload
from kaon._channel import Channel
from kaon._errors import ClusterError
from kaon._mirror import libraries, logs, surroundings, tokens
from kaon._mirror.callee import Callee
from kaon._mirror.importer import Importer
from kaon._mirror.manifest import Manifest, Question, unpack
from kaon._mirror.replica import Replica
from kaon._mirror.values import ResultPickler

_MAX_MANIFESTS = 256


class Start(NamedTuple):
    """What an executor fetches first."""

    prefix: bytes
    surroundings: surroundings.Surroundings
    manifest: int
    max_calls: int | None
    # Whether PYTHONHASHSEED is set only because the pool did so.
    hides_hash_seed: bool


def serve(callers_version: str) -> None:
    if callers_version != _native.VERSION:
        sys.exit(f"this agent has kaon {_native.VERSION}, and the caller {callers_version}; they must match")
    # An executor may be dismissed at any time, even as it starts.
    with contextlib.suppress(ClusterError), _exit.as_forked_worker():
        agent = _native.Executor()
        if (start := agent.fetch(_frames.START_BLOB)) is not None:
            _Server(agent, Start(*pickle.loads(start))).run()


class _Server:
    def __init__(self, agent: _native.Executor, start: Start) -> None:
        self._agent, self._calls_left = agent, start.max_calls
        self._channel = channel = Channel(agent, start.prefix)
        importer = Importer(channel.fetch, channel.ask, channel.muted)
        self._replica = Replica(channel.fetch, channel.ask, importer)
        self._manifests: dict[int, Manifest] = {}
        # The manifests that are installed as of the replica's `_version`: each one's callee, and what must
        # live.
        self._ready: dict[int, tuple[Callee | None, object]] = {}
        self._version = -1
        self._large_callee: tuple[int, Callee] | None = None
        self._dumper = _payload.Dumper(ResultPickler, tokens.get)
        # A child that a call has forked must not answer for it.
        self._is_forked = False
        logs.Stub.send = channel.send_record
        if start.hides_hash_seed:
            del os.environ["PYTHONHASHSEED"]
        surroundings.apply(start.surroundings, importer, channel.ask)
        # Set if the initializer needs a package that this agent lacks. Every call is then refused.
        self._import_error: BaseException | None = None
        self._initialize(start.manifest)

    def run(self) -> None:
        os.register_at_fork(after_in_child=self._on_fork)
        self._agent.forget_writes()
        self._agent.serve(self, self._channel.attention)

    def run_call(self, number: int, arguments: Any) -> object:
        """Runs and answers a call. Returns its function, if later calls with this manifest need no more."""
        if self._calls_left is not None:
            self._count_call()
        try:
            ready = self._ready.get(number) if self._replica.version == self._version else None
            callee = (ready or self._install(number))[0]
            if type(arguments) is not tuple:
                arguments = _payload.load(arguments)
            if callee is None:
                value = arguments[2](*arguments[0], **arguments[1])
            else:
                function = callee.take() if callee.constant is None else callee.constant
                value = function(*arguments[0], **arguments[1])
        except BaseException as error:
            self.fail(error)
            return None
        self.answer(value)
        is_reusable = self._calls_left is None and self._replica.version == self._version
        return callee.constant if callee is not None and is_reusable else None

    def answer(self, value: object) -> None:
        if self._is_forked:
            os._exit(0)
        try:
            if (trailer := self._channel.after_call()) or not self._agent.answer_if_plain(value):
                self._agent.answer(self._dump(value, trailer), False)
        except BaseException as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if self._is_forked:
            raise error
        missing = self._missing_package(error)
        body = _exceptions.dump(error, self._channel.after_call())
        if missing is None:
            self._agent.answer(body, True)
        else:
            self._agent.refuse(missing, body)

    def _on_fork(self) -> None:
        self._is_forked = True
        self._channel.attention.set()

    def _dump(self, value: object, trailer: bytes) -> bytes:
        try:
            return b"".join((*self._dumper.pieces(value, "the call's value"), trailer))
        except BaseException as error:
            self._dumper = _payload.Dumper(ResultPickler, tokens.get)
            if isinstance(error, Exception):
                raise _payload.pickling_error(error, "the call's value") from error
            raise

    def _count_call(self) -> None:
        assert self._calls_left is not None
        self._calls_left -= 1
        if self._calls_left == 0:
            self._agent.retire()

    def _install(self, number: int) -> tuple[Callee | None, object]:
        if self._import_error is not None:
            raise self._import_error.with_traceback(None)
        manifest = self._manifests.get(number)
        if manifest is None:
            if len(self._manifests) >= _MAX_MANIFESTS:
                self._manifests, self._ready = {}, {}
            manifest = self._manifests[number] = pickle.loads(self._channel.fetch(number))
        kept = self._replica.install(manifest)
        if self._replica.version != self._version:
            self._ready, self._version = {}, self._replica.version
        callee, payload = None, manifest.function
        if self._large_callee is not None and self._large_callee[0] == payload:
            callee = self._large_callee[1]
        elif payload is not None:
            callee = Callee(unpack(payload, self._channel.fetch))
            if isinstance(payload, int):
                # Only one is kept, since it may hold much memory.
                previous, self._large_callee = self._large_callee, (payload, callee)
                if previous is not None and previous[1].is_large:
                    self._ready = {}
        ready = self._ready[number] = (callee, kept)
        return ready

    def _missing_package(self, error: BaseException) -> str | None:
        """The message for the user, if the error is about a module that the caller has."""
        name = error.name if isinstance(error, ModuleNotFoundError) else None
        if not name or name in sys.modules or not self._channel.ask(Question.IS_INSTALLED, name):
            return None
        return f"{sys.executable} has no module named {name!r}, which the caller has; install it there"

    def _initialize(self, manifest: int) -> None:
        try:
            self._install(manifest)
            initializer, arguments, reducers, handlers, accessors = self._replica.pool_values["start"]
            copyreg.dispatch_table.update(reducers)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            if accessors:
                register = functools.partial(libraries.register_pandas_accessors, accessors)
                self._replica.importer.after_import("pandas", register)
            if initializer is not None:
                self._replica.initialize(initializer, arguments)
        except ClusterError:
            raise
        except BaseException as error:
            if self._missing_package(error):
                self._import_error = error
                return
            import traceback

            traceback.print_exc()
            sys.exit(f"the initializer raised {error!r:.500}")
